//! A pool's backends: which may take a request, and what each has in flight.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    limit::Pace,
    routing::{self, Candidate},
    seat::Seat,
    want::{Decision, Ending, Grant, Refusal, Want},
};
use crate::{
    backend::{Backend, BackendId, Health},
    policy,
};

pub struct Fleet {
    pub policy: Arc<policy::Pool>,
    seats: Vec<Seat>,
    /// Kept to spare an allocation for each decision.
    candidates: Vec<Candidate>,
}

impl Fleet {
    pub fn new(policy: Arc<policy::Pool>, now: Instant) -> Self {
        let mut fleet = Self { policy: policy.clone(), seats: Vec::new(), candidates: Vec::new() };
        fleet.reconfigure(policy, now);
        fleet
    }

    /// A backend that stays keeps its counts, its breaker and all that has been learned of it.
    pub fn reconfigure(&mut self, policy: Arc<policy::Pool>, now: Instant) {
        let mut before = std::mem::take(&mut self.seats);
        for member in &policy.backends {
            let known = before.iter().position(|seat| seat.backend.endpoint == member.url);
            let new = || Seat::new(Arc::new(Backend::new(member.url.clone(), policy.engine)), member.weight.0, now);
            let seat = known.map_or_else(new, |index| before.swap_remove(index));
            self.seats.push(Seat { weight: member.weight.0, is_leaving: false, ..seat });
        }
        // A newcomer has the benefit of the doubt only if there is no better choice.
        if self.seats.iter().any(|seat| seat.health == Health::Up) {
            let unchecked = self.seats.iter_mut().filter(|seat| seat.health == Health::Unknown);
            unchecked.for_each(|seat| seat.health = Health::Down("it has not been checked yet".to_owned()));
        }
        let leaving = before.into_iter().filter(|seat| seat.in_flight() > 0);
        self.seats.extend(leaving.map(|seat| Seat { is_leaving: true, ..seat }));
        self.policy = policy;
    }

    pub fn seats(&self) -> &[Seat] {
        &self.seats
    }

    pub fn seat(&mut self, backend: BackendId) -> Option<&mut Seat> {
        self.seats.iter_mut().find(|seat| seat.backend.id == backend)
    }

    pub fn usable(&self, now: Instant) -> impl Iterator<Item = &Seat> {
        self.seats.iter().filter(move |seat| seat.is_usable(now))
    }

    pub fn in_flight(&self) -> u32 {
        self.seats.iter().map(Seat::in_flight).sum()
    }

    /// Whether it has usable backends, and none of them has room.
    pub fn is_full(&self, now: Instant) -> bool {
        let mut usable = self.usable(now).peekable();
        usable.peek().is_some() && usable.all(|seat| !seat.limit.has_room(self.policy.concurrency, now))
    }

    /// Whether it is waiting for a backend to start.
    pub fn is_cold(&self) -> bool {
        !self.policy.queue.cold_start_wait.0.is_zero() && !self.seats.iter().any(Seat::is_up)
    }

    /// How fast a fleet that has no room will take requests, if that is known of every backend.
    pub fn pace(&self, now: Instant) -> Option<Pace> {
        let paces = self.usable(now).map(|seat| seat.limit.pace(self.policy.concurrency, now));
        // A backend with too many holds up nobody while another frees a slot.
        paces
            .reduce(|a, b| Some(Pace { per_second: a?.per_second + b?.per_second, excess: a?.excess.min(b?.excess) }))?
    }

    /// The mean over the usable backends that know.
    pub fn mean(&self, now: Instant, value: impl Fn(&Seat) -> Option<f64>) -> f64 {
        let (sum, count) =
            self.usable(now).filter_map(value).fold((0.0, 0.0f64), |(sum, count), value| (sum + value, count + 1.0));
        sum / count.max(1.0)
    }

    pub fn press(&mut self, now: Instant) {
        self.seats.iter_mut().for_each(|seat| seat.limit.press(now));
    }

    /// Chooses a backend and takes a slot on it. `None` means wait.
    pub fn decide(&mut self, want: &Want, now: Instant) -> Option<Decision> {
        // A backend that has failed this request is used again only if there is no other.
        let tried = |seat: &Seat| want.tried.iter().rfind(|tried| tried.backend == seat.backend.id);
        let any_fresh = self.usable(now).any(|seat| tried(seat).is_none());
        let eligible =
            |seat: &Seat| seat.is_usable(now) && tried(seat).is_none_or(|tried| !any_fresh && tried.not_before <= now);

        let concurrency = self.policy.concurrency;
        self.candidates.clear();
        let seats = self.seats.iter().enumerate().filter(|(_, seat)| eligible(seat));
        self.candidates.extend(
            seats.map(|(index, seat)| Candidate { seat: index, has_room: seat.limit.has_room(concurrency, now) }),
        );
        if self.candidates.is_empty() {
            return (!self.is_cold()).then(|| Err(self.why_none(now)));
        }
        let (index, reason) = routing::choose(self.policy.routing, want.root, &mut self.seats, &self.candidates)?;
        let seat = &mut self.seats[index];
        seat.attempts += 1;
        let permit = seat.breaker.permit(self.policy.breaker, now);
        Some(Ok(Grant {
            backend: seat.backend.clone(),
            reason: if permit.is_probe { "probe" } else { reason },
            permit,
            flight: seat.limit.send(want.is_stream, want.prompt_tokens, now),
            turn: None,
        }))
    }

    /// Returns whether this opened the backend's breaker.
    pub fn release(&mut self, grant: &Grant, ending: Ending, now: Instant) -> bool {
        let (breaker, holds) = (self.policy.breaker, !self.policy.queue.cold_start_wait.0.is_zero());
        let Some(seat) = self.seat(grant.backend.id) else { return false };
        seat.limit.land(grant.flight, ending.landing, now);
        seat.failures += u64::from(ending.is_failure);
        // Until its next check, so that requests are held and do not use up their attempts on it.
        if ending.is_gone && holds {
            seat.health = Health::Down("it could not be reached".to_owned());
        }
        let opened = seat.breaker.record(grant.permit, ending.verdict, breaker, now);
        if seat.is_leaving {
            self.seats.retain(|seat| !seat.is_leaving || seat.in_flight() > 0);
        }
        opened
    }

    fn why_none(&self, now: Instant) -> Refusal {
        let up = self.seats.iter().filter(|seat| seat.is_up());
        let waits = up.map(|seat| seat.breaker.reopens(now).map_or(Duration::ZERO, |at| at - now));
        waits.min().map_or(Refusal::AllDown, Refusal::AllOpen)
    }
}
