//! The order in which waiters are served, and which of them is shed when there are too many.
//!
//! Classes are served in order of priority, except that a waiting class earns a share of all that is
//! served ahead of it. Within a class, tenants take turns by start-time fair queueing, in tokens.
//! A tenant's own waiters go by rank, which is their arrival plus a handicap, so none is passed for ever.

use std::{
    cmp::Ordering,
    collections::{BinaryHeap, VecDeque},
    num::NonZeroUsize,
};

use indexmap::IndexMap;
use lru::LruCache;
use tokio::time::Instant;

use crate::{call::tenant::TenantId, policy::Priority};

/// What a waiting class earns for each token served ahead of it, which makes its share a tenth.
const FLOOR: f64 = 1.0 / 9.0;
/// A class is not shed for another while it holds less than this fraction of the queue.
const KEPT_SHARE: usize = 20;
/// Tenants that have nothing waiting or running are remembered up to this many.
const MAX_RESTING: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// A request's call on the queue.
#[derive(Debug, Clone, Copy)]
pub struct QueueClaim {
    pub tenant: TenantId,
    pub class: Priority,
    pub weight: f64,
    pub tokens: f64,
    pub bytes: usize,
}

/// A place in the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    class: Priority,
    tenant: TenantId,
    rank: Rank,
}

/// The bound that the queue has broken.
#[derive(Debug, Clone, Copy)]
pub enum Fullness {
    Places(usize),
    Bytes(usize),
}

/// With a serial number, for those of the same instant.
type Rank = (Instant, u64);

struct Entry<T> {
    rank: Rank,
    claim: QueueClaim,
    item: T,
}

/// One tenant's waiters in one class.
struct Flow<T> {
    entries: VecDeque<Entry<T>>,
    /// The tokens that it has been served, over its weight. The lowest goes next.
    tag: f64,
    /// Turns that have not been settled.
    running: u32,
    /// The queue's count of turns when it last had one, or began to wait.
    last_turn: u64,
    /// How many turns have lately passed for each of its own.
    spacing: f64,
}

struct Class<T> {
    flows: IndexMap<TenantId, Flow<T>>,
    /// The tags of tenants that have nothing waiting or running.
    resting: LruCache<TenantId, f64>,
    len: usize,
    /// The tag that was served last. A tenant that begins to wait starts no lower, so idleness earns nothing.
    clock: f64,
    earned: f64,
}

