//! A pool's waiters and its fleet. It does no I/O and is told the time.
//!
//! A waiter holds no backend: choosing one and taking its slot are a single step, made when there is
//! room. After any change, the owner calls [`Scheduler::settle`] and delivers what it decided.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    fleet::Fleet,
    forecast::{Due, Forecast, Pressure},
    queue::{Fullness, Place, Queue},
    want::{Bound, Decision, Ending, Grant, Refusal, Want},
};
use crate::{
    policy::{self, Priority, Slo},
    recent::Mean,
    window::Window,
};

/// While requests wait, the backends' limits are looked at this often.
const TICK: Duration = Duration::from_millis(250);
/// Refused requests count as demand for this long.
const DEMAND_MEMORY: Duration = Duration::from_secs(10);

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
    want: Want,
    arrived: Instant,
    /// `None` if no target applies to it.
    due: Option<Due>,
    token: W,
}

/// `W` is whatever the owner needs to reach a waiter.
pub struct Scheduler<W> {
    pub fleet: Fleet,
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
    tokens: Mean,
    refused: Window,
    /// When the owner has been told to call [`tick`](Self::tick).
    wake: Option<Instant>,
    is_wake_late: bool,
}

impl<W> Scheduler<W> {
    pub fn new(policy: Arc<policy::Pool>, slo: Slo, now: Instant) -> Self {
        Self {
            fleet: Fleet::new(policy, now),
            target: slo.ttft.map(|ttft| ttft.0),
            retries: BTreeMap::new(),
            serial: 0,
            queue: Queue::new(),
            pressure: Pressure::new(now),
            was_overloaded: false,
            warm_since: Some(now),
            tokens: Mean::default(),
            refused: Window::new(DEMAND_MEMORY, now),
            wake: None,
            is_wake_late: false,
        }
    }

    pub fn reconfigure(&mut self, policy: Arc<policy::Pool>, slo: Slo, now: Instant) {
        self.fleet.reconfigure(policy, now);
        self.target = slo.ttft.map(|ttft| ttft.0);
    }

    pub fn queued(&self) -> usize {
        self.retries.len() + self.queue.len()
    }

    pub fn queued_in(&self, class: Priority) -> usize {
        self.queue.len_of(class) + self.retries.values().filter(|retry| retry.want.claim.class == class).count()
    }

    /// The requests that would be under way if the fleet had room for all that were lately offered.
    pub fn demand(&mut self, now: Instant) -> f64 {
        let held = Some(self.fleet.mean(now, |seat| seat.limit.held_seconds())).filter(|held| *held > 0.0);
        let refused = self.refused.sum(now) / DEMAND_MEMORY.as_secs_f64() * held.unwrap_or(1.0);
        self.queued() as f64 + f64::from(self.fleet.in_flight()) + refused.ceil()
    }

    pub fn is_overloaded(&self, now: Instant) -> bool {
        self.target.is_some_and(|target| self.pressure.is_overloaded(target, now))
    }

