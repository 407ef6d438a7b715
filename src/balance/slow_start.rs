//! Slow start (`warmup.ramp`): a backend that has just come up gets a share of its weight that rises linearly, while
//! its cache is still cold.

use std::time::Duration;

use tokio::time::Instant;

/// The share of its weight with which a backend begins.
const INITIAL_FACTOR: f64 = 0.1;

/// One backend's progress through slow start.
#[derive(Debug, Default)]
pub struct SlowStart {
    started_at: Option<Instant>,
    skips_next: bool,
}

impl SlowStart {
    /// Lets the backend take its full weight at once, the next time that it comes up. This is for those that a pool
    /// begins with, since they have no warm peers to leave the traffic to.
    pub fn skip_next(&mut self) {
        self.skips_next = true;
    }

    /// Call when the backend comes up.
    pub fn start(&mut self, now: Instant) {
        self.started_at = (!std::mem::take(&mut self.skips_next)).then_some(now);
    }

    /// The share of its weight that the backend has reached, which is 1 once `duration` has passed.
    pub fn factor(&self, duration: Duration, now: Instant) -> f64 {
        let Some(age) = self.started_at.map(|at| now - at).filter(|age| *age < duration) else { return 1.0 };
        INITIAL_FACTOR + (1.0 - INITIAL_FACTOR) * age.div_duration_f64(duration)
    }
}
