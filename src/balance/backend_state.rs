//! The scheduler's state for one backend: a process at an address. Its load and its cache belong to its
//! [ranks](super::rank_state).

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use foldhash::HashSet;
use tokio::time::Instant;

use super::{
    circuit_breaker::CircuitBreaker,
    outlier_ejection::OutlierDetector,
    picker::RoutingReason,
    rank_state::CacheUsage,
    report::{BackendHealth, EngineSize},
    slow_start::SlowStart,
};
use crate::call::backend::{Backend, BackendId, ModelId};

/// All that a pool has counted and learned about one backend. It survives reloads.
#[derive(Debug)]
pub struct BackendState {
    pub backend: Arc<Backend>,
    /// Where its ranks are among the pool's, with any retired ones last.
    pub rank_positions: Range<usize>,
    /// How many ranks requests are routed to. With one, no rank is named and the engine chooses.
    pub rank_count: u32,
    pub size: EngineSize,
    /// The lowest rank that it has refused.
    pub missing_rank: Option<u32>,
    /// For a prefill engine, the last decoder that failed to get a KV cache from it.
    pub last_failed_decoder: Option<BackendId>,
    pub weight: f64,
    pub health: BackendHealth,
    /// Whether the backend has been removed from the pool. Its state is kept until its requests have ended, so that the
    /// count in flight is right if it is added again.
    pub is_leaving: bool,
    /// Whether the policy's `cordon` keeps new requests from it.
    pub is_cordoned: bool,
    pub slow_start: SlowStart,
    pub breaker: CircuitBreaker,
    pub outlier: OutlierDetector,
    pub models: BackendModels,
    /// Whether it has refused the pool's key since it last answered a request.
    pub refuses_credential: bool,

    /// A provider's latest error, and whether no request has succeeded since.
    pub last_error: Option<(String, bool)>,
    pub counters: BackendCounters,
}

/// The models of one backend.
#[derive(Debug, Default)]
pub struct BackendModels {
    /// Every name by which it is known to serve one. Empty if its list could not be read.
    pub listed: HashSet<ModelId>,
    /// The names in `listed` that are LoRA adapters.
    pub adapters: HashSet<ModelId>,
}

/// A backend's totals, for `/status` and the metrics.
#[derive(Debug, Default)]
pub struct BackendCounters {
    pub chosen_for: BTreeMap<RoutingReason, u64>,
    pub failures: u64,
    pub cache_usage: CacheUsage,
}

impl BackendState {
    pub fn new(backend: Arc<Backend>, now: Instant) -> Self {
        Self {
            backend,
            rank_positions: 0..0,
            rank_count: 1,
            size: EngineSize::default(),
            missing_rank: None,
            last_failed_decoder: None,
            weight: 1.0,
            health: BackendHealth::Unknown,
            is_leaving: false,
            is_cordoned: false,
            slow_start: SlowStart::default(),
            breaker: CircuitBreaker::new(now),
            outlier: OutlierDetector::default(),

            models: BackendModels::default(),
            refuses_credential: false,
            last_error: None,

            counters: BackendCounters::default(),
        }
    }

    /// How each of its ranks is named to the engine.
    pub fn rank_names(&self) -> impl Iterator<Item = Option<u32>> + use<> {
        let count = self.rank_count;
        (0..count).map(move |number| (count > 1).then_some(number))
    }

    /// Whether the backend is in the pool, not cordoned, and not known to be down.
    pub fn is_up(&self) -> bool {
        !self.is_leaving && !self.is_cordoned && !matches!(self.health, BackendHealth::Down(_))
    }

    /// Whether the backend would be sent a request if it had room: it is up, and its breaker allows one.
    pub fn is_usable(&self, now: Instant) -> bool {
        self.is_up() && self.breaker.admits(now)
    }

    /// Whether some request would be sent to it: it is usable, or its breaker is open only to some callers.
    pub fn serves_anyone(&self, now: Instant) -> bool {
        self.is_usable(now) || self.is_up() && self.breaker.attribution.is_in_doubt()
    }

    /// Makes the backend's monitor read its scrape plan again.
    pub fn wake_monitor(&self) {
        self.backend.activity.scrape_plan_changed.notify_one();
    }

    pub fn set_health(&mut self, health: BackendHealth, now: Instant) {
        if self.health != BackendHealth::Up && health == BackendHealth::Up {
            self.slow_start.start(now);
            self.wake_monitor();
            // Failures from while the backend was down say nothing about it now that it has recovered.
            if self.health != BackendHealth::Unknown {
                self.breaker.reset(now);
            }
        }
        self.health = health;
    }
}
