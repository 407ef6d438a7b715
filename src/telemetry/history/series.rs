//! One tenant's requests to one pool within one time slice, and a worker's buffer for them.

use std::sync::Arc;

use super::{
    counts::{TrafficCounts, failure_code, is_sampled},
    ranking::{RankKey, Ranking},
    reservoir::Reservoir,
    sample::RequestSample,
    waterfall::Waterfall,
};
use crate::telemetry::finished::Finished;

/// In each ranking, a series keeps one request for each this many samples that it has room for, and at least one.
const SAMPLES_PER_WATERFALL: usize = 128;

/// One tenant's requests to one pool. Either name may be empty.
#[derive(Clone)]
pub struct HistorySeries {
    pub pool: Arc<str>,
    pub tenant: Arc<str>,
    pub counts: TrafficCounts,
    pub samples: Reservoir<RequestSample>,
    /// The top of each of [`Ranking::ALL`], in order.
    pub ranked: [Vec<(RankKey, Arc<Waterfall>)>; Ranking::ALL.len()],
    /// The first failure with each error code. Ranking these too would make a flood of refusals contend for the history's lock.
    pub failed: Vec<Arc<Waterfall>>,
}

/// One worker's unmerged counts for a series, and what it last saw of the series' thresholds. Thresholds only get
/// stricter, so stale ones never reject a request that the series would keep.
#[derive(Default)]
pub struct SeriesBuffer {
    /// Its `failures` list every code that the series is known to have, if only with a count of zero.
    counts: TrafficCounts,
    sample_threshold: f64,
    /// For each ranking that is full, the key of its last request.
    rank_thresholds: [Option<RankKey>; Ranking::ALL.len()],
}

impl HistorySeries {
    pub fn new(pool: &str, tenant: &str, max_samples: usize) -> Self {
        Self {
            pool: pool.into(),
            tenant: tenant.into(),
            counts: TrafficCounts::default(),
            samples: Reservoir::new(max_samples),
            ranked: Default::default(),
            failed: Vec::new(),
        }
    }

    /// `sample_key` is the request's random key for the [`Reservoir`].
    pub fn record(&mut self, finished: &Finished<'_>, sample_key: f64) {
        let (mut built, max_ranked) = (None, self.max_ranked());
        let mut waterfall = || Arc::clone(built.get_or_insert_with(|| Arc::new(Waterfall::of(finished))));
        if failure_code(finished).is_some_and(|code| !self.counts.has_code(code)) {
            self.failed.push(waterfall());
        }
        self.counts.count(finished);
        if is_sampled(finished) {
            self.samples.offer(sample_key, || RequestSample::of(finished));
        }
        for (ranking, top) in Ranking::ALL.into_iter().zip(&mut self.ranked) {
            let Some(key) = ranking.key(finished) else { continue };
            let place = top.partition_point(|(other, _)| *other >= key);
            if place < max_ranked {
                top.insert(place, (key, waterfall()));
                top.truncate(max_ranked);
            }
        }
    }

    /// Each sample, with the number of requests that it represents.
    pub fn weighted_samples(&self) -> impl Iterator<Item = (&RequestSample, f64)> {
        let samples = self.samples.items();
        samples.iter().map(|sample| (sample, self.counts.sampled as f64 / samples.len() as f64))
    }

    fn max_ranked(&self) -> usize {
        self.samples.capacity().div_ceil(SAMPLES_PER_WATERFALL)
    }
}

impl SeriesBuffer {
    /// Counts a request, unless the series might keep more of it than a count. Returns whether it was counted.
    pub fn try_count(&mut self, finished: &Finished<'_>, sample_key: f64) -> bool {
        let mut rankings = Ranking::ALL.into_iter().zip(self.rank_thresholds);
        let might_be_kept = sample_key < self.sample_threshold && is_sampled(finished)
            || rankings.any(|(ranking, threshold)| ranking.key(finished) > threshold)
            || failure_code(finished).is_some_and(|code| !self.counts.has_code(code));
        if !might_be_kept {
            self.counts.count(finished);
        }
        !might_be_kept
    }

    pub fn is_empty(&self) -> bool {
        self.counts.requests == 0
    }

    pub fn flush_into(&mut self, series: &mut HistorySeries) {
        series.counts.add(&self.counts);
        self.counts.reset();
    }

    /// Copies the thresholds and error codes of `series`. The buffer must have been flushed.
    pub fn refresh(&mut self, series: &HistorySeries) {
        self.sample_threshold = series.samples.threshold();
        self.rank_thresholds = series.ranked.each_ref().map(|top| Some(top.get(series.max_ranked() - 1)?.0));
        self.counts.failures.clear();
        self.counts.failures.extend(series.counts.failures.iter().map(|(code, _)| (*code, 0)));
    }
}
