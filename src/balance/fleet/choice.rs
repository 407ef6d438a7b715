//! Chooses a backend for one request, and takes a slot on it.

use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::{BackendSet, turns};
use crate::{
    balance::{
        affinity::Prediction,
        grant::{Decision, Grant},
        refusal::Refusal,
        request::PickRequest,
        routing::{Candidate, Choice, Reason},
        seat::Seat,
    },
    call::{RoutingHints, backend::BackendLoad, timeline::Purpose},
    policy::Routing,
    protocol::continuation,
};

/// The seconds until a full backend has room, while nothing is known of that.
const UNKNOWN_WAIT: f64 = 1.0;

/// When every backend has a queue for prefill, a miss delays far more requests than a shorter wait would speed up, and
/// chasing short waits makes the misses that make the queues. So waits count for less, by this much for
/// each request that is queued on a typical backend.
const CONGESTION: f64 = 0.5;

#[expect(clippy::large_enum_variant, reason = "a grant is the usual case, and is not stored")]
pub enum Placement {
    Decided(Decision),
    /// `work` is the tokens that it is likely to prefill. `by_choice` if it has passed over a backend with room.
    Wait {
        work: f64,
        by_choice: bool,
    },
}

impl BackendSet {
    /// A request that `is_patient` waits for a full backend if that costs less than a free one. It is
    /// pencilled in there, so that those behind it count it.
    pub fn decide(&mut self, request: &PickRequest, is_patient: bool, now: Instant) -> Placement {
        self.find_candidates(request, now);
        let any_room = self.candidates.iter().any(|candidate| candidate.has_room);
        if self.candidates.is_empty() && !self.is_cold() {
            return Placement::Decided(Err(self.why_none(request, now)));
        }
        let by_prefix = match self.policy.routing {
            Routing::PrefixAffinity => self.affinity.choose(request, &self.states, &self.candidates, is_patient),
            Routing::LeastLoaded | Routing::RoundRobin => None,
        };
        match by_prefix.or_else(|| self.by_load(request)) {
            Some(choice) if choice.has_room => {
                let (slot, kept) = (self.states[choice.seat].slot, self.policy.warmup.prefixes.0 as usize);
                let prediction = by_prefix.map(|_| self.affinity.commit(request, slot, choice.is_home, kept));
                Placement::Decided(Ok(self.grant(request, choice, prediction.unwrap_or_default(), now)))
            }
            Some(Choice { seat, work, .. }) => {
                let pencilled = &mut self.states[seat].burden.pencilled;
                *pencilled = BackendLoad { requests: pencilled.requests + 1.0, prefill: pencilled.prefill + work };
                Placement::Wait { work, by_choice: any_room }
            }
            None => Placement::Wait { work: request.prompt_tokens, by_choice: false },
        }
    }

    pub fn erase_pencil(&mut self) {
        self.states.iter_mut().for_each(|seat| seat.burden.pencilled = BackendLoad::default());
    }

