//! Which backends have been sent which prefixes, and which prefixes many prompts share.
//!
//! It holds hashes and no text, and is bounded whenever it is added to. Entries are kept in two flat generations, of which
//! the older is dropped whole. An exact LRU would cost an allocation and several cache misses for each piece.
//!
//! Most of a new prompt is never seen again, so only its first new piece gets an entry. The others are that entry's tail,
//! and get theirs when a later prompt reaches them.

use std::{mem, ops::Range};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::memory::{Memory, Stamp};
use crate::{balance::seat::Slot, protocol::prefix::PrefixChunk};

/// The holdings that are kept for each backend, and the bounds on them all. With an entry each, they just fill a table.
const HOLDINGS_EACH: usize = 14 << 10;
const HOLDINGS: (usize, usize) = (28 << 10, 448 << 10);
/// Prompts must have parted this often after a piece for it to be more than one conversation's.
const MANY_BRANCHES: u8 = 4;
/// A piece's heat fades over this many requests for each backend.
const HEAT_MEMORY: f64 = 64.0;
/// This much heat may be chance.
const CHANCE: f64 = 2.0;

#[derive(Debug, Default, Clone)]
struct Entry {
    /// The requests that lately went through it, as of request number `seen`.
    heat: f64,
    seen: u64,
    branches: u8,
    /// In order of slot.
    holders: SmallVec<[(Slot, Stamp); 1]>,
    /// In its generation's `tails`. Those pieces have had the same history as this one.
    tail: Range<usize>,
}

#[derive(Default)]
struct Generation {
    entries: HashMap<u64, Entry>,
    tails: Vec<u64>,
    /// How many of `tails` have since got entries.
    unfolded: usize,
}

/// How much of a prompt one backend was sent.
#[derive(Debug, Clone, Copy, Default)]
pub struct Match {
    /// The pieces that it was sent, and those that it is thought to hold still.
    pub sent: usize,
    pub held: usize,
    /// When it was last sent the last of them.
    pub stamp: Stamp,
}

/// What the index knows of one prompt.
#[derive(Debug, Default)]
pub struct Survey {
    /// By slot.
    pub matches: Vec<Match>,
    /// For each piece up to the last at which many prompts part.
    pub popularity: Vec<Popularity>,
}

#[derive(Debug, Clone, Copy)]
pub struct Popularity {
    /// How many backends' worth of the recent traffic has the piece.
    pub backends: f64,
    /// Its recent uses, for each backend.
    pub uses_each: f64,
}

pub struct Index {
    young: Generation,
    old: Generation,
    /// Of the young.
    holdings: usize,
    requests: u64,
    backends: usize,
    /// By slot.
    pub memories: Vec<Memory>,
}

impl Index {
    pub fn new() -> Self {
        Self {
            young: Generation::default(),
            old: Generation::default(),
            holdings: 0,
            requests: 0,
            backends: 1,
            memories: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.young.len() + self.old.len()
    }

    pub fn set_backends(&mut self, count: usize) {
        self.backends = count.max(1);
    }

    /// Readies a slot for a backend that holds nothing.
    pub fn open(&mut self, slot: Slot) {
        self.memories.resize_with(self.memories.len().max(slot + 1), Memory::default);
        self.memories[slot].start_afresh();
    }

    pub fn survey(&mut self, pieces: &[PrefixChunk], survey: &mut Survey) {
        survey.matches.clear();
        survey.matches.resize(self.memories.len(), Match::default());
        survey.popularity.clear();
        let mut branched = 0;
        let known = self.reach(pieces);
        for (depth, entry) in pieces[..known].iter().map_while(|piece| self.entry(piece.hash)).enumerate() {
            for &(slot, stamp) in &entry.holders {
                let (found, memory) = (&mut survey.matches[slot], &self.memories[slot]);
                if found.sent == depth && memory.may_hold(stamp) {
                    found.held += usize::from(found.held == depth && memory.holds(stamp));
                    (found.sent, found.stamp) = (depth + 1, stamp);
                }
            }
            if entry.branches >= MANY_BRANCHES {
                branched = depth + 1;
            }
        }
        survey.popularity.extend(pieces[..branched].iter().map(|piece| self.popularity(piece.hash)));
    }

    pub fn popularity(&self, piece: u64) -> Popularity {
        let memory = HEAT_MEMORY * self.backends as f64;
        let all = memory * (1.0 - (-(self.requests as f64) / memory).exp());
        let heat = self.entry(piece).map_or(0.0, |entry| entry.heat_at(self.requests, memory));
        let count = self.backends as f64;
        Popularity { backends: count * (heat - CHANCE).max(0.0) / (all + count), uses_each: heat / count }
    }

    /// Notes a caller's request. `private` is its bytes that others do not share.
    pub fn record(&mut self, pieces: &[PrefixChunk], slot: Slot, private: usize) -> Stamp {
        self.requests += 1;
        let (now, memory) = (self.requests, HEAT_MEMORY * self.backends as f64);
        let (stamp, mut has_parted) = (self.memories[slot].advance(private), false);
        self.hold(pieces, slot, stamp, |entry| {
            if entry.seen > 0 && !mem::replace(&mut has_parted, true) {
                entry.branches = entry.branches.saturating_add(1);
            }
            (entry.heat, entry.seen) = (entry.heat_at(now, memory) + 1.0, now);
        });
        stamp
    }

    /// Notes a prefix that was sent only to be cached.
    pub fn prime(&mut self, pieces: &[PrefixChunk], slot: Slot) {
        let stamp = self.memories[slot].advance(0);
        self.hold(pieces, slot, stamp, |_| {});
    }

    fn entry(&self, piece: u64) -> Option<&Entry> {
        self.young.entries.get(&piece).or_else(|| self.old.entries.get(&piece))
    }

    /// How many leading pieces are known. Each of them then has an entry with no tail.
    fn reach(&mut self, pieces: &[PrefixChunk]) -> usize {
        // A piece never outlasts those before it, so the search ends at the first that is new.
        pieces.iter().take_while(|piece| self.young.unfold(piece.hash) || self.old.unfold(piece.hash)).count()
    }

    /// Visits the last piece first.
    fn hold(&mut self, pieces: &[PrefixChunk], slot: Slot, stamp: Stamp, mut visit: impl FnMut(&mut Entry)) {
        if 2 * (self.holdings + pieces.len()) > (HOLDINGS_EACH * self.backends).clamp(HOLDINGS.0, HOLDINGS.1) {
            mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
            self.holdings = 0;
        }
        let known = self.reach(pieces);
        let (with_entries, tail) = pieces.split_at(pieces.len().min(known + 1));
        let start = self.young.tails.len();
        self.young.tails.extend(tail.iter().map(|piece| piece.hash));
        self.holdings += tail.len();
        for (depth, piece) in with_entries.iter().enumerate().rev() {
            let entry = self.young.entries.entry(piece.hash).or_insert_with(|| {
                let old = if depth < known { self.old.entries.remove(&piece.hash) } else { None };
                old.inspect(|entry| self.holdings += entry.holders.len())
                    .unwrap_or_else(|| Entry { tail: start..start + tail.len(), ..Entry::default() })
            });
            visit(entry);
            match entry.holders.binary_search_by_key(&slot, |(slot, _)| *slot) {
                Ok(at) => entry.holders[at].1 = stamp,
                Err(at) => {
                    entry.holders.insert(at, (slot, stamp));
                    self.holdings += 1;
                }
            }
        }
    }
}

impl Generation {
    fn len(&self) -> usize {
        self.entries.len() + self.tails.len() - self.unfolded
    }

