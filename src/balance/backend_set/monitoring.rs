//! The pool's side of monitoring: what it asks of a backend's monitor, and what it does with the monitor's reports.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::BackendSet;
use crate::{
    balance::{
        backend_state::BackendState,
        concurrency_limit::QueueReading,
        rank_state::RankState,
        report::{BackendHealth, BackendReport, ScrapePlan, WarmupRequest},
    },
    call::backend::{BackendId, BackendLoad, EngineGauges, LoadReport},
    policy::{Concurrency, Ranks},
};

/// How often a backend that is in use is scraped, unless it is near its limit or the pool is large.
const SCRAPE_INTERVAL: Duration = Duration::from_secs(1);
/// For routing, a pool scrapes at most about one backend in this time, so that many sidecars do not swamp a large fleet.
const SCRAPE_INTERVAL_PER_BACKEND: Duration = Duration::from_millis(125);
/// A pool that has sent nothing for this long stops scraping for routing.
const SCRAPE_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A shared queue that keeps this gateway out is watched for this long after its last request there, or for this many times
/// as long as a request takes. Then the bound lapses, and the next request goes through and takes a fresh sample.
const SHARED_QUEUE_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const SHARED_QUEUE_IDLE_FACTOR: f64 = 16.0;

impl BackendSet {
    /// How often to scrape a backend's metrics, or `None` while they are of no use to its limit, to routing or to a
    /// silent attempt.
    pub fn scrape_plan(&self, state: &BackendState, now: Instant) -> Option<ScrapePlan> {
        let ranks = &self.ranks_of(state)[..state.rank_count as usize];
        let for_limit = ranks.iter().filter_map(|rank| scrape_interval_for_limit(rank, now)).min();
        let for_routing = self
            .is_routing_by_load(now)
            .then(|| SCRAPE_INTERVAL_PER_BACKEND.mul_f64(self.states.len() as f64).max(SCRAPE_INTERVAL));
        let for_progress =
            state.backend.activity.is_watched().then(|| state.backend.probe_interval(self.policy.timeouts));
        let interval = for_limit.or(for_routing).filter(|_| state.is_up()).into_iter().chain(for_progress).min()?;
        Some(ScrapePlan { interval, in_flight: ranks.iter().map(RankState::in_flight).collect() })
    }

    fn is_routing_by_load(&self, now: Instant) -> bool {
        self.ranks.len() > 1
            && self.picker().uses_load()
            && self.last_sent.is_some_and(|sent| now - sent < SCRAPE_IDLE_TIMEOUT)
    }

    /// Records a send, and wakes the monitors whose plans it may change: that of the rank's backend, or all if the pool was idle.
    pub(super) fn wake_monitors_for_send(&mut self, position: usize, now: Instant) {
        let was_routing_by_load = self.is_routing_by_load(now);
        self.last_sent = Some(now);
        if !was_routing_by_load && self.is_routing_by_load(now) {
            self.states.iter().for_each(BackendState::wake_monitor);
        } else {
            self.backend_of(&self.ranks[position]).wake_monitor();
        }
    }

    /// What to send to a backend that has come up, hottest first. There is no warm-up if no other backend is usable,
    /// since callers are then waiting for this one.
    pub fn warmup_requests(&mut self, backend: BackendId, now: Instant) -> Vec<Arc<WarmupRequest>> {
        let has_usable_peer = self.usable(now).any(|rank| rank.backend != backend);
        if has_usable_peer { self.pickers.prefix_affinity.warmup_requests() } else { Vec::new() }
    }

