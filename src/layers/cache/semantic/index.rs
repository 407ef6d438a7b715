//! Finds the stored questions that have nearly the words of a new one.
//!
//! A partition is scanned whole. That reads 16 bytes for each question, and makes removal trivial.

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

/// How many are worth a closer look.
const SHORTLIST: usize = 8;

/// Where a question belongs. Only those of one partition are ever compared.
#[derive(Debug, Clone, Copy)]
pub struct IndexPosition {
    pub partition: PartitionId,
    pub sketch: u128,
}

/// All of the request but its question; the terms of the question that cannot be reworded; the embedding model.
pub type PartitionId = (CacheKey, u64, u64);

#[derive(Default)]
pub struct QuestionIndex {
    partitions: RwLock<HashMap<PartitionId, Partition>>,
    serial: AtomicU64,
}

/// Both are in the same order.
#[derive(Default)]
struct Partition {
    sketches: Vec<u128>,
    keys: IndexMap<u64, CacheKey>,
}

/// A question stays in the index until this is dropped.
pub struct IndexGuard {
    index: Arc<QuestionIndex>,
    partition: PartitionId,
    serial: u64,
}

impl QuestionIndex {
    pub fn insert(self: &Arc<Self>, IndexPosition { partition, sketch }: IndexPosition, key: CacheKey) -> IndexGuard {
        let (serial, mut partitions) = (self.serial.fetch_add(1, Relaxed), self.partitions.write());
        let listed = partitions.entry(partition).or_default();
        listed.sketches.push(sketch);
        listed.keys.insert(serial, key);
        IndexGuard { index: self.clone(), partition, serial }
    }

    /// Those whose sketches differ in at most `near` bits: the closest first, and among equals the newest.
    pub fn shortlist(&self, place: IndexPosition, mut near: u32) -> Vec<CacheKey> {
        let partitions = self.partitions.read();
        let Some(Partition { sketches, keys }) = partitions.get(&place.partition) else { return Vec::new() };
        let mut best: Vec<(u32, CacheKey)> = Vec::new();
        for (at, sketch) in sketches.iter().enumerate().rev() {
            let distance = (sketch ^ place.sketch).count_ones();
            if distance <= near {
                best.insert(best.partition_point(|(closer, _)| *closer <= distance), (distance, keys[at]));
                best.truncate(SHORTLIST);
                near = best.get(SHORTLIST - 1).map_or(near, |(farthest, _)| farthest.saturating_sub(1));
            }
        }
        best.into_iter().map(|(_, key)| key).collect()
    }
}

impl Drop for IndexGuard {
    fn drop(&mut self) {
        let mut partitions = self.index.partitions.write();
        let Some(Partition { sketches, keys }) = partitions.get_mut(&self.partition) else { return };
        if let Some((at, ..)) = keys.swap_remove_full(&self.serial) {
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