pub struct Queue<T> {
    classes: [Class<T>; Priority::ALL.len()],
    bytes: usize,
    serial: u64,
    turns: u64,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        let class = |_| Class {
            flows: IndexMap::new(),
            resting: LruCache::sparse(MAX_RESTING),
            len: 0,
            clock: 0.0,
            earned: 0.0,
        };
        Self { classes: Priority::ALL.map(class), bytes: 0, serial: 0, turns: 0 }
    }

    pub fn len(&self) -> usize {
        self.classes.iter().map(|class| class.len).sum()
    }

    pub fn len_of(&self, class: Priority) -> usize {
        self.classes[class as usize].len
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = (Place, &T)> {
        let flows = self.classes.iter().flat_map(|class| class.flows.values());
        flows.flat_map(|flow| &flow.entries).map(|entry| (entry.place(), &entry.item))
    }

    pub fn push(&mut self, claim: QueueClaim, rank: Instant, item: T) -> Place {
        let class = &mut self.classes[claim.class as usize];
        let flow = class.flows.entry(claim.tenant).or_insert_with(|| Flow {
            entries: VecDeque::new(),
            tag: class.resting.pop(&claim.tenant).unwrap_or(class.clock),
            running: 0,
            last_turn: 0,
            spacing: 1.0,
        });
        if flow.entries.is_empty() {
            (flow.tag, flow.last_turn) = (flow.tag.max(class.clock), self.turns);
        }
        self.serial += 1;
        let entry = Entry { rank: (rank, self.serial), claim, item };
        let place = entry.place();
        flow.entries.insert(flow.entries.partition_point(|other| other.rank < entry.rank), entry);
        class.len += 1;
        self.bytes += claim.bytes;
        place
    }

    /// The waiters, beginning with the one whose turn it is.
    pub fn in_order(&self) -> impl Iterator<Item = (Place, &T)> {
        let has_earned = |class: &Class<T>| {
            class.earned > 0.0 && class.in_order().next().is_some_and(|head| class.earned >= head.claim.tokens)
        };
        let first = self.classes.iter().rposition(has_earned);
        let rest = (0..self.classes.len()).filter(move |class| Some(*class) != first);
        let entries = first.into_iter().chain(rest).flat_map(|class| self.classes[class].in_order());
        entries.map(|entry| (entry.place(), &entry.item))
    }

    /// Takes a waiter out and charges its tenant. The turn must be [settled](Self::settle) once it has run.
    pub fn serve(&mut self, place: Place) -> Option<T> {
        let Entry { claim, item, .. } = self.take(place)?;
        self.turns += 1;
        let (class, lower) = self.classes[place.class as usize..].split_first_mut()?;
        for class in lower {
            class.earn(claim.tokens);
        }
        class.earned = (class.earned - claim.tokens).max(0.0);
        let flow = class.flows.get_mut(&place.tenant)?;
        class.clock = flow.tag;
        flow.tag += claim.tokens / claim.weight;
        flow.running += 1;
        flow.spacing += ((self.turns - flow.last_turn) as f64 - flow.spacing) / 4.0;
        flow.last_turn = self.turns;
        Some(item)
    }

    /// Corrects a tenant's charge to the tokens that its turn really took.
    pub fn settle(&mut self, claim: QueueClaim, tokens: f64) {
        let Some((class, lower)) = self.classes[claim.class as usize..].split_first_mut() else { return };
        for class in lower {
            class.earn(tokens - claim.tokens);
        }
        if let Some(flow) = class.flows.get_mut(&claim.tenant) {
            flow.tag += (tokens - claim.tokens) / claim.weight;
            flow.running -= 1;
        }
        class.rest(claim.tenant);
    }

    /// Takes a waiter out without a turn.
    pub fn remove(&mut self, place: Place) -> Option<T> {
        let entry = self.take(place)?;
        self.classes[place.class as usize].rest(place.tenant);
        Some(entry.item)
    }

    /// How many turns are likely to come before a newcomer's.
    pub fn turns_ahead(&self, claim: QueueClaim) -> f64 {
        let class = &self.classes[claim.class as usize];
        let own = class.flows.get(&claim.tenant);
        let (queued, tag) = own.map_or((0, class.clock), |flow| (flow.entries.len(), flow.tag.max(class.clock)));
        let is_ahead = |(tenant, flow): &(&TenantId, &Flow<T>)| {
            **tenant != claim.tenant && !flow.entries.is_empty() && flow.tag <= tag
        };
        let higher: usize = self.classes[..claim.class as usize].iter().map(|class| class.len).sum();
        let present = (queued + class.flows.iter().filter(is_ahead).count()) as f64;
        // Others keep arriving, and take their turns between this tenant's.
        let spacing =
            own.filter(|_| queued > 0).map_or(0.0, |flow| flow.spacing.max((self.turns - flow.last_turn) as f64));
        (present + (higher as f64).min((present + 1.0) / FLOOR)).max((queued + 1) as f64 * spacing - 1.0)
    }

    /// The newest waiter of the largest backlog in the lowest class, for a queue that is over `bound`.
    pub fn least_deserving(&self, bound: Fullness) -> Option<Place> {
        let size = |flow: &Flow<T>| match bound {
            Fullness::Places(_) => flow.entries.len(),
            Fullness::Bytes(_) => flow.entries.iter().map(|entry| entry.claim.bytes).sum(),
        };
        let (Fullness::Places(room) | Fullness::Bytes(room)) = bound;
        let mut classes = self.classes.iter().rev();
        let class = classes
            .clone()
            .find(|class| class.flows.values().map(size).sum::<usize>() > room / KEPT_SHARE)
            .or_else(|| classes.find(|class| class.len > 0))?;
        let backlogs = class.flows.values().filter_map(|flow| {
            let newest = flow.entries.back()?;
            Some((size(flow) as f64 / newest.claim.weight, newest))
        });
        backlogs.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.rank.cmp(&b.1.rank))).map(|(_, newest)| newest.place())
    }

    fn take(&mut self, place: Place) -> Option<Entry<T>> {
        let class = &mut self.classes[place.class as usize];
        let entries = &mut class.flows.get_mut(&place.tenant)?.entries;
        let entry = entries.remove(entries.binary_search_by_key(&place.rank, |entry| entry.rank).ok()?)?;
        class.len -= 1;
        if class.len == 0 {
            class.earned = 0.0;
        }
        self.bytes -= entry.claim.bytes;
        Some(entry)
    }
}

impl<T> Entry<T> {
    fn place(&self) -> Place {
        Place { class: self.claim.class, tenant: self.claim.tenant, rank: self.rank }
    }
}

