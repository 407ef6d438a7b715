//! A pool's waiters and its fleet. It does no I/O and is told the time.
//!
//! A waiter holds no backend: choosing one and taking its slot are a single step, made when there is
//! room. After any change, the owner calls [`Scheduler::settle`] and delivers what it decided.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    fleet::{BackendSet, Placement},
    forecast::{Due, Forecast, Pressure},
    grant::{Decision, Grant, LeaseOutcome},
    queue::{Fullness, Place, Queue},
    refusal::{Bound, Refusal},
    request::PickRequest,
};
use crate::{
    call::{backend::BackendLoad, timeline::Purpose},
    policy,
    policy::{Priority, Routing, Slo},
    stats::{Ewma, SlidingWindow},
};

/// While requests wait, the backends' limits are looked at this often.
const TICK: Duration = Duration::from_millis(250);
/// Refused requests count as demand for this long.
const DEMAND_MEMORY: Duration = Duration::from_secs(10);

/// This many waiters for each backend, within those bounds, may pass over a free one for one that they
/// prefer. The next takes it.
const LOOKAHEAD: (usize, RangeInclusive<usize>) = (4, 32..=128);
/// Shorter prefills pass a waiter for this multiple of its own prefill's time, and never for longer than that.
const HANDICAP: (f64, Duration) = (4.0, Duration::from_secs(5));

pub enum Arrival {
    Decided(Decision),
    Queued(Ticket),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ticket {
    Retry(u64),
    First(Place),
}

struct Waiter<W> {
    request: PickRequest,
    arrived: Instant,
    /// From then on it takes any backend that has room.
    patient_until: Instant,
    /// `None` if no target applies to it.
    due: Option<Due>,
    token: W,
}

/// `W` is whatever the owner needs to reach a waiter.
pub struct Scheduler<W> {
    pub backends: BackendSet,
    target: Option<Duration>,
    /// They go first, having waited their turn once.
    retries: BTreeMap<u64, Waiter<W>>,
    serial: u64,
    queue: Queue<Waiter<W>>,
    pressure: Pressure,
    was_overloaded: bool,
    /// When the last cold start ended. `None` during one.
    warm_since: Option<Instant>,
    /// The tokens that requests were expected to take.
    tokens: Ewma,
    refused: SlidingWindow,
    /// When the owner has been told to call [`tick`](Self::tick).
    wake: Option<Instant>,
    is_wake_late: bool,
}

impl<W> Scheduler<W> {
    pub fn new(policy: Arc<policy::PoolConfig>, slo: Slo, now: Instant) -> Self {
        Self {
            backends: BackendSet::new(policy, now),
            target: slo.ttft.map(|ttft| ttft.0),
            retries: BTreeMap::new(),
            serial: 0,
            queue: Queue::new(),
            pressure: Pressure::new(now),
            was_overloaded: false,
            warm_since: Some(now),
            tokens: Ewma::default(),
            refused: SlidingWindow::new(DEMAND_MEMORY, now),
            wake: None,
            is_wake_late: false,
        }
    }

    pub fn reconfigure(&mut self, policy: Arc<policy::PoolConfig>, slo: Slo, now: Instant) {
        self.backends.reconfigure(policy, now);
        self.target = slo.ttft.map(|ttft| ttft.0);
    }

    pub fn queued(&self) -> usize {
        self.retries.len() + self.queue.len()
    }

    pub fn queued_in(&self, class: Priority) -> usize {
        self.queue.len_of(class) + self.retries.values().filter(|retry| retry.request.claim.class == class).count()
    }

    /// The requests that would be under way if the fleet had room for all that were lately offered.
    pub fn demand(&mut self, now: Instant) -> f64 {
        let held = Some(self.backends.mean(now, |seat| seat.limit.held_seconds())).filter(|held| *held > 0.0);
        let refused = self.refused.sum(now) / DEMAND_MEMORY.as_secs_f64() * held.unwrap_or(1.0);
        self.queued() as f64 + f64::from(self.backends.in_flight()) + refused.ceil()
    }

    /// All that this gateway has taken on.
    pub fn workload(&self, now: Instant) -> BackendLoad {
        let (sent, queued) = (self.backends.workload(now), self.queued() as f64);
        BackendLoad { requests: sent.requests + queued, prefill: sent.prefill + queued * self.backends.typical_work() }
    }

