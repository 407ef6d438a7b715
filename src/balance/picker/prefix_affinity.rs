//! `routing: prefix_affinity`: cache-aware routing. Chooses the backend on which a request costs least, in tokens of
//! prefill.
//!
//! ```text
//! cost = (max(prefill wait, slot wait) + requests × interference) ÷ weight
//!      + Σ miss weight × tokens, over the chunks of the prompt that the backend has not cached
//!      + ADAPTER_LOAD_COST, if only other backends have the LoRA adapter loaded
//!      − home bonus
//! ```
//!
//! A cache miss delays every request behind it and evicts their prefixes, so it weighs several times its length. A
//! prefix that much of the traffic shares weighs less, since another copy of it soon pays for itself.
//!
//! A conversation's *home* is the backend that it maps to by rendezvous hashing. Gateways that share nothing agree on
//! homes, so the home probably holds earlier turns that this gateway's [`PrefixIndex`] never saw.

mod hash_affinity;
mod hot_prefixes;

use std::sync::Arc;

use self::{hash_affinity::HashAffinityWeight, hot_prefixes::HotPrefixes};
use super::{Candidate, Pick, Picker, RoutingReason, highest_scoring, least_loaded::LeastLoaded};
use crate::{
    balance::{
        prefix_index::{CacheIndex, CacheTime, ExpectedHit, PrefixIndex, PrefixLookup},
        rank_state::RankState,
        report::WarmupRequest,
        request::PickRequest,
    },
    protocol::{prefix::PromptPrefix, reply::Usage, route::Route},
    runtime::hash::rendezvous_score,
};

/// The cost of each token that misses the cache.
const MISS_WEIGHT: f64 = 4.0;
/// The cost of each missed token of a prefix that has one backend's worth of the traffic. It falls in proportion as the
/// prefix gets more, but never below one prefill divided among the uses that a new copy can expect.
const POPULAR_MISS_WEIGHT: f64 = 0.5;
/// A prefix with this share of one backend's traffic is *common*: too popular to have a single home.
const COMMON_PREFIX_POPULARITY: f64 = 0.25;
/// A home is chosen by up to this much of the user's first message, since many such messages begin alike.
const MAX_HOME_KEY_BYTES: usize = 1024;
/// A named session stays at home until its load exceeds another backend's by this much prefill plus this many requests.
const SESSION_BONUS_TOKENS: f64 = 1000.0;
const SESSION_BONUS_REQUESTS: f64 = 4.0;
/// The assumed cost of loading a LoRA adapter onto a GPU, in tokens of prefill.
const ADAPTER_LOAD_COST: f64 = 4000.0;

#[derive(Default)]
pub struct PrefixAffinity {
    index: PrefixIndex,
    hash_affinity: HashAffinityWeight,
    hot_prefixes: HotPrefixes,
    /// What the index knows of the current request. This and `miss_costs` are fields only to reuse their allocations.
    lookup: PrefixLookup,
    /// The cost of the current request's cache miss, by the number of its leading chunks that are cached.
    miss_costs: Vec<f64>,
    /// How many leading chunks of the current request are a common prefix, such as a system prompt.
    common_chunks: usize,
}

/// What was expected of a backend's cache when it was chosen, to be checked against the reply.
#[derive(Debug, Clone, Copy, Default)]
pub struct CachePrediction {
    /// The share of the prompt that the backend was thought to have cached.
    pub share: f64,
    /// Set if the backend is the conversation's home: the share of the prompt that is common or that this gateway has
    /// sent there. Anything cached beyond it came from another gateway.
    explained_share: Option<f64>,
    expected_hit: Option<ExpectedHit>,
    sent_at: CacheTime,
    /// Set if the prompt begins with a hot prefix of this many chunks, for which the pool wants a [`WarmupRequest`].
    pub warmup_chunks: Option<usize>,
}

impl Picker for PrefixAffinity {
    fn pick(
        &mut self,
        request: &PickRequest,
        candidates: &[Candidate],
        ranks: &mut [RankState],
        may_wait: bool,
    ) -> Option<Pick> {
        let prefix = &request.hints.prefix;
        self.look_up(prefix);
        let Some(key) =
            request.hints.session.or(request.hints.agent_session).or_else(|| home_key(prefix, self.common_chunks))
        else {
            // There is no prompt to match, as in an embedding.
            return LeastLoaded.pick(request, candidates, ranks, may_wait);
        };
        let (chosen, is_home) = if let [only] = candidates {
            (only, true)
        } else {
            let home = highest_scoring(candidates, |candidate| {
                rendezvous_score(key, ranks[candidate.position].hash_key(), candidate.weight)
            })?;
            let chosen = self.cheapest(request, candidates, ranks, home, may_wait)?;
            (chosen, chosen.position == home.position)
        };

        let (position, rank) = (chosen.position, &ranks[chosen.position]);
        let prefill_tokens = self.expected_prefill(request, rank, is_home);
        if !chosen.has_room {
            return Some(Pick::WaitFor { position, prefill_tokens });
        }
        let reason = self.reason(request, candidates, ranks, rank, is_home);
        Some(Pick::Send {
            position,
            prefill_tokens,
            reason,
            prediction: self.record_sent(request, rank.index, is_home),
        })
    }

