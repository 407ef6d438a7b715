//! Session admission's decision for one request: whether it may go anywhere, to some backends only, or must be held.

use smallvec::SmallVec;
use tokio::time::Instant;

use super::{BackendSet, Placement};
use crate::{
    balance::{
        concurrency_limit::LimitSignal,
        grant::{LeaseOutcome, SlotGrant},
        picker::RoutingReason,
        rank_state::RankState,
        request::PickRequest,
        sessions::{self, KnownSession, Residence},
    },
    call::timeline::{Purpose, SessionRecord},
    policy::{Engine, Routing, SessionAdmission, units::round_to_u64},
};

/// A turn is short, and is never held, if it is under this share of the mean resident's size.
const SHORT_SHARE: f64 = 0.125;
/// A backend that has this share of the best cached prefix is as good as the best.
const NEARLY_BEST: f64 = 0.9;

/// Positions in [`BackendSet::ranks`].
pub type Positions = SmallVec<[usize; 8]>;

pub enum Admission {
    Anywhere,
    Among(Positions),
    /// These backends have most of the prompt cached. The residence is set if that is the conversation's own.
    Cached(Positions, Option<Residence>),
    /// It must wait for room for this many tokens.
    Hold(f64),
}

impl BackendSet {
    /// Whether the policy asks for session admission. Without cache-aware routing, no session would stay resident. With
    /// prefill engines, what a decoder has cached does not decide what a turn costs.
    pub fn admits_sessions(&self) -> bool {
        self.policy.sessions == SessionAdmission::Auto
            && self.policy.prefill.is_none()
            && (self.policy.routing == Routing::PrefixAffinity || self.ranks.len() == 1)
    }

    pub fn admit(&self, request: &PickRequest, is_anyone_held: bool, now: Instant) -> Admission {
        let is_first_attempt = request.tried.is_empty() && request.purpose != Purpose::Hedge;
        if !sessions::is_tracked(&request.hints.prefix) || !self.admits_sessions() || !is_first_attempt {
            return Admission::Anywhere;
        }
        let eligible: SmallVec<[_; 8]> = self.eligible(&request.hints, now).collect();
        if eligible.iter().any(|(_, rank)| rank.reported_kv_room.is_some()) {
            return self.admit_among_gateways(request, &eligible);
        }
        let has_room = |rank: &RankState, tokens| rank.kv_room(now) >= rank.kv_needed(tokens);
        if eligible.is_empty()
            || !is_anyone_held && eligible.iter().all(|(_, rank)| has_room(rank, request.prompt_tokens))
        {
            return Admission::Anywhere;
        }
        let Some(session) = self.sessions.recognise(&request.hints.prefix) else { return Admission::Anywhere };
        if request.prompt_tokens < SHORT_SHARE * self.mean_resident_tokens(now) {
            return Admission::Anywhere;
        }
        let cached: SmallVec<[_; 8]> = eligible.iter().map(|(at, rank)| (*at, rank.memory.cached(request))).collect();
        let best = cached.iter().map(|(_, cached)| *cached).max_by(|a, b| a.tokens.total_cmp(&b.tokens));
        let best = best.unwrap_or_default();
        if 2.0 * best.tokens >= request.prompt_tokens && session.refused.is_none() {
            let holders = cached.iter().filter(|(_, cached)| cached.tokens >= NEARLY_BEST * best.tokens);
            return Admission::Cached(holders.map(|(position, _)| *position).collect(), best.residence);
        }
        // What a backend has of another conversation's prefix, such as a system prompt, takes no more room.
        let shared = cached.iter().filter(|(_, cached)| cached.residence.is_none()).map(|(_, cached)| cached.tokens);
        let tokens = request.prompt_tokens - shared.reduce(f64::min).unwrap_or(0.0);
        let roomy = eligible.iter().filter(|(_, rank)| !is_anyone_held && has_room(rank, tokens));
        Some(roomy.map(|(position, _)| *position).collect::<Positions>())
            .filter(|positions| !positions.is_empty())
            .map_or(Admission::Hold(tokens), Admission::Among)
    }

