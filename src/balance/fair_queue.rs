//! The weighted fair queue: the order in which waiters are served, and which is shed when there are too many.
//!
//! 1. Classes are served by strict priority, except that a waiting class earns credit for the tokens that are served
//!    ahead of it, so that none starves.
//! 2. Within a class, tenants take turns by start-time fair queueing (SFQ), measured in tokens.
//! 3. A tenant's own waiters go by rank: the time of arrival plus a bounded handicap, so none is overtaken for ever.

use std::{
    cmp::Ordering,
    collections::{BinaryHeap, VecDeque},
    num::NonZeroUsize,
};

use indexmap::IndexMap;
use lru::LruCache;
use tokio::time::Instant;

use crate::{call::tenant::TenantId, policy::Priority};

/// The credit that a waiting class earns for each token served ahead of it. A ninth gives it a tenth of all tokens.
const CREDIT_PER_TOKEN: f64 = 1.0 / 9.0;
/// A class is not shed for another's sake while it holds at most a twentieth of the queue's capacity.
const PROTECTED_SHARE_DIVISOR: usize = 20;
/// How many tenants with nothing waiting or running keep their start tags.
const MAX_IDLE_TENANTS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// What the fair queue needs to know about a request.
#[derive(Debug, Clone, Copy)]
pub struct QueueClaim {
    pub tenant: TenantId,
    pub class: Priority,
    /// The tenant's weight.
    pub weight: f64,
    /// The estimate of input plus output, which the tenant is charged when the request is served.
    pub tokens: f64,
    /// The size of the body, for `queue.max_bytes`.
    pub bytes: usize,
}

/// Identifies a waiter in the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QueueKey {
    class: Priority,
    tenant: TenantId,
    rank: QueueRank,
}

/// The bound that the queue has exceeded, with its value.
#[derive(Debug, Clone, Copy)]
pub enum QueueBound {
    Requests(usize),
    Bytes(usize),
}

/// A waiter's order within its tenant's flow: its arrival plus its handicap, and a serial number to break ties.
type QueueRank = (Instant, u64);

struct QueueEntry<T> {
    rank: QueueRank,
    claim: QueueClaim,
    item: T,
}

/// One tenant's waiters in one class.
struct TenantFlow<T> {
    entries: VecDeque<QueueEntry<T>>,
    /// The virtual time that its finished requests have reached. Each adds the `tokens ÷ weight` that it really used.
    settled_tag: f64,
    /// The estimates of its running requests, in the same unit.
    reserved: f64,
    /// Its requests that have been served and not yet reconciled.
    running: u32,
    /// The queue's count of turns when this flow last had one, or began to wait.
    last_turn: u64,
    /// An EWMA of how many turns pass for each of this flow's.
    turn_spacing: f64,
}

struct PriorityClass<T> {
    flows: IndexMap<TenantId, TenantFlow<T>>,
    /// The start tags of tenants that have nothing waiting or running.
    idle_tags: LruCache<TenantId, f64>,
    len: usize,
    /// The lowest settled tag among the tenants that competed for the last turn. A tenant that begins to wait starts no
    /// lower, so being idle earns nothing. Estimates are left out: a newcomer would start behind another tenant's
    /// reservations, and stay there after they had been refunded.
    virtual_time: f64,
    /// The tokens that this class may be served ahead of higher classes.
    credit: f64,
}

pub struct FairQueue<T> {
    classes: [PriorityClass<T>; Priority::ALL.len()],
    bytes: usize,
    serial: u64,
    /// How many waiters have been served.
    turns: u64,
}

