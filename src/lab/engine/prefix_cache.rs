//! The simulated engine's prefix cache.

use std::num::NonZeroUsize;

use lru::LruCache;

use crate::runtime::hash::xxh3_64_with_seed;

/// An LRU cache of fixed-size blocks. As in vLLM, a block's key is a chained hash of the whole prefix that it ends.
pub struct PrefixCache {
    block_bytes: usize,
    /// `None` if the capacity is zero.
    blocks: Option<LruCache<u64, ()>>,
}

impl PrefixCache {
    pub fn new(blocks: usize, block_bytes: usize) -> Self {
        Self { block_bytes, blocks: NonZeroUsize::new(blocks).map(LruCache::sparse) }
    }

    /// Caches `text`, and returns how many of its leading bytes were cached already.
    pub fn touch(&mut self, salt: u64, text: &[u8]) -> usize {
        let Some(blocks) = &mut self.blocks else { return 0 };
        let chain = text.chunks_exact(self.block_bytes).scan(salt, |hash, block| {
            *hash = xxh3_64_with_seed(block, *hash);
            Some(*hash)
        });
        let chain: Vec<u64> = chain.collect();
        let hits = chain.iter().take_while(|hash| blocks.contains(hash)).count();
        // Insert in reverse, so that a prefix is evicted after the blocks that extend it.
        for hash in chain.into_iter().rev() {
            blocks.put(hash, ());
        }
        hits * self.block_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_match_and_are_evicted_from_the_tail() {
        let mut cache = PrefixCache::new(4, 2);
        assert_eq!(cache.touch(0, b"aabbcc"), 0);
        assert_eq!(cache.touch(0, b"aabbc"), 4);
        assert_eq!(cache.touch(0, b"xxbb"), 0);
        assert_eq!(cache.touch(0, b"aabbcc"), 4);
    }
}
