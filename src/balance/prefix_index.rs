//! The prefix index: which backends have been sent which prompt prefixes, and which prefixes many prompts share.
//!
//! It maps the chained hash of each chunk of a prompt to the backends that hold it, so it acts as a trie and stores no
//! text. Its size is bounded on every insertion. Eviction approximates LRU with two generations of flat tables, of
//! which the older is dropped whole: an exact LRU would cost an allocation and several cache misses for each chunk.
//!
//! Most of a new prompt is never seen again, so only its first new chunk gets an entry. The other chunks are that
//! entry's *tail*, and are expanded into entries when a later prompt reaches them.

mod cache_model;

use std::{mem, ops::Range};

use foldhash::HashMap;
use smallvec::SmallVec;

use self::cache_model::CacheModel;
pub use self::cache_model::{CacheTime, ExpectedHit};
use crate::protocol::prefix::PrefixChunk;

/// The index's capacity in (chunk, backend) pairs, for each backend and for the whole pool. At one pair for each entry,
/// these sizes just fill a hash table.
const HOLDERS_PER_BACKEND: usize = 14 << 10;
const MIN_HOLDERS: usize = 28 << 10;
const MAX_HOLDERS: usize = 448 << 10;
/// A chunk is shared among conversations once this many prompts have diverged right after it.
const MIN_SHARED_BRANCHES: u8 = 4;
/// A chunk's heat decays by a factor of e over this many requests for each backend.
const HEAT_DECAY_REQUESTS_PER_BACKEND: f64 = 64.0;
/// This much heat may be coincidence, and does not count as popularity.
const HEAT_NOISE: f64 = 2.0;

/// A rank's number in the prefix index. It is stable across reloads, and is reused once the backend has left.
pub type CacheIndex = usize;

/// What is known about one chunk, which stands for the whole prefix that ends with it.
#[derive(Debug, Default, Clone)]
struct ChunkEntry {
    /// An exponentially decaying count of the requests that contained this chunk, as of request number `last_request`.
    heat: f64,
    last_request: u64,
    /// How many prompts had this as their last known chunk.
    branches: u8,
    /// The backends that were sent this chunk, in order, and when each last was.
    holders: SmallVec<[(CacheIndex, CacheTime); 1]>,
    /// The chunks that follow, as a range of the generation's `tails`. They have had the same history as this one.
    tail: Range<usize>,
}

#[derive(Default)]
struct IndexGeneration {
    entries: HashMap<u64, ChunkEntry>,
    tails: Vec<u64>,
    /// How many of `tails` have since been given entries.
    expanded: usize,
}

/// How much of a prompt one backend has been sent before.
#[derive(Debug, Clone, Copy, Default)]
pub struct PrefixMatch {
    /// The leading chunks that the backend was sent, and is not known to have lost.
    pub sent_chunks: usize,
    /// How many of those it is likely to have cached still.
    pub cached_chunks: usize,
    /// When it was last sent the last of `sent_chunks`.
    pub last_sent: CacheTime,
}

/// What the index knows about one prompt.
#[derive(Debug, Default)]
pub struct PrefixLookup {
    /// By [`CacheIndex`].
    pub matches: Vec<PrefixMatch>,
    /// One for each leading chunk, up to the last that is shared among conversations.
    pub popularity: Vec<ChunkPopularity>,
}

#[derive(Debug, Clone, Copy)]
pub struct ChunkPopularity {
    /// How many backends' worth of the recent traffic contains the chunk.
    pub backends: f64,
    /// The chunk's heat, divided by the number of backends.
    pub uses_per_backend: f64,
}

pub struct PrefixIndex {
    young: IndexGeneration,
    old: IndexGeneration,
    /// The (chunk, backend) pairs in the young generation.
    young_holders: usize,
    /// How many requests have been recorded, which is the clock that heat decays by.
    requests: u64,
    backends: usize,
    /// By [`CacheIndex`].
    pub caches: Vec<CacheModel>,
}

impl Default for PrefixIndex {
    fn default() -> Self {
        Self {
            young: IndexGeneration::default(),
            old: IndexGeneration::default(),
            young_holders: 0,
            requests: 0,
            backends: 1,
            caches: Vec::new(),
        }
    }
}

impl PrefixIndex {
    /// How many chunks are indexed, counting those in tails.
    pub fn len(&self) -> usize {
        self.young.len() + self.old.len()
    }

