//! A snapshot of a pool, as `/status` and the gauges show it. The field names are those of the JSON.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::Serialize;
use tokio::time::Instant;

use super::{
    backend_set::BackendSet,
    backend_state::BackendState,
    picker::RoutingReason,
    rank_state::{CacheUsage, RankState},
    report::BackendHealth,
    scheduler::Scheduler,
};
use crate::{
    call::timeline::HandoffResult,
    policy::{Engine, Priority, Routing, units::round_to_u64},
};

#[derive(Debug, Serialize)]
pub struct PoolStatus {
    pub routing: Routing,
    pub queued: usize,
    pub queued_by_priority: IndexMap<&'static str, usize>,
    pub in_flight: u32,
    /// The requests that would be in flight if the pool had room for all, for autoscaling.
    pub demand: f64,
    /// Whether `slo.ttft` is being enforced strictly.
    pub overloaded: bool,
    /// How many chunks of prompts are in the prefix index.
    pub indexed_pieces: usize,
    /// The conversations that are in the engines' KV memory, and those that are waiting for room there.
    pub resident_sessions: usize,
    pub held_sessions: usize,
    /// The lines of batches that are waiting for spare capacity. They are not among `queued`.
    pub waiting_batch_lines: usize,
    pub discovery: Option<DiscoveryStatus>,
    pub backends: Vec<BackendStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill: Option<Box<PrefillStatus>>,
}

/// A pool's prefill engines, which are a pool of their own.
#[derive(Debug, Serialize)]
pub struct PrefillStatus {
    #[serde(flatten)]
    pub pool: PoolStatus,
    pub handoffs: BTreeMap<HandoffResult, u64>,
}

#[derive(Debug, Serialize)]
pub struct DiscoveryStatus {
    pub found: usize,
    /// Why the last lookup failed, in which case `found` may be out of date.
    pub problem: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct BackendStatus {
    pub url: String,
    /// `None` until the engine has been detected.
    pub engine: Option<Engine>,
    pub health: &'static str,
    /// Why the backend is down, or refuses requests.
    pub problem: Option<String>,
    /// A provider's latest error, even if requests have succeeded since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<String>,
    pub cordoned: bool,
    pub breaker: &'static str,
    pub weight: f64,
    /// The share of its weight that the backend has reached in slow start.
    pub ramp: f64,
    /// The sum over its ranks.
    #[serde(flatten)]
    pub load: LoadStatus,
    pub attempts: u64,
    pub failures: u64,
    pub chosen_for: BTreeMap<RoutingReason, u64>,
    #[serde(flatten)]
    pub cache_usage: CacheUsage,
    /// Its data-parallel ranks. Empty unless requests are routed to them.
    pub ranks: Vec<RankStatus>,
}

#[derive(Debug, Serialize)]
pub struct RankStatus {
    pub rank: u32,
    #[serde(flatten)]
    pub load: LoadStatus,
    pub attempts: u64,
    #[serde(flatten)]
    pub cache_usage: CacheUsage,
}

/// The load on one rank, or on all of a backend's.
#[derive(Debug, Default, Serialize)]
pub struct LoadStatus {
    pub limit: u32,
    pub in_flight: u32,
    pub awaiting_first_token: u32,
    /// The requests that other gateways are estimated to have there.
    pub others_in_flight: f64,
    pub resident_sessions: usize,
    /// The tokens that must stay cached for no resident session to be evicted.
    pub working_set_tokens: u64,
    /// `None` until the engine has reported it, or it has been inferred.
    pub kv_capacity_tokens: Option<u64>,
}

impl PoolStatus {
    pub(super) fn of<W>(scheduler: &mut Scheduler<W>, now: Instant) -> Self {
        let (demand, backends) = (scheduler.demand(now), &scheduler.backends);
        let statuses: Vec<_> = backends.states().iter().map(|state| BackendStatus::of(backends, state, now)).collect();
        Self {
            routing: backends.policy.routing,
            queued: scheduler.queued(),
            queued_by_priority: Priority::ALL.map(|class| (class.name(), scheduler.queued_in(class))).into(),
            in_flight: backends.in_flight(),
            demand,
            overloaded: scheduler.is_overloaded(now),
            indexed_pieces: backends.pickers.prefix_affinity.indexed_chunks(),
            discovery: backends.discovered.as_ref().map(|discovered| DiscoveryStatus {
                found: discovered.endpoints.len(),
                problem: discovered.problem.clone(),
            }),
            resident_sessions: statuses.iter().map(|backend| backend.load.resident_sessions).sum(),
            held_sessions: scheduler.held_sessions(),
            waiting_batch_lines: scheduler.waiting_batch_lines(),
            backends: statuses,
            prefill: None,
        }
    }
}

impl BackendStatus {
    fn of(backends: &BackendSet, state: &BackendState, now: Instant) -> Self {
        let (health, problem) = match &state.health {
            _ if state.is_leaving => ("leaving", None),
            BackendHealth::Unknown => ("unknown", None),
            BackendHealth::Up if let Some((error, true)) = &state.last_error => ("up", Some(error.clone())),
            BackendHealth::Up if state.breaker.is_paused(now) => ("up", Some("it is at its rate limit".to_owned())),
            BackendHealth::Up => ("up", state.refuses_credential.then(|| "it refuses the pool's `api_key`".to_owned())),
            BackendHealth::Down(problem) => ("down", Some(problem.clone())),
        };
        let (ranks, prefill_rate) = (backends.ranks_of(state), backends.prefill_rate.get());
        let rank_status = |rank: &RankState| RankStatus {
            rank: rank.number,
            load: LoadStatus::of(std::slice::from_ref(rank), prefill_rate, now),
            attempts: rank.attempts,
            cache_usage: rank.cache_usage,
        };
        Self {
            url: state.backend.url.clone(),
            engine: Some(state.backend.engine()).filter(|engine| *engine != Engine::Auto),
            health,
            problem,
            last_error: state.last_error.as_ref().map(|(error, _)| error.clone()),
            cordoned: state.is_cordoned,
            breaker: state.breaker.state_name(now),
            weight: state.weight,
            ramp: state.slow_start.factor(backends.policy.warmup.ramp.0, now),
            load: LoadStatus::of(ranks, prefill_rate, now),
            attempts: state.counters.chosen_for.values().sum(),
            failures: state.counters.failures,
            chosen_for: state.counters.chosen_for.clone(),
            cache_usage: state.counters.cache_usage,
            ranks: ranks.iter().filter(|rank| state.rank_count > 1 && !rank.is_retired).map(rank_status).collect(),
        }
    }
}

impl LoadStatus {
    fn of(ranks: &[RankState], prefill_rate: f64, now: Instant) -> Self {
        let capacities = ranks.iter().filter(|rank| !rank.is_retired).map(|rank| rank.memory.capacity.tokens());
        let mut sum = Self { kv_capacity_tokens: capacities.sum::<Option<f64>>().map(round_to_u64), ..Self::default() };
        for rank in ranks {
            let memory = rank.memory.usage(now);
            sum.limit = sum.limit.saturating_add(if rank.is_retired { 0 } else { rank.max_in_flight() });
            sum.in_flight += rank.in_flight();
            sum.awaiting_first_token += rank.limit.awaiting_first_token();
            sum.others_in_flight += rank.load.others(prefill_rate, now).requests.round();
            sum.resident_sessions += memory.resident_sessions;
            sum.working_set_tokens = sum.working_set_tokens.saturating_add(round_to_u64(memory.working_set));
        }
        sum
    }
}