impl<T> FairQueue<T> {
    pub fn new() -> Self {
        let class = |_| PriorityClass {
            flows: IndexMap::new(),
            idle_tags: LruCache::sparse(MAX_IDLE_TENANTS),
            len: 0,
            virtual_time: 0.0,
            credit: 0.0,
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

    pub fn iter(&self) -> impl Iterator<Item = (QueueKey, &T)> {
        let flows = self.classes.iter().flat_map(|class| class.flows.values());
        flows.flat_map(|flow| &flow.entries).map(|entry| (entry.key(), &entry.item))
    }

    pub fn push(&mut self, claim: QueueClaim, rank: Instant, item: T) -> QueueKey {
        let class = &mut self.classes[claim.class as usize];
        let flow = class.flows.entry(claim.tenant).or_insert_with(|| TenantFlow {
            entries: VecDeque::new(),
            settled_tag: class.idle_tags.pop(&claim.tenant).unwrap_or(class.virtual_time),
            reserved: 0.0,
            running: 0,
            last_turn: 0,
            turn_spacing: 1.0,
        });
        if flow.entries.is_empty() {
            (flow.settled_tag, flow.last_turn) = (flow.settled_tag.max(class.virtual_time), self.turns);
        }
        self.serial += 1;
        let entry = QueueEntry { rank: (rank, self.serial), claim, item };
        let key = entry.key();
        flow.entries.insert(flow.entries.partition_point(|other| other.rank < entry.rank), entry);
        class.len += 1;
        self.bytes += claim.bytes;
        key
    }

    /// The waiters in the order in which they would be served.
    pub fn in_order(&self) -> impl Iterator<Item = (QueueKey, &T)> {
        let has_credit = |class: &PriorityClass<T>| {
            class.credit > 0.0 && class.in_order().next().is_some_and(|head| class.credit >= head.claim.tokens)
        };
        let first = self.classes.iter().rposition(has_credit);
        let rest = (0..self.classes.len()).filter(move |class| Some(*class) != first);
        let entries = first.into_iter().chain(rest).flat_map(|class| self.classes[class].in_order());
        entries.map(|entry| (entry.key(), &entry.item))
    }

    /// Removes a waiter and charges its tenant. The charge must be [reconciled](Self::reconcile) once the request has
    /// run.
    pub fn serve(&mut self, key: QueueKey) -> Option<T> {
        let QueueEntry { claim, item, .. } = self.take(key)?;
        self.turns += 1;
        let (class, lower) = self.classes[key.class as usize..].split_first_mut()?;
        for class in lower {
            class.add_credit(claim.tokens);
        }
        class.credit = (class.credit - claim.tokens).max(0.0);
        let served = class.flows.get(&key.tenant)?;
        // A flow with a lower start tag was passed over, and must not hold the virtual time back while it is blocked.
        let rivals =
            class.flows.values().filter(|flow| !flow.entries.is_empty() && flow.start_tag() >= served.start_tag());
        class.virtual_time = rivals.map(|flow| flow.settled_tag).fold(served.settled_tag, f64::min);
        let flow = class.flows.get_mut(&key.tenant)?;
        flow.reserved += claim.tokens / claim.weight;
        flow.running += 1;
        flow.turn_spacing += ((self.turns - flow.last_turn) as f64 - flow.turn_spacing) / 4.0;
        flow.last_turn = self.turns;
        Some(item)
    }

    /// Corrects a tenant's charge from the estimate to the `tokens` that the request really used.
    pub fn reconcile(&mut self, claim: QueueClaim, tokens: f64) {
        let Some((class, lower)) = self.classes[claim.class as usize..].split_first_mut() else { return };
        for class in lower {
            class.add_credit(tokens - claim.tokens);
        }
        if let Some(flow) = class.flows.get_mut(&claim.tenant) {
            flow.settled_tag += tokens / claim.weight;
            flow.running -= 1;
            flow.reserved = if flow.running == 0 { 0.0 } else { flow.reserved - claim.tokens / claim.weight };
        }
        class.retire_if_idle(claim.tenant);
    }

    /// Removes a waiter without charging its tenant.
    pub fn remove(&mut self, key: QueueKey) -> Option<T> {
        let entry = self.take(key)?;
        self.classes[key.class as usize].retire_if_idle(key.tenant);
        Some(entry.item)
    }

    /// How many waiters are likely to be served before a new one with this claim.
    pub fn turns_ahead(&self, claim: QueueClaim) -> f64 {
        let class = &self.classes[claim.class as usize];
        let own = class.flows.get(&claim.tenant);
        let (queued, start_tag) = own.map_or((0, class.virtual_time), |flow| {
            (flow.entries.len(), flow.start_tag().max(class.virtual_time + flow.reserved))
        });
        let is_ahead = |(tenant, flow): &(&TenantId, &TenantFlow<T>)| {
            **tenant != claim.tenant && !flow.entries.is_empty() && flow.start_tag() <= start_tag
        };
        let higher: usize = self.classes[..claim.class as usize].iter().map(|class| class.len).sum();
        let ahead_in_class = (queued + class.flows.iter().filter(is_ahead).count()) as f64;
        // Other tenants' requests keep arriving, and take their turns between this tenant's.
        let turn_spacing =
            own.filter(|_| queued > 0).map_or(0.0, |flow| flow.turn_spacing.max((self.turns - flow.last_turn) as f64));
        (ahead_in_class + (higher as f64).min((ahead_in_class + 1.0) / CREDIT_PER_TOKEN))
            .max((queued + 1) as f64 * turn_spacing - 1.0)
    }

    /// The waiter to shed from a queue that is over `bound`: in the lowest class that is not protected, the last waiter
    /// of the tenant with the largest `backlog ÷ weight`.
    pub fn shed_victim(&self, bound: QueueBound) -> Option<QueueKey> {
        let size = |flow: &TenantFlow<T>| match bound {
            QueueBound::Requests(_) => flow.entries.len(),
            QueueBound::Bytes(_) => flow.entries.iter().map(|entry| entry.claim.bytes).sum(),
        };
        let (QueueBound::Requests(capacity) | QueueBound::Bytes(capacity)) = bound;
        let mut classes = self.classes.iter().rev();
        let class = classes
            .clone()
            .find(|class| class.flows.values().map(size).sum::<usize>() > capacity / PROTECTED_SHARE_DIVISOR)
            .or_else(|| classes.find(|class| class.len > 0))?;
        let backlogs = class.flows.values().filter_map(|flow| {
            let newest = flow.entries.back()?;
            Some((size(flow) as f64 / newest.claim.weight, newest))
        });
        backlogs.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.rank.cmp(&b.1.rank))).map(|(_, newest)| newest.key())
    }