    pub fn set_backend_count(&mut self, count: usize) {
        self.backends = count.max(1);
    }

    /// Treats a backend's cache as empty. A new backend must be reset before any other use of its index.
    pub fn reset_backend(&mut self, backend: CacheIndex) {
        self.caches.resize_with(self.caches.len().max(backend + 1), CacheModel::default);
        self.caches[backend].reset();
    }

    /// Matches a prompt against every backend, and overwrites `lookup` with the result.
    pub fn look_up(&mut self, chunks: &[PrefixChunk], lookup: &mut PrefixLookup) {
        lookup.matches.clear();
        lookup.matches.resize(self.caches.len(), PrefixMatch::default());
        lookup.popularity.clear();
        let mut shared_chunks = 0;
        let known = self.expand_known_chunks(chunks);
        for (depth, entry) in chunks[..known].iter().map_while(|chunk| self.entry(chunk.hash)).enumerate() {
            for &(backend, last_sent) in &entry.holders {
                let (found, cache) = (&mut lookup.matches[backend], &self.caches[backend]);
                if found.sent_chunks == depth && cache.may_be_cached(last_sent) {
                    found.cached_chunks +=
                        usize::from(found.cached_chunks == depth && cache.is_likely_cached(last_sent));
                    (found.sent_chunks, found.last_sent) = (depth + 1, last_sent);
                }
            }
            if entry.branches >= MIN_SHARED_BRANCHES {
                shared_chunks = depth + 1;
            }
        }
        lookup.popularity.extend(chunks[..shared_chunks].iter().map(|chunk| self.popularity(chunk.hash)));
    }

    pub fn popularity(&self, chunk: u64) -> ChunkPopularity {
        let decay_requests = HEAT_DECAY_REQUESTS_PER_BACKEND * self.backends as f64;
        let total_heat = decay_requests * (1.0 - (-(self.requests as f64) / decay_requests).exp());
        let heat = self.entry(chunk).map_or(0.0, |entry| entry.heat_at(self.requests, decay_requests));
        let count = self.backends as f64;
        ChunkPopularity {
            backends: count * (heat - HEAT_NOISE).max(0.0) / (total_heat + count),
            uses_per_backend: heat / count,
        }
    }

    /// Records that a caller's prompt was sent to `backend`, and returns the time on that backend's clock.
    /// `unique_bytes` is the part of the prompt that is not a common prefix.
    pub fn record(&mut self, chunks: &[PrefixChunk], backend: CacheIndex, unique_bytes: usize) -> CacheTime {
        self.requests += 1;
        let (now, decay_requests) = (self.requests, HEAT_DECAY_REQUESTS_PER_BACKEND * self.backends as f64);
        let (last_sent, mut has_branched) = (self.caches[backend].advance(unique_bytes), false);
        self.insert(chunks, backend, last_sent, |entry| {
            if entry.last_request > 0 && !mem::replace(&mut has_branched, true) {
                entry.branches = entry.branches.saturating_add(1);
            }
            (entry.heat, entry.last_request) = (entry.heat_at(now, decay_requests) + 1.0, now);
        });
        last_sent
    }

    /// Records that a prefix was sent only to be cached, which adds nothing to its popularity.
    pub fn record_warmup(&mut self, chunks: &[PrefixChunk], backend: CacheIndex) {
        let last_sent = self.caches[backend].advance(0);
        self.insert(chunks, backend, last_sent, |_| {});
    }

    fn entry(&self, chunk: u64) -> Option<&ChunkEntry> {
        self.young.entries.get(&chunk).or_else(|| self.old.entries.get(&chunk))
    }

    /// Returns how many leading chunks are known, having given each of them an entry with no tail.
    fn expand_known_chunks(&mut self, chunks: &[PrefixChunk]) -> usize {
        // A chunk never outlives those before it, so the search can end at the first unknown one.
        chunks.iter().take_while(|chunk| self.young.expand(chunk.hash) || self.old.expand(chunk.hash)).count()
    }

