//! The last quarter of an hour of requests, for the live page.
//!
//! Counts are exact. Times are those of a fair sample, so neither the memory nor a request's cost grows with the traffic.

mod insight;
mod sample;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::insight::View;
use self::sample::{Sample, Waterfall};
use super::finished::Finished;

const SLICE: Duration = Duration::from_secs(5);
const SLICES: u64 = 180;
/// The samples of one slice, which its series share.
const SAMPLES: usize = 512;
const LEAST_SAMPLES: usize = 8;
/// In one slice. Further tenants are counted as one.
const MOST_SERIES: usize = 100;
const SLOWEST: usize = 3;
/// For each error code.
const FAILED: usize = 2;

pub struct History {
    began: Instant,
    slices: Mutex<VecDeque<Slice>>,
}

#[derive(Clone, Default)]
struct Slice {
    number: u64,
    series: Vec<Series>,
    /// How many series the slice before had.
    expected: usize,
    slowest: Vec<Arc<Waterfall>>,
    failed: Vec<Arc<Waterfall>>,
}

/// One tenant's requests to one pool. Either name may be empty.
#[derive(Clone, Default)]
struct Series {
    pool: Arc<str>,
    tenant: Arc<str>,
    requests: u64,
    failures: Vec<(&'static str, u64)>,
    output_tokens: u64,
    /// How many requests the samples stand for.
    timed: usize,
    /// Shared, so that a reader copies no more than a pointer under the lock.
    samples: Arc<Vec<Sample>>,
    room: usize,
}

impl History {
    pub(super) fn new(now: Instant) -> Self {
        Self { began: now, slices: Mutex::default() }
    }

    pub(super) fn record(&self, finished: &Finished<'_>) {
        let (number, mut slices) = (self.slice_at(finished.at), self.slices.lock());
        if slices.back().is_none_or(|last| last.number < number) {
            let expected = slices.back().map_or(0, |last| last.series.len());
            slices.retain(|slice| slice.number + SLICES > number);
            slices.push_back(Slice { number, expected, ..Slice::default() });
        }
        if let Some(slice) = slices.back_mut() {
            slice.record(finished);
        }
    }

    fn slice_at(&self, time: Instant) -> u64 {
        (time - self.began).as_secs() / SLICE.as_secs()
    }
}

impl Slice {
    fn record(&mut self, finished: &Finished<'_>) {
        let record = &finished.record;
        let series = self.series_of(
            record.asked.as_ref().map_or("", |asked| &asked.pool),
            record.tenant.as_ref().map_or("", |name| &name.listed),
        );
        series.requests += 1;
        series.output_tokens = series.output_tokens.saturating_add(finished.progress.output_tokens().unwrap_or(0));
        if finished.failure().is_some() {
            let code = finished.outcome();
            match series.failures.iter_mut().find(|(known, _)| *known == code) {
                Some((_, count)) => *count += 1,
                None => series.failures.push((code, 1)),
            }
            if self.failed.iter().filter(|known| known.outcome == code).count() < FAILED {
                self.failed.push(Arc::new(Waterfall::of(finished)));
            }
        } else if finished.is_timed() {
            series.sample(finished);
            let rank = self.slowest.partition_point(|slower| slower.total >= finished.total());
            if rank < SLOWEST {
                self.slowest.insert(rank, Arc::new(Waterfall::of(finished)));
                self.slowest.truncate(SLOWEST);
            }
        }
    }

    fn series_of(&mut self, pool: &str, tenant: &str) -> &mut Series {
        let find =
            |tenant: &str| self.series.iter().position(|series| *series.tenant == *tenant && *series.pool == *pool);
        let known = find(tenant);
        let tenant = if known.is_none() && self.series.len() >= MOST_SERIES { "(others)" } else { tenant };
        let at = known.or_else(|| find(tenant)).unwrap_or_else(|| {
            let room = (SAMPLES / self.expected.max(self.series.len() + 1)).max(LEAST_SAMPLES);
            self.series.push(Series { pool: pool.into(), tenant: tenant.into(), room, ..Series::default() });
            self.series.len() - 1
        });
        &mut self.series[at]
    }
}

impl Series {
    /// Every request has the same chance of being kept.
    fn sample(&mut self, finished: &Finished<'_>) {
        self.timed += 1;
        if self.samples.len() < self.room {
            Arc::make_mut(&mut self.samples).push(Sample::of(finished));
        } else if let Some(at) = Some(fastrand::usize(..self.timed)).filter(|at| *at < self.room) {
            Arc::make_mut(&mut self.samples)[at] = Sample::of(finished);
        }
    }

    /// With how many requests each stands for.
    fn weighted(&self) -> impl Iterator<Item = (&Sample, f64)> {
        self.samples.iter().map(|sample| (sample, self.timed as f64 / self.samples.len() as f64))
    }
}