    /// Applies a report about a backend, unless that backend has left the pool.
    pub fn report(&mut self, backend: BackendId, report: BackendReport, now: Instant) {
        let (is_routing_by_load, admits_sessions) = (self.is_routing_by_load(now), self.admits_sessions());
        let Some(position) = self.position(backend) else { return };
        let state = &mut self.states[position];
        let ranks = &mut self.ranks[state.rank_positions.clone()];
        match report {
            BackendReport::Health(health) => {
                // A backend that is down may be restarting, and would come back with an empty cache.
                let is_down = matches!(health, BackendHealth::Down(_));
                state.set_health(health, now);
                if is_down {
                    state.missing_rank = None;
                    self.forget_caches(position);
                }
            }
            BackendReport::Size(size) => {
                // Under a fixed number, a rank that was refused stays so until the engine has changed.
                state.missing_rank.take_if(|_| self.policy.ranks == Ranks::Auto || size.ranks != state.size.ranks);
                state.size = size;
                self.resize(position, now);
            }
            BackendReport::NoSuchRank(number) => {
                if number < state.rank_count {
                    tracing::warn!(
                        backend = state.backend.url,
                        rank = number,
                        "the engine has no such data-parallel rank"
                    );
                    state.missing_rank = Some(number);
                    self.resize(position, now);
                }
            }
            BackendReport::Models { listed, adapters } => {
                // Its kind of engine, and so whether it has metrics, may just have been detected.
                let is_in_use = is_routing_by_load || ranks.iter().any(|rank| rank.in_flight() > 0);
                if state.backend.profile().metrics.is_some() && is_in_use {
                    state.wake_monitor();
                }
                (state.models.listed, state.models.adapters) =
                    (listed.into_iter().collect(), adapters.into_iter().collect());
            }
            // The number of ranks has changed since the scrape began.
            BackendReport::Metrics { gauges, .. } if gauges.len() != state.rank_count as usize => {}
            BackendReport::Metrics { gauges, loaded_adapters, in_flight } => {
                for rank in ranks.iter_mut() {
                    rank.loaded_adapters.clone_from(&loaded_adapters);
                }
                for ((rank, gauges), in_flight) in state.rank_positions.clone().zip(gauges).zip(in_flight) {
                    if let Some(gauges) = gauges {
                        self.record_gauges(rank, gauges, in_flight, now);
                    }
                }
            }
            BackendReport::Workload(LoadReport { load: total, kv_room }) => {
                // A gateway has one rank, since it chooses among its engines' ranks itself.
                let rank = &mut ranks[0];
                rank.reported_kv_room = kv_room.filter(|_| admits_sessions);
                rank.limit.is_suspended = rank.reported_kv_room.is_some();
                let requests = (total.requests - f64::from(rank.in_flight())).max(0.0);
                let prefill = (total.prefill - rank.load.own_prefill(self.prefill_rate.get(), now)).max(0.0);
                let others = if requests > 0.0 { BackendLoad { requests, prefill } } else { BackendLoad::default() };
                rank.load.record_others(others, now);
            }
            BackendReport::ProviderReply { error, pause } => {
                state.last_error =
                    error.map(|error| (error, true)).or(state.last_error.take().map(|(error, _)| (error, false)));
                if let Some(pause) = pause {
                    state.breaker.pause(now + pause);
                }
            }
            BackendReport::WarmedUp(request) => {
                for rank in ranks {
                    self.pickers.prefix_affinity.record_warmed_up(rank.index, &request);
                }
            }
        }
    }

    /// Applies the gauges of the rank at `position`, which had `in_flight` requests of this gateway's when they were read.
    fn record_gauges(&mut self, position: usize, gauges: EngineGauges, in_flight: u32, now: Instant) {
        let (mean_prefill_tokens, rank) = (self.mean_prefill_tokens(), &mut self.ranks[position]);
        rank.limit.record_gauges(gauges, in_flight, now);
        // Whatever this gateway did not send is other gateways', as is the same share of the engine's queue.
        let total = f64::from(gauges.running) + f64::from(gauges.waiting);
        let requests = (total - f64::from(rank.in_flight().max(in_flight))).max(0.0);
        let prefill = mean_prefill_tokens * f64::from(gauges.waiting) * requests / total.max(1.0);
        rank.load.record_others(BackendLoad { requests, prefill }, now);
        if let Some(ttft_target) = self.ttft_target.filter(|_| rank.concurrency == Concurrency::Auto) {
            let prefill_seconds = mean_prefill_tokens / self.prefill_rate.get();
            let service_seconds = rank.load.decode_seconds.get().map(|decode| prefill_seconds + decode);
            let reading = QueueReading { gauges, others: requests, service_seconds, ttft_target };
            rank.limit.shared_queue.record_reading(reading, now);
        }
    }
}

/// How often a rank's adaptive limit needs its gauges, if at all.
fn scrape_interval_for_limit(rank: &RankState, now: Instant) -> Option<Duration> {
    let watches_shared_queue = rank.limit.shared_queue.is_bounding(now) && {
        let (idle, usual) = (rank.limit.since_last_end(now), rank.load.decode_seconds.get().unwrap_or(0.0));
        rank.in_flight() > 0
            || idle < SHARED_QUEUE_IDLE_TIMEOUT
            || idle.as_secs_f64() < SHARED_QUEUE_IDLE_FACTOR * usual
    };
    match rank.concurrency {
        Concurrency::Auto if watches_shared_queue || rank.limit.is_nearly_reached(now) => {
            Some(ScrapePlan::MIN_INTERVAL)
        }
        Concurrency::Auto if rank.in_flight() > 0 => Some(SCRAPE_INTERVAL),
        _ => None,
    }
}
