//! Diagnoses what limits the service, from recent and open requests. `docs/reference/page.md` lists the rules.

use std::collections::BTreeSet;

use serde::Serialize;

use super::traffic::{SloCounts, Traffic, WeightedSample, weighted_sum};
use crate::{
    planner::bottleneck::LatencyCause,
    stats::abridged,
    telemetry::history::{
        sample::{CAUSES, RequestSample},
        waterfall::Waterfall,
    },
};

/// Over a whole window, a problem counts if it affects more than this fraction of the requests.
const WINDOW_TOLERANCE: Tolerance = Tolerance { fraction: 0.05, requests: 0 };
/// The last few seconds have too few requests for a percentile, so a problem there counts only if it is plain.
const RECENT_TOLERANCE: Tolerance = Tolerance { fraction: 0.5, requests: 2 };

#[derive(Clone, Copy)]
struct Tolerance {
    fraction: f64,
    requests: u64,
}

impl Tolerance {
    /// The percentage that `affected` is of `all`, if it is more than is tolerated.
    fn exceeded_by(self, affected: u64, all: u64) -> Option<f64> {
        let fraction = affected as f64 / all.max(1) as f64;
        (fraction > self.fraction && affected > self.requests).then_some(100.0 * fraction)
    }
}

#[derive(Serialize)]
pub struct BottleneckDiagnosis {
    cause: &'static str,
    verdict: &'static str,
    evidence: String,
    advice: &'static str,
    /// Whether requests are missing a target, failing or being refused.
    hurts: bool,
}

impl BottleneckDiagnosis {
    pub(super) fn of(window: &Traffic<'_>, recent: &Traffic<'_>) -> Option<Self> {
        let just_begun = || {
            let found = Self::problem(recent, RECENT_TOLERANCE)?;
            Some(Self { evidence: format!("This has just begun. {}", found.evidence), ..found })
        };
        let no_problem = || {
            let (cause, part) = largest_cause(&window.samples, |_| true)?;
            let evidence = format!("{} takes {part:.0}% of all requests' time.", describe(cause));
            Some(Self { hurts: false, ..Self::bound_by(cause, evidence) })
        };
        Self::happening_now(window)
            .or_else(|| Self::problem(window, WINDOW_TOLERANCE))
            .or_else(just_begun)
            .or_else(no_problem)
    }

    pub(super) fn outage(evidence: String) -> Self {
        let advice = "Start or repair the engines. Requests are sent again as soon as one passes its health check.";
        Self { cause: "outage", verdict: "Outage", evidence, advice, hurts: true }
    }

    /// If requests are waiting for a cold start, says why no engine is up.
    pub(super) fn explain_cold_start(&mut self, reasons: &str) {
        if self.cause == LatencyCause::ColdStart.name() {
            self.evidence = format!("{} {reasons}", self.evidence);
        }
    }

    fn stalled(evidence: String) -> Self {
        let advice = "Read that engine's log, and restart it if it hangs. Lower timeouts.first_token and timeouts.idle to move requests off it sooner.";
        Self { cause: "stalled", verdict: "Stalled", evidence, advice, hurts: true }
    }

    fn bound_by(cause: LatencyCause, evidence: String) -> Self {
        Self { cause: cause.name(), verdict: cause.verdict(), evidence, advice: cause.advice(), hurts: true }
    }

    /// A problem that the open requests show, however few they are.
    fn happening_now(traffic: &Traffic<'_>) -> Option<Self> {
        let stalled: Vec<_> = traffic.open.iter().filter(|request| request.stalled_for.is_some()).collect();
        if let Some(longest) = stalled.iter().filter_map(|request| request.stalled_for).max() {
            let backends = backends_of(stalled.iter().map(|request| &request.waterfall));
            let (waiting, seconds) = (requests_are(stalled.len()), longest.as_secs());
            return Some(Self::stalled(format!(
                "{waiting} waiting on {backends}, with no progress for up to {seconds} s."
            )));
        }
        let cold = traffic.open.iter().filter(|request| request.is_cold).count();
        (cold > 0).then(|| {
            Self::bound_by(LatencyCause::ColdStart, format!("{} waiting for an engine to start.", requests_are(cold)))
        })
    }

