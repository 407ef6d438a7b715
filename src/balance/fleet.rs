//! A pool's backends: which may take a request, and what each has in flight.

mod choice;
mod endings;
mod findings;
mod turns;

use std::{collections::HashSet, sync::Arc};

use tokio::time::Instant;

pub use self::choice::Placement;
use super::{
    affinity::Affinity,
    burden::PrefillRate,
    limit::{Flight, Pace},
    routing::Candidate,
    seat::Seat,
    suspects::Suspects,
};
use crate::{
    balance::BackendHealth,
    call::{
        RoutingHints,
        backend::{Backend, BackendId, BackendLoad},
    },
    policy,
    policy::{BackendConfig, Endpoint},
    stats::Ewma,
};

#[derive(Debug, Default)]
pub struct Discovered {
    /// The last that were known.
    pub endpoints: Vec<Endpoint>,
    pub problem: Option<String>,
    /// They are from a source that the policy no longer names, and serve only until the new one is heard from.
    is_outdated: bool,
}

pub struct BackendSet {
    pub policy: Arc<policy::PoolConfig>,
    /// `None` until discovery has first been heard from.
    pub discovered: Option<Discovered>,
    pub affinity: Affinity,
    pub suspects: Suspects,
    states: Vec<Seat>,
    /// Kept to spare an allocation for each decision.
    candidates: Vec<Candidate>,
    /// From the prefills that had none ahead of them.
    pub prefill_rate: PrefillRate,
    /// The tokens that a request has to prefill.
    work: Ewma,
    last_sent: Option<Instant>,
}

impl BackendSet {
    pub fn new(policy: Arc<policy::PoolConfig>, now: Instant) -> Self {
        let mut backends = Self {
            policy: policy.clone(),
            discovered: None,
            affinity: Affinity::new(),
            suspects: Suspects::new(),
            states: Vec::new(),
            candidates: Vec::new(),
            prefill_rate: PrefillRate::default(),
            work: Ewma::default(),
            last_sent: None,
        };
        backends.reconfigure(policy, now);
        backends.states.iter_mut().for_each(|seat| seat.is_founder = true);
        backends
    }

    /// A backend that stays keeps its counts, its breaker and all that has been learned of it.
    pub fn reconfigure(&mut self, policy: Arc<policy::PoolConfig>, now: Instant) {
        let mut before = std::mem::take(&mut self.states);
        let taken: HashSet<_> = before.iter().map(|seat| seat.slot).collect();
        let mut free = (0..).filter(|slot| !taken.contains(slot));
        self.discovered.take_if(|_| policy.discover.is_none());
        if let Some(discovered) = &mut self.discovered {
            discovered.is_outdated |=
                policy.discover != self.policy.discover || policy.tls.is_some() != self.policy.tls.is_some();
        }
        let mut members: Vec<_> = policy.backends.iter().map(|member| BackendConfig::clone(member)).collect();
        let found = self.discovered.iter().flat_map(|discovered| &discovered.endpoints);
        members.extend(
            found
                .filter(|url| policy.backends.iter().all(|listed| listed.url != **url))
                .cloned()
                .map(BackendConfig::from),
        );
        // What an outdated source of discovery found keeps its old credential, since the new one is not meant for it.
        let is_outdated = self.discovered.as_ref().is_some_and(|discovered| discovered.is_outdated);
        let current = if is_outdated { policy.backends.len() } else { members.len() };
        for (index, member) in members.iter().enumerate() {
            let mut seat = if let Some(known) = before.iter().position(|seat| seat.backend.endpoint == member.url) {
                before.swap_remove(known)
            } else {
                let slot = free.next().unwrap_or_default();
                self.affinity.forget(slot);
                Seat::new(Arc::new(Backend::new(member.url.clone(), &policy)), slot, now)
            };
            if let Some(backend) = seat.backend.reconfigured(&policy).filter(|_| index < current) {
                seat.backend = Arc::new(backend);
            }
            self.states.push(Seat { weight: member.weight.0, is_leaving: false, ..seat });
        }
        // A newcomer has the benefit of the doubt only if there is no better choice.
        if self.states.iter().any(|seat| seat.health == BackendHealth::Up) {
            let unchecked = self.states.iter_mut().filter(|seat| seat.health == BackendHealth::Unknown);
            unchecked.for_each(|seat| seat.health = BackendHealth::Down("it has not been checked yet".to_owned()));
        }
        let leaving = before.into_iter().filter(|seat| seat.in_flight() > 0);
        self.states.extend(leaving.map(|seat| Seat { is_leaving: true, ..seat }));
        self.affinity.reconfigure(members.len(), policy.warmup.prefixes.0 as usize);
        self.policy = policy;
    }

    /// After a failure, the last known backends stay.
    pub fn discover(&mut self, found: Result<Vec<Endpoint>, String>, now: Instant) {
        let is_first = self.discovered.is_none();
        let discovered = self.discovered.get_or_insert_default();
        match found {
            Ok(endpoints) => *discovered = Discovered { endpoints, ..Discovered::default() },
            Err(problem) if discovered.is_outdated => {
                *discovered = Discovered { problem: Some(problem), ..Discovered::default() }
            }
            Err(problem) => discovered.problem = Some(problem),
        }
        self.reconfigure(self.policy.clone(), now);
        self.states
            .iter_mut()
            .filter(|seat| is_first && seat.health != BackendHealth::Up)
            .for_each(|seat| seat.is_founder = true);
    }

    pub fn states(&self) -> &[Seat] {
        &self.states
    }

    pub fn seat(&mut self, backend: BackendId) -> Option<&mut Seat> {
        self.states.iter_mut().find(|seat| seat.backend.id == backend)
    }

    pub fn usable(&self, now: Instant) -> impl Iterator<Item = &Seat> {
        self.states.iter().filter(move |seat| seat.is_usable(now))
    }

    pub fn in_flight(&self) -> u32 {
        self.states.iter().map(Seat::in_flight).sum()
    }

    /// Whether it has usable backends, and none of them has room.
    pub fn is_full(&self, now: Instant) -> bool {
        self.are_full(self.usable(now), now)
    }

    /// Whether there are backends that could serve a request, and none of them has room.
    pub fn is_full_for(&self, hints: &RoutingHints, now: Instant) -> bool {
        self.are_full(self.able(hints, now).map(|(_, seat)| seat), now)
    }

    fn are_full<'a>(&self, states: impl Iterator<Item = &'a Seat>, now: Instant) -> bool {
        let mut states = states.peekable();
        states.peek().is_some() && states.all(|seat| !seat.limit.has_room(self.policy.concurrency, now))
    }

    /// Whether it is waiting for a backend to start.
    pub fn is_cold(&self) -> bool {
        !self.policy.queue.cold_start_wait.0.is_zero() && !self.states.iter().any(Seat::is_up)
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
        self.states.iter_mut().for_each(|seat| seat.limit.press(now));
    }

    /// Ours, on all the backends together.
    pub fn workload(&self, now: Instant) -> BackendLoad {
        let prefill = self.states.iter().map(|seat| seat.burden.prefill(self.prefill_rate.get(), now)).sum();
        BackendLoad { requests: self.in_flight().into(), prefill }
    }

    pub fn typical_work(&self) -> f64 {
        self.work.get().unwrap_or(0.0)
    }

    pub fn first_token(&mut self, backend: BackendId, in_flight: Flight, now: Instant) {
        if let Some(seat) = self.seat(backend) {
            seat.limit.first_token(in_flight, seat.burden.is_shared(now), now);
            seat.slowness.lost_races = 0;
            seat.burden.first_token(in_flight, now);
        }
    }
}