    pub fn is_overloaded(&self, now: Instant) -> bool {
        self.target.is_some_and(|target| self.pressure.is_overloaded(target, now))
    }

    /// If the request has to wait, a full queue may shed another for it, or shed it at once.
    pub fn arrive(
        &mut self,
        request: PickRequest,
        token: W,
        now: Instant,
        decided: &mut Vec<(W, Decision)>,
    ) -> Arrival {
        self.tokens.add(request.claim.tokens, now);
        if request.deadline <= now {
            return Arrival::Decided(Err(Refusal::Missed(Bound::Deadline)));
        }
        if self.backends.suspects.is_barred(request.fingerprint, now) {
            return Arrival::Decided(Err(Refusal::Poisonous));
        }
        if self.queued() == 0 {
            self.backends.erase_pencil();
        }
        if request.purpose == Purpose::Hedge {
            // Capacity is spare only if nobody is waiting for it.
            return Arrival::Decided(match (self.queued() == 0).then(|| self.backends.decide(&request, false, now)) {
                Some(Placement::Decided(decision)) => decision,
                _ => Err(Refusal::QueueFull),
            });
        }
        let (patience, bounds) = (self.patience(&request, now), self.backends.policy.queue);
        let has_place = self.queued() < bounds.max_requests.0 as usize
            && self.queue.bytes() + request.claim.bytes <= bounds.max_bytes.0;
        let (due, work) = match self.backends.decide(&request, has_place && !patience.is_zero(), now) {
            Placement::Decided(Ok(grant)) => return Arrival::Decided(Ok(grant)),
            Placement::Decided(Err(refusal)) => (Err(refusal), 0.0),
            Placement::Wait { work, by_choice: true } => {
                (Ok(self.target_for(&request).map(|target| Due::lenient(request.started, target))), work)
            }
            Placement::Wait { work, by_choice: false } => (self.judge(&request, work, now), work),
        };
        let waiter = match due {
            Ok(due) => Waiter { request, arrived: now, patient_until: now + patience, due, token },
            Err(refusal) => {
                self.refused.add(1.0, now);
                return Arrival::Decided(Err(refusal));
            }
        };
        let wake = self.next_change(&waiter, now).min(now + TICK);
        self.is_wake_late |= self.wake.is_none_or(|planned| wake < planned);
        let ticket = if waiter.request.tried.is_empty() {
            let is_by_prefix = self.backends.policy.routing == Routing::PrefixAffinity;
            let seconds = if is_by_prefix { HANDICAP.0 * work / self.backends.prefill_rate.get() } else { 0.0 };
            let handicap = Duration::try_from_secs_f64(seconds).unwrap_or(HANDICAP.1).min(HANDICAP.1).min(patience / 2);
            Ticket::First(self.queue.push(waiter.request.claim, now + handicap, waiter))
        } else {
            self.serial += 1;
            self.retries.insert(self.serial, waiter);
            Ticket::Retry(self.serial)
        };
        self.shed(ticket, now, decided);
        Arrival::Queued(ticket)
    }

    /// A caller that gives up on a cold pool still wanted it.
    pub fn cancel(&mut self, ticket: Ticket, now: Instant) {
        if self.remove(ticket).is_some() && self.backends.is_cold() {
            self.refused.add(1.0, now);
        }
    }

    /// Returns whether this opened the backend's breaker.
    pub fn release(&mut self, grant: &Grant, ending: LeaseOutcome, now: Instant) -> bool {
        if let Some(claim) = grant.turn {
            self.queue.settle(claim, ending.tokens.unwrap_or(claim.tokens));
        }
        self.backends.release(grant, ending, now)
    }