    fn uses_load(&self) -> bool {
        true
    }

    fn predicts_cache_hits(&self) -> bool {
        true
    }
}

impl PrefixAffinity {
    /// Makes `prefix` that of the current request.
    pub fn look_up(&mut self, prefix: &PromptPrefix) {
        self.index.look_up(&prefix.chunks, &mut self.lookup);
        self.common_chunks =
            self.lookup.popularity.iter().take_while(|chunk| chunk.backends >= COMMON_PREFIX_POPULARITY).count();
    }

    pub fn indexed_chunks(&self) -> usize {
        self.index.len()
    }

    pub fn reconfigure(&mut self, backends: usize, max_hot_prefixes: usize) {
        self.index.set_backend_count(backends);
        self.hot_prefixes.set_capacity(max_hot_prefixes, &self.index);
    }

    /// Treats a backend's cache as empty, because the backend is new or may have restarted.
    pub fn reset_backend(&mut self, backend: CacheIndex) {
        self.index.reset_backend(backend);
    }

    /// Learns from a complete reply how good its prediction was. Returns the cached tokens, if the engine reports them.
    pub fn record_reply(
        &mut self,
        backend: CacheIndex,
        prediction: CachePrediction,
        route: Route,
        usage: Usage,
    ) -> Option<u64> {
        let cache = &mut self.index.caches[backend];
        cache.mark_completed(prediction.sent_at);
        let cached = cache.cached_tokens(route, usage.cached)?;
        let input = usage.input? as f64;
        if let Some(expected_hit) = prediction.expected_hit {
            cache.learn(expected_hit, input, cached as f64);
        }
        if let Some(explained) = prediction.explained_share {
            self.hash_affinity.record_home_reply(cached as f64 - explained * input, (1.0 - explained) * input);
        }
        Some(cached)
    }

    /// Records a complete reply whose cached tokens, if it has any, are another engine's.
    pub fn record_completed(&mut self, backend: CacheIndex, prediction: CachePrediction) {
        self.index.caches[backend].mark_completed(prediction.sent_at);
    }

    /// Records a request that ended before its first token, and so may never have been prefilled.
    pub fn record_aborted(&mut self, backend: CacheIndex, prediction: CachePrediction) {
        self.index.caches[backend].mark_aborted(prediction.sent_at);
    }

    pub fn store_warmup_request(&mut self, request: WarmupRequest) {
        self.hot_prefixes.store(request);
    }

    /// The stored warm-up requests, hottest first.
    pub fn warmup_requests(&mut self) -> Vec<Arc<WarmupRequest>> {
        self.hot_prefixes.ranked(&self.index)
    }

    pub fn record_warmed_up(&mut self, backend: CacheIndex, request: &WarmupRequest) {
        self.index.record_warmup(&request.prefix.chunks, backend);
    }

    /// How many leading chunks of the current request a backend is thought to have cached.
    fn cached_chunks(&self, rank: &RankState) -> usize {
        self.lookup.matches[rank.index].cached_chunks
    }