    /// The backends are engine sidecars, and some are holding sessions. They do the admitting, since each sees all of its
    /// engine's traffic. A session stays with the one that has its cache or its place in line, and a new one goes where
    /// there is most room.
    fn admit_among_gateways(&self, request: &PickRequest, eligible: &[(usize, &RankState)]) -> Admission {
        let room = |rank: &RankState| rank.reported_kv_room.unwrap_or(f64::INFINITY);
        let with_room = |tokens: f64| eligible.iter().filter(move |(_, rank)| room(rank) >= tokens).map(|(at, _)| *at);
        let known = self.sessions.recognise(&request.hints.prefix);
        let session = known.unwrap_or_default();
        let may_move = session.refused.is_some() && with_room(request.prompt_tokens).next().is_some();
        match eligible.iter().find(|(_, rank)| session.backend == Some(rank.backend)) {
            Some((position, _)) if !may_move => Admission::Among([*position].into_iter().collect()),
            Some(_) => Admission::Among(with_room(request.prompt_tokens).collect()),
            // Another gateway has sent its earlier turns, to its home.
            None if known.is_some() || request.hints.session.is_some() => Admission::Anywhere,
            None => {
                // The roomier half and not the roomiest, since many gateways act on the same reports.
                let mut rooms: SmallVec<[f64; 8]> = eligible.iter().map(|(_, rank)| room(rank)).collect();
                let median = *rooms.select_nth_unstable_by(eligible.len() / 2, f64::total_cmp).1;
                Admission::Among(with_room(median).collect())
            }
        }
    }

    /// Places a request as far as session admission allows. One that must be held waits by choice: no slot is lacking.
    pub fn place_admitted(
        &mut self,
        request: &PickRequest,
        admission: &Admission,
        held_sessions: usize,
        may_wait: bool,
        now: Instant,
    ) -> Placement {
        let only = match admission {
            Admission::Anywhere => None,
            // What is cached there is only a shared prefix, which is not worth waiting long for.
            Admission::Cached(_, None) if !may_wait => None,
            Admission::Among(positions) | Admission::Cached(positions, _) => Some(&**positions),
            Admission::Hold(tokens) => return Placement::Wait { prefill_tokens: *tokens, by_choice: true },
        };
        let mut placement = self.place(request, only, may_wait, now);
        if let Placement::Decided(Ok(grant)) = &mut placement {
            grant.session.iter_mut().for_each(|session| session.held_sessions = held_sessions as u64);
            // The picker calls a sole candidate the home.
            if matches!(admission, Admission::Cached(..))
                && grant.reason == RoutingReason::Home
                && self.ranks().len() > 1
            {
                grant.reason = RoutingReason::Prefix;
            }
        }
        placement
    }

    fn mean_resident_tokens(&self, now: Instant) -> f64 {
        crate::stats::mean(self.ranks.iter().flat_map(|rank| rank.memory.residents(now)).map(|(_, tokens)| tokens))
            .unwrap_or(0.0)
    }

    /// Ends a session's residence, so that a held one can have its room.
    pub fn give_up_residence(&mut self, request: &PickRequest, positions: &[usize]) {
        for position in positions {
            self.ranks[*position].memory.give_up(&request.hints.prefix);
        }
    }

    /// Records a prompt that is being sent. Returns the state of admission, if it is a turn of a conversation.
    pub(super) fn record_turn(
        &mut self,
        request: &PickRequest,
        position: usize,
        serial: u64,
        now: Instant,
    ) -> Option<SessionRecord> {
        if !sessions::is_tracked(&request.hints.prefix) || !self.admits_sessions() {
            return None;
        }
        let rank = &mut self.ranks[position];
        let is_gateway = self.states[rank.backend_position].backend.is_gateway();
        if !is_gateway && !rank.memory.is_tracking() {
            return None;
        }
        let session = KnownSession { backend: Some(rank.backend), refused: None };
        let is_conversation = self.sessions.record(&request.hints.prefix, session);
        if is_gateway {
            return None;
        }
        let was_resident = rank.memory.record_send(serial, request, is_conversation, now);
        is_conversation.then(|| {
            let usage = rank.memory.usage(now);
            SessionRecord {
                was_resident,
                resident_sessions: usage.resident_sessions as u64,
                held_sessions: 0,
                working_set_tokens: round_to_u64(usage.working_set),
            }
        })
    }

    /// Records the end of any request. `outcome.usage` must have a count of cached tokens if the engine omits only zeros.
    pub(super) fn record_turn_end(&mut self, position: usize, grant: &SlotGrant, outcome: LeaseOutcome, now: Instant) {
        let admits_sessions = self.admits_sessions();
        let rank = &mut self.ranks[position];
        let backend = &self.states[rank.backend_position].backend;
        let is_refused = matches!(outcome.limit_signal, LimitSignal::Busy);
        if let Some(hints) = grant.holdable_prompt.as_ref().filter(|_| outcome.was_held_upstream) {
            let session = KnownSession { backend: Some(rank.backend), refused: Some((grant.sent_at(), now)) };
            self.sessions.record(&hints.prefix, session);
        }
        // A hosted provider's cache expires by time, which would pass for a capacity.
        let is_hosted = || backend.endpoint.is_tls() && backend.engine() == Engine::OpenAi;
        if !admits_sessions || is_refused || backend.is_gateway() || is_hosted() {
            rank.memory.forget(grant.sent_request.serial);
        } else {
            rank.memory.record_end(grant.sent_request, outcome, now);
        }
    }
}
