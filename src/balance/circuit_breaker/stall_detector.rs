//! Notices an engine that hangs while its callers give up before any timeout has run out.
//!
//! One caller that leaves says nothing about a backend. But their waits add up: once the backend has shown no progress
//! for as long as one patient caller would have waited, each further caller that leaves counts as a failure.

use std::time::Duration;

use tokio::time::Instant;

use crate::call::backend::activity::BackendActivity;

/// A caller that leaves sooner has not given the engine time to answer.
const MIN_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct StallDetector(Option<Stall>);

/// A run of attempts that were abandoned with no progress since the first was sent.
#[derive(Debug)]
struct Stall {
    began: Instant,
    /// Waits that overlap are counted once.
    counted_until: Instant,
    /// The sum of `wait ÷ timeout`.
    timeouts_used: f64,
}

impl StallDetector {
    /// Records an attempt that was abandoned before its first token, and that would have failed after `timeout`. Returns
    /// whether it counts as a failure.
    pub fn record_abandoned(
        &mut self,
        sent_at: Instant,
        timeout: Duration,
        activity: &BackendActivity,
        now: Instant,
    ) -> bool {
        self.0.take_if(|stall| activity.has_progress_since(stall.began));
        if now - sent_at < MIN_WAIT || activity.has_progress_since(sent_at) {
            return false;
        }
        let stall = self.0.get_or_insert(Stall { began: sent_at, counted_until: sent_at, timeouts_used: 0.0 });
        stall.timeouts_used += (now - sent_at.max(stall.counted_until)).div_duration_f64(timeout);
        stall.counted_until = now;
        stall.timeouts_used >= 1.0
    }
}
