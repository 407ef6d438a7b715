//! The scheduler of one pool: its queue of waiters and its backends. It does no I/O and is told the time, so the
//! simulator runs the same code.
//!
//! Binding is late. A waiter holds no backend: choosing one and taking its slot are a single step, made when there is
//! room. After any change, the owner calls [`Scheduler::dispatch_waiters`] and delivers the decisions.

mod batch_lines;
mod deadlines;
mod holding;
mod removal;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use self::holding::HeldSessions;
use super::{
    backend_set::{Admission, BackendSet, Placement},
    fair_queue::{FairQueue, QueueKey},
    grant::{Decision, LeaseOutcome, SlotGrant},
    load_shedding::{LoadShedder, TtftDeadline},
    refusal::{Refusal, WaitLimit},
    request::PickRequest,
};
use crate::{
    call::{
        backend::{BackendLoad, LoadReport},
        timeline::Purpose,
    },
    policy,
    policy::{Priority, Slo},
    stats::{Ewma, SlidingWindow},
};

/// While requests are waiting, the scheduler ticks at least this often, so that the concurrency limits can probe.
const TICK_INTERVAL: Duration = Duration::from_millis(250);
/// Refused requests count as demand for this long.
const DEMAND_WINDOW: Duration = Duration::from_secs(10);

/// How many waiters may pass over a free backend for a full one that they prefer. The next waiter takes the free one.
const LOOKAHEAD_PER_BACKEND: usize = 4;
const MIN_LOOKAHEAD: usize = 32;
const MAX_LOOKAHEAD: usize = 128;
/// Shortest job first, within a tenant: a waiter is ranked as if it had arrived later by this multiple of its prefill
/// time.
const HANDICAP_FACTOR: f64 = 4.0;
const MAX_HANDICAP: Duration = Duration::from_secs(5);

/// What became of a request on arrival.
#[expect(clippy::large_enum_variant, reason = "a grant is the usual case, and is not stored")]
pub enum Arrival {
    Decided(Decision),
    Queued(QueueTicket),
}

/// Identifies a waiter, so that its owner can cancel it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum QueueTicket {
    /// A request that has had an attempt already.
    Retry(u64),
    /// A request that is in the fair queue for its first attempt.
    First(QueueKey),
    /// A turn of a session that is held for room in KV memory.
    Held(u64),
    BatchLine(QueueKey),
}

/// What is to be done with a waiter in the fair queue.
#[expect(clippy::large_enum_variant, reason = "a grant is the usual case, and is not stored")]
enum QueueStep {
    Decide(Decision),
    /// Hold it until there is room for this many tokens.
    Hold(f64),
}

struct QueuedRequest<W> {
    request: PickRequest,
    arrived: Instant,
    /// Until then the request may pass over a free backend for one that it prefers. Afterwards it takes any with room.
    selective_until: Instant,
    /// `None` if `slo.ttft` does not apply to it.
    ttft_deadline: Option<TtftDeadline>,
    notifier: W,
}

/// `W` is whatever the owner needs to notify a waiter of its decision.
pub struct Scheduler<W> {
    pub backends: BackendSet,
    ttft_target: Option<Duration>,
    /// Retries bypass the fair queue and go first, in order of arrival, since they have waited their turn once.
    retries: BTreeMap<u64, QueuedRequest<W>>,
    serial: u64,
    queue: FairQueue<QueuedRequest<W>>,
    held: HeldSessions<W>,
    batch_lines: FairQueue<batch_lines::WaitingLine<W>>,
    shedder: LoadShedder,
    was_overloaded: bool,
    /// When the last cold start ended. `None` during one.
    warm_since: Option<Instant>,
    /// The tokens that recent requests were expected to use.
    claimed_tokens: Ewma,
    /// Recent refusals, for [`demand`](Self::demand).
    refused: SlidingWindow,
    /// When the owner has been told to call [`tick`](Self::tick).
    next_tick: Option<Instant>,
    /// Whether a new waiter needs a tick before `next_tick`.
    is_next_tick_too_late: bool,
}

impl<W> Scheduler<W> {
    pub fn new(policy: Arc<policy::PoolConfig>, slo: Slo, now: Instant) -> Self {
        let mut backends = BackendSet::new(policy, now);
        backends.ttft_target = slo.ttft.map(|ttft| ttft.0);
        Self {
            backends,
            ttft_target: slo.ttft.map(|ttft| ttft.0),
            retries: BTreeMap::new(),
            serial: 0,
            queue: FairQueue::new(),
            held: HeldSessions::new(),
            batch_lines: FairQueue::new(),
            shedder: LoadShedder::new(now),
            was_overloaded: false,
            warm_since: Some(now),
            claimed_tokens: Ewma::default(),
            refused: SlidingWindow::new(DEMAND_WINDOW, now),
            next_tick: None,
            is_next_tick_too_late: false,
        }
    }

