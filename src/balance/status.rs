//! A pool at one instant, as `/status` and the gauges show it.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::Serialize;
use tokio::time::Instant;

use super::{routing::Reason, scheduler::Scheduler};
use crate::{
    balance::BackendHealth,
    policy::{Engine, Priority, Routing},
};

#[derive(Debug, Serialize)]
pub struct PoolStatus {
    pub routing: Routing,
    pub queued: usize,
    pub queued_by_priority: IndexMap<&'static str, usize>,
    pub in_flight: u32,
    pub demand: f64,
    /// Whether `slo.ttft` is being held to strictly.
    pub overloaded: bool,
    /// The pieces of prompts that the prefix index knows.
    pub indexed_pieces: usize,
    pub discovery: Option<DiscoveryStatus>,
    pub backends: Vec<BackendStatus>,
}

#[derive(Debug, Serialize)]
pub struct DiscoveryStatus {
    pub found: usize,
    /// Why those may be out of date.
    pub problem: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct BackendStatus {
    pub url: String,
    /// `None` until it has been detected.
    pub engine: Option<Engine>,
    pub health: &'static str,
    /// Why it is down.
    pub problem: Option<String>,
    pub breaker: &'static str,
    pub weight: f64,
    /// The share of its weight that it has reached.
    pub ramp: f64,
    pub limit: u32,
    pub in_flight: u32,
    pub awaiting_first_token: u32,
    pub attempts: u64,
    pub failures: u64,
    /// Requests that other gateways are thought to have on it.
    pub others_in_flight: f64,
    pub chosen_for: BTreeMap<Reason, u64>,
    /// In the replies that said how many were cached.
    pub prompt_tokens: u64,
    pub predicted_cached_tokens: u64,
    pub delivered_cached_tokens: u64,
}

impl PoolStatus {
    pub(super) fn of<W>(scheduler: &mut Scheduler<W>, now: Instant) -> Self {
        let (demand, backends) = (scheduler.demand(now), &scheduler.backends);
        let statuses = backends.states().iter().map(|seat| {
            let (health, problem) = match &seat.health {
                _ if seat.is_leaving => ("leaving", None),
                BackendHealth::Unknown => ("unknown", None),
                BackendHealth::Up => ("up", None),
                BackendHealth::Down(problem) => ("down", Some(problem.clone())),
            };
            BackendStatus {
                url: seat.backend.url.clone(),
                engine: Some(seat.backend.engine()).filter(|engine| *engine != Engine::Auto),
                health,
                problem,
                breaker: seat.breaker.state(now),
                weight: seat.weight,
                ramp: seat.ramp(backends.policy.warmup.ramp.0, now),
                limit: seat.limit.value(backends.policy.concurrency),
                in_flight: seat.in_flight(),
                awaiting_first_token: seat.limit.awaiting_first_token(),
                attempts: seat.tally.chosen.values().sum(),
                failures: seat.tally.failures,
                others_in_flight: seat.burden.others(backends.prefill_rate.get(), now).requests.round(),
                chosen_for: seat.tally.chosen.clone(),
                prompt_tokens: seat.tally.prompted,
                predicted_cached_tokens: seat.tally.predicted,
                delivered_cached_tokens: seat.tally.delivered,
            }
        });
        Self {
            routing: backends.policy.routing,
            queued: scheduler.queued(),
            queued_by_priority: Priority::ALL.map(|class| (class.name(), scheduler.queued_in(class))).into(),
            in_flight: backends.in_flight(),
            demand,
            overloaded: scheduler.is_overloaded(now),
            indexed_pieces: backends.affinity.indexed(),
            discovery: backends
                .discovered
                .as_ref()
                .map(|it| DiscoveryStatus { found: it.endpoints.len(), problem: it.problem.clone() }),
            backends: statuses.collect(),
        }
    }
}
