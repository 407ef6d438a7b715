//! Learns how long one engine keeps a prefix in its KV cache, from the `cached_tokens` that it reports.
//!
//! An engine's cache is an LRU, so a prefix's age is measured in the bytes that the engine has been sent since, and not
//! in seconds.

use std::collections::VecDeque;

use crate::protocol::route::Route;

/// A reading of one backend's logical clock, which counts the bytes of prompts that it has been sent.
pub type CacheTime = u64;

/// A hit may fall short by the larger of these and still be a hit: blocks, templates and tokenizers cause as much.
const HIT_TOLERANCE_SHARE: f64 = 0.25;
const HIT_TOLERANCE_TOKENS: f64 = 300.0;

const MAX_ABORTED_REQUESTS: usize = 64;

/// What is known of one engine's cache eviction.
#[derive(Debug, Default)]
pub struct CacheModel {
    now: CacheTime,
    /// Everything that was sent up to this time is known to be gone.
    evicted_until: CacheTime,
    /// The estimated age at which a prefix is evicted. `None` until an eviction has been seen.
    eviction_age: Option<u64>,
    /// When the newest completed request was sent. A later one may not have been prefilled yet.
    completed_until: CacheTime,
    /// When the last few requests that ended without a token were sent. They may never have been prefilled.
    aborted: VecDeque<CacheTime>,
    /// When the prefix of the last unexpected miss was sent, until one as old hits. It takes two misses to show an
    /// eviction, since one may be caused by a chat template or an image.
    last_miss: Option<CacheTime>,
    /// The routes on which the engine has reported cached tokens.
    reporting_routes: Vec<Route>,
}

/// A match in the prefix index, to be checked against the cached tokens that the engine then reports.
#[derive(Debug, Clone, Copy)]
pub struct ExpectedHit {
    /// The share of the prompt that matched.
    share: f64,
    last_sent: CacheTime,
    age: u64,
}

impl CacheModel {
    /// Treats the cache as empty, and forgets what was learned about the engine.
    pub fn reset(&mut self) {
        *self = Self { now: self.now, evicted_until: self.now, ..Self::default() };
    }

    /// Advances the clock for a request that adds `bytes` to the cache, and returns that request's time.
    pub fn advance(&mut self, bytes: usize) -> CacheTime {
        self.now += 1 + bytes as u64;
        self.now
    }

    /// Whether a prefix that was last sent at this time is not yet known to be gone.
    pub fn may_be_cached(&self, last_sent: CacheTime) -> bool {
        last_sent > self.evicted_until
    }

    /// Whether a prefix that was last sent at this time is within the estimated eviction age.
    pub fn is_likely_cached(&self, last_sent: CacheTime) -> bool {
        self.eviction_age.is_none_or(|max_age| self.now - last_sent <= max_age)
    }

    /// The hit to expect for a prompt of which `share` was sent before. `None` if a miss would prove nothing, because
    /// the earlier request may not have been prefilled.
    pub fn expect_hit(&self, share: f64, last_sent: CacheTime) -> Option<ExpectedHit> {
        (share > 0.0 && last_sent <= self.completed_until && !self.aborted.contains(&last_sent)).then(|| ExpectedHit {
            share,
            last_sent,
            age: self.now - last_sent,
        })
    }

    pub fn mark_completed(&mut self, sent_at: CacheTime) {
        self.completed_until = self.completed_until.max(sent_at);
    }

    pub fn mark_aborted(&mut self, sent_at: CacheTime) {
        self.aborted.truncate(MAX_ABORTED_REQUESTS - 1);
        self.aborted.push_front(sent_at);
    }

    /// A reply's cached tokens. Some engines omit a count of zero, so on a route that has had counts, none means zero.
    pub fn cached_tokens(&mut self, route: Route, reported: Option<u64>) -> Option<u64> {
        let is_reporting = self.reporting_routes.contains(&route);
        if reported.is_some() && !is_reporting {
            self.reporting_routes.push(route);
        }
        reported.or(is_reporting.then_some(0))
    }

    /// Raises the eviction age after a hit, and lowers it after a second miss.
    pub fn learn(&mut self, hit: ExpectedHit, input_tokens: f64, cached_tokens: f64) {
        let expected = hit.share * input_tokens;
        let tolerance = (HIT_TOLERANCE_SHARE * expected).max(HIT_TOLERANCE_TOKENS);
        if expected <= tolerance {
            return;
        }
        if cached_tokens >= expected - tolerance {
            self.eviction_age = self.eviction_age.map(|age| age.max(hit.age + hit.age / 4));
            self.last_miss = self.last_miss.filter(|missed| hit.last_sent > *missed);
            return;
        }
        let Some(earlier_miss) = self.last_miss.replace(hit.last_sent) else { return };
        let shorter = hit.age - hit.age / 4;
        self.eviction_age = Some(self.eviction_age.map_or(shorter, |age| age.min(shorter.max(age / 2))));
        // If none of this prefix is left, nothing older is left either. The engine may have restarted.
        if cached_tokens == 0.0 {
            self.evicted_until = self.evicted_until.max(hit.last_sent.min(earlier_miss));
        }
    }
}