    /// The backends that could serve it, whatever has become of its earlier attempts.
    pub fn able<'a>(
        &'a self,
        hints: &'a RoutingHints,
        now: Instant,
    ) -> impl Iterator<Item = (usize, &'a Seat)> + Clone {
        let has_adapter = |seat: &Seat| seat.adapters.listed.contains(&hints.model);
        let is_adapter = self.states.iter().any(|seat| !seat.is_leaving && has_adapter(seat));
        self.states.iter().enumerate().filter(move |(_, seat)| {
            seat.is_usable(now)
                && hints.continues.is_none_or(|route| continuation::is_supported(seat.backend.engine(), route))
                && hints
                    .pinned_backend
                    .map_or(!is_adapter || has_adapter(seat), |pinned_backend| pinned_backend == seat.backend.id)
        })
    }

    fn find_candidates(&mut self, request: &PickRequest, now: Instant) {
        let mut candidates = std::mem::take(&mut self.candidates);
        // A backend that has failed this request is used again only if there is no other.
        let tried = |seat: &Seat| request.tried.iter().rfind(|tried| tried.backend == seat.backend.id);
        let able = self.able(&request.hints, now);
        let any_fresh = able.clone().any(|(_, seat)| tried(seat).is_none());
        let eligible = able.filter(|(_, seat)| tried(seat).is_none_or(|tried| !any_fresh && tried.not_before <= now));
        candidates.clear();
        candidates.extend(eligible.map(|(index, seat)| self.candidate(index, seat, now)));

        let mean = |value: fn(&Candidate) -> f64| candidates.iter().map(value).sum::<f64>() / candidates.len() as f64;
        let (weight, requests) = (mean(|it| it.weight), mean(|it| it.requests));
        let congestion = 1.0 + CONGESTION * median_prefill(&candidates) / self.typical_work().max(1.0);
        for candidate in &mut candidates {
            candidate.prefill /= congestion;
            // An idle backend would otherwise draw every request, whatever its weight.
            let ramp = self.states[candidate.seat].ramp(self.policy.warmup.ramp.0, now);
            candidate.requests += (1.0 - ramp) * requests.min(1.0);
            candidate.weight *= ramp / weight;
        }
        self.candidates = candidates;
    }

    fn candidate(&self, index: usize, seat: &Seat, now: Instant) -> Candidate {
        let (concurrency, others, pencilled) =
            (self.policy.concurrency, seat.burden.others(self.prefill_rate.get(), now), seat.burden.pencilled);
        let (in_flight, limit) = (f64::from(seat.in_flight()), f64::from(seat.limit.value(concurrency)));
        let has_room = seat.limit.has_room(concurrency, now);
        let prefill = seat.burden.prefill(self.prefill_rate.get(), now) + others.prefill + pencilled.prefill;
        let must_end = in_flight + pencilled.requests + 1.0 - limit;
        let between_ends = seat.burden.decoding.get().map(|usual| {
            // A long time in which nothing has ended says more than the mean does.
            usual.max(seat.limit.since_an_end(now).as_secs_f64() - self.typical_work() / self.prefill_rate.get())
                / limit
        });
        let seconds = if must_end > 0.0 { between_ends.map_or(UNKNOWN_WAIT, |each| must_end * each) } else { 0.0 };
        Candidate {
            seat: index,
            has_room,
            weight: seat.weight,
            // One request in an old reading is no sign of a busier backend.
            requests: in_flight + (others.requests - 1.0).max(0.0) + pencilled.requests,
            is_shared: seat.burden.is_shared(now),
            prefill,
            for_a_seat: seconds * self.prefill_rate.get() + f64::from(u8::from(!has_room)),
        }
    }

    fn by_load(&mut self, request: &PickRequest) -> Option<Choice> {
        let (seat, reason) = match self.policy.routing {
            Routing::RoundRobin => (turns::round_robin(&mut self.states, &self.candidates)?, Reason::RoundRobin),
            _ => (turns::least_loaded(&mut self.states, &self.candidates)?, Reason::LeastLoaded),
        };
        Some(Choice { seat, has_room: true, reason, work: request.prompt_tokens, is_home: false })
    }

    fn grant(&mut self, request: &PickRequest, choice: Choice, prediction: Prediction, now: Instant) -> Grant {
        self.work.add(choice.work, now);
        self.last_sent = Some(now);
        let seat = &mut self.states[choice.seat];
        let permit = seat.breaker.permit(self.policy.breaker, now);
        let reason = match request.hints.pinned_backend {
            _ if permit.is_probe => Reason::Probe,
            Some(_) => Reason::Response,
            None => choice.reason,
        };
        *seat.tally.chosen.entry(reason).or_default() += 1;
        let was_alone = seat.burden.prefill(self.prefill_rate.get(), now) == 0.0;
        let in_flight = seat.limit.send(request.is_stream, choice.work, now);
        seat.burden.send(in_flight.serial, choice.work, request.is_stream, self.prefill_rate.get(), now);
        Grant {
            backend: seat.backend.clone(),
            reason,
            permit,
            sent_request: in_flight,
            work: choice.work,
            was_alone,
            fingerprint: request.fingerprint,
            rival: request.tried.first().filter(|_| request.purpose == Purpose::Hedge).map(|tried| tried.backend),
            route: request.route,
            prediction,
            turn: None,
        }
    }

    fn why_none(&self, request: &PickRequest, now: Instant) -> Refusal {
        if let Some(pinned_backend) = request.hints.pinned_backend {
            let is_listed = self.states.iter().any(|seat| seat.backend.id == pinned_backend && !seat.is_leaving);
            return if is_listed { Refusal::HolderAway } else { Refusal::HolderGone };
        }
        let up = self.states.iter().filter(|seat| seat.is_up() && !seat.is_usable(now));
        let waits = up.map(|seat| seat.breaker.reopens(now).map_or(Duration::ZERO, |at| at - now));
        waits.min().map_or(Refusal::AllDown, Refusal::AllOpen)
    }
}

/// The lower median, which one stalled backend does not move.
fn median_prefill(candidates: &[Candidate]) -> f64 {
    let mut waits: SmallVec<[f64; 32]> = candidates.iter().map(|candidate| candidate.prefill).collect();
    let Some(last) = waits.len().checked_sub(1) else { return 0.0 };
    *waits.select_nth_unstable_by(last / 2, f64::total_cmp).1
}
