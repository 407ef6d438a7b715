//! Nearest-neighbour search over stored questions, by the Hamming distance between 128-bit sketches of their words.
//!
//! A search scans one partition linearly. That reads only 16 bytes for each question, and keeps removal trivial.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use indexmap::IndexMap;
use parking_lot::RwLock;

use crate::layers::cache::key::CacheKey;

/// The most questions that a search hands to the verifier.
const MAX_CANDIDATES: usize = 8;

/// A question's partition and sketch. Questions are compared only within a partition.
#[derive(Debug, Clone, Copy)]
pub struct IndexPosition {
    pub partition: PartitionId,
    pub sketch: u128,
}

/// What two questions must share exactly: the cache key of the rest of the request, the hash of the terms that cannot
/// be reworded, and the id of the embedding model.
pub type PartitionId = (CacheKey, u64, u64);

/// Maps questions to the cache keys of their answers.
#[derive(Default)]
pub struct QuestionIndex {
    partitions: RwLock<HashMap<PartitionId, IndexPartition>>,
    next_id: AtomicU64,
}

/// Parallel arrays: `sketches[i]` belongs to the `i`th entry of `keys`, which maps an [`IndexGuard`]'s id to a cache
/// key.
#[derive(Default)]
struct IndexPartition {
    sketches: Vec<u128>,
    keys: IndexMap<u64, CacheKey>,
}

/// Removes a question from the index when dropped, so the index follows the cache's evictions.
pub struct IndexGuard {
    index: Arc<QuestionIndex>,
    partition: PartitionId,
    id: u64,
}

impl QuestionIndex {
    pub fn insert(self: &Arc<Self>, IndexPosition { partition, sketch }: IndexPosition, key: CacheKey) -> IndexGuard {
        let (id, mut partitions) = (self.next_id.fetch_add(1, Relaxed), self.partitions.write());
        let entries = partitions.entry(partition).or_default();
        entries.sketches.push(sketch);
        entries.keys.insert(id, key);
        IndexGuard { index: self.clone(), partition, id }
    }

    /// The keys of up to [`MAX_CANDIDATES`] questions whose sketches differ in at most `max_distance` bits. The closest
    /// come first, and among equals the newest.
    pub fn nearest(&self, position: IndexPosition, mut max_distance: u32) -> Vec<CacheKey> {
        let partitions = self.partitions.read();
        let Some(IndexPartition { sketches, keys }) = partitions.get(&position.partition) else { return Vec::new() };
        let mut best: Vec<(u32, CacheKey)> = Vec::new();
        for (at, sketch) in sketches.iter().enumerate().rev() {
            let distance = (sketch ^ position.sketch).count_ones();
            if distance <= max_distance {
                best.insert(best.partition_point(|(closer, _)| *closer <= distance), (distance, keys[at]));
                best.truncate(MAX_CANDIDATES);
                max_distance =
                    best.get(MAX_CANDIDATES - 1).map_or(max_distance, |(farthest, _)| farthest.saturating_sub(1));
            }
        }
        best.into_iter().map(|(_, key)| key).collect()
    }
}

impl Drop for IndexGuard {
    fn drop(&mut self) {
        let mut partitions = self.index.partitions.write();
        let Some(IndexPartition { sketches, keys }) = partitions.get_mut(&self.partition) else { return };
        if let Some((at, ..)) = keys.swap_remove_full(&self.id) {
            sketches.swap_remove(at);
        }
        if keys.is_empty() {
            partitions.remove(&self.partition);
        } else if keys.len() < sketches.capacity() / 8 {
            sketches.shrink_to(2 * keys.len());
            keys.shrink_to(2 * keys.len());
        }
    }
}
