//! A congestion window on the streams that are waiting for their first token from one engine.
//!
//! As in TCP Vegas, each time to first token (TTFT) is compared with what it would have been on an unloaded engine.
//! Tokens that are on time widen the window. A run of late ones narrows it to the number of streams that would have
//! been on time.
//!
//! A token can be late for other reasons than a queue, such as hidden reasoning or a busy network. So lateness counts
//! for nothing while the engine's own gauges say that no request waits.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::stats::{Ewma, LinearFit, LinearRegression, Peak};

const INITIAL_SIZE: f64 = 16.0;
const MAX_SIZE: f64 = 65_536.0;
/// A first token is late after `LATE_FACTOR × unloaded TTFT + LATE_SLACK_SECONDS`.
const LATE_FACTOR: f64 = 1.5;
const LATE_SLACK_SECONDS: f64 = 0.01;
/// After this long with no first token, one stream may go beyond the window. The timeout then doubles.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_PROBE_DOUBLINGS: u32 = 4;
const PEAK_RUNNING_WINDOW: Duration = Duration::from_secs(10);

/// What a first token showed about the engine.
#[derive(Debug, Clone, Copy)]
pub enum FirstTokenTiming {
    OnTime,
    /// The token was late, and came with this many requests past their first token.
    Late {
        running: u32,
    },
    /// The stream could begin only when another request had ended, so the engine runs this many at once.
    WaitedForSlot {
        slots: u32,
    },
}

/// What is known of the engine from outside the window.
#[derive(Debug, Clone, Copy)]
pub struct QueueEvidence {
    /// When a request last ended on this engine, if that is meaningful.
    pub last_end: Option<Instant>,
    /// Set if the latest gauges show no queue: the times of the first and the last reading in a row that showed none.
    pub no_queue: Option<(Instant, Instant)>,
}

/// A stream that has had no token yet.
#[derive(Debug)]
pub struct PendingStream {
    serial: u64,
    sent_at: Instant,
    tokens: f64,
    /// How many streams were pending when this one was sent, itself included.
    queue_position: f64,
    /// The tokens that those streams had to prefill.
    queued_tokens: f64,
    /// The most requests that have been past their first token at once, since this one was sent.
    running: u32,
    /// Whether the engine had lately run at least as many at once as were in flight with this one.
    had_free_slot: bool,
}

#[derive(Debug)]
pub struct FirstTokenWindow {
    size: f64,
    /// Oldest first.
    pending: VecDeque<PendingStream>,
    pending_tokens: f64,
    /// TTFT against prompt tokens, for streams that had nothing ahead of them. `unloaded_ttft` is the fitted line.
    unloaded_samples: LinearRegression,
    unloaded_ttft: Option<LinearFit>,
    consecutive_late: f64,
    has_narrowed: bool,
    peak_running: Peak,
    /// Means over all first tokens: the TTFT in seconds, the part of it that was spent queued, and the queue position.
    ttft: Ewma,
    queue_delay: Ewma,
    queue_position: Ewma,
    /// How many streams may go beyond the window, because no first token has come for a while.
    probe_allowance: u32,
    next_probe_at: Option<Instant>,
    probe_doublings: u32,
}

impl FirstTokenWindow {
    pub fn new() -> Self {
        Self {
            size: INITIAL_SIZE,
            pending: VecDeque::new(),
            pending_tokens: 0.0,
            unloaded_samples: LinearRegression::default(),
            unloaded_ttft: None,
            consecutive_late: 0.0,
            has_narrowed: false,
            peak_running: Peak::new(PEAK_RUNNING_WINDOW),
            ttft: Ewma::default(),
            queue_delay: Ewma::default(),
            queue_position: Ewma::default(),
            probe_allowance: 0,
            next_probe_at: None,
            probe_doublings: 0,
        }
    }

    pub fn pending(&self) -> u32 {
        u32::try_from(self.pending.len()).unwrap_or(u32::MAX)
    }

    /// Whether another stream may be sent. An overdue stream closes the window at once, without waiting for its token,
    /// unless the engine `has_no_queue`.
    pub fn has_room(&self, has_no_queue: bool, now: Instant) -> bool {
        let is_stuck = !has_no_queue && self.pending.len() > 1 && self.is_overdue(&self.pending[0], now);
        self.probe_allowance > 0 || !is_stuck && f64::from(self.pending() + 1) <= self.size
    }

    /// Whether the window is at least half full of streams, or would be closed by an overdue one.
    pub fn is_nearly_closed(&self, now: Instant) -> bool {
        self.pending.len() > 1 && 2.0 * f64::from(self.pending()) >= self.size || !self.has_room(false, now)
    }

    /// Records that the engine runs `running` requests and keeps none waiting. The overdue streams among them are silent
    /// and not queued, so the window makes room for as many again.
    pub fn record_no_queue(&mut self, running: u32, now: Instant) {
        let is_silent = |stream: &&PendingStream| self.unloaded_ttft.is_none() || self.is_overdue(stream, now);
        let silent = self.pending.iter().take(running as usize).filter(is_silent).count();
        self.size = self.size.max(2.0 * silent as f64).min(MAX_SIZE);
    }

    /// The rate of first tokens, by Little's law: `pending streams ÷ TTFT`.
    pub fn starts_per_second(&self) -> Option<f64> {
        Some(self.queue_position.get()?.max(self.pending().into()) / self.ttft.get()?.max(f64::EPSILON))
    }

    /// The likely TTFT for a prompt of this size.
    pub fn expected_seconds(&self, tokens: f64) -> Option<f64> {
        Some(self.unloaded_ttft?.at(tokens) + self.queue_delay.get()?)
    }

