//! A model of one engine's KV memory: the prompts that it has been sent, in LRU order.
//!
//! A session is *resident* while a turn of it is running, and for an idle timeout afterwards. The *working set* is all
//! that has been used since the least recently used resident was, because the engine would evict that resident before any
//! of it. What is left of the capacity is the *room*: how much can be prefilled without evicting a resident.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::KvCapacity;
use crate::{
    balance::{concurrency_limit::SentRequest, fair_queue::QueueClaim, grant::LeaseOutcome, request::PickRequest},
    call::RoutingHints,
    protocol::{prefix::PromptPrefix, reply::Usage},
};

/// The idle timeout, in fill times. Being below one, it means that cache misses alone can never fill the working set:
/// there is pressure only when conversations do come back.
const IDLE_TIMEOUT: f64 = 0.5;

/// Residents may always have this share of the capacity, however much other traffic pushes them out.
const MIN_RESIDENT_SHARE: f64 = 0.5;
/// A prompt is remembered up to this multiple of the capacity, so that a hit there can show the capacity to be larger.
const MAX_DISTANCE: f64 = 3.0;
const MAX_PROMPTS: usize = 512;
/// A reply that is not streamed hides where its prefill ended, so each output token is counted as this many prefilled
/// ones. That is high for a GPU, and too fast a prefill rate only means that less is held.
const PREFILL_TOKENS_PER_OUTPUT_TOKEN: f64 = 250.0;
/// A prompt continues an earlier one if it contains this share of it.
const CONTINUED_SHARE: f64 = 0.75;

/// A conversation's stay in an engine's memory.
#[derive(Debug, Clone, Copy)]
pub struct Residence {
    pub owner: QueueClaim,
    pub since: Instant,
    /// The session has yielded its room to a held one. The engine frees it only when it has aged out.
    has_yielded: bool,
}

#[derive(Debug)]
struct CachedPrompt {
    /// The serial number of the request that sent it.
    serial: u64,
    hints: Arc<RoutingHints>,
    prompt_tokens: f64,
    output_tokens: f64,
    /// The share of the prompt that a more recently used one has too.
    shared: f64,
    /// `None` while it is running.
    last_used: Option<Instant>,
    /// [`WorkingSet::untracked_tokens`] as of `last_used`.
    untracked_before: f64,
    /// `None` for a one-off request, and for a turn that its conversation has moved on from.
    residence: Option<Residence>,
    /// Whether it ran to its end, so that the engine has certainly cached it.
    is_complete: bool,
    is_decoding: bool,
    expected_cached: f64,
    reuse: Option<ExpectedReuse>,
}

/// A conversation's return to its last turn, to be checked against the cached tokens that the engine reports.
#[derive(Debug, Clone, Copy)]
struct ExpectedReuse {
    /// The reuse distance of the middle of that turn's own tokens.
    distance: f64,
    /// The share of the new prompt that reaches that middle.
    share: f64,
}

/// How much of a prompt an engine is thought to have.
#[derive(Debug, Clone, Copy, Default)]
pub struct CachedPrefix {
    pub tokens: f64,
    /// Set if those tokens are an earlier turn of the same conversation.
    pub residence: Option<Residence>,
}

/// What an engine's memory is being used for, in tokens.
#[derive(Debug, Clone, Copy, Default)]
pub struct MemoryUse {
    pub resident_sessions: usize,
    pub resident: f64,
    pub working_set: f64,
    /// Given up by sessions that would otherwise still be resident.
    pub yielded: f64,
}

#[derive(Debug, Default)]
pub struct WorkingSet {
    pub capacity: KvCapacity,
    /// Most recently used first.
    prompts: VecDeque<CachedPrompt>,
    /// The tokens that short requests have added to the cache, in all.
    untracked_tokens: f64,
    /// Whether the engine reports cached tokens, from which its capacity can be inferred.
    reports_cached: bool,
}

impl WorkingSet {
    /// Whether prompts are worth tracking: the capacity is reported, or can be inferred.
    pub fn is_tracking(&self) -> bool {
        self.reports_cached || self.capacity.is_reported()
    }

    pub fn idle_timeout(&self) -> Option<Duration> {
        Some(self.capacity.fill_time()?.mul_f64(IDLE_TIMEOUT))
    }

    pub fn usage(&self, now: Instant) -> MemoryUse {
        let (mut usage, idle_timeout) = (MemoryUse::default(), self.idle_timeout().unwrap_or_default());
        for (prompt, distance) in self.by_distance() {
            match prompt.recent_residence(idle_timeout, now) {
                Some(residence) if residence.has_yielded => usage.yielded += prompt.own_tokens(),
                Some(_) => {
                    usage.resident_sessions += 1;
                    usage.resident += prompt.own_tokens();
                    usage.working_set = usage.working_set.max(distance);
                }
                None => {}
            }
        }
        usage
    }

