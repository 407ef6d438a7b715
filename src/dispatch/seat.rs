//! What the scheduler knows of one backend.

use std::sync::Arc;

use tokio::time::Instant;

use super::{breaker::Breaker, limit::Limit};
use crate::backend::{Backend, Health};

#[derive(Debug)]
pub struct Seat {
    pub backend: Arc<Backend>,
    pub weight: f64,
    pub health: Health,
    /// The policy no longer lists it. It stays until its requests have ended, so that its count is
    /// right if it is listed again.
    pub is_leaving: bool,
    pub breaker: Breaker,
    pub limit: Limit,
    /// Its claim on the next turn of a round robin.
    pub credit: f64,
    pub attempts: u64,
    pub failures: u64,
}

impl Seat {
    pub fn new(backend: Arc<Backend>, weight: f64, now: Instant) -> Self {
        Self {
            backend,
            weight,
            health: Health::Unknown,
            is_leaving: false,
            breaker: Breaker::new(now),
            limit: Limit::new(now),
            credit: 0.0,
            attempts: 0,
            failures: 0,
        }
    }

    pub fn in_flight(&self) -> u32 {
        self.limit.in_flight()
    }

    pub fn is_up(&self) -> bool {
        !self.is_leaving && !matches!(self.health, Health::Down(_))
    }

    /// Whether it would be sent a request if it had room.
    pub fn is_usable(&self, now: Instant) -> bool {
        self.is_up() && self.breaker.admits(now)
    }

    pub fn set_health(&mut self, health: Health, now: Instant) {
        // What failed while it was away is not held against what has come back.
        if matches!(self.health, Health::Down(_)) && health == Health::Up {
            self.breaker.reset(now);
        }
        self.health = health;
    }
}
