//! The in-memory response cache: an LRU bounded in bytes, with a TTL and purging.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
    time::Duration,
};

use moka::{policy::EvictionPolicy, sync::Cache};
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::{key::CacheKey, response::CachedResponse, semantic::IndexGuard};
use crate::{call::tenant::Owner, policy::ExactCacheConfig};

/// The memory that an entry uses beyond its response and its question.
const ENTRY_OVERHEAD_BYTES: usize = 512;
/// One entry may use at most `max_size / MAX_ENTRY_DIVISOR`, so that it cannot evict all the others.
const MAX_ENTRY_DIVISOR: usize = 4;
/// How many purges are remembered for computing a `PurgeEpoch`.
const MAX_RECENT_PURGES: usize = 64;

/// A cached response, with what is needed to expire it, purge it and find it by meaning.
pub struct CacheEntry {
    pub response: CachedResponse,
    pub owner: Owner,
    pub model: Option<String>,
    /// When the request that produced the response arrived.
    pub requested_at: Instant,
    pub stored_at: Instant,
    /// The response's age when it was stored, which is above zero if it came from another cache.
    pub initial_age: Duration,
    pub question: Option<Box<CachedQuestion>>,
}

/// What the semantic cache keeps of a request.
pub struct CachedQuestion {
    pub text: Box<str>,
    pub request_id: Box<str>,
    pub embedding: OnceLock<Box<[i8]>>,
    /// The memory that is counted for the embedding and for the entry in the semantic index.
    pub index_bytes: usize,
    /// Dropping this removes the question from the semantic index.
    pub index_guard: Mutex<Option<IndexGuard>>,
}

impl CacheEntry {
    pub fn age(&self) -> Duration {
        self.initial_age + self.stored_at.elapsed()
    }

    fn bytes(&self) -> usize {
        let question = self.question.as_ref().map_or(0, |question| question.text.len() + question.index_bytes);
        ENTRY_OVERHEAD_BYTES + self.response.bytes() + question
    }
}

/// Selects the entries to purge: those that match both fields. `None` matches everything.
#[derive(Debug, Clone, Default)]
pub struct Purge {
    pub owner: Option<Owner>,
    pub model: Option<String>,
}

impl Purge {
    fn matches(&self, owner: Owner, model: Option<&str>) -> bool {
        self.owner.is_none_or(|purged| purged == owner) && (self.model.is_none() || self.model.as_deref() == model)
    }
}

/// The serial number of the last purge that matched a given owner and model. A response is stored only if this has not
/// changed since its request began, so that a generation which was running cannot undo a purge.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PurgeEpoch(usize);

/// This process's cached responses. It is kept across reloads.
pub struct LocalCache {
    state: RwLock<LocalCacheState>,
    /// Held during a scan of all entries, so that a purge cannot miss those that a resize is moving.
    scan_lock: Mutex<()>,
}

struct LocalCacheState {
    entries: Cache<CacheKey, Arc<CacheEntry>>,
    config: ExactCacheConfig,
    /// The latest purges, oldest first.
    recent_purges: VecDeque<Purge>,
    /// How many came before those. Each is assumed to have matched everything.
    forgotten_purges: usize,
}

impl LocalCacheState {
    fn epoch(&self, owner: Owner, model: Option<&str>) -> PurgeEpoch {
        PurgeEpoch(
            self.forgotten_purges
                + self.recent_purges.iter().rposition(|purge| purge.matches(owner, model)).map_or(0, |at| at + 1),
        )
    }
}

impl LocalCache {
    pub fn new(config: ExactCacheConfig) -> Self {
        Self {
            state: RwLock::new(LocalCacheState {
                entries: build(config),
                config,
                recent_purges: VecDeque::new(),
                forgotten_purges: 0,
            }),
            scan_lock: Mutex::default(),
        }
    }

    /// Applies a new size limit and TTL. moka cannot change those, so the entries are moved to a new cache.
    pub fn resize(&self, config: ExactCacheConfig) {
        if self.state.read().config == config {
            return;
        }
        let (_scanning, mut state) = (self.scan_lock.lock(), self.state.write());
        let entries = build(config);
        let before = std::mem::replace(&mut state.entries, entries.clone());
        state.config = config;
        drop(state);
        before.iter().for_each(|(key, entry)| drop(entries.entry(*key).or_insert(entry)));
    }

    pub fn epoch(&self, owner: Owner, model: Option<&str>) -> PurgeEpoch {
        self.state.read().epoch(owner, model)
    }

    pub fn get(&self, key: &CacheKey) -> Option<Arc<CacheEntry>> {
        let state = self.state.read();
        state.entries.get(key).filter(|entry| entry.age() < state.config.ttl.0)
    }

    /// Stores an entry, unless it is too large or a matching purge has happened since `epoch` was read.
    pub fn put(&self, key: CacheKey, entry: Arc<CacheEntry>, epoch: PurgeEpoch) {
        let state = self.state.read();
        if state.epoch(entry.owner, entry.model.as_deref()) == epoch
            && entry.bytes() <= state.config.max_size.0 / MAX_ENTRY_DIVISOR
        {
            state.entries.insert(key, entry);
        }
    }

    /// Removes `entry`, unless another has replaced it under `key`.
    pub fn evict(&self, key: &CacheKey, entry: &Arc<CacheEntry>) {
        let entries = &self.state.read().entries;
        if entries.get(key).is_some_and(|current| Arc::ptr_eq(&current, entry)) {
            entries.invalidate(key);
        }
    }

    /// Removes the matching entries and returns how many there were. This scans the whole cache.
    pub fn purge(&self, purge: &Purge) -> u64 {
        let (_scanning, mut state) = (self.scan_lock.lock(), self.state.write());
        state.recent_purges.push_back(purge.clone());
        if state.recent_purges.len() > MAX_RECENT_PURGES {
            state.forgotten_purges += state.recent_purges.drain(..MAX_RECENT_PURGES / 2).count();
        }
        let entries = state.entries.clone();
        drop(state);
        let matching = entries.iter().filter(|(_, entry)| purge.matches(entry.owner, entry.model.as_deref()));
        matching.filter_map(|(key, _)| entries.remove(&*key)).count() as u64
    }

    /// The number of entries and their total bytes, after running pending evictions.
    pub fn size(&self) -> (u64, u64) {
        let entries = self.state.read().entries.clone();
        entries.run_pending_tasks();
        (entries.entry_count(), entries.weighted_size())
    }
}

fn build(config: ExactCacheConfig) -> Cache<CacheKey, Arc<CacheEntry>> {
    Cache::builder()
        // moka's default, TinyLFU, would refuse new entries once the cache is full.
        .eviction_policy(EvictionPolicy::lru())
        .max_capacity(config.max_size.0 as u64)
        .weigher(|_, entry: &Arc<CacheEntry>| u32::try_from(entry.bytes()).unwrap_or(u32::MAX))
        .time_to_live(config.ttl.0)
        // moka drops an entry some time after removing it, but its question must leave the index at once.
        .eviction_listener(|_, entry: Arc<CacheEntry>, _| {
            drop(entry.question.as_ref().map(|it| it.index_guard.lock().take()));
        })
        .build()
}
