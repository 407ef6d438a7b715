//! The scheduler's state for one data-parallel rank of a backend.
//!
//! Ranks share a process and a port, but each has its own batch and its own KV cache. So requests are routed and limited
//! by rank, while health and the circuit breaker belong to the [backend](super::backend_state). A backend without data
//! parallelism has one rank.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    concurrency_limit::ConcurrencyLimit, load_estimate::LoadEstimate, prefix_index::CacheIndex, sessions::WorkingSet,
};
use crate::{
    call::backend::{BackendId, ModelId},
    policy::Concurrency,
    runtime::hash::xxh3_64_with_seed,
};

/// All that a pool has counted and learned about one rank. It survives reloads.
#[derive(Debug)]
pub struct RankState {
    pub backend: BackendId,
    /// Where its backend is among the pool's.
    pub backend_position: usize,
    pub number: u32,
    /// Whether its backend now has fewer ranks. Its state is kept until its requests have ended.
    pub is_retired: bool,
    pub index: CacheIndex,
    /// Its share of the pool's `concurrency`.
    pub concurrency: Concurrency,
    pub limit: ConcurrencyLimit,
    pub load: LoadEstimate,
    pub memory: WorkingSet,
    /// When it last took a session that had been held, and how long that should take to prefill.
    pub last_admitted: Option<(Instant, Duration)>,
    /// When it last took a starved one without having room.
    pub last_forced: Option<Instant>,
    /// Set while the backend is a gateway that is holding sessions: its room in KV memory, less what they need.
    pub reported_kv_room: Option<f64>,
    /// The LoRA adapters that are on its GPU.
    pub loaded_adapters: Vec<ModelId>,
    /// Its current weight in smooth weighted round robin, which `least_loaded` also uses to break ties.
    pub round_robin_credit: f64,
    pub attempts: u64,
    pub cache_usage: CacheUsage,
}

/// Totals over the replies that said how many of their tokens were cached.
#[derive(Debug, Default, Clone, Copy, serde::Serialize)]
#[expect(clippy::struct_field_names, reason = "they are members of `/status`")]
pub struct CacheUsage {
    pub prompt_tokens: u64,
    pub predicted_cached_tokens: u64,
    pub delivered_cached_tokens: u64,
}

impl RankState {
    pub fn new(backend: BackendId, number: u32, index: CacheIndex, now: Instant) -> Self {
        Self {
            backend,
            backend_position: 0,
            number,
            is_retired: false,
            index,
            concurrency: Concurrency::Auto,
            limit: ConcurrencyLimit::new(now),
            load: LoadEstimate::new(now),
            memory: WorkingSet::default(),
            last_admitted: None,
            last_forced: None,
            reported_kv_room: None,
            loaded_adapters: Vec::new(),
            round_robin_credit: 0.0,
            attempts: 0,
            cache_usage: CacheUsage::default(),
        }
    }

    /// What it is known by in rendezvous hashing. Every gateway computes the same key.
    pub fn hash_key(&self) -> u64 {
        if self.number == 0 { self.backend.0 } else { xxh3_64_with_seed(&self.number.to_le_bytes(), self.backend.0) }
    }

    pub fn in_flight(&self) -> u32 {
        self.limit.in_flight()
    }

    /// The current limit on its requests in flight.
    pub fn max_in_flight(&self) -> u32 {
        self.limit.value(self.concurrency)
    }

    pub fn has_slot(&self, now: Instant) -> bool {
        self.limit.has_room(self.concurrency, now)
    }

    /// The room in its KV memory, in tokens. An idle rank always has room: a miss there delays nobody.
    pub fn kv_room(&self, now: Instant) -> f64 {
        if self.in_flight() == 0 { f64::INFINITY } else { self.memory.room(now) }
    }

    /// The room that a session of this size must find. It is capped, so that the largest sessions do not need an empty engine.
    pub fn kv_needed(&self, tokens: f64) -> f64 {
        self.memory.capacity.tokens().map_or(tokens, |capacity| tokens.min(capacity / 2.0))
    }
}

impl CacheUsage {
    /// It saturates, since an engine may report anything.
    pub fn add(&mut self, prompt: u64, predicted: u64, delivered: u64) {
        self.prompt_tokens = self.prompt_tokens.saturating_add(prompt);
        self.predicted_cached_tokens = self.predicted_cached_tokens.saturating_add(predicted);
        self.delivered_cached_tokens = self.delivered_cached_tokens.saturating_add(delivered);
    }
}
