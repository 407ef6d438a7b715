//! The waterfall chart of one slow or failed request. It holds no prompt, answer or key.

use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use super::sample::cause;
use crate::{
    planner::bottleneck::LatencyCause,
    stats::{millis, printable},
    telemetry::finished::Finished,
};

const MAX_BARS: usize = 24;

#[derive(Serialize)]
pub struct Waterfall {
    #[serde(skip)]
    pub at: Instant,
    #[serde(skip)]
    pub total: Duration,
    total_ms: f64,
    trace_id: String,
    /// Whether its spans were sent to the collector.
    traced: bool,
    pool: String,
    tenant: String,
    model: Option<String>,
    backend: Option<String>,
    outcome: &'static str,
    error: Option<String>,
    bars: Vec<WaterfallBar>,
}

/// One phase of the request.
#[derive(Serialize)]
struct WaterfallBar {
    span: &'static str,
    cause: LatencyCause,
    start_ms: f64,
    ms: f64,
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
        Self {
            at: finished.at,
            total: finished.total(),
            total_ms: millis(finished.total()),
            trace_id: record.trace.id.to_string(),
            traced: record.trace.sampled == Some(true),
            pool: finished.pool_label().to_owned(),
            tenant: finished.tenant_label().to_owned(),
            model: record.request.as_ref().and_then(|request| request.model.as_deref().map(str::to_owned)),
            backend: record.dispatches().next_back().map(|dispatch| dispatch.backend.url.clone()),
            outcome: finished.outcome(),
            error: finished.failure().map(|failure| printable(&failure.message)),
            bars,
        }
    }
}
