//! Detects poison requests: tells a request that fails on every backend from a backend that fails every request.
//!
//! Without this, one caller's bad request, sent again and again, would open every breaker in turn.

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;
use tokio::time::Instant;

use crate::{
    call::{backend::BackendId, tenant::Owner},
    policy,
    runtime::hash::{xxh3_64, xxh3_64_with_seed},
};

const MAX_STREAKS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// A streak ends after this long without a failure. A success counts as evidence for as long.
const STREAK_TTL: Duration = Duration::from_secs(30);

/// Hashes that identify a request's caller, that caller's request, and its shape.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RequestFingerprint {
    pub caller: u64,
    shape: u64,
    request: u64,
}

impl RequestFingerprint {
    pub fn of(owner: Owner, shape: u64, body_hash: u64) -> Self {
        let caller = xxh3_64(&owner.0);
        Self { caller, shape, request: xxh3_64_with_seed(&body_hash.to_le_bytes(), caller) }
    }

    pub fn is_same_kind(self, other: Self) -> bool {
        (self.caller, self.shape) == (other.caller, other.shape)
    }
}

/// The failures of one caller, or of one request, since its last success.
struct FailureStreak {
    first_backend: BackendId,
    /// Whether it has failed on more than one backend.
    is_widespread: bool,
    failures: u32,
    last_failure: Instant,
    blocked_until: Option<Instant>,
}

pub struct PoisonDetector {
    /// By the hash of the caller or of the request.
    streaks: LruCache<u64, FailureStreak>,
    /// The caller and time of the last success, and of the last one before it by a different caller.
    successes: [Option<(u64, Instant)>; 2],
}

impl PoisonDetector {
    pub fn new() -> Self {
        Self { streaks: LruCache::sparse(MAX_STREAKS), successes: [None; 2] }
    }

    /// Whether the request has failed so often that it is refused without an attempt.
    pub fn is_blocked(&self, fingerprint: RequestFingerprint, now: Instant) -> bool {
        self.streaks.peek(&fingerprint.request).is_some_and(|streak| streak.blocked_until > Some(now))
    }

    pub fn record_success(&mut self, fingerprint: RequestFingerprint, now: Instant) {
        if self.successes[0].is_some_and(|(caller, _)| caller != fingerprint.caller) {
            self.successes[1] = self.successes[0];
        }
        self.successes[0] = Some((fingerprint.caller, now));
        if !self.streaks.is_empty() {
            self.streaks.pop(&fingerprint.request);
            self.streaks.pop(&fingerprint.caller);
        }
    }

    /// Returns whether the request or its caller is to blame, in which case the backend's breaker should not count it.
    pub fn record_failure(
        &mut self,
        fingerprint: RequestFingerprint,
        backend: BackendId,
        policy: policy::BreakerConfig,
        now: Instant,
    ) -> bool {
        let others_succeed = self.successes.iter().flatten().any(|(caller, at)| {
            *caller != fingerprint.caller && now - *at < STREAK_TTL && !self.streaks.contains(caller)
        });
        let is_bad_caller = self.extend_streak(fingerprint.caller, backend, now).is_widespread && others_succeed;
        let request = self.extend_streak(fingerprint.request, backend, now);
        // A request is blocked once it has failed often enough to have opened two breakers.
        if request.is_widespread && request.failures / 2 >= policy.failures.0 {
            request.blocked_until = Some(now + policy.cooldown.0);
        }
        request.is_widespread || is_bad_caller
    }

    fn extend_streak(&mut self, key: u64, backend: BackendId, now: Instant) -> &mut FailureStreak {
        let new = || FailureStreak {
            first_backend: backend,
            is_widespread: false,
            failures: 0,
            last_failure: now,
            blocked_until: None,
        };
        let streak = self.streaks.get_or_insert_mut(key, new);
        if now - streak.last_failure >= STREAK_TTL {
            *streak = new();
        }
        streak.is_widespread |= streak.first_backend != backend;
        (streak.failures, streak.last_failure) = (streak.failures.saturating_add(1), now);
        streak
    }
}