    /// The tokens that can be added without evicting a resident. Infinite if there is none, or the capacity is unknown.
    pub fn room(&self, now: Instant) -> f64 {
        let (Some(capacity), Some(_)) = (self.capacity.tokens(), self.capacity.fill_time()) else {
            return f64::INFINITY;
        };
        match self.usage(now) {
            MemoryUse { resident_sessions: 0, .. } => f64::INFINITY,
            usage => (capacity - usage.working_set).max(MIN_RESIDENT_SHARE * capacity - usage.resident),
        }
    }

    /// Each resident's owner and size.
    pub fn residents(&self, now: Instant) -> impl Iterator<Item = (QueueClaim, f64)> {
        let idle_timeout = self.idle_timeout().unwrap_or_default();
        self.prompts.iter().filter_map(move |prompt| {
            let residence = prompt.recent_residence(idle_timeout, now).filter(|residence| !residence.has_yielded)?;
            Some((residence.owner, prompt.prompt_tokens))
        })
    }

    pub fn cached(&self, request: &PickRequest) -> CachedPrefix {
        let (prefix, capacity) = (&request.hints.prefix, self.capacity.tokens().unwrap_or(f64::INFINITY));
        let mut best = CachedPrefix::default();
        for (prompt, distance) in self.by_distance() {
            // An engine evicts a prompt from its end.
            let evicted = (distance - capacity).clamp(0.0, prompt.own_tokens());
            let common = prefix.common_chunks(&prompt.hints.prefix);
            let tokens = (prefix.share_in(common) * request.prompt_tokens).min(prompt.tokens() - evicted);
            if tokens > best.tokens {
                best = CachedPrefix { tokens, residence: prompt.residence.filter(|_| prompt.is_continued(common)) };
            }
        }
        best
    }

    /// Ends the residence of the conversation that `prefix` continues.
    pub fn give_up(&mut self, prefix: &PromptPrefix) {
        for prompt in &mut self.prompts {
            if prompt.is_continued(prefix.common_chunks(&prompt.hints.prefix)) {
                prompt.residence.iter_mut().for_each(|residence| residence.has_yielded = true);
            }
        }
    }

    /// Adds a prompt that is being sent. Returns whether it continues a residence.
    pub fn record_send(&mut self, serial: u64, request: &PickRequest, is_conversation: bool, now: Instant) -> bool {
        let (prefix, cached) = (&request.hints.prefix, self.cached(request));
        let stays = cached.residence.filter(|last| !last.has_yielded && 2.0 * cached.tokens >= request.prompt_tokens);
        let since = stays.map_or(now, |last| last.since);
        let reuse = self.expected_reuse(prefix);
        self.capacity.record_turn(stays.is_some() && !self.reports_cached);
        self.prompts.retain_mut(|earlier| {
            let common = prefix.common_chunks(&earlier.hints.prefix);
            if earlier.last_used.is_none() || !earlier.is_continued(common) {
                return true;
            }
            earlier.residence = None;
            // A last chunk is seldom full, and so does not match even if its text does.
            common + 1 < earlier.hints.prefix.chunks.len()
        });
        self.push(CachedPrompt {
            serial,
            hints: request.hints.clone(),
            prompt_tokens: request.prompt_tokens,
            output_tokens: 0.0,
            shared: 0.0,
            last_used: None,
            untracked_before: 0.0,
            residence: is_conversation.then_some(Residence { owner: request.claim, since, has_yielded: false }),
            is_complete: false,
            is_decoding: false,
            expected_cached: cached.tokens,
            reuse,
        });
        stays.is_some()
    }

    pub fn record_first_token(&mut self, serial: u64) {
        let Some(prompt) = self.prompts.iter_mut().find(|prompt| prompt.serial == serial) else { return };
        prompt.is_decoding = true;
        let decoding = self.prompts.iter().filter(|prompt| prompt.is_decoding);
        self.capacity.record_decoding(decoding.map(CachedPrompt::own_tokens).sum());
    }