    fn take(&mut self, key: QueueKey) -> Option<QueueEntry<T>> {
        let class = &mut self.classes[key.class as usize];
        let entries = &mut class.flows.get_mut(&key.tenant)?.entries;
        let entry = entries.remove(entries.binary_search_by_key(&key.rank, |entry| entry.rank).ok()?)?;
        class.len -= 1;
        if class.len == 0 {
            class.credit = 0.0;
        }
        self.bytes -= entry.claim.bytes;
        Some(entry)
    }
}

impl<T> TenantFlow<T> {
    /// The virtual start time of its next waiter. The lowest goes next.
    fn start_tag(&self) -> f64 {
        self.settled_tag + self.reserved
    }
}

impl<T> QueueEntry<T> {
    fn key(&self) -> QueueKey {
        QueueKey { class: self.claim.class, tenant: self.claim.tenant, rank: self.rank }
    }
}

/// A flow's next waiter, ordered so that a max-heap yields the lowest start tag first.
#[derive(PartialEq)]
struct NextTurn {
    start_tag: f64,
    rank: QueueRank,
    flow: usize,
    position: usize,
}

impl Eq for NextTurn {}

impl Ord for NextTurn {
    fn cmp(&self, other: &Self) -> Ordering {
        other.start_tag.total_cmp(&self.start_tag).then(other.rank.cmp(&self.rank))
    }
}

impl PartialOrd for NextTurn {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PriorityClass<T> {
    fn in_order(&self) -> impl Iterator<Item = &QueueEntry<T>> {
        let turn = |start_tag, flow: usize, position| {
            Some(NextTurn { start_tag, rank: self.flows[flow].entries.get(position)?.rank, flow, position })
        };
        let mut turns: BinaryHeap<_> = self
            .flows
            .values()
            .enumerate()
            .filter_map(|(position, flow)| turn(flow.start_tag(), position, 0))
            .collect();
        std::iter::from_fn(move || {
            let NextTurn { start_tag, flow, position, .. } = turns.pop()?;
            let entry = &self.flows[flow].entries[position];
            turns.extend(turn(start_tag + entry.claim.tokens / entry.claim.weight, flow, position + 1));
            Some(entry)
        })
    }

    fn add_credit(&mut self, tokens_ahead: f64) {
        if self.len > 0 {
            self.credit = (self.credit + CREDIT_PER_TOKEN * tokens_ahead).max(0.0);
        }
    }

    /// Removes a tenant's flow if it has nothing waiting or running. A start tag that is ahead of the virtual time is
    /// remembered, or a tenant that waits only now and then would never pay for its turns.
    fn retire_if_idle(&mut self, tenant: TenantId) {
        if self.flows.get(&tenant).is_some_and(|flow| flow.entries.is_empty() && flow.running == 0)
            && let Some(flow) = self.flows.swap_remove(&tenant).filter(|flow| flow.settled_tag > self.virtual_time)
        {
            self.idle_tags.put(tenant, flow.settled_tag);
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
        let (mut queue, mut served) = (FairQueue::new(), vec![0.0; claims.len()]);
        for (index, (claim, _)) in claims.iter().enumerate() {
            queue.push(*claim, Instant::now(), index);
            queue.push(*claim, Instant::now(), index);
        }
        for _ in 0..10_000 {
            let (key, _) = queue.in_order().next().unwrap();
            let index = queue.serve(key).unwrap();
            let (claim, error) = claims[index];
            queue.push(claim, Instant::now(), index);
            queue.reconcile(claim, claim.tokens * error);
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
        let mut queue = FairQueue::new();
        for tenant in 0..5000 {
            let claim = claim(tenant, Priority::Standard, 1.0, 100.0);
            let key = queue.push(claim, Instant::now(), ());
            queue.serve(key);
            queue.reconcile(claim, 100.0);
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