    pub fn reconfigure(&mut self, policy: Arc<policy::PoolConfig>, slo: Slo, now: Instant) {
        self.backends.reconfigure(policy, now);
        self.ttft_target = slo.ttft.map(|ttft| ttft.0);
        self.backends.ttft_target = self.ttft_target;
    }

    /// The requests that are waiting for a slot. Held sessions are not among them.
    pub fn queued(&self) -> usize {
        self.retries.len() + self.queue.len()
    }

    pub fn queued_in(&self, class: Priority) -> usize {
        self.queue.len_of(class) + self.retries.values().filter(|retry| retry.request.claim.class == class).count()
    }

    /// The requests that would be in flight if the pool had room for all that were lately offered:
    /// `queued + held + waiting lines of batches + in flight + refusals per second × seconds in a slot`.
    pub fn demand(&mut self, now: Instant) -> f64 {
        let slot_seconds =
            Some(self.backends.mean(now, |rank| rank.limit.mean_slot_seconds())).filter(|mean| *mean > 0.0);
        let refused = self.refused.sum(now) / DEMAND_WINDOW.as_secs_f64() * slot_seconds.unwrap_or(1.0);
        (self.waiter_count() + self.batch_lines.len()) as f64 + f64::from(self.backends.in_flight()) + refused.ceil()
    }

    /// Counts a request that went elsewhere for want of room here.
    pub(super) fn record_unmet_demand(&mut self, now: Instant) {
        self.refused.add(1.0, now);
    }

    /// This gateway's work on the pool, in flight and queued, for the gateways in front of it.
    pub fn workload(&self, now: Instant) -> LoadReport {
        let (sent, queued) = (self.backends.workload(now), self.queued() as f64);
        let prefill = sent.prefill + queued * self.backends.mean_prefill_tokens();
        LoadReport { load: BackendLoad { requests: sent.requests + queued, prefill }, kv_room: self.kv_room(now) }
    }

    pub fn is_overloaded(&self, now: Instant) -> bool {
        self.ttft_target.is_some_and(|target| self.shedder.is_overloaded(target, now))
    }

    /// Grants a new request a slot, refuses it, or queues it. `notifier` is called only if it is queued.
    ///
    /// If that overfills the queue, the waiter that is shed is added to `decided`. It may be this request itself.
    pub fn arrive(
        &mut self,
        request: PickRequest,
        notifier: impl FnOnce() -> W,
        now: Instant,
        decided: &mut Vec<(W, Decision)>,
    ) -> Arrival {
        self.claimed_tokens.add(request.claim.tokens, now);
        if request.deadline <= now {
            return Arrival::Decided(Err(Refusal::TimedOut(WaitLimit::Deadline)));
        }
        if self.backends.poison.is_blocked(request.fingerprint, now) {
            return Arrival::Decided(Err(Refusal::PoisonRequest));
        }
        if request.is_batch_line {
            return self.queue_batch_line(request, notifier, now);
        }
        self.backends.record_live_request(now);
        if self.queued() == 0 {
            self.backends.clear_reservations();
        }
        if request.purpose == Purpose::Hedge {
            // A hedge never waits. It uses spare capacity, and capacity is spare only if nobody is waiting for it.
            return Arrival::Decided(
                match (self.queued() == 0).then(|| self.backends.place(&request, None, false, now)) {
                    Some(Placement::Decided(decision)) => decision,
                    _ => Err(Refusal::QueueFull),
                },
            );
        }
        let (selective_wait, bounds) = (self.selective_wait(&request, now), self.backends.policy.queue);
        let fits_in_queue = self.waiter_count() < bounds.max_requests.0 as usize
            && self.waiter_bytes() + request.claim.bytes <= bounds.max_bytes.0;
        let may_wait = fits_in_queue && !selective_wait.is_zero();
        let admission = self.admit_session(&request, now);
        let (verdict, prefill_tokens) =
            match self.backends.place_admitted(&request, &admission, self.held.len(), may_wait, now) {
                Placement::Decided(Ok(grant)) => return Arrival::Decided(Ok(grant)),
                Placement::Decided(Err(refusal)) => (Err(refusal), 0.0),
                Placement::Wait { prefill_tokens, by_choice: true } => {
                    let target = self.ttft_target_for(&request);
                    (Ok(target.map(|target| TtftDeadline::lenient(request.started, target))), prefill_tokens)
                }
                Placement::Wait { prefill_tokens, by_choice: false } => {
                    (self.admit_to_queue(&request, prefill_tokens, now), prefill_tokens)
                }
            };
        let waiter = match verdict {
            Ok(ttft_deadline) => QueuedRequest {
                request,
                arrived: now,
                selective_until: now + selective_wait,
                ttft_deadline,
                notifier: notifier(),
            },
            Err(refusal) => {
                self.refused.add(1.0, now);
                return Arrival::Decided(Err(refusal));
            }
        };
        let next_tick = self.next_event(&waiter, now).min(now + TICK_INTERVAL);
        self.is_next_tick_too_late |= self.next_tick.is_none_or(|planned| next_tick < planned);
        let ticket = if let Admission::Hold(tokens) = admission {
            let is_oversized = waiter.request.claim.bytes > bounds.max_bytes.0;
            let ticket = self.hold(waiter, tokens, None, now);
            // If there is room for it, the bounds of the queue do not matter.
            self.dispatch_held(now, decided);
            if is_oversized {
                self.refuse(ticket, Refusal::QueueFull, now, decided);
            }
            ticket
        } else if waiter.request.tried.is_empty() {
            let handicap = self.handicap(prefill_tokens).min(selective_wait / 2);
            QueueTicket::First(self.queue.push(waiter.request.claim, now + handicap, waiter))
        } else {
            self.serial += 1;
            self.retries.insert(self.serial, waiter);
            QueueTicket::Retry(self.serial)
        };
        self.shed(ticket, now, decided);
        Arrival::Queued(ticket)
    }