    /// `in_flight` includes this stream.
    pub fn record_send(&mut self, serial: u64, tokens: f64, in_flight: u32, now: Instant) {
        self.probe_allowance = self.probe_allowance.saturating_sub(1);
        self.pending_tokens += tokens;
        let queue_position = self.pending() + 1;
        self.pending.push_back(PendingStream {
            serial,
            sent_at: now,
            tokens,
            queue_position: queue_position.into(),
            queued_tokens: self.pending_tokens,
            running: in_flight - queue_position,
            had_free_slot: in_flight <= self.peak_running.get(),
        });
    }

    /// Resizes the window for a stream's first token. Returns `None` if the stream was no longer pending.
    pub fn record_first_token(
        &mut self,
        serial: u64,
        in_flight: u32,
        evidence: QueueEvidence,
        now: Instant,
    ) -> Option<FirstTokenTiming> {
        let stream = self.remove(serial)?;
        // An overdue stream that has been overtaken is not stuck in a queue, and must not close the window for others.
        while let Some(older) =
            self.pending.front().filter(|older| older.serial < serial && self.is_overdue(older, now))
        {
            self.remove(older.serial);
        }
        (self.probe_allowance, self.next_probe_at, self.probe_doublings) = (0, None, 0);

        let (seconds, running) = ((now - stream.sent_at).as_secs_f64(), in_flight - self.pending());
        let unloaded_ttft = self.unloaded_ttft.unwrap_or(LinearFit { intercept: seconds, slope: 0.0 });
        let threshold = late_threshold(unloaded_ttft.at(stream.tokens));
        // A stream that is late even if all those ahead of it were prefilled one by one has waited for something else.
        let one_by_one = unloaded_ttft.intercept * stream.queue_position + unloaded_ttft.slope * stream.queued_tokens;
        // Only a reading that was taken during the wait can show that there was no queue.
        let was_never_queued =
            evidence.no_queue.is_some_and(|(first, last)| first <= stream.sent_at && stream.sent_at < last);
        let waited_for_slot = seconds > late_threshold(one_by_one)
            && evidence.last_end.is_some_and(|end| end > stream.sent_at)
            && !was_never_queued
            && !stream.had_free_slot
            && running <= self.peak_running.get();
        self.peak_running.add(running, now);
        // A whole batch may end in one step, so the number that is running afterwards says little of the slots.
        self.pending.iter_mut().for_each(|waiting| waiting.running = waiting.running.max(running));
        // The ceiling will prevent such waits from now on, so this sample would only distort the estimates.
        if waited_for_slot {
            return Some(FirstTokenTiming::WaitedForSlot { slots: running.max(stream.running) });
        }
        self.ttft.add(seconds, now);
        self.queue_delay.add((seconds - unloaded_ttft.at(stream.tokens)).max(0.0), now);
        self.queue_position.add(stream.queue_position, now);
        if stream.queue_position < 2.0 || self.unloaded_ttft.is_none() || seconds < unloaded_ttft.at(stream.tokens) {
            self.unloaded_samples.add(stream.tokens, seconds);
            self.unloaded_ttft = self.unloaded_samples.fit(0.0);
        }
        self.resize(stream.queue_position, if evidence.no_queue.is_some() { 1.0 } else { threshold / seconds });
        Some(if seconds <= threshold { FirstTokenTiming::OnTime } else { FirstTokenTiming::Late { running } })
    }

    pub fn remove(&mut self, serial: u64) -> Option<PendingStream> {
        let stream = self.pending.remove(self.pending.binary_search_by_key(&serial, |stream| stream.serial).ok()?)?;
        self.pending_tokens = if self.pending.is_empty() { 0.0 } else { self.pending_tokens - stream.tokens };
        Some(stream)
    }

    /// Lets more streams go if the window has been closed for too long with no first token.
    pub fn probe(&mut self, has_no_queue: bool, now: Instant) {
        if self.has_room(has_no_queue, now)
            || *self.next_probe_at.get_or_insert(now + PROBE_TIMEOUT * (1 << self.probe_doublings)) > now
        {
            return;
        }
        self.next_probe_at = None;
        if self.unloaded_ttft.is_none() {
            self.size = (2.0 * self.size).min(MAX_SIZE);
        } else {
            (self.probe_allowance, self.probe_doublings) = (1, (self.probe_doublings + 1).min(MAX_PROBE_DOUBLINGS));
        }
    }

    /// `timeliness` is `late threshold ÷ TTFT`, so below 1 for a late token. One that is late with none of this
    /// gateway's streams ahead of it does not narrow the window, which cannot have caused it.
    fn resize(&mut self, queue_position: f64, timeliness: f64) {
        if timeliness >= 1.0 || queue_position < 2.0 {
            self.consecutive_late = 0.0;
            if 2.0 * queue_position >= self.size {
                self.size = (self.size + if self.has_narrowed { 1.0 } else { 2.0 }).min(MAX_SIZE);
            }
            return;
        }
        // Narrow only after a run of late tokens: a queue makes all of them late, and jitter only some.
        self.consecutive_late += 1.0;
        if self.consecutive_late >= (queue_position / 4.0).max(2.0) {
            self.size = self.size.min((queue_position * timeliness).floor()).max(1.0);
            self.has_narrowed = true;
        }
    }

    fn is_overdue(&self, stream: &PendingStream, now: Instant) -> bool {
        self.unloaded_ttft.is_some_and(|unloaded_ttft| {
            (now - stream.sent_at).as_secs_f64() > late_threshold(unloaded_ttft.at(stream.tokens))
        })
    }
}

fn late_threshold(seconds: f64) -> f64 {
    LATE_FACTOR * seconds + LATE_SLACK_SECONDS
}