    /// Marks `backend` as a holder of each chunk, and moves the chunks to the young generation. Calls `visit` on each
    /// entry, from the last to the first.
    fn insert(
        &mut self,
        chunks: &[PrefixChunk],
        backend: CacheIndex,
        last_sent: CacheTime,
        mut visit: impl FnMut(&mut ChunkEntry),
    ) {
        let capacity = (HOLDERS_PER_BACKEND * self.backends).clamp(MIN_HOLDERS, MAX_HOLDERS);
        if 2 * (self.young_holders + chunks.len()) > capacity {
            mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
            self.young_holders = 0;
        }
        let known = self.expand_known_chunks(chunks);
        let (with_entries, tail) = chunks.split_at(chunks.len().min(known + 1));
        let start = self.young.tails.len();
        self.young.tails.extend(tail.iter().map(|chunk| chunk.hash));
        self.young_holders += tail.len();
        for (depth, chunk) in with_entries.iter().enumerate().rev() {
            let entry = self.young.entries.entry(chunk.hash).or_insert_with(|| {
                let old = if depth < known { self.old.entries.remove(&chunk.hash) } else { None };
                old.inspect(|entry| self.young_holders += entry.holders.len())
                    .unwrap_or_else(|| ChunkEntry { tail: start..start + tail.len(), ..ChunkEntry::default() })
            });
            visit(entry);
            match entry.holders.binary_search_by_key(&backend, |(backend, _)| *backend) {
                Ok(position) => entry.holders[position].1 = last_sent,
                Err(position) => {
                    entry.holders.insert(position, (backend, last_sent));
                    self.young_holders += 1;
                }
            }
        }
    }
}

impl IndexGeneration {
    fn len(&self) -> usize {
        self.entries.len() + self.tails.len() - self.expanded
    }

    /// Returns whether `chunk` has an entry. If that has a tail, the next chunk gets an entry and inherits the rest.
    fn expand(&mut self, chunk: u64) -> bool {
        let Some(entry) = self.entries.get_mut(&chunk) else { return false };
        if let Some(next) = entry.tail.next() {
            let next_entry = ChunkEntry { tail: mem::take(&mut entry.tail), ..entry.clone() };
            self.entries.insert(self.tails[next], next_entry);
            self.expanded += 1;
        }
        true
    }

    fn clear(&mut self) {
        self.entries.clear();
        self.tails.clear();
        self.expanded = 0;
    }
}

impl ChunkEntry {
    fn heat_at(&self, request: u64, decay_requests: f64) -> f64 {
        if self.last_request == 0 {
            0.0
        } else {
            self.heat * (-((request - self.last_request) as f64) / decay_requests).exp()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_matches_as_far_as_it_follows_one_that_was_seen_once() {
        let (mut index, mut lookup) = (PrefixIndex::default(), PrefixLookup::default());
        (0..2).for_each(|backend| index.reset_backend(backend));
        let prompt = |hashes: &[u64]| hashes.iter().map(|&hash| PrefixChunk { hash, end: 0 }).collect::<Vec<_>>();
        index.record(&prompt(&[1, 2, 3, 4, 5]), 0, 100);
        index.record(&prompt(&[1, 2, 6, 7]), 1, 100);
        for (hashes, cached_chunks) in
            [(&[1, 2, 3, 4, 8][..], [4, 2]), (&[1, 2, 6, 7], [2, 4]), (&[1, 2, 3, 4, 5], [5, 2])]
        {
            index.look_up(&prompt(hashes), &mut lookup);
            assert_eq!([0, 1].map(|backend| lookup.matches[backend].cached_chunks), cached_chunks, "{hashes:?}");
        }
        assert_eq!(index.len(), 7);
    }

    #[test]
    fn endless_prompts_leave_it_bounded_and_a_shared_prefix_in_place() {
        let (mut index, mut lookup) = (PrefixIndex::default(), PrefixLookup::default());
        (0..3).for_each(|backend| index.reset_backend(backend));
        let prompt = |number: u64| [0, 1, 10 * number + 2, 10 * number + 3].map(|hash| PrefixChunk { hash, end: 0 });
        for (number, backend) in (0..40_000).zip((0..3).cycle()) {
            index.record(&prompt(number), backend, 100);
            if number % 1000 == 999 {
                index.reset_backend(0);
            }
        }
        index.look_up(&prompt(0), &mut lookup);
        assert!((MIN_HOLDERS / 3..=MIN_HOLDERS).contains(&index.len()));
        assert_eq!(lookup.matches.iter().map(|found| found.cached_chunks).collect::<Vec<_>>(), [0, 2, 2]);
        assert!(lookup.popularity.len() == 2 && lookup.popularity[1].backends > 0.9, "{lookup:?}");
    }
}
