//! A pool's waiters, slots and breakers. It does no I/O and is told the time.
//!
//! A waiter holds no backend: choosing one and taking its slot are a single step, made when there is
//! room. After any change, the owner calls [`Scheduler::settle`] and delivers what it decided.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    breaker::{Permit, Verdict},
    routing::{self, Candidate},
    seat::Seat,
};
use crate::{
    backend::{Backend, BackendId, Health},
    call::Tried,
    policy,
};

/// What a request needs of a backend.
#[derive(Debug)]
pub struct Want {
    pub root: Option<u64>,
    pub tried: Vec<Tried>,
    pub deadline: Instant,
}

/// A slot on a backend. It must be released exactly once.
#[derive(Debug)]
pub struct Grant {
    pub backend: Arc<Backend>,
    pub reason: &'static str,
    pub permit: Permit,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    QueueFull,
    WaitedTooLong,
    AllDown,
    /// With the time until the first breaker lets a probe through.
    AllOpen(Duration),
}

pub type Decision = Result<Grant, Refusal>;

pub enum Arrival {
    Decided(Decision),
    Queued(Ticket),
}

/// A place in the queue. Retries go first, having waited their turn once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    is_first_attempt: bool,
    serial: u64,
}

struct Waiter<W> {
    want: Want,
    expires: Instant,
    token: W,
}

/// `W` is whatever the owner needs to reach a waiter.
pub struct Scheduler<W> {
    policy: Arc<policy::Pool>,
    seats: Vec<Seat>,
    waiters: BTreeMap<Ticket, Waiter<W>>,
    serial: u64,
    /// Kept to spare an allocation for each decision.
    candidates: Vec<Candidate>,
}

impl<W> Scheduler<W> {
    pub fn new(policy: Arc<policy::Pool>, now: Instant) -> Self {
        let backend = |url: &policy::Endpoint| Arc::new(Backend::new(url.clone(), policy.engine));
        let seats =
            policy.backends.iter().map(|member| Seat::new(backend(&member.url), member.weight.0, now)).collect();
        Self { policy, seats, waiters: BTreeMap::new(), serial: 0, candidates: Vec::new() }
    }

    pub fn policy(&self) -> &policy::Pool {
        &self.policy
    }

    pub fn seats(&self) -> &[Seat] {
        &self.seats
    }

    pub fn queued(&self) -> usize {
        self.waiters.len()
    }

    /// `token` is called only if the request has to wait.
    pub fn arrive(&mut self, want: Want, token: impl FnOnce() -> W, now: Instant) -> Arrival {
        if let Some(decision) = self.decide(&want, now) {
            return Arrival::Decided(decision);
        }
        let queue = self.policy.queue;
        if self.waiters.len() >= queue.max_requests.0 as usize || queue.max_wait.0.is_zero() {
            return Arrival::Decided(Err(Refusal::QueueFull));
        }
        self.serial += 1;
        let ticket = Ticket { is_first_attempt: want.tried.is_empty(), serial: self.serial };
        let expires = want.deadline.min(now + queue.max_wait.0);
        self.waiters.insert(ticket, Waiter { want, expires, token: token() });
        Arrival::Queued(ticket)
    }

    pub fn cancel(&mut self, ticket: Ticket) {
        self.waiters.remove(&ticket);
    }

    pub fn answered(&mut self, grant: &mut Grant, now: Instant) {
        if let Some(seat) = find(&mut self.seats, grant.backend.id) {
            seat.breaker.answered(&mut grant.permit, now);
        }
    }

    /// Returns whether the verdict opened the backend's breaker.
    pub fn release(&mut self, grant: &Grant, verdict: Verdict, now: Instant) -> bool {
        let Some(seat) = find(&mut self.seats, grant.backend.id) else { return false };
        seat.in_flight -= 1;
        seat.failures += u64::from(verdict == Verdict::Failure);
        seat.breaker.record(grant.permit, verdict, self.policy.breaker, now)
    }

    pub fn set_health(&mut self, backend: BackendId, health: Health) {
        if let Some(seat) = find(&mut self.seats, backend) {
            seat.health = health;
        }
    }

    /// Refuses the waiters whose time is up.
    pub fn expire(&mut self, now: Instant, decisions: &mut Vec<(W, Decision)>) {
        let expired = self.waiters.extract_if(.., |_, waiter| waiter.expires <= now);
        decisions.extend(expired.map(|(_, waiter)| (waiter.token, Err(Refusal::WaitedTooLong))));
    }

    /// Decides for every waiter that can be decided for.
    pub fn settle(&mut self, now: Instant, decisions: &mut Vec<(W, Decision)>) {
        let mut passed = Vec::new();
        while let Some((ticket, waiter)) = self.waiters.pop_first() {
            if let Some(decision) = self.decide(&waiter.want, now) {
                decisions.push((waiter.token, decision));
                continue;
            }
            passed.push((ticket, waiter));
            // A first attempt would take any backend, so there is nothing for those behind it either.
            if ticket.is_first_attempt {
                break;
            }
        }
        self.waiters.extend(passed);
    }

