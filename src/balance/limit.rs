//! `concurrency: auto`: how much one engine may be sent, so that its batch is full and its own queue nearly empty.
//!
//! There are two bounds. The [`Window`] limits the streams that have had no token yet, so an engine
//! that is not starting requests is sent no more, whatever is holding it up. The [`Ceiling`] limits all
//! requests in flight, at the number that the engine has been found to run at once.
//!
//! The ceiling is moved by whichever evidence there is: a stream that waited for a seat, the engine's
//! gauges, its "busy", or failing all those, the [`Curve`] of its throughput.

mod ceiling;
mod curve;
mod window;

use std::time::Duration;

use tokio::time::Instant;

use self::{
    ceiling::Ceiling,
    curve::{Curve, Reading},
    window::{Start, Window},
};
use crate::{
    call::{backend::EngineGauges, tenant::SpentTokens},
    policy::Concurrency,
    stats::Ewma,
};

/// Gauges that are older than this have vanished.
const GAUGES_LAST: Duration = Duration::from_secs(3);
/// With its KV cache this full, an engine has no room even if nothing waits.
const FULL_KV: f64 = 0.95;

/// One request on an engine.
#[derive(Debug, Clone, Copy)]
pub struct Flight {
    pub serial: u64,
    pub sent: Instant,
    is_stream: bool,
    /// The requests in flight once it was sent, itself included.
    level: u32,
}

/// How a flight ended, as far as that says anything of the engine's room.
#[derive(Debug, Clone, Copy)]
pub enum Landing {
    Complete(SpentTokens),
    /// It held its seat until now, but was not finished.
    Cut,
    Busy,
    /// It may never have had a seat.
    Failed,
}

/// How fast a backend that has no room now will take requests.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    pub per_second: f64,
    /// Requests that must end before it takes any.
    pub excess: f64,
}

#[derive(Debug)]
pub struct Limit {
    in_flight: u32,
    serial: u64,
    ceiling: Ceiling,
    window: Window,
    curve: Curve,
    gauged: Option<(EngineGauges, Instant)>,
    /// How long a request keeps its slot, in seconds.
    held: Ewma,
    /// The last time that a request ended, or that one was sent with none in flight.
    turned_over: Instant,
}

