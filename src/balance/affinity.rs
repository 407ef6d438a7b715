//! `prefix_affinity`: the backend on which a request costs least, in tokens of prefill.
//!
//! The cost is the load that is there already, plus what the request would add by missing the cache. A
//! miss delays everyone behind it and takes cache from them, so it weighs several times its length. A
//! prefix that much of the traffic shares weighs less, since a copy of it soon pays for itself.

mod hottest;
mod index;
mod kinship;
mod memory;

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::{
    hottest::Hottest,
    index::{Index, Survey},
    kinship::Kinship,
    memory::{Stamp, Test},
};
use super::{
    request::PickRequest,
    routing::{Candidate, Choice, Reason, best},
    seat::{Seat, Slot},
};
use crate::{
    balance::WarmupRequest,
    protocol::{prefix::PromptPrefix, reply::Usage, route::Route},
};

/// What a token that misses weighs.
const MISS: f64 = 4.0;
/// What it weighs in a prefix that has one backend's worth of the traffic. With more, it weighs less,
/// but no less than its cost shared among the uses that a copy can expect.
const POPULAR_MISS: f64 = 0.5;
/// A prefix with this much of a backend's worth of traffic is too popular to have one home.
const COMMON: f64 = 0.25;
/// A home is found from up to this many bytes of the user's first message, which may begin as others do.
const REACH: usize = 1024;
/// A session stays at home until that has this many tokens of prefill, and this many requests, more than another.
const SESSION: (f64, f64) = (1000.0, 4.0);
/// What loading an adapter onto a GPU is taken to cost.
const ADAPTER: f64 = 4000.0;

pub struct Affinity {
    index: Index,
    kinship: Kinship,
    hottest: Hottest,
    /// Of the last request that was weighed. These are kept to spare allocations.
    survey: Survey,
    /// By how many of its pieces are cached.
    misses: Vec<f64>,
    common: usize,
}

/// What was expected of a backend's cache.
#[derive(Debug, Clone, Copy, Default)]
pub struct Prediction {
    /// The share of the prompt that it was thought to hold.
    pub share: f64,
    /// At home, the share beyond which it can only have had it from another gateway.
    known: Option<f64>,
    test: Option<Test>,
    stamp: Stamp,
    /// A primer is wanted for this many of the prompt's pieces.
    pub warmup_chunks: Option<usize>,
}

impl Affinity {
    pub fn new() -> Self {
        let (survey, hottest) = (Survey::default(), Hottest::default());
        Self { index: Index::new(), kinship: Kinship::new(), hottest, survey, misses: Vec::new(), common: 0 }
    }

    pub fn indexed(&self) -> usize {
        self.index.len()
    }

    pub fn reconfigure(&mut self, backends: usize, prefixes: usize) {
        self.index.set_backends(backends);
        self.hottest.ranked(prefixes, &self.index);
    }

    /// For a backend that is new, or has lost its cache.
    pub fn forget(&mut self, slot: Slot) {
        self.index.open(slot);
    }

    /// `None` if the request has nothing to go by. The choice may have no room.
    pub fn choose(
        &mut self,
        request: &PickRequest,
        states: &[Seat],
        candidates: &[Candidate],
        is_patient: bool,
    ) -> Option<Choice> {
        let (hints, prefix) = (&request.hints, &request.hints.prefix);
        self.weigh(prefix, request.prompt_tokens);
        let key = hints.session.or_else(|| home_key(prefix, self.common))?;
        let home =
            best(candidates, |candidate| rendezvous(key, states[candidate.seat].backend.id.0, candidate.weight))?.seat;

        let has_adapter = |candidate: &Candidate| states[candidate.seat].adapters.is_active(hints.model);
        let adapter = if candidates.iter().any(has_adapter) { ADAPTER } else { 0.0 };
        let pull = self.kinship.pull(candidates.iter().any(|candidate| candidate.is_shared));
        let held = |candidate: &Candidate| self.survey.matches[states[candidate.seat].slot].held;
        let cost = |candidate: &Candidate| {
            let bonus = match hints.session {
                _ if candidate.seat != home => 0.0,
                Some(_) => self.misses[held(candidate)] + SESSION.0 + SESSION.1 * request.interference(),
                None => pull * self.misses[held(candidate).max(self.common)] + f64::from(f32::EPSILON),
            };
            candidate.load(request.interference()) + self.misses[held(candidate)] - bonus
                + if has_adapter(candidate) { 0.0 } else { adapter }
        };
        let open = candidates.iter().filter(|candidate| is_patient || candidate.has_room);
        let chosen =
            best(open, |candidate| -cost(candidate)).or_else(|| best(candidates, |candidate| -cost(candidate)))?;

        let (depth, deepest) = (held(chosen), candidates.iter().map(held).max()?);
        let reason = match chosen.seat == home {
            true if hints.session.is_some() => Reason::Session,
            _ if depth == deepest && candidates.iter().any(|other| held(other) < depth) && depth > self.common => {
                Reason::Prefix
            }
            true => Reason::Home,
            false if adapter > 0.0 && has_adapter(chosen) => Reason::Adapter,
            false if depth == deepest && candidates.iter().any(|other| held(other) < depth) => Reason::Prefix,
            false => Reason::Load,
        };
        let (share, known) = (prefix.share_in(depth), prefix.share_in(depth.max(self.common)));
        let surprise = if chosen.seat == home { self.kinship.surprise() * (1.0 - known) } else { 0.0 };
        Some(Choice {
            seat: chosen.seat,
            has_room: chosen.has_room,
            reason,
            work: request.prompt_tokens * (1.0 - share - surprise),
            is_home: chosen.seat == home,
        })
    }

