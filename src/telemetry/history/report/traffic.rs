//! Rates, percentiles and phases of a set of requests.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::Serialize;

use crate::{
    planner::bottleneck::LatencyCause,
    policy::Slo,
    stats::{Percentiles, round_significant},
    telemetry::history::{
        HistorySeries, PendingRequest,
        counts::TrafficCounts,
        sample::{CAUSES, RequestSample},
        waterfall::Waterfall,
    },
};

/// A sample, and the number of requests that it represents.
pub type WeightedSample<'a> = (&'a RequestSample, f64);

pub fn weighted_sum(samples: &[WeightedSample<'_>], of: impl Fn(&RequestSample) -> f64) -> f64 {
    samples.iter().fold(0.0, |total, (sample, weight)| total + of(sample) * weight)
}

/// Requests that have finished, and requests that are still open.
pub struct Traffic<'a> {
    /// Of those that have finished.
    pub counts: TrafficCounts,
    /// Of both kinds.
    pub samples: Vec<WeightedSample<'a>>,
    pub open: Vec<&'a PendingRequest>,
    /// The failures that were kept, latest first.
    pub failed: Vec<&'a Waterfall>,
}

#[derive(Serialize)]
pub struct TrafficSummary {
    requests: u64,
    open: usize,
    pub failures: BTreeMap<&'static str, u64>,
    requests_per_s: f64,
    output_tokens_per_s: f64,
    times_ms: IndexMap<&'static str, Option<Percentiles>>,
    slo: IndexMap<&'static str, SloCounts>,
    retries: u64,
    resumes: u64,
    cold_starts: u64,
    cold_start_ms: Option<Percentiles>,
}

/// The results for one target. These are the counts of `/metrics`, within the window.
#[derive(Serialize)]
pub struct SloCounts {
    pub met: u64,
    pub missed: u64,
    /// Open requests that are already past the target.
    pub overdue: u64,
}

impl<'a> Traffic<'a> {
    pub fn of(series: &[&'a HistorySeries], open: &[&'a PendingRequest]) -> Self {
        let mut counts = TrafficCounts::default();
        for series in series {
            counts.add(&series.counts);
        }
        let finished = series.iter().flat_map(|series| series.weighted_samples());
        let mut failed: Vec<_> = series.iter().flat_map(|series| &series.failed).map(|it| &**it).collect();
        failed.sort_by_key(|request| std::cmp::Reverse(request.at));
        Self {
            counts,
            samples: finished.chain(open.iter().map(|request| (&request.sample, 1.0))).collect(),
            open: open.to_vec(),
            failed,
        }
    }

    /// `target` is an index into [`Slo::targets`].
    pub fn slo_counts(&self, target: usize) -> SloCounts {
        SloCounts {
            met: self.counts.slo_met[target],
            missed: self.counts.slo_missed[target],
            overdue: self.open.iter().filter(|request| request.sample.slo_misses[target]).count() as u64,
        }
    }

    pub fn percentiles(&self, of: impl Fn(&RequestSample) -> Option<f64>) -> Option<Percentiles> {
        Percentiles::weighted(self.samples.iter().filter_map(|(sample, weight)| Some((of(sample)?, *weight))))
    }

    /// `seconds` is the time over which the requests came.
    pub fn summary(&self, seconds: f64) -> TrafficSummary {
        let (counts, targets) =
            (&self.counts, || Slo::default().targets().map(|(name, _)| name).into_iter().enumerate());
        TrafficSummary {
            requests: counts.requests,
            open: self.open.len(),
            failures: counts.failures.iter().copied().filter(|(_, count)| *count > 0).collect(),
            requests_per_s: round_significant(counts.requests as f64 / seconds),
            output_tokens_per_s: round_significant(counts.output_tokens as f64 / seconds),
            times_ms: targets()
                .map(|(at, name)| (name, self.percentiles(|sample| sample.latencies[at].map(f64::from))))
                .collect(),
            slo: targets().map(|(at, name)| (name, self.slo_counts(at))).collect(),
            retries: counts.retried,
            resumes: counts.resumed,
            cold_starts: counts.cold_starts,
            cold_start_ms: self.percentiles(|sample| sample.is_cold().then(|| sample.time_in(LatencyCause::ColdStart))),
        }
    }

    /// Splits a percentile of the total time into phases. It counts the requests that were answered or missed a target.
    ///
    /// The phases' own percentiles would not add up to it. So these are the mean phases of the requests whose totals are
    /// near that percentile, scaled to match it.
    pub fn phases_at(&self, share: f64) -> IndexMap<&'static str, f64> {
        let is_timed = |(sample, _): &WeightedSample<'_>| sample.latencies.iter().any(Option::is_some);
        let mut ranked: Vec<_> = self.samples.iter().copied().filter(is_timed).collect();
        ranked.sort_by(|a, b| a.0.total().total_cmp(&b.0.total()));
        let (all, mut rank) = (weighted_sum(&ranked, |_| 1.0), 0.0);
        let ranks: Vec<f64> = ranked
            .iter()
            .map(|(_, weight)| {
                rank += weight;
                rank
            })
            .collect();
        let at = |share: f64| ranks.partition_point(|rank| *rank < share * all - 1e-9);
        let margin = (1.0 - share).min(0.1) / 2.0;
        let Some(near) = ranked.get(at(share - margin)..=at(share + margin)) else { return IndexMap::new() };
        let scale = ranked[at(share)].0.total() / weighted_sum(near, RequestSample::total).max(f64::MIN_POSITIVE);
        CAUSES
            .into_iter()
            .map(|cause| (cause.name(), round_significant(scale * weighted_sum(near, |sample| sample.time_in(cause)))))
            .filter(|(_, ms)| *ms > 0.0)
            .collect()
    }
}
