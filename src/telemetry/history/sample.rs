//! The latencies and token counts of one sampled request, with its time attributed to causes.

use std::time::Duration;

use crate::{
    call::timeline::{Phase, PhaseKind, RequestRecord},
    planner::bottleneck::LatencyCause,
    telemetry::finished::Finished,
};

/// The causes to which a request's time is attributed.
pub const CAUSES: [LatencyCause; 10] = [
    LatencyCause::Gateway,
    LatencyCause::Cache,
    LatencyCause::ColdStart,
    LatencyCause::Queue,
    LatencyCause::KvMemory,
    LatencyCause::Retries,
    LatencyCause::Network,
    LatencyCause::Prefill,
    LatencyCause::Decode,
    LatencyCause::Generate,
];

/// One sampled request. Times are in milliseconds.
#[derive(Clone)]
pub struct RequestSample {
    /// Time to first token, time per token and total time, as in [`Finished::latencies`]. A request without a complete
    /// answer has only the waits that missed a target: a shorter one would make the percentiles look better than they are.
    pub latencies: [Option<f32>; 3],
    pub slo_misses: [bool; 3],
    /// Its caller left before any of the answer, or has yet to get any.
    pub is_unanswered: bool,
    /// The time attributed to each of [`CAUSES`].
    pub phases: [f32; CAUSES.len()],
    /// Input and output tokens. `None` unless an engine generated a complete answer.
    pub tokens: Option<[f32; 2]>,
}

impl RequestSample {
    pub fn of(finished: &Finished<'_>) -> Self {
        let (Finished { record, progress, .. }, mut phases) = (finished, [0.0; CAUSES.len()]);
        let ms = |time: Duration| 1e3 * time.as_secs_f32();
        record.phases(progress, finished.at, |phase| {
            if let Some(at) = CAUSES.iter().position(|known| Some(*known) == cause(record, phase)) {
                phases[at] += ms(phase.end - phase.start);
            }
        });
        let tokens = [progress.summary.usage.input, progress.output_tokens()].map(|count| count.unwrap_or(0) as f32);
        let (waits, slo_misses) = (finished.waits(), finished.slo_misses());
        Self {
            latencies: std::array::from_fn(|at| waits[at].filter(|_| finished.has_latency() || slo_misses[at]).map(ms)),
            slo_misses,
            is_unanswered: finished.is_abandoned(),
            phases,
            tokens: (finished.has_latency() && record.dispatches().next().is_some()).then_some(tokens),
        }
    }

    pub fn time_in(&self, cause: LatencyCause) -> f64 {
        CAUSES.iter().position(|known| *known == cause).map_or(0.0, |at| self.phases[at].into())
    }

    pub fn total(&self) -> f64 {
        self.phases.iter().copied().map(f64::from).sum()
    }

    pub fn is_cold(&self) -> bool {
        self.time_in(LatencyCause::ColdStart) > 0.0
    }
}

/// Attributes a phase to a cause. Any time that a successful first attempt would not have taken counts as retries.
/// `None` for an `attempt` phase, which only contains others.
pub fn cause(record: &RequestRecord, Phase { kind, attempt, .. }: Phase) -> Option<LatencyCause> {
    let failed_before_token = attempt + 1 < record.attempts.len() && record.attempts[attempt].first_token.is_none();
    let is_resumed = record.attempts.iter().take(attempt).any(|before| before.first_token.is_some());
    Some(match kind {
        PhaseKind::Attempt => return None,
        PhaseKind::Receive | PhaseKind::Admit => LatencyCause::Gateway,
        PhaseKind::Cache => LatencyCause::Cache,
        PhaseKind::Queue if record.attempts[attempt].is_cold => LatencyCause::ColdStart,
        PhaseKind::Queue if record.attempts[attempt].was_held => LatencyCause::KvMemory,
        PhaseKind::Queue if attempt == 0 => LatencyCause::Queue,
        PhaseKind::Decode => LatencyCause::Decode,
        _ if failed_before_token || is_resumed => LatencyCause::Retries,
        PhaseKind::Backoff => LatencyCause::Retries,
        PhaseKind::Queue | PhaseKind::EngineQueue | PhaseKind::PrefillQueue => LatencyCause::Queue,
        PhaseKind::Connect => LatencyCause::Network,
        PhaseKind::Prefill | PhaseKind::RemotePrefill => LatencyCause::Prefill,
        PhaseKind::Generate => LatencyCause::Generate,
    })
}
