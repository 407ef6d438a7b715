//! The adaptive concurrency limit (`concurrency: auto`): how much one engine may be sent, so that its batch is full and
//! its own queue nearly empty.
//!
//! There are two bounds. The [`FirstTokenWindow`] limits the streams that have had no token yet, so an engine that is
//! not starting requests is sent no more, whatever the cause. The [`InFlightCeiling`] limits all requests in flight, to
//! the number that the engine has been found to run at once.
//!
//! The ceiling is moved by whichever evidence there is: a stream that waited for a slot, the engine's gauges, a 429 or
//! 503 from it, or failing all those, its [`ThroughputCurve`]. Until the engine has first been full, the
//! [`InitialRamp`] keeps a burst from running far ahead of that evidence.
//!
//! Under `slo.ttft`, an engine that has other callers is also bounded by its [`SharedQueue`].

mod ceiling;
mod first_token_window;
mod initial_ramp;
mod shared_queue;
mod throughput_curve;

use std::time::Duration;

use tokio::time::Instant;

pub use self::shared_queue::QueueReading;
use self::{
    ceiling::InFlightCeiling,
    first_token_window::{FirstTokenTiming, FirstTokenWindow, QueueEvidence},
    initial_ramp::InitialRamp,
    shared_queue::SharedQueue,
    throughput_curve::{CurveShape, ThroughputCurve},
};
use crate::{
    call::{backend::EngineGauges, tenant::SpentTokens},
    policy::Concurrency,
    stats::Ewma,
};

/// Without gauges for this long, the limit falls back on the throughput curve.
const GAUGES_TTL: Duration = Duration::from_secs(3);
/// With its KV cache this full, an engine has no room even if nothing waits.
const FULL_KV_USAGE: f64 = 0.95;

/// A request that is in flight on an engine.
#[derive(Debug, Clone, Copy)]
pub struct SentRequest {
    /// Increases with each request that is sent to this engine.
    pub serial: u64,
    pub sent_at: Instant,
    pub is_stream: bool,
    /// The prompt tokens that the engine had been sent to prefill, up to and including this request's.
    prefill_sent: f64,
    /// The requests in flight when this one was sent, itself included.
    concurrency_at_send: u32,
    /// Whether its timing is evidence for the limit.
    is_timed: bool,
}

/// How a request ended, as far as that shows the engine's capacity.
#[derive(Debug, Clone, Copy)]
pub enum LimitSignal {
    Complete(SpentTokens),
    /// The request held a slot until now, but did not finish.
    Interrupted,
    /// The engine refused the request for lack of room.
    Busy,
    /// The request failed, and may never have held a slot.
    Failed,
}

/// How fast a backend that is full now will take more requests.
#[derive(Debug, Clone, Copy)]
pub struct AdmissionRate {
    pub per_second: f64,
    /// How many requests it has beyond its limit, which must end before it takes any.
    pub excess: f64,
}

/// Counts one engine's requests in flight, and learns how many it can take. It also learns under a fixed limit.
#[derive(Debug)]
pub struct ConcurrencyLimit {
    in_flight: u32,
    serial: u64,
    /// The prompt tokens that the engine has been sent to prefill, in all.
    prefill_sent: f64,
    ceiling: InFlightCeiling,
    ramp: InitialRamp,
    pub shared_queue: SharedQueue,
    /// While the backend is a gateway that is holding sessions, the adaptive limit neither applies nor learns. A held
    /// request uses no slot, and a resident session's turn must not wait behind it here.
    pub is_suspended: bool,
    window: FirstTokenWindow,
    curve: ThroughputCurve,
    last_gauges: Option<(EngineGauges, Instant)>,
    /// Since when every reading of the gauges has shown that no request waits.
    no_queue_since: Option<Instant>,
    /// How long a request keeps its slot.
    slot_seconds: Ewma,
    /// When a request last ended, or one was last sent to an idle engine.
    last_end_at: Instant,
}