    /// If the request has to wait, a full queue may shed another for it, or shed it at once.
    pub fn arrive(&mut self, want: Want, token: W, now: Instant, decided: &mut Vec<(W, Decision)>) -> Arrival {
        self.tokens.add(want.claim.tokens, now);
        if want.deadline <= now {
            return Arrival::Decided(Err(Refusal::Missed(Bound::Deadline)));
        }
        let due = match self.fleet.decide(&want, now) {
            Some(Ok(grant)) => return Arrival::Decided(Ok(grant)),
            Some(Err(refusal)) => Err(refusal),
            None => self.judge(&want, now),
        };
        let waiter = match due {
            Ok(due) => Waiter { want, arrived: now, due, token },
            Err(refusal) => {
                self.refused.add(1.0, now);
                return Arrival::Decided(Err(refusal));
            }
        };
        let wake = self.expiry(&waiter, now).0.min(now + TICK);
        self.is_wake_late |= self.wake.is_none_or(|planned| wake < planned);
        let ticket = if waiter.want.tried.is_empty() {
            Ticket::First(self.queue.push(waiter.want.claim, waiter))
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
        if self.remove(ticket).is_some() && self.fleet.is_cold() {
            self.refused.add(1.0, now);
        }
    }

    /// Returns whether this opened the backend's breaker.
    pub fn release(&mut self, grant: &Grant, ending: Ending, now: Instant) -> bool {
        if let Some(claim) = grant.turn {
            self.queue.settle(claim, ending.tokens.unwrap_or(claim.tokens));
        }
        self.fleet.release(grant, ending, now)
    }

    /// Decides for every waiter that can be decided for.
    pub fn settle(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) {
        self.warm_since = (!self.fleet.is_cold()).then(|| self.warm_since.unwrap_or(now));
        if self.queued() == 0 {
            return;
        }
        let is_overloaded = self.is_overloaded(now);
        if !std::mem::replace(&mut self.was_overloaded, is_overloaded) && is_overloaded {
            self.expire(now, decided);
        }
        for serial in self.retries.keys().copied().collect::<Vec<_>>() {
            if self.fleet.is_full(now) {
                break;
            }
            if let Some(decision) = self.fleet.decide(&self.retries[&serial].want, now) {
                decided.extend(self.retries.remove(&serial).map(|retry| (retry.token, decision)));
            }
        }
        // A first attempt would take any backend, so if one must wait, so must those behind it.
        while let Some((place, waiter)) = self.queue.next() {
            let (expiry, bound) = self.expiry(waiter, now);
            let decision =
                if expiry <= now { Some(Err(Refusal::Missed(bound))) } else { self.fleet.decide(&waiter.want, now) };
            match decision {
                Some(Ok(grant)) => {
                    let grant = Grant { turn: Some(waiter.want.claim), ..grant };
                    decided.extend(self.queue.serve(place).map(|waiter| (waiter.token, Ok(grant))));
                }
                Some(Err(refusal)) => self.refuse(Ticket::First(place), refusal, now, decided),
                None => break,
            }
        }
    }

    /// Does what time alone brings about, and returns when it next might.
    pub fn tick(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) -> Option<Instant> {
        self.expire(now, decided);
        if self.queued() > 0 {
            self.fleet.press(now);
        }
        let reopenings = self.fleet.seats().iter().filter_map(|seat| seat.breaker.reopens(now));
        let expiry = self.waiters().map(|(_, waiter)| self.expiry(waiter, now).0).min();
        self.wake = expiry.map(|expiry| reopenings.fold(expiry.min(now + TICK), Instant::min));
        self.wake
    }

    /// Whether [`tick`](Self::tick) has come to be needed sooner than it said.
    pub fn wants_tick(&mut self) -> bool {
        std::mem::take(&mut self.is_wake_late)
    }

    /// Whether a request that found no room may wait, and until when.
    fn judge(&mut self, want: &Want, now: Instant) -> Result<Option<Due>, Refusal> {
        let (max_wait, max_bytes) = (self.fleet.policy.queue.max_wait.0, self.fleet.policy.queue.max_bytes.0);
        if max_wait.is_zero() && !self.fleet.is_cold() || want.claim.bytes > max_bytes {
            return Err(Refusal::QueueFull);
        }
        let can_be_turned_away = want.claim.class != Priority::Batch && want.tried.is_empty();
        let Some(pace) = self.fleet.pace(now).filter(|_| can_be_turned_away) else { return Ok(None) };
        let size = (want.claim.tokens / self.tokens.get().unwrap_or(1.0)).min(1.0);
        let forecast = Forecast {
            turns_ahead: self.retries.len() as f64 + self.queue.turns_ahead(want.claim),
            pace,
            first_token: self.fleet.mean(now, |seat| Some(seat.limit.first_token_seconds(want.prompt_tokens))),
            service: size * self.fleet.mean(now, |seat| seat.limit.held_seconds()),
        };
        let foreseen = Duration::try_from_secs_f64(forecast.wait()).unwrap_or(Duration::MAX);
        let due =
            self.target.map(|target| self.pressure.admit(want.claim.tenant, &forecast, target, want.started, now));
        let bound = match due {
            Some(None) => Bound::Target,
            _ if foreseen > max_wait => Bound::MaxWait,
            _ if forecast.wait() + forecast.service > (want.deadline - now).as_secs_f64() => Bound::Deadline,
            _ => return Ok(due.flatten()),
        };
        Err(Refusal::WouldMiss(bound, foreseen))
    }

    /// When a waiter's time is up, as things stand. A cold start's wait is not counted against the others.
    fn expiry(&self, waiter: &Waiter<W>, now: Instant) -> (Instant, Bound) {
        let queue = self.fleet.policy.queue;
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
        [(waiter.want.deadline, Bound::Deadline), wait]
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
        let bounds = self.fleet.policy.queue;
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
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        Policy,
        backend::Health,
        dispatch::queue::Claim,
        error::Fault,
        tenant::{Spent, TenantId},
    };

    fn pool(backends: &str) -> Arc<policy::Pool> {
        let settings = "concurrency: 2, queue: {max_requests: 4, max_wait: 3s}, breaker: {failures: 2}";
        let policy: Policy = format!("pools: {{p: {{backends: {backends}, {settings}}}}}").parse().unwrap();
        policy.settings.pools[0].clone()
    }

    fn want(pick: usize, now: Instant) -> Want {
        let claim = Claim {
            tenant: TenantId(pick as u64 % 4),
            class: Priority::ALL[pick % 3],
            weight: 1.0,
            tokens: 10.0,
            bytes: 1,
        };
        let deadline = now + Duration::from_mins(1);
        Want {
            claim,
            root: Some(pick as u64),
            prompt_tokens: 5.0,
            is_stream: pick > 30,
            tried: Vec::new(),
            started: now,
            deadline,
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn slots_are_conserved_and_nobody_waits_beside_a_free_one(steps in prop::collection::vec((0..10u8, 0..64usize), 1..200)) {
            let pools = [pool("[a:1, b:1, c:1]"), pool("[c:1, d:1]")];
            let (mut now, slo) = (Instant::now(), Slo { ttft: Some(policy::units::Time::secs(2)) });
            let mut scheduler = Scheduler::new(pools[0].clone(), slo, now);
            let (mut grants, mut waiting) = (Vec::new(), BTreeMap::new());

            for (id, (action, pick)) in steps.into_iter().enumerate() {
                let mut decided = Vec::new();
                match action {
                    0..=3 => match scheduler.arrive(want(pick, now), id, now, &mut decided) {
                        Arrival::Decided(decision) => grants.extend(decision),
                        Arrival::Queued(ticket) => drop(waiting.insert(id, ticket)),
                    },
                    4 | 5 if !grants.is_empty() => {
                        let ending = [Ending::complete(Spent::default()), Ending::failed(Fault::Backend), Ending::ABANDONED][pick % 3];
                        scheduler.release(&grants.swap_remove(pick % grants.len()), ending, now);
                    }
                    6 => waiting.pop_last().into_iter().for_each(|(_, ticket)| scheduler.cancel(ticket, now)),
                    7 => {
                        let health = if pick % 2 == 0 { Health::Up } else { Health::Down(String::new()) };
                        let backend = scheduler.fleet.seats()[pick / 2 % 2].backend.id;
                        scheduler.fleet.seat(backend).unwrap().set_health(health, now);
                    }
                    8 => scheduler.reconfigure(pools[pick % 2].clone(), slo, now),
                    _ => {
                        now += Duration::from_secs(2);
                        scheduler.tick(now, &mut decided);
                    }
                }
                scheduler.settle(now, &mut decided);
                for (id, decision) in decided {
                    prop_assert!(waiting.remove(&id).is_some(), "decided twice");
                    grants.extend(decision);
                }

                prop_assert_eq!(scheduler.queued(), waiting.len());
                prop_assert!(waiting.len() <= 4);
                prop_assert_eq!(scheduler.fleet.in_flight() as usize, grants.len());
                for seat in scheduler.fleet.seats() {
                    let held = grants.iter().filter(|grant| grant.backend.id == seat.backend.id).count();
                    prop_assert_eq!(seat.in_flight() as usize, held);
                    prop_assert!(held <= 2);
                    prop_assert!(waiting.is_empty() || held == 2 || !seat.is_usable(now));
                }
            }
        }
    }
}
