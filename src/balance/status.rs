//! A snapshot of a pool, as `/status` and the gauges show it. The field names are those of the JSON.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::Serialize;
use tokio::time::Instant;

use super::{picker::RoutingReason, report::BackendHealth, scheduler::Scheduler};
use crate::policy::{Engine, Priority, Routing, units::round_to_u64};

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
    pub discovery: Option<DiscoveryStatus>,
    pub backends: Vec<BackendStatus>,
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
    pub breaker: &'static str,
    pub weight: f64,
    /// The share of its weight that the backend has reached in slow start.
    pub ramp: f64,
    pub limit: u32,
    pub in_flight: u32,
    pub awaiting_first_token: u32,
    pub attempts: u64,
    pub failures: u64,
    /// The requests that other gateways are estimated to have on this backend.
    pub others_in_flight: f64,
    pub resident_sessions: usize,
    /// The tokens that must stay cached for no resident session to be evicted.
    pub working_set_tokens: u64,
    /// `None` until the engine has reported it, or it has been inferred.
    pub kv_capacity_tokens: Option<u64>,
    pub chosen_for: BTreeMap<RoutingReason, u64>,
    /// This and the next two count only the replies that said how many tokens were cached.
    pub prompt_tokens: u64,
    pub predicted_cached_tokens: u64,
    pub delivered_cached_tokens: u64,
}

impl PoolStatus {
    pub(super) fn of<W>(scheduler: &mut Scheduler<W>, now: Instant) -> Self {
        let (demand, backends) = (scheduler.demand(now), &scheduler.backends);
        let statuses = backends.states().iter().map(|state| {
            let (health, problem) = match &state.health {
                _ if state.is_leaving => ("leaving", None),
                BackendHealth::Unknown => ("unknown", None),
                BackendHealth::Up => {
                    ("up", state.refuses_credential.then(|| "it refuses the pool's `api_key`".to_owned()))
                }
                BackendHealth::Down(problem) => ("down", Some(problem.clone())),
            };
            let memory = state.memory.usage(now);
            BackendStatus {
                url: state.backend.url.clone(),
                engine: Some(state.backend.engine()).filter(|engine| *engine != Engine::Auto),
                health,
                problem,
                breaker: state.breaker.state_name(now),
                weight: state.weight,
                ramp: state.slow_start.factor(backends.policy.warmup.ramp.0, now),
                limit: state.limit.value(backends.policy.concurrency),
                in_flight: state.in_flight(),
                awaiting_first_token: state.limit.awaiting_first_token(),
                attempts: state.counters.chosen_for.values().sum(),
                failures: state.counters.failures,
                others_in_flight: state.load.others(backends.prefill_rate.get(), now).requests.round(),
                resident_sessions: memory.resident_sessions,
                working_set_tokens: round_to_u64(memory.working_set),
                kv_capacity_tokens: state.memory.capacity.tokens().map(round_to_u64),
                chosen_for: state.counters.chosen_for.clone(),
                prompt_tokens: state.counters.prompt_tokens,
                predicted_cached_tokens: state.counters.predicted_cached_tokens,
                delivered_cached_tokens: state.counters.delivered_cached_tokens,
            }
        });
        let statuses: Vec<_> = statuses.collect();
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
            resident_sessions: statuses.iter().map(|backend| backend.resident_sessions).sum(),
            held_sessions: scheduler.held_sessions(),
            backends: statuses,
        }
    }
}