impl Limit {
    pub fn new(now: Instant) -> Self {
        Self {
            in_flight: 0,
            serial: 0,
            ceiling: Ceiling::new(),
            window: Window::new(),
            curve: Curve::default(),
            gauged: None,
            held: Ewma::default(),
            turned_over: now,
        }
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub fn awaiting_first_token(&self) -> u32 {
        self.window.pending()
    }

    pub fn value(&self, concurrency: Concurrency) -> u32 {
        match concurrency {
            Concurrency::Auto => self.ceiling.value(),
            Concurrency::Fixed(limit) => limit,
        }
    }

    pub fn has_room(&self, concurrency: Concurrency, now: Instant) -> bool {
        self.in_flight < self.value(concurrency) && (concurrency != Concurrency::Auto || self.window.has_room(now))
    }

    /// `None` while that is not known, as when the ceiling is still rising.
    pub fn pace(&self, concurrency: Concurrency, now: Instant) -> Option<Pace> {
        let limit = self.value(concurrency);
        // Little's law. A long time in which nothing has ended says more than the mean does.
        let held = self.held.get().unwrap_or(0.0).max(self.since_an_end(now).as_secs_f64());
        let is_settled = concurrency != Concurrency::Auto || !self.ceiling.is_rising();
        let by_seats = (is_settled && held > 0.0).then(|| f64::from(limit) / held);
        let per_second = match by_seats {
            _ if self.in_flight >= limit => by_seats?,
            // The few seats that are free for the moment will not last.
            Some(by_seats) if self.in_flight >= limit - limit / 8 => by_seats.min(self.window.starts_per_second()?),
            _ => self.window.starts_per_second()?,
        };
        Some(Pace { per_second, excess: self.in_flight.saturating_sub(limit).into() })
    }

    pub fn since_an_end(&self, now: Instant) -> Duration {
        now - self.turned_over
    }

    /// How long a prompt of this size is likely to take to its first token, once it is sent.
    pub fn first_token_seconds(&self, prompt_tokens: f64) -> f64 {
        // Those that are sent beyond its seats wait for one, which only a stream would show.
        let for_a_seat = self.ceiling.overhang() * self.held.get().unwrap_or(0.0);
        self.window.expected_seconds(prompt_tokens).unwrap_or(for_a_seat)
    }

    pub fn held_seconds(&self) -> Option<f64> {
        self.held.get()
    }

    pub fn send(&mut self, is_stream: bool, prompt_tokens: f64, now: Instant) -> Flight {
        if self.in_flight == 0 {
            self.turned_over = now;
        }
        self.serial += 1;
        self.in_flight += 1;
        if is_stream {
            self.window.send(self.serial, prompt_tokens, self.in_flight, now);
        }
        Flight { serial: self.serial, sent: now, is_stream, level: self.in_flight }
    }

    /// On an engine that `is_shared` with other gateways, a late token may have waited for any of their work.
    pub fn first_token(&mut self, flight: Flight, is_shared: bool, now: Instant) {
        let last_end = (!is_shared).then_some(self.turned_over);
        match self.window.first_token(flight.serial, self.in_flight, last_end, now) {
            Some(Start::Prompt) => self.ceiling.has_run(flight.level),
            Some(Start::Late { running }) => self.ceiling.has_run(running),
            Some(Start::WaitedForSeat { seats }) => self.ceiling.is_full_at(seats, 0, now),
            None => {}
        }
    }

    pub fn land(&mut self, flight: Flight, landing: Landing, now: Instant) {
        self.in_flight -= 1;
        self.window.forget(flight.serial);
        let seconds = (now - flight.sent).as_secs_f64();
        match landing {
            // One stray refusal must not take the limit all the way down to a light load.
            Landing::Busy if self.in_flight > 0 => {
                self.ceiling.is_full_at(self.in_flight.max(self.ceiling.value() / 2).min(self.ceiling.value()), 0, now);
            }
            Landing::Busy | Landing::Failed => {}
            Landing::Complete(_) | Landing::Cut => {
                self.held.add(seconds, now);
                self.turned_over = now;
                self.ceiling.one_ended();
            }
        }
        if let Landing::Complete(spent) = landing
            && !flight.is_stream
            && self.gauged.is_none_or(|(_, at)| at + GAUGES_LAST < now)
        {
            match self.curve.add(flight.level, spent, seconds) {
                Some(Reading::Rising) => self.ceiling.has_run(flight.level),
                Some(Reading::FlatFrom(knee)) => {
                    let knee = knee.max(self.ceiling.value() / 2);
                    self.ceiling.is_full_at(knee, knee / 6 + 1, now);
                }
                None => {}
            }
        }
    }

    /// `had` is how many were in flight when the gauges were asked for.
    pub fn gauges(&mut self, gauges: EngineGauges, had: u32, now: Instant) {
        let before = self.gauged.replace((gauges, now));
        let ours = self.in_flight.min(had);
        // Streams that wait are the window's business, and their first tokens will say why they waited.
        let tolerated = 1 + gauges.running / 16 + self.window.pending();
        if gauges.waiting == 0 && gauges.kv_use < FULL_KV {
            self.ceiling.has_run(ours.min(gauges.running));
        } else if gauges.waiting > tolerated && ours > self.window.pending() {
            // Other gateways may share the engine, and each gives up its part of the queue.
            let all = gauges.running.saturating_add(gauges.waiting).max(ours);
            let running = u64::from(ours) * u64::from(all - gauges.waiting) / u64::from(all);
            let running = u32::try_from(running).unwrap_or(ours);
            // Requests also wait to be prefilled. An engine is out of seats if one ends and no more run.
            let is_stuck = before.is_some_and(|(before, at)| {
                before.waiting > 0 && at < self.turned_over && gauges.running <= before.running
            });
            if is_stuck || self.ceiling.is_known_full_at(running) {
                self.ceiling.is_full_at(running, 1 + running / 16, now);
            } else {
                self.ceiling.hold_at(running, 1 + running / 16);
            }
        }
    }

    /// The engine has said how many requests it runs at once, or has not.
    pub fn set_slots(&mut self, slots: Option<u32>) {
        self.ceiling.slots = slots;
    }

    /// Requests are waiting. An engine that gives no sign either way must not be held back for good.
    pub fn press(&mut self, now: Instant) {
        if self.in_flight >= self.ceiling.value() {
            self.ceiling.press(now);
        } else {
            self.window.press(now);
        }
    }
}
