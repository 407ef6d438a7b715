//! The scheduler's state for one backend.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashSet;
use tokio::time::Instant;

use super::{
    circuit_breaker::CircuitBreaker, concurrency_limit::ConcurrencyLimit, load_estimate::LoadEstimate,
    outlier_ejection::OutlierDetector, picker::RoutingReason, prefix_index::BackendIndex, report::BackendHealth,
    sessions::WorkingSet, slow_start::SlowStart,
};
use crate::call::backend::{Backend, ModelId};

/// All that a pool has counted and learned about one backend. It survives reloads.
#[derive(Debug)]
pub struct BackendState {
    pub backend: Arc<Backend>,
    pub index: BackendIndex,
    pub weight: f64,
    pub health: BackendHealth,
    /// Whether the backend has been removed from the pool. Its state is kept until its requests have ended, so that the
    /// count in flight is right if it is added again.
    pub is_leaving: bool,
    pub slow_start: SlowStart,
    pub breaker: CircuitBreaker,
    pub outlier: OutlierDetector,
    pub limit: ConcurrencyLimit,
    pub load: LoadEstimate,
    pub memory: WorkingSet,
    /// When it last took a session that had been held, and how long that should take to prefill.
    pub last_admitted: Option<(Instant, Duration)>,
    /// When it last took a starved one without having room.
    pub last_forced: Option<Instant>,
    /// Set while the backend is a gateway that is holding sessions: its room in KV memory, less what they need.
    pub reported_kv_room: Option<f64>,
    pub models: BackendModels,
    /// Whether it has refused the pool's key since it last answered a request.
    pub refuses_credential: bool,
    /// Its current weight in smooth weighted round robin, which `least_loaded` also uses to break ties.
    pub round_robin_credit: f64,
    pub counters: BackendCounters,
}

/// The models of one backend.
#[derive(Debug, Default)]
pub struct BackendModels {
    /// Every name by which it is known to serve one. Empty if its list could not be read.
    pub listed: HashSet<ModelId>,
    /// The names in `listed` that are LoRA adapters.
    pub adapters: HashSet<ModelId>,
    /// The adapters that are on its GPU.
    pub loaded_adapters: Vec<ModelId>,
}

/// A backend's totals, for `/status` and the metrics.
#[derive(Debug, Default)]
pub struct BackendCounters {
    pub chosen_for: BTreeMap<RoutingReason, u64>,
    pub failures: u64,
    /// This and the next two count only the replies that said how many tokens were cached.
    pub prompt_tokens: u64,
    pub predicted_cached_tokens: u64,
    pub delivered_cached_tokens: u64,
}

impl BackendState {
    pub fn new(backend: Arc<Backend>, index: BackendIndex, now: Instant) -> Self {
        Self {
            backend,
            index,
            weight: 1.0,
            health: BackendHealth::Unknown,
            is_leaving: false,
            slow_start: SlowStart::default(),
            breaker: CircuitBreaker::new(now),
            outlier: OutlierDetector::default(),
            limit: ConcurrencyLimit::new(now),
            load: LoadEstimate::new(now),
            memory: WorkingSet::default(),
            last_admitted: None,
            last_forced: None,
            reported_kv_room: None,
            models: BackendModels::default(),
            refuses_credential: false,
            round_robin_credit: 0.0,
            counters: BackendCounters::default(),
        }
    }

    pub fn in_flight(&self) -> u32 {
        self.limit.in_flight()
    }

    /// Whether the backend is in the pool and not known to be down.
    pub fn is_up(&self) -> bool {
        !self.is_leaving && !matches!(self.health, BackendHealth::Down(_))
    }

    /// Whether the backend would be sent a request if it had room: it is up, and its breaker allows one.
    pub fn is_usable(&self, now: Instant) -> bool {
        self.is_up() && self.breaker.admits(now)
    }

    /// Whether some request would be sent to it: it is usable, or its breaker is open only to some callers.
    pub fn serves_anyone(&self, now: Instant) -> bool {
        self.is_usable(now) || self.is_up() && self.breaker.attribution.is_in_doubt()
    }

    /// The room in its KV memory, in tokens. An idle engine always has room: a miss there delays nobody.
    pub fn kv_room(&self, now: Instant) -> f64 {
        if self.in_flight() == 0 { f64::INFINITY } else { self.memory.room(now) }
    }

    /// The room that a session of this size must find. It is capped, so that the largest sessions do not need an empty engine.
    pub fn kv_needed(&self, tokens: f64) -> f64 {
        self.memory.capacity.tokens().map_or(tokens, |capacity| tokens.min(capacity / 2.0))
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

impl BackendCounters {
    /// Counts a reply that said how many of its tokens were cached. It saturates, since an engine may report anything.
    pub fn add_cache_usage(&mut self, prompt: u64, predicted: u64, delivered: u64) {
        self.prompt_tokens = self.prompt_tokens.saturating_add(prompt);
        self.predicted_cached_tokens = self.predicted_cached_tokens.saturating_add(predicted);
        self.delivered_cached_tokens = self.delivered_cached_tokens.saturating_add(delivered);
    }
}