    /// Notes that the request which was last weighed goes to `slot`.
    pub fn commit(&mut self, request: &PickRequest, slot: Slot, is_home: bool, prefixes: usize) -> Prediction {
        let (prefix, found) = (&request.hints.prefix, self.survey.matches[slot]);
        let deepest = self.survey.matches.iter().map(|found| found.sent).fold(self.common, usize::max);
        let private = 1.0 - prefix.share_in(self.common);
        self.kinship
            .saw(request.prompt_tokens * (prefix.share_in(deepest) + private - 1.0), request.prompt_tokens * private);
        let test = self.index.memories[slot].test(prefix.share_in(found.sent), found.stamp);
        let stamp = self.index.record(
            &prefix.chunks,
            slot,
            prefix.bytes_in(prefix.chunks.len()) - prefix.bytes_in(self.common),
        );
        let shared = prefix.chunks[..self.common].last();
        Prediction {
            share: prefix.share_in(found.held),
            known: (is_home && !prefix.chunks.is_empty()).then(|| prefix.share_in(found.sent.max(self.common))),
            test,
            stamp,
            warmup_chunks: shared
                .is_some_and(|last| self.hottest.wants(last.hash, prefixes, &self.index))
                .then_some(self.common),
        }
    }

    /// Checks a prediction against a complete reply. Returns the tokens that were cached, if the engine says.
    pub fn check(&mut self, slot: Slot, prediction: Prediction, route: Route, usage: Usage) -> Option<u64> {
        let memory = &mut self.index.memories[slot];
        memory.settle(prediction.stamp);
        let cached = memory.cached(route, usage.cached)?;
        let input = usage.input? as f64;
        if let Some(test) = prediction.test {
            memory.learn(test, input, cached as f64);
        }
        if let Some(known) = prediction.known {
            self.kinship.heard(cached as f64 - known * input, (1.0 - known) * input);
        }
        Some(cached)
    }

    /// For a request that ended with no token, and so may never have been prefilled.
    pub fn doubt(&mut self, slot: Slot, prediction: Prediction) {
        self.index.memories[slot].doubt(prediction.stamp);
    }

    pub fn keep(&mut self, primer: WarmupRequest) {
        self.hottest.keep(primer);
    }

    pub fn warmup_requests(&mut self, most: usize) -> Vec<Arc<WarmupRequest>> {
        self.hottest.ranked(most, &self.index)
    }

    pub fn primed(&mut self, slot: Slot, primer: &WarmupRequest) {
        self.index.prime(&primer.prefix.chunks, slot);
    }

    fn weigh(&mut self, prefix: &PromptPrefix, tokens: f64) {
        self.index.survey(&prefix.chunks, &mut self.survey);
        let popularity = &self.survey.popularity;
        self.common = popularity.iter().take_while(|popularity| popularity.backends >= COMMON).count();
        self.misses.clear();
        self.misses.resize(prefix.chunks.len() + 1, 0.0);
        for piece in (0..prefix.chunks.len()).rev() {
            let weight = popularity.get(piece).map_or(MISS, |popularity| {
                (POPULAR_MISS / popularity.backends).max(popularity.uses_each.recip()).min(MISS)
            });
            let share = prefix.share_in(piece + 1) - prefix.share_in(piece);
            self.misses[piece] = self.misses[piece + 1] + weight * share * tokens;
        }
    }
}

/// The first piece that is this conversation's own, which all its later turns will have too.
fn home_key(prefix: &PromptPrefix, common: usize) -> Option<u64> {
    let shared = prefix.bytes_in(common);
    let reach =
        prefix.first_user_message.as_ref().map_or(0, |question| question.end.min(question.start.max(shared) + REACH));
    let own = prefix.chunks[common..].iter().find(|piece| piece.end >= reach);
    own.or(prefix.chunks.last()).map(|piece| piece.hash)
}

/// Weighted rendezvous hashing: a backend's leaving or joining moves only the keys that are its own.
fn rendezvous(key: u64, backend: u64, weight: f64) -> f64 {
    let hash = xxh3_64_with_seed(&key.to_le_bytes(), backend);
    let uniform = ((hash >> 11) as f64 + 0.5) / (1u64 << 53) as f64;
    -weight / uniform.ln()
}
