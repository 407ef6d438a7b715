//! The response cache. It answers a request from an identical earlier one (exact cache), from an identical one that is
//! still running (single-flight), or from a reworded earlier one (semantic cache).
//!
//! Responses are stored once, in the [`LocalCache`], by exact key. The semantic cache is an index into it, so the two
//! have the same size limit, TTL and rules on who may share a response.

mod coalescing;
mod counters;
mod fill;
mod key;
mod layer;
mod local;
mod response;
mod semantic;
mod shared;

use std::sync::Arc;

use serde::Serialize;

#[cfg(feature = "testing")]
pub use self::semantic::harness::SemanticHarness;
use self::{
    coalescing::CacheFlights,
    counters::{CacheCounters, CacheCounts},
    local::LocalCache,
    semantic::{SemanticCache, SemanticStatus},
    shared::SharedCache,
};
pub use self::{layer::ResponseCache, local::Purge};
use crate::{
    call::error::Code,
    policy::{ExactCacheConfig, Settings, SharedFeature},
    store::{SharedStore, StoreUnavailable},
    upstream::net::Network,
};

/// The caches of one policy.
pub struct Caches {
    config: ExactCacheConfig,
    /// Whether `cache.exact` is set. If not, stored responses are served only by the semantic cache.
    is_exact: bool,
    local: Arc<LocalCache>,
    flights: Arc<CacheFlights>,
    counters: Arc<CacheCounters>,
    semantic: Option<SemanticCache>,
    shared: Option<SharedCache>,
}

/// The `cache` member of `/status`.
#[derive(Debug, Serialize)]
pub struct CacheStatus {
    pub entries: u64,
    pub bytes: u64,
    /// Generations that are being recorded.
    pub in_flight: usize,
    #[serde(flatten)]
    pub counts: CacheCounts,
    pub semantic: Option<SemanticStatus>,
}

impl Caches {
    /// `None` if the policy enables no cache. Entries and counters carry over from `before`, the previous policy's.
    pub fn new(
        policy: &Settings,
        before: Option<&Self>,
        network: &Arc<dyn Network>,
        store: Option<&Arc<SharedStore>>,
    ) -> Option<Arc<Self>> {
        let config = policy.cache.exact.or(policy.cache.semantic.as_ref().map(|_| ExactCacheConfig::default()))?;
        let semantic =
            policy.cache.semantic.as_ref().map(|semantic| {
                SemanticCache::new(semantic, before.and_then(|before| before.semantic.as_ref()), network)
            });
        let (local, flights, counters) = match before {
            Some(before) => (before.local.clone(), before.flights.clone(), before.counters.clone()),
            None => (Arc::new(LocalCache::new(config)), CacheFlights::new(Code::Overloaded, 0), Arc::default()),
        };
        local.resize(config);
        let store = store.filter(|store| store.shares(SharedFeature::Cache) && policy.cache.exact.is_some());
        let shared = store.map(|store| {
            SharedCache::new(store.clone(), local.clone(), before.and_then(|before| before.shared.as_ref()))
        });
        Some(Arc::new(Self {
            config,
            is_exact: policy.cache.exact.is_some(),
            local,
            flights,
            counters,
            semantic,
            shared,
        }))
    }

    /// Whether readiness should wait for the embedding model.
    pub fn is_loading(&self) -> bool {
        self.semantic.as_ref().is_some_and(SemanticCache::is_loading)
    }

    /// Removes the matching entries here and in the shared store, and returns how many were removed here. The local
    /// cache is purged even if the store is unavailable.
    pub async fn purge(&self, purge: Purge) -> Result<u64, StoreUnavailable> {
        let (local, scope) = (self.local.clone(), purge.clone());
        let count = tokio::task::spawn_blocking(move || local.purge(&scope)).await.unwrap_or(0);
        if let Some(shared) = &self.shared {
            shared.purge(&purge, self.config.ttl.0).await?;
        }
        Ok(count)
    }

    /// Frees expired entries, which moka otherwise does only when the cache is used.
    pub fn evict_expired(&self) {
        self.local.size();
    }

    pub fn status(&self) -> CacheStatus {
        let ((entries, bytes), semantic) = (self.local.size(), self.semantic.as_ref().map(SemanticCache::status));
        CacheStatus {
            entries,
            bytes,
            in_flight: self.flights.running_flights(),
            counts: self.counters.snapshot(),
            semantic,
        }
    }
}