    /// When time alone could next change a decision.
    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let expiry = self.waiters.values().map(|waiter| waiter.expires).min()?;
        Some(self.seats.iter().filter_map(|seat| seat.breaker.reopens(now)).fold(expiry, Instant::min))
    }

    /// `None` means wait.
    fn decide(&mut self, want: &Want, now: Instant) -> Option<Decision> {
        // A backend that has failed this request is used again only if there is no other.
        let tried = |seat: &Seat| want.tried.iter().rfind(|tried| tried.backend == seat.backend.id);
        let any_fresh = self.seats.iter().any(|seat| seat.is_usable(now) && tried(seat).is_none());
        let eligible =
            |seat: &Seat| seat.is_usable(now) && tried(seat).is_none_or(|tried| !any_fresh && tried.not_before <= now);

        let limit = self.policy.concurrency.0;
        self.candidates.clear();
        let seats = self.seats.iter().enumerate().filter(|(_, seat)| eligible(seat));
        self.candidates.extend(seats.map(|(index, seat)| Candidate { seat: index, has_room: seat.in_flight < limit }));
        if self.candidates.is_empty() {
            return Some(Err(self.why_none(now)));
        }
        let (index, reason) = routing::choose(self.policy.routing, want.root, &mut self.seats, &self.candidates)?;
        let seat = &mut self.seats[index];
        seat.in_flight += 1;
        seat.attempts += 1;
        let permit = seat.breaker.permit();
        Some(Ok(Grant {
            backend: seat.backend.clone(),
            reason: if permit.is_probe { "probe" } else { reason },
            permit,
        }))
    }

    fn why_none(&self, now: Instant) -> Refusal {
        let waits = self
            .seats
            .iter()
            .filter(|seat| seat.is_up())
            .map(|seat| seat.breaker.reopens(now).map_or(Duration::ZERO, |at| at - now));
        waits.min().map_or(Refusal::AllDown, Refusal::AllOpen)
    }
}

fn find(seats: &mut [Seat], backend: BackendId) -> Option<&mut Seat> {
    seats.iter_mut().find(|seat| seat.backend.id == backend)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Policy;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn slots_are_conserved_and_nobody_waits_beside_a_free_one(steps in prop::collection::vec((0..9u8, 0..64usize), 1..200)) {
            let policy: Policy = "pools: {p: {backends: [a:1, b:1, c:1], concurrency: 2, queue: {max_requests: 4, max_wait: 3s}, breaker: {failures: 2}}}".parse().unwrap();
            let mut now = Instant::now();
            let mut scheduler = Scheduler::new(policy.0.pools[0].clone(), now);
            let (mut grants, mut waiting) = (Vec::new(), BTreeMap::new());

            for (id, (action, pick)) in steps.into_iter().enumerate() {
                let mut decisions = Vec::new();
                match action {
                    0..=3 => {
                        let want = Want { root: Some(pick as u64), tried: Vec::new(), deadline: now + Duration::from_mins(1) };
                        match scheduler.arrive(want, || id, now) {
                            Arrival::Decided(decision) => grants.extend(decision),
                            Arrival::Queued(ticket) => drop(waiting.insert(id, ticket)),
                        }
                    }
                    4 | 5 if !grants.is_empty() => {
                        let verdict = [Verdict::Success, Verdict::Failure, Verdict::Neutral][pick % 3];
                        scheduler.release(&grants.swap_remove(pick % grants.len()), verdict, now);
                    }
                    6 => waiting.pop_last().into_iter().for_each(|(_, ticket)| scheduler.cancel(ticket)),
                    7 => {
                        let health = if pick % 2 == 0 { Health::Up } else { Health::Down(String::new()) };
                        scheduler.set_health(scheduler.seats[pick % 3].backend.id, health);
                    }
                    _ => {
                        now += Duration::from_secs(2);
                        scheduler.expire(now, &mut decisions);
                    }
                }
                scheduler.settle(now, &mut decisions);
                for (id, decision) in decisions {
                    prop_assert!(waiting.remove(&id).is_some(), "decided twice");
                    grants.extend(decision);
                }

                prop_assert_eq!(scheduler.queued(), waiting.len());
                prop_assert!(waiting.len() <= 4);
                for seat in &scheduler.seats {
                    let held = grants.iter().filter(|grant| grant.backend.id == seat.backend.id).count();
                    prop_assert_eq!(seat.in_flight as usize, held);
                    prop_assert!(held <= 2);
                    prop_assert!(waiting.is_empty() || held == 2 || !seat.is_usable(now));
                }
            }
        }
    }
}
