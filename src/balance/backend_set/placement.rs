//! Places one request: finds its candidates, lets the picker choose among them, and takes a slot on the chosen backend.

use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::BackendSet;
use crate::{
    balance::{
        backend_state::BackendState,
        grant::{Decision, SlotGrant},
        picker::{CachePrediction, Candidate, CandidateLoad, Pick, RoutingReason},
        rank_state::RankState,
        refusal::Refusal,
        request::PickRequest,
        sessions,
    },
    call::{RoutingHints, backend::BackendLoad, timeline::Purpose},
    protocol::continuation,
};

/// The assumed wait for a slot on a full backend, until one of its requests has been timed.
const DEFAULT_SLOT_WAIT_SECONDS: f64 = 1.0;

/// Prefill waits are divided by `1 + CONGESTION_DISCOUNT × the prefills queued on the median backend`.
///
/// When every backend has a prefill queue, a cache miss delays far more requests than a shorter wait would speed up.
/// Chasing the shortest wait would then cause the very misses that make the queues.
const CONGESTION_DISCOUNT: f64 = 0.5;

/// The result of trying to place a request.
#[expect(clippy::large_enum_variant, reason = "a grant is the usual case, and is not stored")]
pub enum Placement {
    Decided(Decision),
    Wait {
        /// The tokens that the request is likely to prefill once it is sent.
        prefill_tokens: f64,
        /// Whether it has passed over a backend with room, for a full one that it prefers.
        by_choice: bool,
    },
}

impl BackendSet {
    /// Takes a slot for `request`, refuses it, or says that it must wait.
    ///
    /// It goes to one of the ranks at the positions in `only`, if that is given.
    ///
    /// If it `may_wait`, the picker may prefer a full backend to one with room. The request's load is then reserved on
    /// that backend until [`clear_reservations`](Self::clear_reservations), so that the waiters behind it count it.
    pub fn place(&mut self, request: &PickRequest, only: Option<&[usize]>, may_wait: bool, now: Instant) -> Placement {
        self.find_candidates(request, only, now);
        if self.candidates.is_empty() && !self.is_cold() {
            return Placement::Decided(Err(self.why_no_candidates(request, now)));
        }
        match self.pickers.get_mut(self.policy.routing).pick(request, &self.candidates, &mut self.ranks, may_wait) {
            Some(Pick::Send { position, prefill_tokens, reason, prediction }) => {
                Placement::Decided(Ok(self.take_slot(request, position, prefill_tokens, reason, prediction, now)))
            }
            Some(Pick::WaitFor { position, prefill_tokens }) => {
                let reserved = &mut self.ranks[position].load.reserved;
                *reserved =
                    BackendLoad { requests: reserved.requests + 1.0, prefill: reserved.prefill + prefill_tokens };
                Placement::Wait {
                    prefill_tokens,
                    by_choice: self.candidates.iter().any(|candidate| candidate.has_room),
                }
            }
            None => Placement::Wait { prefill_tokens: request.prompt_tokens, by_choice: false },
        }
    }

    /// Forgets which backends the waiters prefer. Call it before going through the queue from its head.
    pub fn clear_reservations(&mut self) {
        self.ranks.iter_mut().for_each(|rank| rank.load.reserved = BackendLoad::default());
    }