    fn problem(traffic: &Traffic<'_>, tolerance: Tolerance) -> Option<Self> {
        Self::failures(traffic, tolerance).or_else(|| Self::missed_target(traffic, tolerance)).or_else(|| {
            let percent = tolerance.exceeded_by(traffic.counts.abandoned(), traffic.counts.requests)?;
            let left: Vec<_> = traffic.samples.iter().copied().filter(|(sample, _)| sample.is_unanswered).collect();
            let (cause, part) = largest_cause(&left, |_| true)?;
            let evidence = format!(
                "{percent:.0}% of callers give up before any answer. {} takes {part:.0}% of their wait.",
                describe(cause)
            );
            Some(Self::bound_by(cause, evidence))
        })
    }

    fn failures(traffic: &Traffic<'_>, tolerance: Tolerance) -> Option<Self> {
        let (counts, failed) = (&traffic.counts, || traffic.failed.iter().copied());
        let exceeded = |affected: u64| tolerance.exceeded_by(affected, counts.requests);
        if let Some(percent) = exceeded(counts.failed_cold_starts) {
            let evidence = format!("{percent:.0}% of requests fail while waiting for an engine to start.");
            return Some(Self::bound_by(LatencyCause::ColdStart, evidence));
        }
        if let Some(percent) = exceeded(counts.stalled) {
            let backends = backends_of(failed().filter(|request| request.has_stalled));
            let evidence = format!(
                "{percent:.0}% of requests time out or are given up while they make no progress on {backends}."
            );
            return Some(Self::stalled(evidence));
        }
        if let Some(percent) = exceeded(counts.overload_refusals()) {
            let is_mostly_held = 2 * counts.held_refusals > counts.overload_refusals();
            let (cause, what) =
                if is_mostly_held { (LatencyCause::KvMemory, "KV memory") } else { (LatencyCause::Queue, "the pool") };
            return Some(Self::bound_by(
                cause,
                format!("{percent:.0}% of requests are refused because {what} is full."),
            ));
        }
        let percent = exceeded(counts.server_failures)?;
        let latest = failed().find(|request| request.is_server_failure).map(|request| {
            let place = request.backend.as_ref().map(|backend| format!(", on {backend}")).unwrap_or_default();
            format!(" The latest{place}: {}.", request.error.as_deref().unwrap_or(request.outcome))
        });
        Some(Self {
            cause: "failures",
            verdict: "Failing",
            evidence: format!("{percent:.0}% of requests fail.{}", latest.unwrap_or_default()),
            advice: "See which backend failed, and why, under Recent failures. Then read that engine's log.",
            hurts: true,
        })
    }

    /// Considers only the requests that miss a target, and only the phases that the target covers.
    fn missed_target(traffic: &Traffic<'_>, tolerance: Tolerance) -> Option<Self> {
        type Covers = fn(LatencyCause) -> bool;
        let targets: [(&str, Covers); 3] = [
            ("the first token", |cause| cause != LatencyCause::Decode),
            ("time per token", |cause| matches!(cause, LatencyCause::Decode | LatencyCause::Retries)),
            ("total time", |_| true),
        ];
        targets.into_iter().enumerate().find_map(|(at, (target, covers))| {
            let SloCounts { met, missed, overdue } = traffic.slo_counts(at);
            let percent = tolerance.exceeded_by(missed + overdue, met + missed + overdue)?;
            let late: Vec<_> = traffic.samples.iter().copied().filter(|(sample, _)| sample.slo_misses[at]).collect();
            let (cause, part) = largest_cause(&late, covers)?;
            let evidence = format!(
                "{percent:.0}% of requests miss the target for {target}. {} takes {part:.0}% of that time.",
                describe(cause)
            );
            Some(Self::bound_by(cause, evidence))
        })
    }
}

fn requests_are(count: usize) -> String {
    if count == 1 { "1 request is".to_owned() } else { format!("{count} requests are") }
}

fn backends_of<'a>(requests: impl Iterator<Item = &'a Waterfall>) -> String {
    let all: Vec<&str> = requests.filter_map(|it| it.backend.as_deref()).collect::<BTreeSet<_>>().into_iter().collect();
    if all.is_empty() { "their backends".to_owned() } else { abridged(&all, ", ") }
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
