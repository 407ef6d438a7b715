//! The sessions that are held for room in KV memory: who is let in next, and which residents must yield.
//!
//! Held turns go by priority, then by how little memory their tenant has for its weight, and then by how long they have
//! waited. Most room comes from residents that fall idle. For those that never do, there is rotation: a resident's next
//! turn is held if a waiter outranks it, or if it has had its time slice and a waiter is overdue.

use std::{cmp::Ordering, collections::BTreeMap, time::Duration};

use foldhash::HashMap;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{QueueTicket, QueuedRequest, Scheduler};
use crate::{
    balance::{
        backend_set::{Admission, BackendSet, Placement, Positions},
        fair_queue::{QueueClaim, QueueKey},
        grant::Decision,
        rank_state::RankState,
        request::PickRequest,
        sessions::{KnownSession, Residence},
    },
    call::tenant::TenantId,
    policy::Priority,
};

// These are in fill times.
/// A resident's time slice. Each residence costs one prefill, so rotation takes at most a quarter of an engine's time.
const TIME_SLICE: f64 = 4.0;
/// A waiter is overdue after this long.
const OVERDUE: f64 = 3.0;
/// After this long a waiter is let in without room, whatever its rank. A backend takes one such in each `FORCED_INTERVAL`.
const STARVED: f64 = 5.0;
const FORCED_INTERVAL: f64 = 0.25;
/// A refused session keeps its place for this long, and room is set aside for it for `RESERVATION`.
const PLACE_TTL: f64 = 16.0;
const RESERVATION: f64 = 1.0;

/// A backend whose memory is over half full spends at most this share of its time prefilling sessions that were held. Decoding waits
/// for prefill, so faster admission would mostly slow the residents, and make them keep their memory for longer.
const MAX_ADMISSION_SHARE: f64 = 0.5;

/// A session's claim on KV memory.
#[derive(Debug, Clone, Copy)]
struct MemoryClaim {
    owner: QueueClaim,
    tokens: f64,
    /// When it was first held, which may have been in an earlier request.
    since: Instant,
}

struct HeldTurn<W> {
    waiter: QueuedRequest<W>,
    claim: MemoryClaim,
    /// Its key in the fair queue, if it waited there first. Its owner still knows it by that.
    former_key: Option<QueueKey>,
}

pub(super) struct HeldSessions<W> {
    turns: BTreeMap<u64, HeldTurn<W>>,
    bytes: usize,
    /// The longest waiting of the sessions that were refused and have not come back yet, and when it was refused. Without
    /// this, smaller sessions would always take the room while a large one was away.
    absent: Option<(MemoryClaim, Instant)>,
    last_held: Option<Instant>,
}

impl<W> HeldSessions<W> {
    pub fn new() -> Self {
        Self { turns: BTreeMap::new(), bytes: 0, absent: None, last_held: None }
    }

    pub fn len(&self) -> usize {
        self.turns.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = (QueueTicket, &QueuedRequest<W>)> {
        self.turns.iter().map(|(serial, turn)| (QueueTicket::Held(*serial), &turn.waiter))
    }

    pub fn remove(&mut self, serial: u64) -> Option<QueuedRequest<W>> {
        let waiter = self.turns.remove(&serial)?.waiter;
        self.bytes -= waiter.request.claim.bytes;
        Some(waiter)
    }

    /// The ticket that a waiter has now, if it was moved here from the fair queue.
    pub fn moved_from(&self, key: QueueKey) -> Option<QueueTicket> {
        self.turns.iter().find(|(_, turn)| turn.former_key == Some(key)).map(|(serial, _)| QueueTicket::Held(*serial))
    }

    /// The claims of the held turns with their serial numbers, and the absent session's.
    fn claims(&self) -> impl Iterator<Item = (Option<u64>, MemoryClaim)> {
        let absent = self.absent.map(|(claim, _)| (None, claim));
        self.turns.iter().map(|(serial, turn)| (Some(*serial), turn.claim)).chain(absent)
    }
}

/// The tokens that each tenant's resident sessions have.
struct TenantMemory(HashMap<TenantId, f64>);

impl TenantMemory {
    fn of(backends: &BackendSet, now: Instant) -> Self {
        let mut tokens = HashMap::<TenantId, f64>::default();
        for (owner, size) in backends.ranks().iter().flat_map(|rank| rank.memory.residents(now)) {
            *tokens.entry(owner.tenant).or_default() += size;
        }
        Self(tokens)
    }

    /// The tenant's tokens, with `change` added, for each unit of its weight.
    fn share(&self, owner: QueueClaim, change: f64) -> f64 {
        (self.0.get(&owner.tenant).unwrap_or(&0.0) + change) / owner.weight
    }

    /// The order of admission.
    fn compare(&self, a: MemoryClaim, b: MemoryClaim) -> Ordering {
        let by_share = || self.share(a.owner, 0.0).total_cmp(&self.share(b.owner, 0.0));
        (a.owner.class as usize).cmp(&(b.owner.class as usize)).then_with(by_share).then(a.since.cmp(&b.since))
    }
}

impl<W> Scheduler<W> {
    pub fn held_sessions(&self) -> usize {
        self.held.len()
    }

