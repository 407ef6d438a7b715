//! Diagnoses the bottleneck from recent requests. `docs/reference/page.md` lists the rules.

use serde::Serialize;

use super::{CAUSES, RequestSample, TrafficSummary, WeightedSample, weighted_sum};
use crate::{call::error::Code, planner::bottleneck::LatencyCause, policy::Slo};

/// Up to this fraction of requests may miss a target, or be refused, before that counts as a problem.
const TOLERATED_FRACTION: f64 = 0.05;

#[derive(Serialize)]
pub struct BottleneckDiagnosis {
    cause: LatencyCause,
    verdict: &'static str,
    evidence: String,
    advice: &'static str,
    /// Whether a target is being missed, or requests are being refused.
    hurts: bool,
}

impl BottleneckDiagnosis {
    /// If a target is missed, this considers only the requests that miss it, and only the phases that it covers.
    pub(super) fn of(samples: &[WeightedSample<'_>], summary: &TrafficSummary, slo: Slo) -> Option<Self> {
        let diagnosis = |cause: LatencyCause, evidence, hurts| Self {
            cause,
            verdict: cause.verdict(),
            evidence,
            advice: cause.advice(),
            hurts,
        };
        let never_served = summary.failed_cold_starts as f64 / summary.requests.max(1) as f64;
        if never_served > TOLERATED_FRACTION {
            return Some(diagnosis(
                LatencyCause::ColdStart,
                format!("{:.0}% of requests fail while waiting for an engine to start.", 100.0 * never_served),
                true,
            ));
        }
        let refused = overload_refusals(summary.failures.iter().map(|(code, count)| (*code, *count)))
            / summary.requests.max(1) as f64;
        if refused > TOLERATED_FRACTION {
            let is_mostly_held = 2.0 * summary.held_refusals as f64 > refused * summary.requests as f64;
            let (cause, what) =
                if is_mostly_held { (LatencyCause::KvMemory, "KV memory") } else { (LatencyCause::Queue, "the pool") };
            return Some(diagnosis(
                cause,
                format!("{:.0}% of requests are refused because {what} is full.", 100.0 * refused),
                true,
            ));
        }
        let missed = slo.targets().into_iter().enumerate().find_map(|(at, (name, target))| {
            let timed: Vec<_> = samples.iter().copied().filter(|(sample, _)| sample.latencies[at].is_some()).collect();
            let late: Vec<_> = timed
                .iter()
                .copied()
                .filter(|(sample, _)| target.is_some() && sample.latencies[at].map(f64::from) > target)
                .collect();
            let share = weighted_sum(&late, |_| 1.0) / weighted_sum(&timed, |_| 1.0);
            (share > TOLERATED_FRACTION).then_some((name, share, late))
        });
        let Some((target, share, late)) = missed else {
            let (cause, part) = largest_cause(samples, |_| true)?;
            return Some(diagnosis(
                cause,
                format!("{} takes {part:.0}% of all requests' time.", describe(cause)),
                false,
            ));
        };
        let (what, (cause, part)) = match target {
            "ttft" => ("the first token", largest_cause(&late, |cause| cause != LatencyCause::Decode)?),
            "itl" => (
                "time per token",
                largest_cause(&late, |cause| matches!(cause, LatencyCause::Decode | LatencyCause::Retries))?,
            ),
            _ => ("total time", largest_cause(&late, |_| true)?),
        };
        let evidence = format!(
            "{:.0}% of requests miss the target for {what}. {} takes {part:.0}% of that time.",
            100.0 * share,
            describe(cause)
        );
        Some(diagnosis(cause, evidence, true))
    }
}

/// Counts the requests that were refused because the pool was full.
pub fn overload_refusals(failures: impl Iterator<Item = (&'static str, u64)>) -> f64 {
    let codes = [Code::Overloaded, Code::QueueTimeout].map(Code::name);
    failures.filter(|(code, _)| codes.contains(code)).fold(0.0, |total, (_, count)| total + count as f64)
}

/// Among the causes for which `counts` is true: the one that takes the most time, and its percentage of their total.
fn largest_cause(samples: &[WeightedSample<'_>], counts: impl Fn(LatencyCause) -> bool) -> Option<(LatencyCause, f64)> {
    let time = |cause| (cause, weighted_sum(samples, |sample: &RequestSample| sample.time_in(cause)));
    let times: Vec<_> = CAUSES.into_iter().filter(|cause| counts(*cause)).map(time).collect();
    let (cause, longest) = times.iter().copied().filter(|(_, time)| *time > 0.0).max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some((cause, 100.0 * longest / times.iter().map(|(_, time)| time).sum::<f64>()))
}

fn describe(cause: LatencyCause) -> &'static str {
    match cause {
        LatencyCause::Gateway => "Receiving and admitting",
        LatencyCause::Cache => "Waiting on the caches",
        LatencyCause::ColdStart => "Waiting for an engine to start",
        LatencyCause::Queue => "Waiting for a slot",
        LatencyCause::KvMemory => "Waiting for room in KV memory",
        LatencyCause::Retries => "Recovering from failed attempts",
        LatencyCause::Network => "Connecting",
        LatencyCause::Prefill => "Reading the prompt",
        LatencyCause::Decode => "Writing the answer",
        _ => "The engine's work",
    }
}
