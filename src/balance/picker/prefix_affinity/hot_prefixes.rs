//! The most popular shared prefixes, with their text, for `warmup.prefixes`.

use std::sync::Arc;

use crate::balance::{prefix_index::PrefixIndex, report::WarmupRequest};

/// To evict the least popular prefix, a new one must be this many times as popular.
const HYSTERESIS: f64 = 1.5;

/// The top `capacity` prefixes by popularity.
#[derive(Default)]
pub struct HotPrefixes {
    prefixes: Vec<HotPrefix>,
    capacity: usize,
}

struct HotPrefix {
    /// The hash of its last chunk.
    key: u64,
    /// `None` while the request is being built, or if it could not be.
    warmup: Option<Arc<WarmupRequest>>,
}

impl HotPrefixes {
    /// Sets how many prefixes are kept, and drops the least popular of any that no longer fit.
    pub fn set_capacity(&mut self, capacity: usize, index: &PrefixIndex) {
        self.capacity = capacity;
        self.sort(index);
        self.prefixes.truncate(capacity);
    }

    /// Adds a prefix if it is new and popular enough. If so, the caller should [`store`](Self::store) a request for it.
    pub fn try_admit(&mut self, key: u64, index: &PrefixIndex) -> bool {
        if self.capacity == 0 || self.prefixes.iter().any(|prefix| prefix.key == key) {
            return false;
        }
        if self.prefixes.len() >= self.capacity {
            let popularity = |key| index.popularity(key).backends;
            let coldest = self
                .prefixes
                .iter()
                .map(|prefix| popularity(prefix.key))
                .enumerate()
                .min_by(|a, b| a.1.total_cmp(&b.1));
            let Some((position, _)) = coldest.filter(|(_, coldest)| HYSTERESIS * coldest < popularity(key)) else {
                return false;
            };
            self.prefixes.swap_remove(position);
        }
        self.prefixes.push(HotPrefix { key, warmup: None });
        true
    }

    /// Attaches a warm-up request to its prefix, unless that has been evicted meanwhile.
    pub fn store(&mut self, request: WarmupRequest) {
        let key = request.prefix.chunks.last().map(|chunk| chunk.hash);
        if let Some(prefix) = self.prefixes.iter_mut().find(|prefix| Some(prefix.key) == key) {
            prefix.warmup = Some(Arc::new(request));
        }
    }

    /// The stored warm-up requests, hottest first.
    pub fn ranked(&mut self, index: &PrefixIndex) -> Vec<Arc<WarmupRequest>> {
        self.sort(index);
        self.prefixes.iter().filter_map(|prefix| prefix.warmup.clone()).collect()
    }

    fn sort(&mut self, index: &PrefixIndex) {
        self.prefixes.sort_by(|a, b| index.popularity(b.key).backends.total_cmp(&index.popularity(a.key).backends));
    }
}