    /// Removes a waiter whose caller has left. During a cold start it still counts as demand, so that the pool is
    /// scaled up.
    pub fn cancel(&mut self, ticket: QueueTicket, now: Instant) {
        let ticket = match ticket {
            QueueTicket::First(key) => self.held.moved_from(key).unwrap_or(ticket),
            _ => ticket,
        };
        if self.remove(ticket, false, now).is_some() && self.backends.is_cold() {
            self.refused.add(1.0, now);
        }
    }

    /// Frees a grant's slot. Returns whether the outcome opened the backend's breaker.
    pub fn release(&mut self, grant: &SlotGrant, outcome: LeaseOutcome, now: Instant) -> bool {
        if let Some(claim) = grant.queue_charge {
            self.queue.reconcile(claim, outcome.tokens.unwrap_or(claim.tokens));
        }
        self.backends.release(grant, outcome, now)
    }

    /// Grants a slot to every waiter that can have one now, and refuses those that never can.
    pub fn dispatch_waiters(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) {
        self.dispatch_queue(now, decided);
        self.dispatch_batch_lines(now, decided);
    }

    /// The same, but with nothing for batches.
    pub fn dispatch_queue(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) {
        self.warm_since = (!self.backends.is_cold()).then(|| self.warm_since.unwrap_or(now));
        if self.queued() == 0 {
            return self.dispatch_held(now, decided);
        }
        let is_overloaded = self.is_overloaded(now);
        if !std::mem::replace(&mut self.was_overloaded, is_overloaded) && is_overloaded {
            self.expire(now, decided);
        }
        for serial in self.retries.keys().copied().collect::<Vec<_>>() {
            if self.backends.is_full(now) {
                break;
            }
            self.backends.clear_reservations();
            if let Placement::Decided(decision) = self.backends.place(&self.retries[&serial].request, None, false, now)
            {
                decided.extend(self.retries.remove(&serial).map(|retry| (retry.notifier, decision)));
            }
        }
        self.dispatch_held(now, decided);
        while self.queue.len() > 0
            && let Some((key, step)) = self.next_step(now)
        {
            match step {
                QueueStep::Decide(Ok(grant)) => {
                    decided.extend(self.queue.serve(key).map(|waiter| (waiter.notifier, Ok(grant))));
                }
                QueueStep::Decide(Err(refusal)) => self.refuse(QueueTicket::First(key), refusal, now, decided),
                QueueStep::Hold(tokens) => {
                    if let Some(waiter) = self.queue.remove(key) {
                        self.hold(waiter, tokens, Some(key), now);
                        self.dispatch_held(now, decided);
                    }
                }
            }
        }
    }

    /// Expires waiters and lets the concurrency limits probe. Returns when to call it again, or `None` if nobody waits.
    pub fn tick(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) -> Option<Instant> {
        self.expire(now, decided);
        self.expire_batch_lines(now, decided);
        if self.waiter_count() + self.batch_lines.len() > 0 {
            self.backends.probe_limits(now);
        }
        let cooldown_ends = self.backends.states().iter().filter_map(|state| state.breaker.cooldown_end(now));
        let expiry =
            self.waiters().map(|(_, waiter)| self.next_event(waiter, now)).chain(self.next_batch_line_check(now)).min();
        self.next_tick = expiry.map(|expiry| cooldown_ends.fold(expiry.min(now + TICK_INTERVAL), Instant::min));
        self.next_tick
    }