    /// Decides for every waiter that can be decided for.
    pub fn settle(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) {
        self.warm_since = (!self.backends.is_cold()).then(|| self.warm_since.unwrap_or(now));
        if self.queued() == 0 {
            return;
        }
        let is_overloaded = self.is_overloaded(now);
        if !std::mem::replace(&mut self.was_overloaded, is_overloaded) && is_overloaded {
            self.expire(now, decided);
        }
        for serial in self.retries.keys().copied().collect::<Vec<_>>() {
            if self.backends.is_full(now) {
                break;
            }
            self.backends.erase_pencil();
            if let Placement::Decided(decision) = self.backends.decide(&self.retries[&serial].request, false, now) {
                decided.extend(self.retries.remove(&serial).map(|retry| (retry.token, decision)));
            }
        }
        while self.queue.len() > 0
            && let Some((place, decision)) = self.next_decision(now)
        {
            match decision {
                Ok(grant) => decided.extend(self.queue.serve(place).map(|waiter| (waiter.token, Ok(grant)))),
                Err(refusal) => self.refuse(Ticket::First(place), refusal, now, decided),
            }
        }
    }

    /// Does what time alone brings about, and returns when it next might.
    pub fn tick(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) -> Option<Instant> {
        self.expire(now, decided);
        if self.queued() > 0 {
            self.backends.press(now);
        }
        let reopenings = self.backends.states().iter().filter_map(|seat| seat.breaker.reopens(now));
        let expiry = self.waiters().map(|(_, waiter)| self.next_change(waiter, now)).min();
        self.wake = expiry.map(|expiry| reopenings.fold(expiry.min(now + TICK), Instant::min));
        self.wake
    }

    /// Whether [`tick`](Self::tick) has come to be needed sooner than it said.
    pub fn wants_tick(&mut self) -> bool {
        std::mem::take(&mut self.is_wake_late)
    }

    /// The first waiter, in the order of their turns, that is not going to wait any longer.
    fn next_decision(&mut self, now: Instant) -> Option<(Place, Decision)> {
        if self.backends.is_cold() || self.backends.is_full(now) {
            return None;
        }
        self.backends.erase_pencil();
        let lookahead = (LOOKAHEAD.0 * self.backends.states().len()).clamp(*LOOKAHEAD.1.start(), *LOOKAHEAD.1.end());
        let (mut passed, mut blocked) = (0, None);
        for (place, waiter) in self.queue.in_order() {
            if let (expiry, bound) = self.expiry(waiter, now)
                && expiry <= now
            {
                return Some((place, Err(Refusal::Missed(bound))));
            }
            // One that needs a certain backend or adapter holds up nobody, and is not weighed in vain.
            let needs = Some((waiter.request.hints.model, waiter.request.hints.pinned_backend));
            if needs == blocked || self.backends.is_full_for(&waiter.request.hints, now) {
                blocked = needs;
                continue;
            }
            match self.backends.decide(&waiter.request, passed < lookahead && now < waiter.patient_until, now) {
                Placement::Decided(Ok(grant)) => {
                    return Some((place, Ok(Grant { turn: Some(waiter.request.claim), ..grant })));
                }
                Placement::Decided(refusal) => return Some((place, refusal)),
                Placement::Wait { by_choice, .. } => passed += usize::from(by_choice),
            }
        }
        None
    }

    /// How long a request may wait for a backend that it prefers: half the time that it has.
    fn patience(&self, request: &PickRequest, now: Instant) -> Duration {
        let target = self.target_for(request).unwrap_or(Duration::MAX);
        let allowed = (request.deadline - now).min(self.backends.policy.queue.max_wait.0).min(target);
        if request.tried.is_empty() { allowed / 2 } else { Duration::ZERO }
    }

    fn target_for(&self, request: &PickRequest) -> Option<Duration> {
        self.target.filter(|_| request.claim.class != Priority::Batch)
    }

    fn next_change(&self, waiter: &Waiter<W>, now: Instant) -> Instant {
        let (expiry, _) = self.expiry(waiter, now);
        if waiter.patient_until > now { expiry.min(waiter.patient_until) } else { expiry }
    }