impl ConcurrencyLimit {
    pub fn new(now: Instant) -> Self {
        Self {
            in_flight: 0,
            serial: 0,
            prefill_sent: 0.0,
            ceiling: InFlightCeiling::new(),
            ramp: InitialRamp::default(),
            shared_queue: SharedQueue::default(),
            is_suspended: false,
            window: FirstTokenWindow::new(),
            curve: ThroughputCurve::default(),
            last_gauges: None,
            no_queue_since: None,
            slot_seconds: Ewma::default(),
            last_end_at: now,
        }
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub fn awaiting_first_token(&self) -> u32 {
        self.window.pending()
    }

    /// The current limit on requests in flight.
    pub fn value(&self, concurrency: Concurrency) -> u32 {
        match concurrency {
            Concurrency::Auto => self.ceiling.value(),
            Concurrency::Fixed(limit) => limit,
        }
    }

    /// How many requests the engine is thought to run at once. That is less than the limit, which lets a few wait inside it.
    ///
    /// Until it has been found, it is the limit itself. To be `cautious` it is only a little above what has been seen to run,
    /// though by enough for the gauges to show a queue.
    pub fn slots(&self, concurrency: Concurrency, cautious: bool) -> u32 {
        let (limit, proven) = (self.value(concurrency), self.ceiling.proven());
        match concurrency {
            Concurrency::Auto if self.ceiling.reported_slots.is_some() => limit,
            Concurrency::Auto if !self.ceiling.is_rising() => proven,
            Concurrency::Auto if cautious => limit.min(proven + proven / 3 + 4),
            Concurrency::Auto | Concurrency::Fixed(_) => limit,
        }
    }

    pub fn has_room(&self, concurrency: Concurrency, now: Instant) -> bool {
        if self.is_suspended && concurrency == Concurrency::Auto {
            return true;
        }
        // The other bounds would take a queue that others have made for this gateway's own.
        if concurrency == Concurrency::Auto && self.shared_queue.is_standing(now) {
            return self.shared_queue.has_room(now);
        }
        self.in_flight < self.value(concurrency)
            && (concurrency != Concurrency::Auto
                || !self.is_held_by_ramp()
                    && self.shared_queue.has_room(now)
                    && self.window.has_room(self.no_queue(now).is_some(), now))
    }

    /// Whether the adaptive limit is close to holding requests back, and so needs fresh gauges.
    pub fn is_nearly_reached(&self, now: Instant) -> bool {
        2 * self.in_flight >= self.ceiling.value() || self.is_held_by_ramp() || self.window.is_nearly_closed(now)
    }

    fn is_held_by_ramp(&self) -> bool {
        self.ceiling.is_rising() && self.in_flight >= self.ramp.bound(self.ceiling.proven())
    }

    fn fresh_gauges(&self, now: Instant) -> Option<(EngineGauges, Instant)> {
        self.last_gauges.filter(|(_, at)| now <= *at + GAUGES_TTL)
    }

    /// If the gauges show that no request waits, the times of the first and the last reading in a row that did.
    fn no_queue(&self, now: Instant) -> Option<(Instant, Instant)> {
        Some((self.no_queue_since?, self.fresh_gauges(now)?.1))
    }

    /// How fast the engine will take requests once it is full. `None` if unknown, as while the ceiling is still rising.
    pub fn admission_rate(&self, concurrency: Concurrency, now: Instant) -> Option<AdmissionRate> {
        // Behind a shared queue, the rate depends on what the other callers send.
        if concurrency == Concurrency::Auto && !self.shared_queue.has_room(now) {
            return None;
        }
        let limit = self.value(concurrency);
        // By Little's law, rate = limit ÷ time in a slot. If nothing has ended for longer than the mean of that time,
        // the current requests are taking at least as long.
        let slot_seconds = self.slot_seconds.get().unwrap_or(0.0).max(self.since_last_end(now).as_secs_f64());
        let is_settled = concurrency != Concurrency::Auto || !self.ceiling.is_rising();
        let by_slots = (is_settled && slot_seconds > 0.0).then(|| f64::from(limit) / slot_seconds);
        let per_second = match by_slots {
            _ if self.in_flight >= limit => by_slots?,
            // Near the limit, the few free slots will soon be taken.
            Some(by_slots) if self.in_flight >= limit - limit / 8 => by_slots.min(self.window.starts_per_second()?),
            _ => self.window.starts_per_second()?,
        };
        Some(AdmissionRate { per_second, excess: self.in_flight.saturating_sub(limit).into() })
    }

    pub fn since_last_end(&self, now: Instant) -> Duration {
        now - self.last_end_at
    }

    /// The likely time from sending a prompt of this size to its first token.
    pub fn expected_ttft_seconds(&self, prompt_tokens: f64) -> f64 {
        // Requests beyond the engine's slots wait inside it. Only streams show that wait, so without any, estimate it.
        let slot_wait = self.ceiling.queued_share() * self.slot_seconds.get().unwrap_or(0.0);
        self.window.expected_seconds(prompt_tokens).unwrap_or(slot_wait)
    }

    pub fn mean_slot_seconds(&self) -> Option<f64> {
        self.slot_seconds.get()
    }

    /// The prompt tokens that the engine has been sent to prefill since `request`.
    pub fn prefill_since(&self, request: SentRequest) -> f64 {
        self.prefill_sent - request.prefill_sent
    }

    pub fn record_send(&mut self, is_stream: bool, prompt_tokens: f64, now: Instant) -> SentRequest {
        if self.in_flight == 0 {
            self.last_end_at = now;
        }
        self.shared_queue.record_send();
        self.serial += 1;
        self.prefill_sent += prompt_tokens;
        self.in_flight += 1;
        if is_stream && !self.is_suspended {
            self.window.record_send(self.serial, prompt_tokens, self.in_flight, now);
        }
        SentRequest {
            serial: self.serial,
            sent_at: now,
            is_stream,
            prefill_sent: self.prefill_sent,
            concurrency_at_send: self.in_flight,
            is_timed: !self.is_suspended,
        }
    }

    /// Stops waiting for a request's first token, since its `prompt_tokens` are prefilled elsewhere. From here on it is
    /// treated like one that is not streamed.
    pub fn record_handoff(&mut self, request: &mut SentRequest, prompt_tokens: f64) {
        self.window.remove(request.serial);
        self.prefill_sent -= prompt_tokens;
        (request.is_stream, request.prefill_sent) = (false, self.prefill_sent);
    }

    /// If the engine `is_shared` with other gateways, a late token may have waited for their work, and so is not taken
    /// to show that the slots ran out.
    pub fn record_first_token(&mut self, request: SentRequest, is_shared: bool, now: Instant) {
        self.shared_queue.record_first_token(now - request.sent_at);
        let evidence =
            QueueEvidence { last_end: (!is_shared).then_some(self.last_end_at), no_queue: self.no_queue(now) };
        match self.window.record_first_token(request.serial, self.in_flight, evidence, now) {
            Some(FirstTokenTiming::OnTime) if self.ceiling.is_rising() => {
                self.ceiling.record_running(request.concurrency_at_send);
            }
            // Some of those in flight when it was sent may have ended in the same step as the one whose slot it took.
            Some(FirstTokenTiming::OnTime) => {
                self.ceiling.record_running(request.concurrency_at_send.min(self.in_flight - self.window.pending()));
            }
            Some(FirstTokenTiming::Late { running }) => self.ceiling.record_running(running),
            Some(FirstTokenTiming::WaitedForSlot { slots }) => {
                // Streams that run in silence hold slots too, which only the gauges show.
                let running = self.fresh_gauges(now).map_or(0, |(gauges, _)| gauges.running.min(self.in_flight));
                self.ceiling.record_full(slots.max(running), 0, now);
            }
            None => {}
        }
    }

    pub fn record_end(&mut self, request: SentRequest, signal: LimitSignal, now: Instant) {
        self.in_flight -= 1;
        self.window.remove(request.serial);
        if !request.is_timed {
            return;
        }
        let seconds = (now - request.sent_at).as_secs_f64();
        match signal {
            // Lower the limit by half at most, so that one stray refusal under a light load cannot collapse it.
            LimitSignal::Busy if self.in_flight > 0 => {
                self.ceiling.record_full(
                    self.in_flight.max(self.ceiling.value() / 2).min(self.ceiling.value()),
                    0,
                    now,
                );
            }
            LimitSignal::Busy | LimitSignal::Failed => {}
            LimitSignal::Complete(_) | LimitSignal::Interrupted => {
                self.slot_seconds.add(seconds, now);
                self.last_end_at = now;
                self.ceiling.record_end();
            }
        }
        if let LimitSignal::Complete(spent) = signal
            && !request.is_stream
            && self.fresh_gauges(now).is_none()
        {
            match self.curve.add(request.concurrency_at_send, spent, seconds) {
                Some(CurveShape::Rising) => self.ceiling.record_running(request.concurrency_at_send),
                Some(CurveShape::FlatFrom(knee)) => {
                    let knee = knee.max(self.ceiling.value() / 2);
                    self.ceiling.record_full(knee, knee / 6 + 1, now);
                }
                None => {}
            }
        }
    }

    /// Moves the ceiling by the engine's own counts of running and waiting requests.
    pub fn record_gauges(&mut self, gauges: EngineGauges, in_flight_at_scrape: u32, now: Instant) {
        let previous = self.last_gauges.replace((gauges, now));
        let ours = self.in_flight.min(in_flight_at_scrape);
        // Waiting streams are left to the window, where their first tokens will show why they waited.
        let tolerated = 1 + gauges.running / 16 + self.window.pending();
        let has_no_queue = gauges.waiting == 0 && gauges.kv_use < FULL_KV_USAGE;
        // Gauges that leave out most of this gateway's requests are stale, or are another engine's.
        let is_credible = 2 * u64::from(gauges.running) >= u64::from(ours);
        self.no_queue_since = (has_no_queue && is_credible).then(|| self.no_queue_since.unwrap_or(now));
        if has_no_queue {
            self.ceiling.record_running(ours.min(gauges.running));
            self.window.record_no_queue(ours.min(gauges.running), now);
        } else if gauges.waiting > tolerated && ours > self.window.pending() {
            // Other gateways may share the engine, so count only this gateway's share of what is running.
            let total = gauges.running.saturating_add(gauges.waiting).max(ours);
            let running = u64::from(ours) * u64::from(total - gauges.waiting) / u64::from(total);
            let running = u32::try_from(running).unwrap_or(ours);
            // Requests also wait to be prefilled. The slots have run out only if one has ended and no more are running.
            let is_stuck = previous.is_some_and(|(previous, at)| {
                previous.waiting > 0 && at < self.last_end_at && gauges.running <= previous.running
            });
            if is_stuck || self.ceiling.is_near_known_capacity(running) {
                self.ceiling.record_full(running, 1 + running / 16, now);
            } else {
                self.ceiling.hold_at(running, 1 + running / 16);
            }
        }
    }

    /// Sets the number of requests that the engine says it runs at once, which overrides the learned ceiling.
    pub fn set_reported_slots(&mut self, slots: Option<u32>) {
        self.ceiling.reported_slots = slots;
    }

    /// Call periodically while requests are waiting. If the engine gives no evidence either way, this eventually raises
    /// the bound that is holding them back.
    pub fn probe(&mut self, now: Instant) {
        if self.in_flight >= self.ceiling.value() {
            self.ceiling.probe(now);
        } else if self.is_held_by_ramp() {
            let is_queueing =
                self.fresh_gauges(now).is_some_and(|(gauges, _)| gauges.waiting > 1 + gauges.running / 16);
            self.ramp.probe(self.ceiling.proven(), is_queueing, now);
        } else {
            self.window.probe(self.no_queue(now).is_some(), now);
        }
    }
}
