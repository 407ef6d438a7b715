//! Bounds the first burst at an engine whose capacity is not known yet: `in flight ≤ max(8, 2 × proven to run)`.
//!
//! The ceiling rises faster than that, to find a large engine's capacity soon. At a small engine the excess would wait
//! inside it, beyond the reach of the fair queue and of `slo.ttft`. The bound applies only while the ceiling is rising, and
//! ends for good if it holds requests back and no evidence comes.

use std::time::Duration;

use tokio::time::Instant;

const INITIAL_BOUND: u32 = 8;
/// Long enough for one scrape of the engine's metrics.
const NO_EVIDENCE_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub struct InitialRamp {
    has_ended: bool,
    /// The bound that has been holding requests back with no sign of a queue in the engine, and since when.
    blocked: Option<(u32, Instant)>,
}

impl InitialRamp {
    pub fn bound(&self, proven: u32) -> u32 {
        if self.has_ended { u32::MAX } else { INITIAL_BOUND.max(2 * proven) }
    }

    /// Call periodically while the bound holds requests back. `is_queueing` says whether the engine shows a queue.
    pub fn probe(&mut self, proven: u32, is_queueing: bool, now: Instant) {
        let bound = self.bound(proven);
        self.blocked.take_if(|(blocked_at, _)| is_queueing || *blocked_at != bound);
        let (_, since) = *self.blocked.get_or_insert((bound, now));
        self.has_ended |= now - since >= NO_EVIDENCE_TIMEOUT;
    }
}
