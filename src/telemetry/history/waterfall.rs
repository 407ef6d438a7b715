//! The waterfall chart of one request that the page lists. It holds no prompt, answer or key.

use serde::Serialize;
use tokio::time::Instant;

use super::{
    counts::{has_stalled, is_server_failure},
    sample::cause,
};
use crate::{
    call::timeline::{AttemptRecord, FailureRecord},
    planner::bottleneck::LatencyCause,
    stats::{millis, printable},
    telemetry::finished::Finished,
};

const MAX_BARS: usize = 24;
const MAX_FAILED_ATTEMPTS: usize = 4;

#[derive(Clone, Serialize)]
pub struct Waterfall {
    #[serde(skip)]
    pub at: Instant,
    pub total_ms: f64,
    pub ttft_ms: Option<f64>,
    /// The names of the targets that it missed.
    missed: Vec<&'static str>,
    trace_id: String,
    /// Whether its spans were sent to the collector.
    traced: bool,
    pub pool: String,
    pub tenant: String,
    model: Option<String>,
    /// That of its last attempt.
    pub backend: Option<String>,
    pub outcome: &'static str,
    pub error: Option<String>,
    #[serde(skip)]
    pub is_server_failure: bool,
    #[serde(skip)]
    pub has_stalled: bool,
    failed_attempts: Vec<AttemptFailure>,
    bars: Vec<WaterfallBar>,
}

/// One phase of the request.
#[derive(Clone, Serialize)]
struct WaterfallBar {
    span: &'static str,
    cause: LatencyCause,
    start_ms: f64,
    ms: f64,
}

#[derive(Clone, Serialize)]
struct AttemptFailure {
    /// `None` if it was refused before it got one.
    backend: Option<String>,
    code: &'static str,
    error: String,
    /// The purpose of the next attempt, if there was one.
    followed_by: Option<&'static str>,
}

impl Waterfall {
    pub fn of(finished: &Finished<'_>) -> Self {
        let (record, mut bars) = (&finished.record, Vec::new());
        record.phases(&finished.progress, finished.at, |phase| {
            let (start_ms, ms) = (millis(phase.start - record.started), millis(phase.end - phase.start));
            bars.extend(cause(record, phase).filter(|_| bars.len() < MAX_BARS).map(|cause| WaterfallBar {
                span: phase.kind.name(),
                cause,
                start_ms,
                ms,
            }));
        });
        let failed_attempts = record.attempts.iter().enumerate().flat_map(|(at, attempt)| {
            let failed_legs = attempt.prefill_legs().iter().filter_map(|leg| AttemptFailure::of(leg, None));
            failed_legs.chain(AttemptFailure::of(attempt, record.attempts.get(at + 1)))
        });
        let missed = finished.slo_results().into_iter().zip(finished.slo_misses());
        Self {
            at: finished.at,
            total_ms: millis(finished.total()),
            ttft_ms: finished.time_to_first_token().map(millis),
            missed: missed.filter_map(|((target, _), is_missed)| is_missed.then_some(target)).collect(),
            trace_id: record.trace.id.to_string(),
            traced: record.trace.sampled == Some(true),
            pool: finished.pool_label().to_owned(),
            tenant: finished.tenant_label().to_owned(),
            model: record.request.as_ref().and_then(|request| request.model.as_deref().map(printable)),
            backend: record.dispatches().next_back().map(|dispatch| dispatch.backend.url.clone()),
            outcome: finished.outcome(),
            error: finished.failure().map(|failure| printable(&failure.message)),
            is_server_failure: is_server_failure(finished),
            has_stalled: has_stalled(finished),
            failed_attempts: failed_attempts.take(MAX_FAILED_ATTEMPTS).collect(),
            bars,
        }
    }

    /// `request` is from [`Finished::so_far`]. Its spans are not sent until it ends.
    pub fn in_flight(request: &Finished<'_>) -> Self {
        Self { outcome: "in_flight", traced: false, ..Self::of(request) }
    }
}

impl AttemptFailure {
    fn of(attempt: &AttemptRecord, next: Option<&AttemptRecord>) -> Option<Self> {
        let FailureRecord { code, message, .. } = attempt.failure.as_ref()?;
        Some(Self {
            backend: attempt.dispatch.as_ref().map(|dispatch| dispatch.backend.url.clone()),
            code: code.name(),
            error: printable(message),
            followed_by: next.map(|next| next.purpose.name()),
        })
    }
}
