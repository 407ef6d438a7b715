//! Answers that are used again: for the same request, for one in flight at the same time, and for a rewording.
//!
//! There is one shelf of answers, by exact key. The semantic cache is an index into it, so the two have the same
//! bound, the same expiry and the same rules on who may share.

mod answer;
mod commons;
mod consult;
mod fill;
mod flights;
mod key;
mod semantic;
mod shelf;
mod tally;

use std::sync::Arc;

use serde::Serialize;

#[cfg(feature = "testing")]
pub use self::semantic::harness::SemanticHarness;
use self::{
    commons::Commons,
    flights::Flights,
    semantic::{SemanticCache, SemanticStatus},
    shelf::Shelf,
    tally::{Counts, Tally},
};
pub use self::{consult::ResponseCache, shelf::Purge};
use crate::{
    policy::{ExactCacheConfig, Settings, SharedFeature},
    store::{SharedStore, StoreUnavailable},
    upstream::net::Network,
};

/// The caches of one policy.
pub struct Caches {
    rules: ExactCacheConfig,
    /// Without it, only the semantic cache serves what is on the shelf.
    is_exact: bool,
    shelf: Arc<Shelf>,
    flights: Arc<Flights>,
    tally: Arc<Tally>,
    semantic: Option<SemanticCache>,
    commons: Option<Commons>,
}

#[derive(Debug, Serialize)]
pub struct CacheStatus {
    pub entries: u64,
    pub bytes: u64,
    /// Generations that are being recorded.
    pub in_flight: usize,
    #[serde(flatten)]
    pub counts: Counts,
    pub semantic: Option<SemanticStatus>,
}

impl Caches {
    /// `None` if the policy has none. What `before` holds is kept.
    pub fn new(
        policy: &Settings,
        before: Option<&Self>,
        network: &Arc<dyn Network>,
        store: Option<&Arc<SharedStore>>,
    ) -> Option<Arc<Self>> {
        let rules = policy.cache.exact.or(policy.cache.semantic.as_ref().map(|_| ExactCacheConfig::default()))?;
        let semantic =
            policy.cache.semantic.as_ref().map(|semantic| {
                SemanticCache::new(semantic, before.and_then(|before| before.semantic.as_ref()), network)
            });
        let (shelf, flights, tally) = match before {
            Some(before) => (before.shelf.clone(), before.flights.clone(), before.tally.clone()),
            None => (Arc::new(Shelf::new(rules)), Arc::default(), Arc::default()),
        };
        shelf.resize(rules);
        let store = store.filter(|store| store.shares(SharedFeature::Cache) && policy.cache.exact.is_some());
        let commons = store
            .map(|store| Commons::new(store.clone(), shelf.clone(), before.and_then(|before| before.commons.as_ref())));
        Some(Arc::new(Self { rules, is_exact: policy.cache.exact.is_some(), shelf, flights, tally, semantic, commons }))
    }

    /// Whether readiness should wait for the embedding model.
    pub fn is_loading(&self) -> bool {
        self.semantic.as_ref().is_some_and(SemanticCache::is_loading)
    }

    /// Returns how many answers went from this process's memory, which is purged even if the store cannot be.
    pub async fn purge(&self, purge: Purge) -> Result<u64, StoreUnavailable> {
        let (answers, named) = (self.shelf.clone(), purge.clone());
        let count = tokio::task::spawn_blocking(move || answers.purge(&named)).await.unwrap_or(0);
        if let Some(commons) = &self.commons {
            commons.purge(&purge, self.rules.ttl.0).await?;
        }
        Ok(count)
    }

    /// Frees what has expired, which otherwise waits for traffic.
    pub fn tidy(&self) {
        self.shelf.size();
    }

    pub fn status(&self) -> CacheStatus {
        let ((entries, bytes), semantic) = (self.shelf.size(), self.semantic.as_ref().map(SemanticCache::status));
        CacheStatus { entries, bytes, in_flight: self.flights.len(), counts: self.tally.counts(), semantic }
    }
}
