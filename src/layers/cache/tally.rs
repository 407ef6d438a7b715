//! What the caches have done.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use indexmap::IndexMap;
use serde::Serialize;

use crate::call::timeline::Cached;

/// The requests, and the tokens that were not paid for, by each result.
#[derive(Default)]
pub struct Tally([(AtomicU64, AtomicU64); Cached::ALL.len()]);

#[derive(Debug, Serialize)]
pub struct Counts {
    pub requests: IndexMap<&'static str, u64>,
    pub saved_tokens: IndexMap<&'static str, u64>,
}

impl Tally {
    pub fn count(&self, result: Cached) {
        self.0[result as usize].0.fetch_add(1, Relaxed);
    }

    pub fn save(&self, result: Cached, tokens: u64) {
        self.0[result as usize].1.fetch_add(tokens, Relaxed);
    }

    pub fn counts(&self) -> Counts {
        let of = |result: Cached| &self.0[result as usize];
        let saving = [Cached::Hit, Cached::SemanticHit, Cached::Collapsed];
        Counts {
            requests: Cached::ALL.map(|result| (result.name(), of(result).0.load(Relaxed))).into(),
            saved_tokens: saving.map(|result| (result.name(), of(result).1.load(Relaxed))).into(),
        }
    }
}
