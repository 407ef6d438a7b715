//! What the scheduler knows of one backend.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{breaker::Breaker, burden::Burden, limit::Limit, outliers::Slowness, routing::Reason};
use crate::{
    balance::BackendHealth,
    call::backend::{Backend, ModelId},
};

/// The share of its weight with which a ramp begins.
const RAMP_FROM: f64 = 0.1;

/// A backend's place in the prefix index. It is reused once the backend has left.
pub type Slot = usize;

#[derive(Debug)]
pub struct Seat {
    pub backend: Arc<Backend>,
    pub slot: Slot,
    pub weight: f64,
    pub health: BackendHealth,
    /// The policy no longer lists it. It stays until its requests have ended, so that its count is
    /// right if it is listed again.
    pub is_leaving: bool,
    /// It has been listed from the start, and has not yet been up.
    pub is_founder: bool,
    /// When it came up, if that calls for a ramp.
    pub joined: Option<Instant>,
    pub breaker: Breaker,
    pub slowness: Slowness,
    pub limit: Limit,
    pub burden: Burden,
    pub adapters: Adapters,
    /// Its claim on the next turn of a round robin.
    pub credit: f64,
    pub tally: Tally,
}

#[derive(Debug, Default)]
pub struct Adapters {
    /// Those that it can serve, and those that are on its GPU.
    pub listed: Vec<ModelId>,
    pub active: Vec<ModelId>,
}

impl Adapters {
    pub fn is_active(&self, model: ModelId) -> bool {
        self.active.contains(&model)
    }
}

/// What has come of choosing it.
#[derive(Debug, Default)]
pub struct Tally {
    pub chosen: BTreeMap<Reason, u64>,
    pub failures: u64,
    /// Prompt tokens, and those that were cached, over the replies that said how many they had.
    pub prompted: u64,
    pub predicted: u64,
    pub delivered: u64,
}

impl Seat {
    pub fn new(backend: Arc<Backend>, slot: Slot, now: Instant) -> Self {
        Self {
            backend,
            slot,
            weight: 1.0,
            health: BackendHealth::Unknown,
            is_leaving: false,
            is_founder: false,
            joined: None,
            breaker: Breaker::new(now),
            slowness: Slowness::default(),
            limit: Limit::new(now),
            burden: Burden::new(now),
            adapters: Adapters::default(),
            credit: 0.0,
            tally: Tally::default(),
        }
    }

    pub fn in_flight(&self) -> u32 {
        self.limit.in_flight()
    }

    pub fn is_up(&self) -> bool {
        !self.is_leaving && !matches!(self.health, BackendHealth::Down(_))
    }

    /// Whether it would be sent a request if it had room.
    pub fn is_usable(&self, now: Instant) -> bool {
        self.is_up() && self.breaker.admits(now)
    }

    /// The share of its weight that it has reached.
    pub fn ramp(&self, length: Duration, now: Instant) -> f64 {
        let Some(age) = self.joined.map(|joined| now - joined).filter(|age| *age < length) else { return 1.0 };
        RAMP_FROM + (1.0 - RAMP_FROM) * age.div_duration_f64(length)
    }

    pub fn set_health(&mut self, health: BackendHealth, now: Instant) {
        if self.health != BackendHealth::Up && health == BackendHealth::Up {
            self.joined = (!std::mem::take(&mut self.is_founder)).then_some(now);
            // What failed while it was away is not held against what has come back.
            if self.health != BackendHealth::Unknown {
                self.breaker.reset(now);
            }
        }
        self.health = health;
    }
}