    /// The candidate with the lowest cost. Unless the request `may_wait`, one with room beats any without.
    fn cheapest<'a>(
        &mut self,
        request: &PickRequest,
        candidates: &'a [Candidate],
        ranks: &[RankState],
        home: &Candidate,
        may_wait: bool,
    ) -> Option<&'a Candidate> {
        self.compute_miss_costs(&request.hints.prefix, request.prompt_tokens);
        let interference = request.interference();
        let has_adapter = |candidate: &Candidate| has_adapter_loaded(&ranks[candidate.position], request);
        let adapter_cost = if candidates.iter().any(has_adapter) { ADAPTER_LOAD_COST } else { 0.0 };
        let home_discount =
            self.hash_affinity.home_discount(candidates.iter().any(|candidate| candidate.load.is_shared));
        let cost = |candidate: &Candidate| {
            let (load, cached) = (candidate.load, self.cached_chunks(&ranks[candidate.position]));
            let home_bonus = match request.hints.session {
                _ if candidate.position != home.position => 0.0,
                // A named session's home is assumed to have the whole prompt cached.
                Some(_) => self.miss_costs[cached] + SESSION_BONUS_TOKENS + SESSION_BONUS_REQUESTS * interference,
                // The epsilon makes the home win a tie.
                None => home_discount * self.miss_costs[cached.max(self.common_chunks)] + f64::from(f32::EPSILON),
            };
            let load_cost = (load.prefill_wait.max(load.slot_wait) + load.requests * interference) / candidate.weight;
            load_cost + self.miss_costs[cached] - home_bonus + if has_adapter(candidate) { 0.0 } else { adapter_cost }
        };
        let acceptable = candidates.iter().filter(|candidate| may_wait || candidate.has_room);
        highest_scoring(acceptable, |candidate| -cost(candidate))
            .or_else(|| highest_scoring(candidates, |candidate| -cost(candidate)))
    }

    fn compute_miss_costs(&mut self, prefix: &PromptPrefix, prompt_tokens: f64) {
        self.miss_costs.clear();
        self.miss_costs.resize(prefix.chunks.len() + 1, 0.0);
        for chunk in (0..prefix.chunks.len()).rev() {
            let weight = self.lookup.popularity.get(chunk).map_or(MISS_WEIGHT, |popularity| {
                (POPULAR_MISS_WEIGHT / popularity.backends).max(popularity.uses_per_backend.recip()).min(MISS_WEIGHT)
            });
            let share = prefix.share_in(chunk + 1) - prefix.share_in(chunk);
            self.miss_costs[chunk] = self.miss_costs[chunk + 1] + weight * share * prompt_tokens;
        }
    }

    /// The prompt's tokens, less those that the index places on `rank` and those that a home usually has besides.
    pub fn expected_prefill(&self, request: &PickRequest, rank: &RankState, is_home: bool) -> f64 {
        let (prefix, cached) = (&request.hints.prefix, self.cached_chunks(rank));
        let unexplained = 1.0 - prefix.share_in(cached.max(self.common_chunks));
        let from_other_gateways = if is_home { self.hash_affinity.unexpected_hit_rate() * unexplained } else { 0.0 };
        request.prompt_tokens * (1.0 - prefix.share_in(cached) - from_other_gateways)
    }

    /// The consideration that best explains why `chosen` won.
    fn reason(
        &self,
        request: &PickRequest,
        candidates: &[Candidate],
        ranks: &[RankState],
        chosen: &RankState,
        is_home: bool,
    ) -> RoutingReason {
        let cached = self.cached_chunks(chosen);
        let mut all = candidates.iter().map(|candidate| self.cached_chunks(&ranks[candidate.position]));
        let has_longest_match = all.clone().all(|other| other <= cached) && all.any(|other| other < cached);
        match is_home {
            true if request.hints.session.is_some() => RoutingReason::Session,
            _ if has_longest_match && cached > self.common_chunks => RoutingReason::Prefix,
            true if request.hints.agent_session.is_some() => RoutingReason::Session,
            true => RoutingReason::Home,
            false if has_adapter_loaded(chosen, request) => RoutingReason::Adapter,
            false if has_longest_match => RoutingReason::Prefix,
            false => RoutingReason::Load,
        }
    }

    /// Adds the current request to the index, as sent to `backend`.
    fn record_sent(&mut self, request: &PickRequest, backend: CacheIndex, is_home: bool) -> CachePrediction {
        let (prefix, found, common) = (&request.hints.prefix, self.lookup.matches[backend], self.common_chunks);
        let longest_match = self.lookup.matches.iter().map(|found| found.sent_chunks).fold(common, usize::max);
        let unique_share = 1.0 - prefix.share_in(common);
        self.hash_affinity.record_lookup(
            request.prompt_tokens * (prefix.share_in(longest_match) + unique_share - 1.0),
            request.prompt_tokens * unique_share,
        );
        let expected_hit = self.index.caches[backend].expect_hit(prefix.share_in(found.sent_chunks), found.last_sent);
        let unique_bytes = prefix.bytes() - prefix.bytes_in(common);
        let sent_at = self.index.record(&prefix.chunks, backend, unique_bytes);
        let is_newly_hot =
            prefix.chunks[..common].last().is_some_and(|last| self.hot_prefixes.try_admit(last.hash, &self.index));
        CachePrediction {
            share: prefix.share_in(found.cached_chunks),
            explained_share: (is_home && !prefix.chunks.is_empty())
                .then(|| prefix.share_in(found.sent_chunks.max(common))),
            expected_hit,
            sent_at,
            warmup_chunks: is_newly_hot.then_some(common),
        }
    }
}

fn has_adapter_loaded(rank: &RankState, request: &PickRequest) -> bool {
    rank.loaded_adapters.contains(&request.hints.model)
}

/// The key that a conversation is hashed to its home by: the first chunk that is unique to it, which all its later
/// turns will have too. `None` for an empty prompt.
fn home_key(prefix: &PromptPrefix, common_chunks: usize) -> Option<u64> {
    let common_bytes = prefix.bytes_in(common_chunks);
    let key_end = prefix
        .first_user_message
        .as_ref()
        .map_or(0, |message| message.end.min(message.start.max(common_bytes) + MAX_HOME_KEY_BYTES));
    let unique = prefix.chunks[common_chunks..].iter().find(|chunk| chunk.end >= key_end);
    unique.or(prefix.chunks.last()).map(|chunk| chunk.hash)
}
