//! A pool at one instant, as `/status` and the gauges show it.

use serde::Serialize;
use tokio::time::Instant;

use super::scheduler::Scheduler;
use crate::{
    backend::Health,
    policy::{Engine, Routing},
};

#[derive(Debug, Serialize)]
pub struct PoolStatus {
    pub routing: Routing,
    pub queued: usize,
    pub in_flight: u32,
    pub backends: Vec<BackendStatus>,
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
    pub limit: u32,
    pub in_flight: u32,
    pub attempts: u64,
    pub failures: u64,
}

impl PoolStatus {
    pub(super) fn of<W>(scheduler: &Scheduler<W>, now: Instant) -> Self {
        let backends = scheduler.seats().iter().map(|seat| {
            let (health, problem) = match &seat.health {
                Health::Unknown => ("unknown", None),
                Health::Up => ("up", None),
                Health::Down(problem) => ("down", Some(problem.clone())),
            };
            BackendStatus {
                url: seat.backend.url.clone(),
                engine: Some(seat.backend.engine()).filter(|engine| *engine != Engine::Auto),
                health,
                problem,
                breaker: seat.breaker.state(now),
                weight: seat.weight,
                limit: scheduler.policy().concurrency.0,
                in_flight: seat.in_flight,
                attempts: seat.attempts,
                failures: seat.failures,
            }
        });
        Self {
            routing: scheduler.policy().routing,
            queued: scheduler.queued(),
            in_flight: scheduler.seats().iter().map(|seat| seat.in_flight).sum(),
            backends: backends.collect(),
        }
    }
}
