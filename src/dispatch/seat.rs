//! What the scheduler knows of one backend.

use std::sync::Arc;

use tokio::time::Instant;

use super::breaker::Breaker;
use crate::backend::{Backend, Health};

#[derive(Debug)]
pub struct Seat {
    pub backend: Arc<Backend>,
    pub weight: f64,
    pub health: Health,
    pub breaker: Breaker,
    pub in_flight: u32,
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
            breaker: Breaker::new(now),
            in_flight: 0,
            credit: 0.0,
            attempts: 0,
            failures: 0,
        }
    }

    pub fn is_up(&self) -> bool {
        !matches!(self.health, Health::Down(_))
    }

    /// Whether it would be sent a request if it had room.
    pub fn is_usable(&self, now: Instant) -> bool {
        self.is_up() && self.breaker.admits(now)
    }
}