/// A flow's next turn. The earliest is the greatest.
#[derive(PartialEq)]
struct Turn {
    tag: f64,
    rank: Rank,
    flow: usize,
    at: usize,
}

impl Eq for Turn {}

impl Ord for Turn {
    fn cmp(&self, other: &Self) -> Ordering {
        other.tag.total_cmp(&self.tag).then(other.rank.cmp(&self.rank))
    }
}

impl PartialOrd for Turn {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Class<T> {
    fn in_order(&self) -> impl Iterator<Item = &Entry<T>> {
        let turn = |tag, flow: usize, at| Some(Turn { tag, rank: self.flows[flow].entries.get(at)?.rank, flow, at });
        let mut turns: BinaryHeap<_> =
            self.flows.values().enumerate().filter_map(|(at, flow)| turn(flow.tag, at, 0)).collect();
        std::iter::from_fn(move || {
            let Turn { tag, flow, at, .. } = turns.pop()?;
            let entry = &self.flows[flow].entries[at];
            turns.extend(turn(tag + entry.claim.tokens / entry.claim.weight, flow, at + 1));
            Some(entry)
        })
    }

    fn earn(&mut self, tokens_ahead: f64) {
        if self.len > 0 {
            self.earned = (self.earned + FLOOR * tokens_ahead).max(0.0);
        }
    }

    /// Puts a tenant aside if it has nothing left. One that is ahead of the clock is remembered, or a
    /// tenant that waits only in snatches would never pay.
    fn rest(&mut self, tenant: TenantId) {
        if self.flows.get(&tenant).is_some_and(|flow| flow.entries.is_empty() && flow.running == 0)
            && let Some(flow) = self.flows.swap_remove(&tenant).filter(|flow| flow.tag > self.clock)
        {
            self.resting.put(tenant, flow.tag);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn claim(tenant: u64, class: Priority, weight: f64, tokens: f64) -> QueueClaim {
        QueueClaim { tenant: TenantId(tenant), class, weight, tokens, bytes: 10 }
    }

    /// The share of tokens that each is served, while all keep waiting. Each really takes `error` times its claim.
    fn shares(claims: &[(QueueClaim, f64)]) -> Vec<f64> {
        let (mut queue, mut served) = (Queue::new(), vec![0.0; claims.len()]);
        for (index, (claim, _)) in claims.iter().enumerate() {
            queue.push(*claim, Instant::now(), index);
            queue.push(*claim, Instant::now(), index);
        }
        for _ in 0..10_000 {
            let (place, _) = queue.in_order().next().unwrap();
            let index = queue.serve(place).unwrap();
            let (claim, error) = claims[index];
            queue.push(claim, Instant::now(), index);
            queue.settle(claim, claim.tokens * error);
            served[index] += claim.tokens * error;
        }
        served.iter().map(|tokens| tokens / served.iter().sum::<f64>()).collect()
    }

    #[test]
    fn each_lower_class_keeps_about_a_tenth() {
        let claims = Priority::ALL.map(|class| (claim(0, class, 1.0, 100.0 + 300.0 * f64::from(class as u8)), 1.0));
        let shares = shares(&claims);
        assert!(shares[1..].iter().all(|share| (0.08..0.11).contains(share)), "{shares:?}");
    }

    #[test]
    fn tenants_that_come_and_go_leave_a_bounded_trace() {
        let mut queue = Queue::new();
        for tenant in 0..5000 {
            let claim = claim(tenant, Priority::Standard, 1.0, 100.0);
            let place = queue.push(claim, Instant::now(), ());
            queue.serve(place);
            queue.settle(claim, 100.0);
        }
        assert!(queue.classes[1].flows.is_empty() && queue.bytes() == 0);
    }

    proptest! {
        #![proptest_config(crate::seeded(20))]

        #[test]
        fn token_shares_follow_weights(tenants in prop::collection::vec((1.0..5.0, 50.0..2000.0, 0.2..3.0), 2..6)) {
            let claims = (0..).zip(&tenants).map(|(id, (weight, tokens, error))| (claim(id, Priority::Standard, *weight, *tokens), *error));
            let all: f64 = tenants.iter().map(|(weight, ..)| weight).sum();
            for (share, (weight, ..)) in shares(&claims.collect::<Vec<_>>()).into_iter().zip(&tenants) {
                prop_assert!((share * all / weight - 1.0).abs() < 0.05, "{share} for {weight} of {all}");
            }
        }
    }
}
