//! The answers that are kept, bounded in bytes. The least recently used make way.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
    time::Duration,
};

use moka::{policy::EvictionPolicy, sync::Cache};
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::{answer::Answer, key::Key, semantic::IndexGuard};
use crate::{call::tenant::Owner, policy::ExactCacheConfig};

/// What an entry takes beyond its answer and its question.
const OVERHEAD: usize = 512;
/// One answer may take at most this fraction of the memory, so that it cannot flush all others.
const FRACTION: usize = 4;
const REMEMBERED: usize = 64;

pub struct Entry {
    pub answer: Answer,
    pub owner: Owner,
    pub model: Option<String>,
    /// When its request arrived.
    pub begun: Instant,
    pub stored: Instant,
    /// How old it was by then, if it came from another cache.
    pub age_on_arrival: Duration,
    pub question: Option<Box<Question>>,
}

/// What the semantic cache keeps of a request.
pub struct Question {
    pub text: Box<str>,
    pub request_id: Box<str>,
    pub embedding: OnceLock<Box<[i8]>>,
    /// Room for that, and for the listing.
    pub reserved: usize,
    pub listing: Mutex<Option<IndexGuard>>,
}

impl Entry {
    pub fn age(&self) -> Duration {
        self.age_on_arrival + self.stored.elapsed()
    }

    fn bytes(&self) -> usize {
        let question = self.question.as_ref().map_or(0, |question| question.text.len() + question.reserved);
        OVERHEAD + self.answer.bytes() + question
    }
}

/// Which answers to drop. Both conditions must hold.
#[derive(Debug, Clone, Default)]
pub struct Purge {
    pub owner: Option<Owner>,
    pub model: Option<String>,
}

impl Purge {
    fn names(&self, owner: Owner, model: Option<&str>) -> bool {
        self.owner.is_none_or(|named| named == owner) && (self.model.is_none() || self.model.as_deref() == model)
    }
}

/// The number of the last purge that named a tenant and model. An answer that was begun before it is not stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Epoch(usize);

pub struct Shelf {
    stock: RwLock<Stock>,
    /// Held for a pass over all entries, so that a purge cannot miss those that are being moved.
    sweeping: Mutex<()>,
}

struct Stock {
    entries: Cache<Key, Arc<Entry>>,
    rules: ExactCacheConfig,
    /// The last few, oldest first. Those that are forgotten are taken to have named everything.
    purges: VecDeque<Purge>,
    forgotten: usize,
}

impl Stock {
    fn epoch(&self, owner: Owner, model: Option<&str>) -> Epoch {
        Epoch(self.forgotten + self.purges.iter().rposition(|purge| purge.names(owner, model)).map_or(0, |at| at + 1))
    }
}

impl Shelf {
    pub fn new(rules: ExactCacheConfig) -> Self {
        Self {
            stock: RwLock::new(Stock { entries: build(rules), rules, purges: VecDeque::new(), forgotten: 0 }),
            sweeping: Mutex::default(),
        }
    }

    /// moka's bounds are fixed, so the entries move to another cache.
    pub fn resize(&self, rules: ExactCacheConfig) {
        if self.stock.read().rules == rules {
            return;
        }
        let (_sweeping, mut stock) = (self.sweeping.lock(), self.stock.write());
        let entries = build(rules);
        let before = std::mem::replace(&mut stock.entries, entries.clone());
        stock.rules = rules;
        drop(stock);
        before.iter().for_each(|(key, entry)| drop(entries.entry(*key).or_insert(entry)));
    }

    pub fn epoch(&self, owner: Owner, model: Option<&str>) -> Epoch {
        self.stock.read().epoch(owner, model)
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Entry>> {
        let stock = self.stock.read();
        stock.entries.get(key).filter(|entry| entry.age() < stock.rules.ttl.0)
    }

    pub fn put(&self, key: Key, entry: Arc<Entry>, begun: Epoch) {
        let stock = self.stock.read();
        if stock.epoch(entry.owner, entry.model.as_deref()) == begun
            && entry.bytes() <= stock.rules.max_size.0 / FRACTION
        {
            stock.entries.insert(key, entry);
        }
    }

    /// Unless it has been replaced.
    pub fn evict(&self, key: &Key, entry: &Arc<Entry>) {
        let entries = &self.stock.read().entries;
        if entries.get(key).is_some_and(|held| Arc::ptr_eq(&held, entry)) {
            entries.invalidate(key);
        }
    }

    pub fn purge(&self, purge: &Purge) -> u64 {
        let (_sweeping, mut stock) = (self.sweeping.lock(), self.stock.write());
        stock.purges.push_back(purge.clone());
        if stock.purges.len() > REMEMBERED {
            stock.forgotten += stock.purges.drain(..REMEMBERED / 2).count();
        }
        let entries = stock.entries.clone();
        drop(stock);
        let named = entries.iter().filter(|(_, entry)| purge.names(entry.owner, entry.model.as_deref()));
        named.filter_map(|(key, _)| entries.remove(&*key)).count() as u64
    }

    /// The entries and their bytes, once evictions have caught up.
    pub fn size(&self) -> (u64, u64) {
        let entries = self.stock.read().entries.clone();
        entries.run_pending_tasks();
        (entries.entry_count(), entries.weighted_size())
    }
}

fn build(rules: ExactCacheConfig) -> Cache<Key, Arc<Entry>> {
    Cache::builder()
        // The default policy would refuse newcomers once the cache is full.
        .eviction_policy(EvictionPolicy::lru())
        .max_capacity(rules.max_size.0 as u64)
        .weigher(|_, entry: &Arc<Entry>| u32::try_from(entry.bytes()).unwrap_or(u32::MAX))
        .time_to_live(rules.ttl.0)
        // moka frees an entry some time after it has removed it.
        .eviction_listener(|_, entry: Arc<Entry>, _| drop(entry.question.as_ref().map(|it| it.listing.lock().take())))
        .build()
}
