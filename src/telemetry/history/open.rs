//! A request whose caller is still waiting, as a report sees it.

use std::time::Duration;

use super::{sample::RequestSample, waterfall::Waterfall};
use crate::telemetry::finished::Finished;

/// A request that makes no progress for this long, in the middle of an answer or past a target, has stalled.
const STALL_TIME: Duration = Duration::from_secs(5);
/// The same before a first token that is not yet late, when the engine may be reading a long prompt.
const PREFILL_STALL_TIME: Duration = Duration::from_secs(10);

pub struct PendingRequest {
    pub sample: RequestSample,
    pub waterfall: Waterfall,
    /// It is held until an engine starts.
    pub is_cold: bool,
    /// For how long it has made no progress, if that is long enough to call it stalled.
    pub stalled_for: Option<Duration>,
}

impl PendingRequest {
    /// `request` is from [`Finished::so_far`].
    pub fn of(request: &Finished<'_>) -> Self {
        let (sample, attempt) = (RequestSample::of(request), request.record.attempts.last());
        let is_due = request.progress.tokens.is_some() || sample.slo_misses.contains(&true);
        let limit = if is_due { STALL_TIME } else { PREFILL_STALL_TIME };
        let silence = request.silence().filter(|_| attempt.is_some_and(|attempt| attempt.failure.is_none()));
        Self {
            sample,
            waterfall: Waterfall::in_flight(request),
            is_cold: attempt.is_some_and(|attempt| attempt.is_cold && attempt.dispatch.is_none()),
            stalled_for: silence.filter(|time| *time >= limit),
        }
    }

    /// Whether it has missed a target, or is stalled.
    pub fn is_in_trouble(&self) -> bool {
        self.stalled_for.is_some() || self.sample.slo_misses.contains(&true)
    }
}
