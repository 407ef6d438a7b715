//! One tenant's requests to one pool within one time slice, and a worker's buffer for them.

use std::{mem::take, sync::Arc, time::Duration};

use super::{reservoir::Reservoir, sample::RequestSample, waterfall::Waterfall};
use crate::call::error::Code;
use crate::telemetry::finished::Finished;

/// A series keeps one slow request for each this many samples that it has room for, and at least one.
const SAMPLES_PER_WATERFALL: usize = 128;

/// One tenant's requests to one pool. Either name may be empty.
#[derive(Clone)]
pub struct HistorySeries {
    pub pool: Arc<str>,
    pub tenant: Arc<str>,
    pub counts: SeriesCounts,
    pub samples: Reservoir<RequestSample>,
    /// Slowest first.
    pub slowest: Vec<Arc<Waterfall>>,
    /// The first failure with each error code.
    pub failed: Vec<Arc<Waterfall>>,
}

#[derive(Clone, Default)]
pub struct SeriesCounts {
    pub requests: u64,
    /// By error code.
    pub failures: Vec<(&'static str, u64)>,
    pub output_tokens: u64,
    /// The requests that have a latency, from which the samples are drawn.
    pub answered: usize,
    /// The requests that waited for an engine to start.
    pub cold_starts: u64,
    /// Those among them that failed without ever getting a backend.
    pub failed_cold_starts: u64,
    /// The requests that were refused while they were held for room in KV memory.
    pub held_refusals: u64,
}

/// One worker's unmerged counts for a series, and what it last saw of the series' thresholds. Thresholds only get
/// stricter, so stale ones never reject a request that the series would keep.
#[derive(Default)]
pub struct SeriesBuffer {
    /// Its `failures` list every code that the series is known to have, if only with a count of zero.
    counts: SeriesCounts,
    sample_threshold: f64,
    slow_threshold: Option<Duration>,
}

/// The code under which a request counts as a failure, if it does.
fn failure_code(finished: &Finished<'_>) -> Option<&'static str> {
    (finished.failure().is_some_and(|failure| failure.code != Code::Deferred) || finished.is_abandoned())
        .then(|| finished.outcome())
}

impl SeriesCounts {
    fn count(&mut self, finished: &Finished<'_>) {
        let is_cold = finished.record.attempts.iter().any(|attempt| attempt.is_cold);
        self.requests += 1;
        self.cold_starts += u64::from(is_cold);
        self.output_tokens = self.output_tokens.saturating_add(finished.progress.output_tokens().unwrap_or(0));
        self.answered += usize::from(finished.has_latency());
        if let Some(code) = failure_code(finished) {
            self.failed_cold_starts += u64::from(is_cold && finished.record.dispatches().next().is_none());
            let last = finished.record.attempts.last().filter(|_| finished.failure().is_some());
            self.held_refusals += u64::from(last.is_some_and(|attempt| attempt.was_held && attempt.dispatch.is_none()));
            self.add_failures(code, 1);
        }
    }

    fn add_failures(&mut self, code: &'static str, count: u64) {
        match self.failures.iter_mut().find(|(known, _)| *known == code) {
            Some((_, total)) => *total += count,
            None => self.failures.push((code, count)),
        }
    }

    fn has_code(&self, code: &str) -> bool {
        self.failures.iter().any(|(known, _)| *known == code)
    }
}

impl HistorySeries {
    pub fn new(pool: &str, tenant: &str, max_samples: usize) -> Self {
        Self {
            pool: pool.into(),
            tenant: tenant.into(),
            counts: SeriesCounts::default(),
            samples: Reservoir::new(max_samples),
            slowest: Vec::new(),
            failed: Vec::new(),
        }
    }

    /// `sample_key` is the request's random key for the [`Reservoir`].
    pub fn record(&mut self, finished: &Finished<'_>, sample_key: f64) {
        if failure_code(finished).is_some_and(|code| !self.counts.has_code(code)) {
            self.failed.push(Arc::new(Waterfall::of(finished)));
        }
        self.counts.count(finished);
        if finished.has_latency() {
            self.samples.offer(sample_key, || RequestSample::of(finished));
            let rank = self.slowest.partition_point(|slower| slower.total >= finished.total());
            if rank < self.max_slowest() {
                self.slowest.insert(rank, Arc::new(Waterfall::of(finished)));
                self.slowest.truncate(self.max_slowest());
            }
        }
    }

    /// Each sample, with the number of requests that it represents.
    pub fn weighted_samples(&self) -> impl Iterator<Item = (&RequestSample, f64)> {
        let samples = self.samples.items();
        samples.iter().map(|sample| (sample, self.counts.answered as f64 / samples.len() as f64))
    }

    fn max_slowest(&self) -> usize {
        self.samples.capacity().div_ceil(SAMPLES_PER_WATERFALL)
    }
}

impl SeriesBuffer {
    /// Counts a request, unless the series might keep more of it than a count. Returns whether it was counted.
    pub fn try_count(&mut self, finished: &Finished<'_>, sample_key: f64) -> bool {
        let might_be_kept = if finished.has_latency() {
            sample_key < self.sample_threshold || self.slow_threshold.is_none_or(|total| finished.total() > total)
        } else {
            failure_code(finished).is_some_and(|code| !self.counts.has_code(code))
        };
        if !might_be_kept {
            self.counts.count(finished);
        }
        !might_be_kept
    }

    pub fn is_empty(&self) -> bool {
        self.counts.requests == 0
    }

    pub fn flush_into(&mut self, series: &mut HistorySeries) {
        let SeriesCounts {
            requests,
            failures,
            output_tokens,
            answered,
            cold_starts,
            failed_cold_starts,
            held_refusals,
        } = &mut self.counts;
        let totals = &mut series.counts;
        totals.requests += take(requests);
        totals.output_tokens = totals.output_tokens.saturating_add(take(output_tokens));
        totals.answered += take(answered);
        totals.cold_starts += take(cold_starts);
        totals.failed_cold_starts += take(failed_cold_starts);
        totals.held_refusals += take(held_refusals);
        for (code, count) in failures {
            totals.add_failures(code, take(count));
        }
    }

    /// Copies the thresholds and error codes of `series`. The buffer must have been flushed.
    pub fn refresh(&mut self, series: &HistorySeries) {
        self.sample_threshold = series.samples.threshold();
        self.slow_threshold = series.slowest.get(series.max_slowest() - 1).map(|request| request.total);
        self.counts.failures.clear();
        self.counts.failures.extend(series.counts.failures.iter().map(|(code, _)| (*code, 0)));
    }
}
