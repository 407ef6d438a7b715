//! What is kept of one request. None of it is a prompt, an answer or a key.

use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use crate::{
    call::timeline::{Kind, Phase, Record},
    planner::bottleneck::LatencyCause,
    stats::{millis, printable},
    telemetry::finished::Finished,
};

/// What a live request's time is put down to.
pub const CAUSES: [LatencyCause; 9] = [
    LatencyCause::Gateway,
    LatencyCause::Cache,
    LatencyCause::ColdStart,
    LatencyCause::Queue,
    LatencyCause::Retries,
    LatencyCause::Network,
    LatencyCause::Prefill,
    LatencyCause::Decode,
    LatencyCause::Generate,
];
const MOST_BARS: usize = 24;

/// Times are in milliseconds.
#[derive(Clone)]
pub struct Sample {
    /// To the first token, for each token, and in all, as targets are listed.
    pub times: [Option<f32>; 3],
    /// By [`CAUSES`].
    pub phases: [f32; CAUSES.len()],
    /// In and out, if an engine made it.
    pub tokens: Option<[f32; 2]>,
}

impl Sample {
    pub fn of(finished: &Finished<'_>) -> Self {
        let (Finished { record, progress, .. }, mut phases) = (finished, [0.0; CAUSES.len()]);
        let ms = |time: Duration| 1e3 * time.as_secs_f32();
        record.phases(progress, finished.at, |phase| {
            if let Some(at) = CAUSES.iter().position(|known| Some(*known) == cause(record, phase)) {
                phases[at] += ms(phase.end - phase.start);
            }
        });
        let tokens = [progress.summary.usage.input, progress.output_tokens()].map(|count| count.unwrap_or(0) as f32);
        Self {
            times: finished.times().map(|time| time.map(ms)),
            phases,
            tokens: record.grants().next().map(|_| tokens),
        }
    }

    pub fn time_in(&self, cause: LatencyCause) -> f64 {
        CAUSES.iter().position(|known| *known == cause).map_or(0.0, |at| self.phases[at].into())
    }

    pub fn total(&self) -> f64 {
        self.times[2].map_or(0.0, f64::from)
    }

    pub fn is_cold(&self) -> bool {
        self.time_in(LatencyCause::ColdStart) > 0.0
    }
}

/// Time that a first attempt which went well would not have taken is put down to retries.
fn cause(record: &Record, Phase { kind, attempt, .. }: Phase) -> Option<LatencyCause> {
    let is_fruitless = attempt + 1 < record.attempts.len() && record.attempts[attempt].first_token.is_none();
    let is_resumed = record.attempts.iter().take(attempt).any(|before| before.first_token.is_some());
    Some(match kind {
        Kind::Attempt => return None,
        Kind::Receive | Kind::Admit => LatencyCause::Gateway,
        Kind::Cache => LatencyCause::Cache,
        Kind::Queue if record.attempts[attempt].is_cold => LatencyCause::ColdStart,
        Kind::Queue if attempt == 0 => LatencyCause::Queue,
        Kind::Decode => LatencyCause::Decode,
        _ if is_fruitless || is_resumed => LatencyCause::Retries,
        Kind::Backoff => LatencyCause::Retries,
        Kind::Queue | Kind::EngineQueue => LatencyCause::Queue,
        Kind::Connect => LatencyCause::Network,
        Kind::Prefill => LatencyCause::Prefill,
        Kind::Generate => LatencyCause::Generate,
    })
}

#[derive(Serialize)]
pub struct Waterfall {
    #[serde(skip)]
    pub at: Instant,
    #[serde(skip)]
    pub total: Duration,
    total_ms: f64,
    trace_id: String,
    /// Its spans were sent to the collector.
    traced: bool,
    pool: String,
    tenant: String,
    model: Option<String>,
    backend: Option<String>,
    outcome: &'static str,
    error: Option<String>,
    bars: Vec<Bar>,
}

#[derive(Serialize)]
struct Bar {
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
            bars.extend(cause(record, phase).filter(|_| bars.len() < MOST_BARS).map(|cause| Bar {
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
            pool: record.asked.as_ref().map(|asked| asked.pool.to_string()).unwrap_or_default(),
            tenant: record.tenant.as_ref().map(|name| name.listed.to_string()).unwrap_or_default(),
            model: record.asked.as_ref().and_then(|asked| asked.model.as_deref().map(str::to_owned)),
            backend: record.grants().next_back().map(|grant| grant.backend.url.clone()),
            outcome: finished.outcome(),
            error: finished.failure().map(|failure| printable(&failure.message)),
            bars,
        }
    }
}