    /// Whether a request that found no room may wait, and until when.
    fn judge(&mut self, request: &PickRequest, work: f64, now: Instant) -> Result<Option<Due>, Refusal> {
        let (max_wait, max_bytes) = (self.backends.policy.queue.max_wait.0, self.backends.policy.queue.max_bytes.0);
        if max_wait.is_zero() && !self.backends.is_cold() || request.claim.bytes > max_bytes {
            return Err(Refusal::QueueFull);
        }
        let can_be_turned_away = request.claim.class != Priority::Batch && request.tried.is_empty();
        let Some(pace) = self.backends.pace(now).filter(|_| can_be_turned_away) else { return Ok(None) };
        let size = (request.claim.tokens / self.tokens.get().unwrap_or(1.0)).min(1.0);
        let forecast = Forecast {
            turns_ahead: self.retries.len() as f64 + self.queue.turns_ahead(request.claim),
            pace,
            first_token: self.backends.mean(now, |seat| Some(seat.limit.first_token_seconds(work))),
            service: size * self.backends.mean(now, |seat| seat.limit.held_seconds()),
        };
        let foreseen = Duration::try_from_secs_f64(forecast.wait()).unwrap_or(Duration::MAX);
        let due = self
            .target
            .map(|target| self.pressure.admit(request.claim.tenant, &forecast, target, request.started, now));
        let bound = match due {
            Some(None) => Bound::Target,
            _ if foreseen > max_wait => Bound::MaxWait,
            _ if forecast.wait() + forecast.service > (request.deadline - now).as_secs_f64() => Bound::Deadline,
            _ => return Ok(due.flatten()),
        };
        Err(Refusal::WouldMiss(bound, foreseen))
    }

    /// When a waiter's time is up, as things stand. A cold start's wait is not counted against the others.
    fn expiry(&self, waiter: &Waiter<W>, now: Instant) -> (Instant, Bound) {
        let queue = self.backends.policy.queue;
        let wait = match self.warm_since {
            None => (waiter.arrived + queue.cold_start_wait.0, Bound::ColdStart),
            // Even with no wait allowed, those that were held get the slots that have just come.
            Some(since) => (waiter.arrived.max(since) + queue.max_wait.0.max(Duration::from_nanos(1)), Bound::MaxWait),
        };
        let due = waiter.due.filter(|_| self.warm_since.is_some_and(|since| since <= waiter.arrived));
        let target = due.map(|due| match self.is_overloaded(now) {
            true if due.is_doubtful => (now, Bound::Target),
            true => (due.strictly, Bound::Target),
            false => (due.at_all, Bound::Target),
        });
        [(waiter.request.deadline, Bound::Deadline), wait]
            .into_iter()
            .chain(target)
            .min_by_key(|(at, _)| *at)
            .unwrap_or(wait)
    }

    fn expire(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) {
        let expiries = self.waiters().map(|(ticket, waiter)| (ticket, self.expiry(waiter, now)));
        for (ticket, (_, bound)) in expiries.filter(|(_, (at, _))| *at <= now).collect::<Vec<_>>() {
            self.refuse(ticket, Refusal::Missed(bound), now, decided);
        }
    }

    /// Brings the queue back within its bounds, which `newcomer` may have broken.
    fn shed(&mut self, newcomer: Ticket, now: Instant, decided: &mut Vec<(W, Decision)>) {
        let bounds = self.backends.policy.queue;
        let places = bounds.max_requests.0 as usize;
        loop {
            let is_too_long = self.queued() > places;
            if !is_too_long && self.queue.bytes() <= bounds.max_bytes.0 {
                return;
            }
            let bound = if is_too_long { Fullness::Places(places) } else { Fullness::Bytes(bounds.max_bytes.0) };
            let shed = self.queue.least_deserving(bound).map_or(newcomer, Ticket::First);
            self.refuse(shed, Refusal::QueueFull, now, decided);
            // Bounds that a reload has lowered turn newcomers away, and not those that were let in.
            if shed == newcomer || is_too_long && self.queue.bytes() <= bounds.max_bytes.0 {
                return;
            }
        }
    }

    fn refuse(&mut self, ticket: Ticket, refusal: Refusal, now: Instant, decided: &mut Vec<(W, Decision)>) {
        self.refused.add(1.0, now);
        decided.extend(self.remove(ticket).map(|waiter| (waiter.token, Err(refusal))));
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Waiter<W>> {
        match ticket {
            Ticket::Retry(serial) => self.retries.remove(&serial),
            Ticket::First(place) => self.queue.remove(place),
        }
    }

    fn waiters(&self) -> impl Iterator<Item = (Ticket, &Waiter<W>)> {
        let retries = self.retries.iter().map(|(serial, retry)| (Ticket::Retry(*serial), retry));
        retries.chain(self.queue.iter().map(|(place, waiter)| (Ticket::First(place), waiter)))
    }
}

#[cfg(test)]
mod tests;