    /// The usable ranks that could serve a request, with their positions, including any that have already failed it.
    ///
    /// A resumed stream needs an engine that can continue it. A request for a stored response needs the backend that it
    /// is pinned to. Otherwise, a model that some backends list goes only to those. A backend whose list is not known may
    /// have it too, unless it is a LoRA adapter.
    pub fn eligible<'a>(
        &'a self,
        hints: &'a RoutingHints,
        now: Instant,
    ) -> impl Iterator<Item = (usize, &'a RankState)> + Clone {
        self.capable(hints).filter(move |(_, rank)| self.backend_of(rank).breaker.admits(now))
    }

    /// Like [`eligible`](Self::eligible), but whatever their breakers.
    pub fn capable<'a>(&'a self, hints: &'a RoutingHints) -> impl Iterator<Item = (usize, &'a RankState)> + Clone {
        let lister = self.states.iter().find(|state| !state.is_leaving && state.models.listed.contains(&hints.model));
        let has_model = move |state: &BackendState| {
            lister.is_none_or(|lister| {
                state.models.listed.contains(&hints.model)
                    || state.models.listed.is_empty() && !lister.models.adapters.contains(&hints.model)
            })
        };
        self.ranks.iter().enumerate().filter(move |(_, rank)| {
            let state = self.backend_of(rank);
            !rank.is_retired
                && state.is_up()
                && hints.pinned_rank.is_none_or(|pinned| pinned == rank.number || pinned >= state.rank_count)
                && hints.continues.is_none_or(|route| continuation::is_supported(state.backend.engine(), route))
                && hints.pinned_backend.map_or_else(|| has_model(state), |pinned| pinned == state.backend.id)
        })
    }

    fn find_candidates(&mut self, request: &PickRequest, only: Option<&[usize]>, now: Instant) {
        let mut candidates = std::mem::take(&mut self.candidates);
        // A backend that has failed this request is used again only if there is no other, and only after its backoff.
        let last_failure = |rank: &RankState| request.tried.iter().rfind(|tried| tried.backend == rank.backend);
        let capable = self.capable(&request.hints);
        // Only a first attempt may be exempt, so that a failing fleet is sent no retries.
        let may_be_exempt =
            request.tried.is_empty() && capable.clone().all(|(_, rank)| !self.backend_of(rank).breaker.admits(now));
        let eligible = capable.filter(|(_, rank)| {
            let breaker = &self.backend_of(rank).breaker;
            breaker.admits(now)
                || may_be_exempt && !breaker.is_paused(now) && breaker.attribution.exempts(request.fingerprint)
        });
        let eligible = eligible.filter(|(position, _)| only.is_none_or(|only| only.contains(position)));
        let any_untried = eligible.clone().any(|(_, rank)| last_failure(rank).is_none());
        let allowed =
            eligible.filter(|(_, rank)| last_failure(rank).is_none_or(|tried| !any_untried && tried.not_before <= now));
        candidates.clear();
        candidates.extend(allowed.map(|(position, rank)| Candidate {
            position,
            has_room: self.has_room_for(request, rank, now),
            weight: self.backend_of(rank).weight / f64::from(self.backend_of(rank).rank_count),
            load: CandidateLoad::default(),
        }));

        let mean_weight = mean(&candidates, |candidate| candidate.weight);
        for candidate in &mut candidates {
            candidate.weight *= self.slow_start_factor(candidate, now) / mean_weight;
        }
        if candidates.len() > 1 {
            self.estimate_loads(&mut candidates, now);
        }
        self.candidates = candidates;
    }

    /// Fills in the loads of two or more candidates.
    fn estimate_loads(&self, candidates: &mut [Candidate], now: Instant) {
        for candidate in &mut *candidates {
            candidate.load = self.load_of(candidate, now);
        }
        let mean_requests = mean(candidates, |candidate| candidate.load.requests);
        let congestion =
            1.0 + CONGESTION_DISCOUNT * median_prefill_wait(candidates) / self.mean_prefill_tokens().max(1.0);
        for candidate in candidates {
            candidate.load.prefill_wait /= congestion;
            // Slow start adds up to one phantom request. An idle backend would otherwise win, however low its weight.
            candidate.load.requests += (1.0 - self.slow_start_factor(candidate, now)) * mean_requests.min(1.0);
        }
    }

    fn load_of(&self, candidate: &Candidate, now: Instant) -> CandidateLoad {
        let (rank, rate) = (&self.ranks[candidate.position], self.prefill_rate.get());
        let (others, reserved) = (rank.load.others(rate, now), rank.load.reserved);
        let (in_flight, limit) = (f64::from(rank.in_flight()), f64::from(rank.max_in_flight()));
        let ends_to_await = in_flight + reserved.requests + 1.0 - limit;
        let seconds_between_ends = rank.load.decode_seconds.get().map(|usual| {
            // If nothing has ended for longer than a request usually takes, the current ones are taking at least that.
            usual.max(rank.limit.since_last_end(now).as_secs_f64() - self.mean_prefill_tokens() / rate) / limit
        });
        let slot_wait_seconds = if ends_to_await > 0.0 {
            seconds_between_ends.map_or(DEFAULT_SLOT_WAIT_SECONDS, |seconds| ends_to_await * seconds)
        } else {
            0.0
        };
        CandidateLoad {
            // One of the other gateways' requests is ignored: a single one in an old reading is no sign of more load.
            requests: in_flight + (others.requests - 1.0).max(0.0) + reserved.requests,
            prefill_wait: rank.load.own_prefill(rate, now) + others.prefill + reserved.prefill,
            // The extra token makes a backend with room win a tie.
            slot_wait: slot_wait_seconds * rate + f64::from(u8::from(!candidate.has_room)),
            is_shared: rank.load.is_shared(now),
        }
    }

    fn slow_start_factor(&self, candidate: &Candidate, now: Instant) -> f64 {
        self.backend_of(&self.ranks[candidate.position]).slow_start.factor(self.policy.warmup.ramp.0, now)
    }

    fn take_slot(
        &mut self,
        request: &PickRequest,
        position: usize,
        prefill_tokens: f64,
        reason: RoutingReason,
        prediction: CachePrediction,
        now: Instant,
    ) -> SlotGrant {
        self.prefill_tokens.add(prefill_tokens, now);
        self.wake_monitors_for_send(position, now);
        let (rank, rate) = (&mut self.ranks[position], self.prefill_rate.get());
        let state = &mut self.states[rank.backend_position];
        let permit = state.breaker.permit(self.policy.breaker, now);
        let reason = match request.hints.pinned_backend {
            _ if permit.is_probe => RoutingReason::Probe,
            Some(_) => RoutingReason::Response,
            None => reason,
        };
        *state.counters.chosen_for.entry(reason).or_default() += 1;
        rank.attempts += 1;
        // A gateway that holds sessions may hold this one, so the wait for its first token says nothing of the engine.
        let may_be_held = rank.reported_kv_room.is_some();
        let (own_prefill, others) = (rank.load.own_prefill(rate, now), rank.load.others(rate, now));
        let work_ahead = BackendLoad {
            requests: f64::from(rank.in_flight()) + others.requests,
            prefill: own_prefill + others.prefill,
        };
        let (was_next_to_prefill, is_timed) = (!may_be_held && own_prefill == 0.0, request.is_stream && !may_be_held);
        let sent_request = rank.limit.record_send(request.is_stream, prefill_tokens, now);
        rank.load.record_send(sent_request.serial, prefill_tokens, is_timed, rate, now);
        SlotGrant {
            backend: state.backend.clone(),
            rank: (state.rank_count > 1).then_some(rank.number),
            session: self.record_turn(request, position, sent_request.serial, now),
            was_held: false,
            holdable_prompt: (may_be_held && sessions::is_tracked(&request.hints.prefix))
                .then(|| request.hints.clone()),
            reason,
            permit,
            sent_request,
            prefill_tokens,
            was_next_to_prefill,
            work_ahead,
            is_handed_off: false,
            fingerprint: request.fingerprint,
            hedged_backend: request
                .tried
                .first()
                .filter(|_| request.purpose == Purpose::Hedge)
                .map(|tried| tried.backend),
            route: request.route,
            prediction,
            queue_charge: None,
        }
    }

    fn why_no_candidates(&self, request: &PickRequest, now: Instant) -> Refusal {
        if let Some(pinned) = request.hints.pinned_backend {
            let is_listed = self.states.iter().any(|state| state.backend.id == pinned && !state.is_leaving);
            return if is_listed { Refusal::PinnedBackendUnusable } else { Refusal::PinnedBackendRemoved };
        }
        let open =
            self.capable(&request.hints).map(|(_, rank)| self.backend_of(rank)).filter(|state| !state.is_usable(now));
        let is_paused = open.clone().all(|state| state.breaker.is_paused(now));
        let cooldowns = open.map(|state| state.breaker.cooldown_end(now).map_or(Duration::ZERO, |end| end - now));
        cooldowns
            .min()
            .map_or(Refusal::AllDown, if is_paused { Refusal::ProviderPaused } else { Refusal::AllBreakersOpen })
    }
}

fn mean(candidates: &[Candidate], value: impl Fn(&Candidate) -> f64) -> f64 {
    candidates.iter().map(value).sum::<f64>() / candidates.len() as f64
}

/// The lower median, which one stalled backend cannot move.
fn median_prefill_wait(candidates: &[Candidate]) -> f64 {
    let mut waits: SmallVec<[f64; 32]> = candidates.iter().map(|candidate| candidate.load.prefill_wait).collect();
    let Some(last) = waits.len().checked_sub(1) else { return 0.0 };
    *waits.select_nth_unstable_by(last / 2, f64::total_cmp).1
}