    /// Records the end of any request. `outcome.usage` is set if it completed.
    pub fn record_end(&mut self, request: SentRequest, outcome: LeaseOutcome, now: Instant) {
        let (serial, usage) = (request.serial, outcome.usage);
        let Usage { input, output, cached } = usage.unwrap_or_default();
        let [input, output, cached] = [input, output, cached].map(|count| count.map(|count| count as f64));
        self.reports_cached |= cached.is_some_and(|cached| cached > 0.0);
        let position = self.prompts.iter().position(|prompt| prompt.serial == serial);
        let Some(mut prompt) = position.and_then(|position| self.prompts.remove(position)) else {
            self.untracked_tokens += (input.unwrap_or(0.0) - cached.unwrap_or(0.0)).max(0.0) + output.unwrap_or(0.0);
            return;
        };
        prompt.prompt_tokens = input.unwrap_or(prompt.prompt_tokens);
        let prefilled = prompt.prompt_tokens - cached.unwrap_or(prompt.expected_cached);
        if usage.is_some() && 2.0 * prefilled > prompt.prompt_tokens {
            let decoded = output.filter(|_| outcome.first_token.is_none()).unwrap_or(0.0);
            let elapsed = outcome.first_token.unwrap_or(now) - request.sent_at;
            self.capacity.record_prefill(prefilled + PREFILL_TOKENS_PER_OUTPUT_TOKEN * decoded, elapsed);
        }
        if let Some((reuse, cached)) = prompt.reuse.zip(cached) {
            self.capacity.record_reuse(
                prompt.prompt_tokens,
                reuse.distance,
                cached >= reuse.share * prompt.prompt_tokens,
            );
        }
        self.push(CachedPrompt {
            output_tokens: output.unwrap_or(0.0),
            shared: 0.0,
            last_used: Some(now),
            untracked_before: self.untracked_tokens,
            is_complete: usage.is_some(),
            is_decoding: false,
            ..prompt
        });
    }

    /// Removes a prompt that the engine refused, and so never cached.
    pub fn forget(&mut self, serial: u64) {
        self.prompts.retain(|prompt| prompt.serial != serial);
    }

    /// Each prompt with its reuse distance: the tokens that the engine would evict after it, and its own. Running prompts
    /// cannot be evicted, so they all count as the most recent.
    fn by_distance(&self) -> impl Iterator<Item = (&CachedPrompt, f64)> {
        let running = self.prompts.iter().filter(|prompt| prompt.last_used.is_none());
        let running_tokens: f64 = running.map(CachedPrompt::own_tokens).sum();
        self.prompts.iter().scan(running_tokens, move |total, prompt| {
            if prompt.last_used.is_none() {
                return Some((prompt, running_tokens));
            }
            *total += prompt.own_tokens();
            Some((prompt, *total + self.untracked_tokens - prompt.untracked_before))
        })
    }

    fn expected_reuse(&self, prefix: &PromptPrefix) -> Option<ExpectedReuse> {
        let (last, distance) =
            self.by_distance().find(|(prompt, _)| prompt.is_continued(prefix.common_chunks(&prompt.hints.prefix)))?;
        // A prompt that is mostly shared would be a hit at any distance.
        (last.is_complete && last.shared < 0.5).then(|| ExpectedReuse {
            distance: distance - last.own_tokens() / 2.0,
            share: last.shared.midpoint(1.0) * last.hints.prefix.bytes() as f64 / prefix.bytes() as f64,
        })
    }

    fn push(&mut self, newest: CachedPrompt) {
        for older in &mut self.prompts {
            let prefix = &older.hints.prefix;
            older.shared = older.shared.max(prefix.share_in(prefix.common_chunks(&newest.hints.prefix)));
        }
        self.prompts.push_front(newest);
        let max_distance = MAX_DISTANCE * self.capacity.tokens().unwrap_or(f64::INFINITY);
        let remembered = self.by_distance().take_while(|(_, distance)| *distance <= max_distance);
        self.prompts.truncate(remembered.count().max(1));
        if self.prompts.len() > MAX_PROMPTS {
            // One-off requests are forgotten first, and then count as untracked, so that many cannot hide the residents.
            let one_off =
                self.prompts.iter().rposition(|prompt| prompt.residence.is_none() && prompt.last_used.is_some());
            let position = one_off.unwrap_or(MAX_PROMPTS);
            let tokens = self.prompts.remove(position).map_or(0.0, |prompt| prompt.own_tokens());
            self.prompts.range_mut(position..).for_each(|older| older.untracked_before -= tokens);
        }
    }
}

impl CachedPrompt {
    fn tokens(&self) -> f64 {
        self.prompt_tokens + self.output_tokens
    }

    /// The tokens that no more recently used prompt has.
    fn own_tokens(&self) -> f64 {
        self.tokens() - self.shared * self.prompt_tokens
    }

    /// Whether a prompt that has this many of its chunks is a later turn of the same conversation.
    fn is_continued(&self, common_chunks: usize) -> bool {
        let prefix = &self.hints.prefix;
        prefix.share_in(common_chunks) >= CONTINUED_SHARE && prefix.bytes_in(common_chunks) > prefix.preamble_bytes()
    }

    fn recent_residence(&self, idle_timeout: Duration, now: Instant) -> Option<Residence> {
        self.residence.filter(|_| self.last_used.is_none_or(|at| now - at < idle_timeout))
    }
}
