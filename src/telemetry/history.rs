//! The last quarter of an hour of requests, for the live page.
//!
//! Counts are exact. Times are those of a fair sample, so neither the memory nor a request's cost grows with the traffic.

mod insight;
mod sample;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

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
/// A series keeps one slow request for each this many samples that it has room for, and one at least.
const SAMPLES_FOR_A_WATERFALL: usize = 128;
/// A view shows this many of the slowest requests, and as many of the latest failures.
const LISTED: usize = 5;

pub struct History {
    began: Instant,
    slices: Mutex<VecDeque<Slice>>,
}

#[derive(Clone)]
struct Slice {
    number: u64,
    series: Vec<Series>,
    /// Of the series, by the hashes of their names. Only the newest slice needs them.
    places: HashMap<u64, usize>,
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
    /// The requests that met a cold start, and those of them that were never answered.
    cold: u64,
    cold_in_vain: u64,
    slowest: Vec<Arc<Waterfall>>,
    /// The first with each code.
    failed: Vec<Arc<Waterfall>>,
}

impl History {
    pub(super) fn new(now: Instant) -> Self {
        Self { began: now, slices: Mutex::default() }
    }

    pub(super) fn record(&self, finished: &Finished<'_>) {
        let (number, mut slices) = (self.slice_at(finished.at), self.slices.lock());
        if slices.back().is_none_or(|last| last.number < number) {
            slices.retain(|slice| slice.number + SLICES > number);
            let mut places = slices.back_mut().map(|last| std::mem::take(&mut last.places)).unwrap_or_default();
            places.clear();
            compact(&mut slices);
            slices.push_back(Slice { number, series: Vec::new(), places });
        }
        let (record, mut latest) = (&finished.record, slices.iter_mut().rev());
        let pool = record.asked.as_ref().map_or("", |asked| &asked.pool);
        if let Some(slice) = latest.next() {
            let before = latest.next().map_or(&[][..], |before| &before.series);
            slice.series_of(pool, record.tenant.as_ref().map_or("", |name| &name.listed), before).record(finished);
        }
    }

    fn slice_at(&self, time: Instant) -> u64 {
        (time - self.began).as_secs() / SLICE.as_secs()
    }
}

/// Frees the room that finished slices will not use, and the waterfalls that no view can show any more.
///
/// Every view ends now, so one that has a request also has all later ones of its series.
fn compact(slices: &mut VecDeque<Slice>) {
    if let Some(last) = slices.back_mut() {
        last.series.shrink_to_fit();
        last.series.iter_mut().filter_map(|series| Arc::get_mut(&mut series.samples)).for_each(Vec::shrink_to_fit);
    }
    let mut later: HashMap<(&str, &str), (Vec<Duration>, usize)> = HashMap::default();
    for Series { pool, tenant, slowest, failed, .. } in slices.iter_mut().rev().flat_map(|slice| &mut slice.series) {
        if slowest.is_empty() && failed.is_empty() {
            continue;
        }
        let (totals, failures) = later.entry((pool, tenant)).or_default();
        slowest.retain(|request| {
            let rank = totals.partition_point(|total| *total >= request.total);
            totals.insert(rank, request.total);
            totals.truncate(LISTED);
            rank < LISTED
        });
        failed.drain(..failed.len().saturating_sub(LISTED - *failures));
        *failures += failed.len();
    }
}

impl Slice {
    /// A new one has room for an equal share of the samples, or for its share of the slice `before` if that is more.
    fn series_of(&mut self, pool: &str, tenant: &str, before: &[Series]) -> &mut Series {
        let key = |tenant: &str| xxh3_64_with_seed(tenant.as_bytes(), xxh3_64(pool.as_bytes()));
        let has_place = self.series.len() < MOST_SERIES || self.places.contains_key(&key(tenant));
        let tenant = if has_place { tenant } else { "(others)" };
        let at = *self.places.entry(key(tenant)).or_insert_with(|| {
            let (own, all) = before.iter().fold((0, 1), |(own, all), series| {
                (if series.is(pool, tenant) { series.timed } else { own }, all + series.timed)
            });
            let room = (SAMPLES / before.len().max(self.series.len() + 1)).max(SAMPLES * own / all).max(LEAST_SAMPLES);
            self.series.push(Series { pool: pool.into(), tenant: tenant.into(), room, ..Series::default() });
            self.series.len() - 1
        });
        &mut self.series[at]
    }
}

impl Series {
    fn is(&self, pool: &str, tenant: &str) -> bool {
        *self.tenant == *tenant && *self.pool == *pool
    }

    fn record(&mut self, finished: &Finished<'_>) {
        let is_cold = finished.record.attempts.iter().any(|attempt| attempt.is_cold);
        self.requests += 1;
        self.cold += u64::from(is_cold);
        self.output_tokens = self.output_tokens.saturating_add(finished.progress.output_tokens().unwrap_or(0));
        if finished.failure().is_some() || finished.is_given_up() {
            let code = finished.outcome();
            self.cold_in_vain += u64::from(is_cold && finished.record.grants().next().is_none());
            if let Some((_, count)) = self.failures.iter_mut().find(|(known, _)| *known == code) {
                *count += 1;
            } else {
                self.failures.push((code, 1));
                self.failed.push(Arc::new(Waterfall::of(finished)));
            }
        } else if finished.is_timed() {
            self.sample(finished);
            let (rank, most) = (
                self.slowest.partition_point(|slower| slower.total >= finished.total()),
                self.room.div_ceil(SAMPLES_FOR_A_WATERFALL),
            );
            if rank < most {
                self.slowest.insert(rank, Arc::new(Waterfall::of(finished)));
                self.slowest.truncate(most);
            }
        }
    }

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
