//! The last 15 minutes of requests, for the live page: a queue of 5 s slices, each with a series for each pool and tenant.
//!
//! Counts are exact. Latencies come from reservoir sampling, so neither memory nor a request's cost grows with traffic.
//!
//! Each worker counts in a [`SeriesCursor`] of its own, and locks the history only for a request that may have to be
//! kept: as a sample, in a ranking such as the slowest, or as the first with its error code. Of `n` requests in a series that has
//! room for `k` samples, that is about `k × (1 + ln(n / k))`. Workers hold no samples of their own.

mod counts;
mod open;
mod ranking;
mod report;
mod reservoir;
mod sample;
mod series;
mod waterfall;

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::{
    open::PendingRequest,
    report::{HistoryQuery, HistoryReport},
};
use self::{
    ranking::{RankKey, Ranking},
    series::{HistorySeries, SeriesBuffer},
};
use super::finished::Finished;
use crate::runtime::hash::{xxh3_64, xxh3_64_with_seed};

const SLICE_DURATION: Duration = Duration::from_secs(5);
const MAX_SLICES: u64 = 180;
/// Divided among the slice's series.
const SAMPLES_PER_SLICE: usize = 512;
const MIN_SAMPLES_PER_SERIES: usize = 8;
/// Beyond this, each pool's further tenants are counted together as `(others)`.
const MAX_SERIES_PER_SLICE: usize = 100;
/// The length of each of a report's lists.
const MAX_LISTED_REQUESTS: usize = 5;

pub struct History {
    started: Instant,
    /// Oldest first. A period with no requests has no slice.
    slices: Mutex<VecDeque<TimeSlice>>,
}

#[derive(Clone)]
struct TimeSlice {
    /// Slices since [`History::started`].
    number: u64,
    series: Vec<HistorySeries>,
    /// Indexes into `series`, by a hash of pool and tenant. Only the newest slice keeps them.
    indexes: HashMap<u64, usize>,
}

/// One worker's handle on the series of one pool and tenant.
#[derive(Default)]
pub struct SeriesCursor {
    /// The slice's number and the series' index in it. `None` before the first request.
    position: Option<(u64, usize)>,
    buffer: SeriesBuffer,
}

impl History {
    pub(super) fn new(now: Instant) -> Self {
        Self { started: now, slices: Mutex::default() }
    }

    /// Every request given to one `cursor` must have the same pool and tenant.
    pub(super) fn record(&self, cursor: &mut SeriesCursor, finished: &Finished<'_>) {
        let (number, sample_key) = (self.slice_number(finished.at), fastrand::f64());
        if cursor.position.is_some_and(|(slice, _)| slice >= number) && cursor.buffer.try_count(finished, sample_key) {
            return;
        }

        let mut slices = self.slices.lock();
        cursor.flush(&mut slices);
        if slices.back().is_none_or(|newest| newest.number < number) {
            open_slice(&mut slices, number);
        }
        let mut newest_first = slices.iter_mut().rev();
        let Some(slice) = newest_first.next() else { return };
        let index = match cursor.position {
            Some((number, index)) if number == slice.number => index,
            _ => {
                let previous = newest_first.next().map_or(&[][..], |previous| &previous.series);
                slice.series_index(finished.pool_label(), finished.tenant_label(), previous)
            }
        };
        slice.series[index].record(finished, sample_key);
        cursor.position = Some((slice.number, index));
        cursor.buffer.refresh(&slice.series[index]);
    }

    /// Merges what `cursor` has counted into its series.
    pub(super) fn flush(&self, cursor: &mut SeriesCursor) {
        if !cursor.buffer.is_empty() {
            cursor.flush(&mut self.slices.lock());
        }
    }

    fn slice_number(&self, time: Instant) -> u64 {
        (time - self.started).as_secs() / SLICE_DURATION.as_secs()
    }
}

impl SeriesCursor {
    fn flush(&mut self, slices: &mut VecDeque<TimeSlice>) {
        let Some((number, index)) = self.position else { return };
        match slices.binary_search_by_key(&number, |slice| slice.number) {
            Ok(at) => self.buffer.flush_into(&mut slices[at].series[index]),
            // The slice has expired, and its counts with it.
            Err(_) => *self = Self::default(),
        }
    }
}

/// Appends an empty slice, and drops those that have expired.
fn open_slice(slices: &mut VecDeque<TimeSlice>, number: u64) {
    slices.retain(|slice| slice.number + MAX_SLICES > number);
    let mut indexes = slices.back_mut().map(|last| std::mem::take(&mut last.indexes)).unwrap_or_default();
    indexes.clear();
    compact(slices);
    slices.push_back(TimeSlice { number, series: Vec::new(), indexes });
}

/// Frees the spare capacity of the slice that has just ended, and the waterfalls that no report can list any more.
///
/// Every report's window ends now, so a report that covers a request also covers all later ones of its series. Once
/// enough later requests outrank it, or have failed, a waterfall can never be listed again.
fn compact(slices: &mut VecDeque<TimeSlice>) {
    /// The top keys of each ranking, and the number of failures, that later slices keep.
    type Later = ([Vec<RankKey>; Ranking::ALL.len()], usize);
    if let Some(last) = slices.back_mut() {
        last.series.shrink_to_fit();
        last.series.iter_mut().for_each(|series| series.samples.shrink_to_fit());
    }
    let mut later: HashMap<(&str, &str), Later> = HashMap::default();
    for HistorySeries { pool, tenant, ranked, failed, .. } in
        slices.iter_mut().rev().flat_map(|slice| &mut slice.series)
    {
        if ranked.iter().all(Vec::is_empty) && failed.is_empty() {
            continue;
        }
        let (top_keys, failures) = later.entry((pool, tenant)).or_default();
        for (requests, keys) in ranked.iter_mut().zip(top_keys) {
            requests.retain(|(key, _)| {
                let place = keys.partition_point(|other| other >= key);
                keys.insert(place, *key);
                keys.truncate(MAX_LISTED_REQUESTS);
                place < MAX_LISTED_REQUESTS
            });
            requests.shrink_to_fit();
        }
        failed.drain(..failed.len().saturating_sub(MAX_LISTED_REQUESTS - *failures));
        *failures += failed.len();
    }
}

impl TimeSlice {
    /// Finds or adds the series for a pool and tenant.
    ///
    /// A new series gets an equal share of the slice's samples, or its share of the `previous` slice's requests if
    /// that is more.
    fn series_index(&mut self, pool: &str, tenant: &str, previous: &[HistorySeries]) -> usize {
        let key = |tenant: &str| xxh3_64_with_seed(tenant.as_bytes(), xxh3_64(pool.as_bytes()));
        let fits = self.series.len() < MAX_SERIES_PER_SLICE || self.indexes.contains_key(&key(tenant));
        let tenant = if fits { tenant } else { "(others)" };
        *self.indexes.entry(key(tenant)).or_insert_with(|| {
            let (own, all) = previous.iter().fold((0, 1), |(own, all), series| {
                let is_own = *series.tenant == *tenant && *series.pool == *pool;
                (if is_own { series.counts.sampled } else { own }, all + series.counts.sampled)
            });
            let own_share = usize::try_from(SAMPLES_PER_SLICE as u64 * own / all).unwrap_or(SAMPLES_PER_SLICE);
            let equal_share = SAMPLES_PER_SLICE / previous.len().max(self.series.len() + 1);
            let capacity = equal_share.max(own_share).max(MIN_SAMPLES_PER_SERIES);
            self.series.push(HistorySeries::new(pool, tenant, capacity));
            self.series.len() - 1
        })
    }
}
