//! Bounds the queue inside an engine that has other callers, so that a request which is sent there can meet `slo.ttft`.
//!
//! Each gateway's own limit is at least one request, so enough gateways overfill any engine. Here they all steer by the
//! one thing that they share, the engine's count of waiting requests. Each reading grants credit for the room below a
//! target length, and each request that is sent spends some. Gateways read at different moments, so each sees what the
//! others have just sent.
//!
//! ```text
//! target = max(1, running ÷ service time × share × slo.ttft)
//! ```
//!
//! Callers that do not yield would shut a gateway out for ever. So while the queue stays at its target or above, the
//! share rises, until this gateway's requests begin to be late.

use std::time::Duration;

use tokio::time::Instant;

use crate::{balance::report::ScrapePlan, call::backend::EngineGauges, stats::Ewma};

/// The share of `slo.ttft` that a request is meant to wait inside the engine, and the most that it can rise to. It is
/// low because gateways that act on the same reading overshoot it together.
const TARGET_SHARE: f64 = 0.4;
const MAX_SHARE: f64 = 1.0;
/// The share rises after the queue has been seen at its target or above for this long. Gateways that all yield let it dip
/// only briefly, so a shorter time would mistake them for callers that do not.
const SHUT_OUT_TIMEOUT: Duration = Duration::from_secs(10);
/// It falls again once this many first tokens in a row have missed `slo.ttft`.
const MAX_LATE_TOKENS: u32 = 3;
/// The share stays raised for this long after the queue was last seen to shut this gateway out.
const RAISED_TTL: Duration = Duration::from_secs(30);
/// The queue is *standing* once this share of recent readings have shown one, for this multiple of `slo.ttft`.
const STANDING_THRESHOLD: f64 = 0.75;
const STANDING_FACTOR: u32 = 2;
/// Credit, or the lack of it, is forgotten after this long without a reading.
const READING_TTL: Duration = Duration::from_secs(3);

/// One reading of the gauges, with what is needed to turn it into a wait.
#[derive(Debug, Clone, Copy)]
pub struct QueueReading {
    pub gauges: EngineGauges,
    /// How many of the engine's requests are other callers'.
    pub others: f64,
    /// How long a request keeps its slot. `None` until one of this gateway's has ended.
    pub service_seconds: Option<f64>,
    pub ttft_target: Duration,
}

#[derive(Debug, Default)]
pub struct SharedQueue {
    /// The last reading, if it bounds what may be sent.
    bound: Option<SendCredit>,
    /// The share of readings in which requests waited while the engine had other callers.
    queued_readings: Ewma,
    /// How many were running when requests last waited.
    slots: u32,
    /// Since when every reading has shown the queue at its usual target or above.
    full_since: Option<Instant>,
    raised_until: Option<Instant>,
    late_tokens: u32,
}

#[derive(Debug, Clone, Copy)]
struct SendCredit {
    requests: f64,
    read_at: Instant,
    /// The first of the readings in a row that have bounded what may be sent.
    since: Instant,
    ttft_target: Duration,
}

impl SharedQueue {
    pub fn has_room(&self, now: Instant) -> bool {
        self.credit(now).is_none_or(|credit| credit.requests > 0.0)
    }

    /// Whether sending depends on the next reading.
    pub fn is_bounding(&self, now: Instant) -> bool {
        self.credit(now).is_some()
    }

    /// Whether the engine's callers together overload it: its queue hardly ever empties.
    pub fn is_standing(&self, now: Instant) -> bool {
        self.is_mostly_queued()
            && self.credit(now).is_some_and(|credit| now - credit.since >= STANDING_FACTOR * credit.ttft_target)
    }

    pub fn record_reading(&mut self, reading: QueueReading, now: Instant) {
        let QueueReading { gauges, others, service_seconds, ttft_target } = reading;
        let (running, waiting) = (f64::from(gauges.running), f64::from(gauges.waiting));
        let is_queued = others >= 1.0 && gauges.waiting > 0;
        self.queued_readings.add(f64::from(u8::from(is_queued)), now);
        if is_queued {
            self.slots = gauges.running;
        }
        if !is_queued && !self.is_mostly_queued() || others < 1.0 {
            (self.bound, self.full_since) = (None, None);
            return;
        }

        // A shorter queue would run dry between two readings.
        let seconds = |share: f64| (share * ttft_target.as_secs_f64()).max(ScrapePlan::MIN_INTERVAL.as_secs_f64());
        let per_second = service_seconds.map_or(0.0, |service| running / service.max(f64::EPSILON));
        let target = |share| (per_second * seconds(share)).round().max(1.0);
        self.full_since = (waiting >= target(TARGET_SHARE)).then(|| self.full_since.unwrap_or(now));
        if self.full_since.is_some_and(|since| now - since >= SHUT_OUT_TIMEOUT) {
            self.raised_until = Some(now + RAISED_TTL);
        }
        let is_raised = self.raised_until.is_some_and(|until| now < until);
        let room = target(if is_raised { MAX_SHARE } else { TARGET_SHARE }) - waiting
            + f64::from(self.slots.saturating_sub(gauges.running));
        // Under overload every gateway spends its credit, so each takes only about twice its share of the room.
        let total = (running + waiting).max(others + 1.0);
        let share = if self.is_mostly_queued() { (2.0 * (total - others + 1.0) / total).min(1.0) } else { 1.0 };
        let since = self.credit(now).map_or(now, |credit| credit.since);
        self.bound = Some(SendCredit { requests: room * share, read_at: now, since, ttft_target });
    }

    pub fn record_send(&mut self) {
        self.bound.iter_mut().for_each(|credit| credit.requests -= 1.0);
    }

    pub fn record_first_token(&mut self, ttft: Duration) {
        let is_late = self.bound.is_some_and(|credit| ttft > credit.ttft_target);
        self.late_tokens = if is_late { self.late_tokens.saturating_add(1) } else { 0 };
        if self.late_tokens >= MAX_LATE_TOKENS {
            (self.full_since, self.raised_until) = (None, None);
        }
    }

    fn is_mostly_queued(&self) -> bool {
        self.queued_readings.get().is_some_and(|share| share >= STANDING_THRESHOLD)
    }

    fn credit(&self, now: Instant) -> Option<SendCredit> {
        self.bound.filter(|credit| now - credit.read_at <= READING_TTL)
    }
}