    /// The room in the engines' memory, less what the held sessions need. `None` unless some were held lately.
    pub fn kv_room(&self, now: Instant) -> Option<f64> {
        self.held.last_held.filter(|at| self.held.len() > 0 || now - *at < self.fill_times(1.0))?;
        let rooms = self
            .backends
            .usable(now)
            .map(|rank| rank.memory.room(now).min(rank.memory.capacity.tokens().unwrap_or(0.0)));
        Some(rooms.sum::<f64>() - self.held.claims().map(|(_, claim)| claim.tokens).sum::<f64>())
    }

    /// Session admission for a request that has just arrived. A resident may have to yield.
    pub(super) fn admit_session(&mut self, request: &PickRequest, now: Instant) -> Admission {
        match self.backends.admit(request, self.is_anyone_held(), now) {
            Admission::Cached(positions, Some(residence)) if self.must_yield(request, residence, now) => {
                self.backends.give_up_residence(request, &positions);
                Admission::Hold(request.prompt_tokens)
            }
            admission => admission,
        }
    }

    pub(super) fn is_anyone_held(&self) -> bool {
        self.held.len() > 0 || self.held.absent.is_some()
    }

    /// Holds a waiter until there is room for `tokens`. A session that was refused gets its place back.
    pub(super) fn hold(
        &mut self,
        waiter: QueuedRequest<W>,
        tokens: f64,
        former_key: Option<QueueKey>,
        now: Instant,
    ) -> QueueTicket {
        let session = self.backends.sessions.recognise(&waiter.request.hints.prefix).unwrap_or_default();
        let place = session.refused.filter(|(_, refused_at)| now - *refused_at < self.fill_times(PLACE_TTL));
        let since = place.map_or(waiter.arrived, |(since, _)| since);
        self.held.absent.take_if(|(absent, refused_at)| place == Some((absent.since, *refused_at)));
        let claim = MemoryClaim { owner: waiter.request.claim, tokens, since };
        self.serial += 1;
        self.held.bytes += claim.owner.bytes;
        self.held.turns.insert(self.serial, HeldTurn { waiter, claim, former_key });
        self.held.last_held = Some(now);
        QueueTicket::Held(self.serial)
    }

    /// Remembers the place of a held turn that is about to be refused, or whose caller has left. Room is set aside only if it
    /// `will_return`.
    pub(super) fn keep_place(&mut self, serial: u64, will_return: bool, now: Instant) {
        let Some(HeldTurn { waiter, claim, .. }) = self.held.turns.get(&serial) else { return };
        let session = KnownSession { backend: None, refused: Some((claim.since, now)) };
        self.backends.sessions.record(&waiter.request.hints.prefix, session);
        if will_return && self.held.absent.is_none_or(|(absent, _)| claim.since < absent.since) {
            self.held.absent = Some((*claim, now));
        }
    }

    /// The held turn to shed from a full queue: the one that would be let in last.
    pub(super) fn held_shed_victim(&self, now: Instant) -> Option<QueueTicket> {
        let memory = TenantMemory::of(&self.backends, now);
        let last = self.held.turns.iter().max_by(|a, b| memory.compare(a.1.claim, b.1.claim));
        last.map(|(serial, _)| QueueTicket::Held(*serial))
    }

    /// Grants a slot to every held turn that there is room for.
    pub(super) fn dispatch_held(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) {
        if self.held.absent.is_some_and(|(_, refused_at)| now - refused_at >= self.fill_times(RESERVATION)) {
            self.held.absent = None;
        }
        while self.held.len() > 0
            && let starved = self.starved(now)
            && let is_forced = starved.is_some()
            && let Some((serial, positions)) = starved.or_else(|| self.next_with_room(now))
        {
            self.backends.clear_reservations();
            let only = Some(&*positions).filter(|positions| !positions.is_empty());
            let Placement::Decided(decision) =
                self.backends.place(&self.held.turns[&serial].waiter.request, only, false, now)
            else {
                break;
            };
            let tokens = self.held.turns[&serial].claim.tokens;
            let Some(waiter) = self.held.remove(serial) else { break };
            let decision = decision.map(|mut grant| {
                if let Some(rank) = self.backends.rank_mut(&grant) {
                    rank.last_admitted = Some((now, rank.memory.capacity.prefill_time(tokens).unwrap_or_default()));
                    rank.memory.capacity.record_held_turn();
                    rank.last_forced = is_forced.then_some(now).or(rank.last_forced);
                }
                grant.session.iter_mut().for_each(|session| session.held_sessions = self.held.len() as u64);
                grant.was_held = true;
                grant
            });
            self.held.last_held = Some(now);
            decided.push((waiter.notifier, decision));
        }
    }

