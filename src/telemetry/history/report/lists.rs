//! The requests that a report shows one by one.

use std::cmp::Reverse;

use serde::Serialize;
use tokio::time::Instant;

use crate::telemetry::history::{
    HistorySeries, MAX_LISTED_REQUESTS, PendingRequest, ranking::Ranking, waterfall::Waterfall,
};

#[derive(Serialize)]
pub struct RequestLists {
    /// Open requests: first those that are stalled or past a target, and then those with no token yet, longest wait first.
    waiting: Vec<ListedRequest>,
    slowest: Vec<ListedRequest>,
    slowest_first_tokens: Vec<ListedRequest>,
    retried: Vec<ListedRequest>,
    resumed: Vec<ListedRequest>,
    failed: Vec<ListedRequest>,
}

#[derive(Serialize)]
struct ListedRequest {
    age_s: u64,
    #[serde(flatten)]
    request: Waterfall,
}

impl RequestLists {
    /// Only the failures of the `unrouted` series are listed.
    pub fn of(series: &[&HistorySeries], unrouted: &[&HistorySeries], open: &[&PendingRequest], now: Instant) -> Self {
        let [slowest, slowest_first_tokens, retried, resumed] =
            std::array::from_fn::<_, { Ranking::ALL.len() }, _>(|at| {
                top(series.iter().flat_map(|series| &series.ranked[at]).map(|(key, request)| (*key, &**request)), now)
            });
        let failed = series.iter().chain(unrouted).flat_map(|series| &series.failed);
        let waiting = open.iter().map(|request| {
            let waterfall = &request.waterfall;
            ((request.is_in_trouble(), waterfall.ttft_ms.is_none(), waterfall.total_ms.to_bits()), waterfall)
        });
        Self {
            waiting: top(waiting, now),
            slowest,
            slowest_first_tokens,
            retried,
            resumed,
            failed: top(failed.map(|request| (request.at, &**request)), now),
        }
    }
}

/// The requests with the greatest keys, in order.
fn top<'a, K: Ord + Copy>(requests: impl Iterator<Item = (K, &'a Waterfall)>, now: Instant) -> Vec<ListedRequest> {
    let mut requests: Vec<_> = requests.collect();
    requests.sort_by_key(|(key, _)| Reverse(*key));
    let listed =
        |(_, request): (K, &Waterfall)| ListedRequest { age_s: (now - request.at).as_secs(), request: request.clone() };
    requests.into_iter().take(MAX_LISTED_REQUESTS).map(listed).collect()
}