    /// Whether `piece` has an entry. If that has a tail, the next piece gets an entry, and the rest of the tail.
    fn unfold(&mut self, piece: u64) -> bool {
        let Some(entry) = self.entries.get_mut(&piece) else { return false };
        if let Some(next) = entry.tail.next() {
            let heir = Entry { tail: mem::take(&mut entry.tail), ..entry.clone() };
            self.entries.insert(self.tails[next], heir);
            self.unfolded += 1;
        }
        true
    }

    fn clear(&mut self) {
        self.entries.clear();
        self.tails.clear();
        self.unfolded = 0;
    }
}

impl Entry {
    fn heat_at(&self, request: u64, memory: f64) -> f64 {
        if self.seen == 0 { 0.0 } else { self.heat * (-((request - self.seen) as f64) / memory).exp() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_matches_as_far_as_it_follows_one_that_was_seen_once() {
        let (mut index, mut survey) = (Index::new(), Survey::default());
        (0..2).for_each(|slot| index.open(slot));
        let prompt = |hashes: &[u64]| hashes.iter().map(|&hash| PrefixChunk { hash, end: 0 }).collect::<Vec<_>>();
        index.record(&prompt(&[1, 2, 3, 4, 5]), 0, 100);
        index.record(&prompt(&[1, 2, 6, 7]), 1, 100);
        for (hashes, held) in [(&[1, 2, 3, 4, 8][..], [4, 2]), (&[1, 2, 6, 7], [2, 4]), (&[1, 2, 3, 4, 5], [5, 2])] {
            index.survey(&prompt(hashes), &mut survey);
            assert_eq!([0, 1].map(|slot| survey.matches[slot].held), held, "{hashes:?}");
        }
        assert_eq!(index.len(), 7);
    }

    #[test]
    fn endless_prompts_leave_it_bounded_and_a_shared_prefix_in_place() {
        let (mut index, mut survey) = (Index::new(), Survey::default());
        (0..3).for_each(|slot| index.open(slot));
        let prompt = |number: u64| [0, 1, 10 * number + 2, 10 * number + 3].map(|hash| PrefixChunk { hash, end: 0 });
        for (number, slot) in (0..40_000).zip((0..3).cycle()) {
            index.record(&prompt(number), slot, 100);
            if number % 1000 == 999 {
                index.open(0);
            }
        }
        index.survey(&prompt(0), &mut survey);
        assert!((HOLDINGS.0 / 3..=HOLDINGS.0).contains(&index.len()));
        assert_eq!(survey.matches.iter().map(|found| found.held).collect::<Vec<_>>(), [0, 2, 2]);
        assert!(survey.popularity.len() == 2 && survey.popularity[1].backends > 0.9, "{survey:?}");
    }
}
