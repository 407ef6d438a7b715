//! How many streams may be waiting for their first token from one engine.
//!
//! As in TCP Vegas, a first token is compared with what it would have taken alone. Prompt ones widen
//! the window. A run of late ones narrows it to the number that would have been prompt.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::stats::{Ewma, LinearFit, LinearRegression, Peak};

const FIRST: f64 = 16.0;
const MOST: f64 = 65_536.0;
/// A first token is late at this multiple of its time alone, plus the slack, in seconds.
const TOLERANCE: f64 = 1.5;
const SLACK: f64 = 0.01;
/// After this long with no token, one more stream may go. The wait then doubles.
const SILENCE: Duration = Duration::from_secs(1);
const PEAK_MEMORY: Duration = Duration::from_secs(10);

/// What a first token showed.
#[derive(Debug, Clone, Copy)]
pub enum Start {
    Prompt,
    Late {
        running: u32,
    },
    /// It could begin only when another request had ended.
    WaitedForSeat {
        seats: u32,
    },
}

#[derive(Debug)]
pub struct Pending {
    serial: u64,
    sent: Instant,
    tokens: f64,
    /// The streams that were pending once it was sent, itself included, and their prompts' tokens.
    rank: f64,
    queued_tokens: f64,
    /// The requests that were past their first token then.
    running: u32,
    /// Whether the engine had lately run more at once than it had then.
    had_seat: bool,
}

#[derive(Debug)]
pub struct Window {
    size: f64,
    /// Oldest first.
    pending: VecDeque<Pending>,
    pending_tokens: f64,
    /// The seconds to a first token with nothing ahead of it, against the prompt's tokens.
    samples: LinearRegression,
    alone: Option<LinearFit>,
    late_run: f64,
    has_narrowed: bool,
    running: Peak,
    /// Over all first tokens: their seconds, the part of that spent waiting, and their ranks.
    seconds: Ewma,
    delay: Ewma,
    rank: Ewma,
    /// Streams that may go beyond the window, because nothing has been heard.
    spare: u32,
    dare_at: Option<Instant>,
    silences: u32,
}

impl Window {
    pub fn new() -> Self {
        Self {
            size: FIRST,
            pending: VecDeque::new(),
            pending_tokens: 0.0,
            samples: LinearRegression::default(),
            alone: None,
            late_run: 0.0,
            has_narrowed: false,
            running: Peak::new(PEAK_MEMORY),
            seconds: Ewma::default(),
            delay: Ewma::default(),
            rank: Ewma::default(),
            spare: 0,
            dare_at: None,
            silences: 0,
        }
    }

    pub fn pending(&self) -> u32 {
        u32::try_from(self.pending.len()).unwrap_or(u32::MAX)
    }

    /// An overdue stream closes the window at once, long before its token could.
    pub fn has_room(&self, now: Instant) -> bool {
        let is_stuck = self.pending.len() > 1 && self.is_overdue(&self.pending[0], now);
        self.spare > 0 || !is_stuck && f64::from(self.pending() + 1) <= self.size
    }

    /// By Little's law.
    pub fn starts_per_second(&self) -> Option<f64> {
        Some(self.rank.get()?.max(self.pending().into()) / self.seconds.get()?.max(f64::EPSILON))
    }

    pub fn expected_seconds(&self, tokens: f64) -> Option<f64> {
        Some(self.alone?.at(tokens) + self.delay.get()?)
    }

    /// `in_flight` includes this stream.
    pub fn send(&mut self, serial: u64, tokens: f64, in_flight: u32, now: Instant) {
        self.spare = self.spare.saturating_sub(1);
        self.pending_tokens += tokens;
        let rank = self.pending() + 1;
        self.pending.push_back(Pending {
            serial,
            sent: now,
            tokens,
            rank: rank.into(),
            queued_tokens: self.pending_tokens,
            running: in_flight - rank,
            had_seat: in_flight <= self.running.get(),
        });
    }

    /// `last_end` is when a request last ended. `None` if this stream was no longer counted.
    pub fn first_token(
        &mut self,
        serial: u64,
        in_flight: u32,
        last_end: Option<Instant>,
        now: Instant,
    ) -> Option<Start> {
        let stream = self.forget(serial)?;
        // One that has been overtaken is not in a queue, and must not close the window for others.
        while let Some(older) =
            self.pending.front().filter(|older| older.serial < serial && self.is_overdue(older, now))
        {
            self.forget(older.serial);
        }
        (self.spare, self.dare_at, self.silences) = (0, None, 0);

        let (seconds, running) = ((now - stream.sent).as_secs_f64(), in_flight - self.pending());
        let alone = self.alone.unwrap_or(LinearFit { intercept: seconds, slope: 0.0 });
        let tolerated = tolerate(alone.at(stream.tokens));
        // Even with all that were ahead of it prefilled one by one, it should have come sooner.
        let waited_for_seat = seconds > tolerate(alone.intercept * stream.rank + alone.slope * stream.queued_tokens)
            && last_end.is_some_and(|end| end > stream.sent)
            && !stream.had_seat
            && running <= self.running.get();
        self.running.add(running, now);
        // The ceiling will keep that from happening again, so it says nothing of first tokens to come.
        if waited_for_seat {
            return Some(Start::WaitedForSeat { seats: running.max(stream.running) });
        }
        self.seconds.add(seconds, now);
        self.delay.add((seconds - alone.at(stream.tokens)).max(0.0), now);
        self.rank.add(stream.rank, now);
        if stream.rank < 2.0 || self.alone.is_none() || seconds < alone.at(stream.tokens) {
            self.samples.add(stream.tokens, seconds);
            self.alone = self.samples.fit(0.0);
        }
        self.resize(stream.rank, tolerated / seconds);
        Some(if seconds <= tolerated { Start::Prompt } else { Start::Late { running } })
    }

    pub fn forget(&mut self, serial: u64) -> Option<Pending> {
        let stream = self.pending.remove(self.pending.binary_search_by_key(&serial, |stream| stream.serial).ok()?)?;
        self.pending_tokens = if self.pending.is_empty() { 0.0 } else { self.pending_tokens - stream.tokens };
        Some(stream)
    }

    pub fn press(&mut self, now: Instant) {
        if self.has_room(now) || *self.dare_at.get_or_insert(now + SILENCE * (1 << self.silences)) > now {
            return;
        }
        self.dare_at = None;
        if self.alone.is_none() {
            self.size = (2.0 * self.size).min(MOST);
        } else {
            (self.spare, self.silences) = (1, (self.silences + 1).min(4));
        }
    }

    /// `promptness` is below 1 for a late token. One that is late with none of ours ahead of it is not of our making.
    fn resize(&mut self, rank: f64, promptness: f64) {
        if promptness >= 1.0 || rank < 2.0 {
            self.late_run = 0.0;
            if 2.0 * rank >= self.size {
                self.size = (self.size + if self.has_narrowed { 1.0 } else { 2.0 }).min(MOST);
            }
            return;
        }
        // A queue makes every token late. Jitter makes only some.
        self.late_run += 1.0;
        if self.late_run >= (rank / 4.0).max(2.0) {
            self.size = self.size.min((rank * promptness).floor()).max(1.0);
            self.has_narrowed = true;
        }
    }

    fn is_overdue(&self, stream: &Pending, now: Instant) -> bool {
        self.alone.is_some_and(|alone| (now - stream.sent).as_secs_f64() > tolerate(alone.at(stream.tokens)))
    }
}

fn tolerate(seconds: f64) -> f64 {
    TOLERANCE * seconds + SLACK
}