    /// Whether [`tick`](Self::tick) is now needed sooner than it last said. Asking clears the flag.
    pub fn needs_earlier_tick(&mut self) -> bool {
        std::mem::take(&mut self.is_next_tick_too_late)
    }

    /// The first waiter, in the queue's order, that can be granted a slot, or must be refused or held.
    fn next_step(&mut self, now: Instant) -> Option<(QueueKey, QueueStep)> {
        if self.backends.is_cold() || self.backends.is_full(now) {
            return None;
        }
        self.backends.clear_reservations();
        let lookahead = (LOOKAHEAD_PER_BACKEND * self.backends.ranks().len()).clamp(MIN_LOOKAHEAD, MAX_LOOKAHEAD);
        let (mut passed, mut blocked) = (0, None);
        for (key, waiter) in self.queue.in_order() {
            if let (expiry, limit) = self.expiry(waiter, now)
                && expiry <= now
            {
                return Some((key, QueueStep::Decide(Err(Refusal::TimedOut(limit)))));
            }
            // Skip a waiter whose pinned backend or adapter has no room. It blocks nobody, and is not scored in vain.
            let needs = Some((waiter.request.hints.model, waiter.request.hints.pinned_backend));
            if needs == blocked || self.backends.is_full_for(&waiter.request.hints, now) {
                blocked = needs;
                continue;
            }
            // The memory may have filled while it waited for a slot.
            let admission = self.backends.admit(&waiter.request, self.is_anyone_held(), now);
            if let Admission::Hold(tokens) = admission {
                return Some((key, QueueStep::Hold(tokens)));
            }
            let may_wait = passed < lookahead && now < waiter.selective_until;
            match self.backends.place_admitted(&waiter.request, &admission, self.held.len(), may_wait, now) {
                Placement::Decided(decision) => {
                    let queue_charge = Some(waiter.request.claim);
                    return Some((key, QueueStep::Decide(decision.map(|grant| SlotGrant { queue_charge, ..grant }))));
                }
                Placement::Wait { by_choice, .. } => {
                    passed += usize::from(by_choice || !matches!(admission, Admission::Anywhere));
                }
            }
            // Waiters that are bound to full backends could otherwise make each change scan the whole queue.
            if passed > 2 * MAX_LOOKAHEAD {
                break;
            }
        }
        None
    }

    /// How long a request may wait for a backend that it prefers: half of the time that it may wait at all.
    fn selective_wait(&self, request: &PickRequest, now: Instant) -> Duration {
        let ttft_target = self.ttft_target_for(request).unwrap_or(Duration::MAX);
        let allowed =
            (request.deadline - now).min(self.backends.policy.queue.max_wait.of(request.claim.class)).min(ttft_target);
        if request.tried.is_empty() { allowed / 2 } else { Duration::ZERO }
    }

    /// For how long after its arrival a waiter may be overtaken by its tenant's shorter prefills.
    fn handicap(&self, prefill_tokens: f64) -> Duration {
        if !self.backends.picker().predicts_cache_hits() {
            return Duration::ZERO;
        }
        let seconds = HANDICAP_FACTOR * prefill_tokens / self.backends.prefill_rate.get();
        Duration::try_from_secs_f64(seconds).unwrap_or(MAX_HANDICAP).min(MAX_HANDICAP)
    }

    /// When time alone next changes a waiter's state: it expires, or stops being selective.
    fn next_event(&self, waiter: &QueuedRequest<W>, now: Instant) -> Instant {
        let (expiry, _) = self.expiry(waiter, now);
        if waiter.selective_until > now { expiry.min(waiter.selective_until) } else { expiry }
    }

    /// What `queue.max_requests` bounds: the queued requests and the held ones.
    fn waiter_count(&self) -> usize {
        self.queued() + self.held.len()
    }

    /// What `queue.max_bytes` bounds.
    fn waiter_bytes(&self) -> usize {
        self.queue.bytes() + self.held.bytes()
    }

    fn waiters(&self) -> impl Iterator<Item = (QueueTicket, &QueuedRequest<W>)> {
        let retries = self.retries.iter().map(|(serial, retry)| (QueueTicket::Retry(*serial), retry));
        retries.chain(self.queue.iter().map(|(key, waiter)| (QueueTicket::First(key), waiter))).chain(self.held.iter())
    }
}

#[cfg(test)]
mod tests;