    /// The longest waiting turn, if it is starved, and the backends that may take it without room.
    fn starved(&self, now: Instant) -> Option<(u64, Positions)> {
        let (serial, oldest) = self.held.turns.iter().min_by_key(|(_, turn)| turn.claim.since)?;
        if now - oldest.claim.since < self.fill_times(STARVED) {
            return None;
        }
        let interval = self.fill_times(FORCED_INTERVAL);
        let available = self
            .backends
            .eligible(&oldest.waiter.request.hints, now)
            .filter(|(_, rank)| rank.has_slot(now) && rank.last_forced.is_none_or(|at| now - at >= interval));
        Some((*serial, available.map(|(position, _)| position).collect::<Positions>())).filter(|(_, at)| !at.is_empty())
    }

    /// The first held turn that fits, and the backends that it fits on. There are none if no backend could serve it.
    ///
    /// A turn that does not fit reserves the roomiest backend, so those behind it pass only by using other backends.
    fn next_with_room(&self, now: Instant) -> Option<(u64, Positions)> {
        if self.backends.is_cold() || self.backends.is_full(now) {
            return None;
        }
        let ranks = self.backends.ranks();
        let mut rooms: SmallVec<[f64; 8]> = ranks
            .iter()
            .map(|rank| if self.backends.admits_sessions() { rank.kv_room(now) } else { f64::INFINITY })
            .collect();
        let is_exhausted = |rooms: &[f64]| rooms.iter().all(|room| *room <= 0.0);
        if is_exhausted(&rooms) {
            return None;
        }
        let (memory, mut claims) = (TenantMemory::of(&self.backends, now), self.held.claims().collect::<Vec<_>>());
        claims.sort_by(|a, b| memory.compare(a.1, b.1));
        for (serial, claim) in claims {
            let mut higher_classes = Priority::ALL[..claim.owner.class as usize].iter();
            if is_exhausted(&rooms) || higher_classes.any(|class| self.queue.len_of(*class) > 0) {
                break;
            }
            let eligible: Positions = match serial {
                Some(serial) => self
                    .backends
                    .eligible(&self.held.turns[&serial].waiter.request.hints, now)
                    .map(|(at, _)| at)
                    .collect(),
                None => (0..ranks.len()).filter(|at| self.backends.is_usable(&ranks[*at], now)).collect(),
            };
            let fits = |at: &usize| {
                rooms[*at] >= ranks[*at].kv_needed(claim.tokens)
                    && ranks[*at].has_slot(now)
                    && is_within_admission_share(&ranks[*at], rooms[*at], now)
            };
            let positions: Positions = eligible.iter().copied().filter(fits).collect();
            if let Some(serial) = serial.filter(|_| !positions.is_empty() || eligible.is_empty()) {
                return Some((serial, positions));
            }
            if let Some(roomiest) = eligible.into_iter().max_by(|a, b| rooms[*a].total_cmp(&rooms[*b])) {
                rooms[roomiest] -= claim.tokens;
            }
        }
        None
    }

    /// Whether the waiters that outrank a resident need more room than there is, or has already been given up for them.
    fn must_yield(&self, request: &PickRequest, residence: Residence, now: Instant) -> bool {
        if !self.is_anyone_held() {
            return false;
        }
        let (memory, owner) = (TenantMemory::of(&self.backends, now), request.claim);
        let (has_had_slice, overdue) = (now - residence.since >= self.fill_times(TIME_SLICE), self.fill_times(OVERDUE));
        let outranks = |waiter: &MemoryClaim| match (waiter.owner.class as usize).cmp(&(owner.class as usize)) {
            Ordering::Less => true,
            Ordering::Greater => false,
            // The first test is whether the resident's tenant would still have the larger share after the exchange.
            Ordering::Equal => {
                memory.share(owner, -request.prompt_tokens) >= memory.share(waiter.owner, waiter.tokens)
                    || has_had_slice
                        && now - waiter.since >= overdue
                        && memory.share(owner, 0.0) >= memory.share(waiter.owner, 0.0)
            }
        };
        let wanted: f64 = self.held.claims().map(|(_, claim)| claim).filter(outranks).map(|claim| claim.tokens).sum();
        let yielded: f64 = self.backends.usable(now).map(|rank| rank.memory.usage(now).yielded).sum();
        wanted > yielded + self.backends.usable(now).map(|rank| rank.memory.room(now)).fold(0.0, f64::max)
    }

    /// A multiple of the backends' mean fill time.
    fn fill_times(&self, multiple: f64) -> Duration {
        let times = self.backends.ranks().iter().filter_map(|rank| rank.memory.capacity.fill_time());
        Duration::from_secs_f64(multiple * crate::stats::mean(times.map(|time| time.as_secs_f64())).unwrap_or(0.0))
    }
}

/// Whether a backend may take another held session, as far as [`MAX_ADMISSION_SHARE`] goes. That does not apply with half of
/// its memory free, when the misses are not what slows the residents down.
fn is_within_admission_share(rank: &RankState, room: f64, now: Instant) -> bool {
    rank.memory.capacity.tokens().is_none_or(|capacity| room >= capacity / 2.0)
        || rank.last_admitted.is_none_or(|(at, prefill)| (now - at).mul_f64(MAX_ADMISSION_SHARE) >= prefill)
}
