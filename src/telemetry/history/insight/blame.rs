//! Names the bottleneck.

use serde::Serialize;

use super::{CAUSES, Sample, Summary, Weighted, sum};
use crate::{call::error::Code, planner::bottleneck::LatencyCause, policy::Slo};

/// A target is met, and a pool has room, while no more than this share of requests say otherwise.
const TOLERATED: f64 = 0.05;

#[derive(Serialize)]
pub struct Bottleneck {
    cause: LatencyCause,
    verdict: &'static str,
    evidence: String,
    advice: &'static str,
    /// A target is being missed, or requests refused.
    hurts: bool,
}

impl Bottleneck {
    /// Where a target is missed, only the requests that miss it are looked at, and only the time that it covers.
    pub(super) fn of(samples: &[Weighted<'_>], summary: &Summary, slo: Slo) -> Option<Self> {
        let found = |cause: LatencyCause, evidence, hurts| Self {
            cause,
            verdict: cause.verdict(),
            evidence,
            advice: cause.advice(),
            hurts,
        };
        let in_vain = summary.cold_in_vain as f64 / summary.requests.max(1) as f64;
        if in_vain > TOLERATED {
            return Some(found(
                LatencyCause::ColdStart,
                format!("{:.0}% of requests wait in vain for an engine to start.", 100.0 * in_vain),
                true,
            ));
        }
        let refused =
            turned_away(summary.failures.iter().map(|(code, count)| (*code, *count))) / summary.requests.max(1) as f64;
        if refused > TOLERATED {
            return Some(found(
                LatencyCause::Queue,
                format!("{:.0}% of requests are refused for want of room.", 100.0 * refused),
                true,
            ));
        }
        let missed = slo.targets().into_iter().enumerate().find_map(|(at, (name, target))| {
            let timed: Vec<_> = samples.iter().copied().filter(|(sample, _)| sample.times[at].is_some()).collect();
            let late: Vec<_> = timed
                .iter()
                .copied()
                .filter(|(sample, _)| target.is_some() && sample.times[at].map(f64::from) > target)
                .collect();
            let share = sum(&late, |_| 1.0) / sum(&timed, |_| 1.0);
            (share > TOLERATED).then_some((name, share, late))
        });
        let Some((target, share, late)) = missed else {
            let (cause, part) = largest(samples, |_| true)?;
            return Some(found(cause, format!("{} takes {part:.0}% of all requests' time.", subject(cause)), false));
        };
        let (what, (cause, part)) = match target {
            "ttft" => ("the first token", largest(&late, |cause| cause != LatencyCause::Decode)?),
            "itl" => (
                "time per token",
                largest(&late, |cause| matches!(cause, LatencyCause::Decode | LatencyCause::Retries))?,
            ),
            _ => ("total time", largest(&late, |_| true)?),
        };
        let evidence = format!(
            "{:.0}% of requests miss the target for {what}. {} takes {part:.0}% of that time.",
            100.0 * share,
            subject(cause)
        );
        Some(found(cause, evidence, true))
    }
}

/// The requests that were refused because the pool was full.
pub fn turned_away(failures: impl Iterator<Item = (&'static str, u64)>) -> f64 {
    let codes = [Code::Overloaded, Code::QueueTimeout].map(Code::name);
    failures.filter(|(code, _)| codes.contains(code)).fold(0.0, |sum, (_, count)| sum + count as f64)
}

/// With its percentage of the time in the causes that count.
fn largest(samples: &[Weighted<'_>], counts: impl Fn(LatencyCause) -> bool) -> Option<(LatencyCause, f64)> {
    let time = |cause| (cause, sum(samples, |sample: &Sample| sample.time_in(cause)));
    let times: Vec<_> = CAUSES.into_iter().filter(|cause| counts(*cause)).map(time).collect();
    let (cause, most) = times.iter().copied().filter(|(_, time)| *time > 0.0).max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some((cause, 100.0 * most / times.iter().map(|(_, time)| time).sum::<f64>()))
}

fn subject(cause: LatencyCause) -> &'static str {
    match cause {
        LatencyCause::Gateway => "Receiving and admitting",
        LatencyCause::Cache => "Waiting on the caches",
        LatencyCause::ColdStart => "Waiting for an engine to start",
        LatencyCause::Queue => "Waiting for a slot",
        LatencyCause::Retries => "Recovering from failed attempts",
        LatencyCause::Network => "Connecting",
        LatencyCause::Prefill => "Reading the prompt",
        LatencyCause::Decode => "Writing the answer",
        _ => "The engine's work",
    }
}
