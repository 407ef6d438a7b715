//! The cache's counters of requests and saved tokens, for `/status` and the metrics.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use indexmap::IndexMap;
use serde::Serialize;

use crate::call::timeline::CacheResult;

/// For each lookup result: the number of requests, and the tokens that did not have to be generated.
#[derive(Default)]
pub struct CacheCounters([(AtomicU64, AtomicU64); CacheResult::ALL.len()]);

/// A snapshot of the counters, by the result's name.
#[derive(Debug, Serialize)]
pub struct CacheCounts {
    pub requests: IndexMap<&'static str, u64>,
    pub saved_tokens: IndexMap<&'static str, u64>,
}

impl CacheCounters {
    pub fn count(&self, result: CacheResult) {
        self.0[result as usize].0.fetch_add(1, Relaxed);
    }

    pub fn add_saved_tokens(&self, result: CacheResult, tokens: u64) {
        self.0[result as usize].1.fetch_add(tokens, Relaxed);
    }

    pub fn snapshot(&self) -> CacheCounts {
        let of = |result: CacheResult| &self.0[result as usize];
        let saving = [CacheResult::Hit, CacheResult::SemanticHit, CacheResult::Collapsed];
        CacheCounts {
            requests: CacheResult::ALL.map(|result| (result.name(), of(result).0.load(Relaxed))).into(),
            saved_tokens: saving.map(|result| (result.name(), of(result).1.load(Relaxed))).into(),
        }
    }
}
