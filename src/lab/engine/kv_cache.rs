//! The simulated engine's KV memory, which running requests and cached prefixes share.

use foldhash::HashMap;
use lru::LruCache;

use crate::runtime::hash::xxh3_64_with_seed;

/// A fixed number of blocks. A running request pins its own, and the rest are evicted in LRU order.
///
/// As in vLLM, a block's key is a [chained hash](block_keys) of the whole prefix that it ends.
pub struct KvCache {
    capacity: usize,
    /// How many running requests use each block.
    pinned: HashMap<u64, u32>,
    /// Pinned blocks that have no key, since they are not full or hold new output.
    anonymous: usize,
    evictable: LruCache<u64, ()>,
}

/// The keys of a prompt's blocks, from their contents.
pub fn block_keys(salt: u64, blocks: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u64> {
    let chain = blocks.into_iter().scan(salt, |hash, block| {
        *hash = xxh3_64_with_seed(block.as_ref(), *hash);
        Some(*hash)
    });
    chain.collect()
}

impl KvCache {
    pub fn new(blocks: usize) -> Self {
        Self { capacity: blocks, pinned: HashMap::default(), anonymous: 0, evictable: LruCache::unbounded() }
    }

    /// The share of the memory that running requests hold.
    pub fn usage(&self) -> f64 {
        if self.capacity == 0 { 0.0 } else { (self.used() as f64 / self.capacity as f64).min(1.0) }
    }

    /// Whether these blocks, and `anonymous` more, fit beside those of the running requests. With a capacity of zero
    /// nothing is cached, and everything fits.
    pub fn fits(&self, keys: &[u64], anonymous: usize) -> bool {
        let shared = keys.partition_point(|key| self.pinned.contains_key(key));
        self.capacity == 0 || self.used() + keys.len() - shared + anonymous <= self.capacity
    }

    /// Pins blocks, evicting others to make room. Returns how many of the leading ones were cached already.
    pub fn pin(&mut self, keys: &[u64], anonymous: usize) -> usize {
        let is_cached = |key: &&u64| self.capacity > 0 && self.pinned.contains_key(key) || self.evictable.contains(key);
        let hits = keys.iter().take_while(is_cached).count();
        for key in keys {
            self.evictable.pop(key);
            *self.pinned.entry(*key).or_default() += 1;
        }
        self.anonymous += anonymous;
        self.evict();
        hits
    }

    /// Undoes [`pin`](Self::pin). The first `computed` blocks stay cached.
    pub fn unpin(&mut self, keys: &[u64], anonymous: usize, computed: usize) {
        self.anonymous -= anonymous;
        // In reverse, so that a prefix is evicted after the blocks that extend it.
        for (position, key) in keys.iter().enumerate().rev() {
            let Some(users) = self.pinned.get_mut(key) else { continue };
            *users -= 1;
            if *users == 0 && self.pinned.remove(key).is_some() && position < computed {
                self.evictable.put(*key, ());
            }
        }
        self.evict();
    }

    /// Caches a prompt at once. Returns how many of its leading blocks were cached already.
    pub fn touch(&mut self, keys: &[u64]) -> usize {
        let hits = self.pin(keys, 0);
        self.unpin(keys, 0, keys.len());
        hits
    }

    fn used(&self) -> usize {
        self.pinned.len() + self.anonymous
    }

    fn evict(&mut self) {
        while self.used() + self.evictable.len() > self.capacity && self.evictable.pop_lru().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(text: &str) -> Vec<u64> {
        block_keys(0, text.as_bytes().chunks_exact(2))
    }

    #[test]
    fn prefixes_match_and_are_evicted_from_the_tail() {
        let mut cache = KvCache::new(4);
        assert_eq!(["aabbcc", "aabbc", "xxbb", "aabbcc"].map(|text| cache.touch(&keys(text))), [0, 2, 0, 2]);
    }

    #[test]
    fn running_requests_share_prefixes_and_push_out_cached_ones() {
        let mut cache = KvCache::new(4);
        cache.touch(&keys("xxyy"));
        cache.pin(&keys("aabb"), 1);
        assert!(cache.fits(&keys("aabbcc"), 0) && !cache.fits(&keys("ddee"), 0));
        cache.unpin(&keys("aabb"), 1, 1);
        assert_eq!(["xxyy", "aabb"].map(|text| cache.touch(&keys(text))), [1, 1]);
    }
}
