//! Tells a request that fails everywhere from backends that fail everything.
//!
//! Otherwise one caller's bad request, sent again and again, would open every breaker in turn.

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;
use tokio::time::Instant;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{
    call::{backend::BackendId, tenant::Owner},
    policy,
};

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const MEMORY: Duration = Duration::from_secs(30);

/// The hashes of who sent a request, and of the request itself.
#[derive(Debug, Clone, Copy, Default)]
pub struct RequestFingerprint {
    caller: u64,
    request: u64,
}

impl RequestFingerprint {
    pub fn of(owner: Owner, body: u64) -> Self {
        let caller = xxh3_64(&owner.0);
        Self { caller, request: xxh3_64_with_seed(&body.to_le_bytes(), caller) }
    }
}

/// The failures of a caller or a request since its last success.
struct Run {
    first_on: BackendId,
    is_widespread: bool,
    failures: u32,
    at: Instant,
    barred_until: Option<Instant>,
}

pub struct Suspects {
    runs: LruCache<u64, Run>,
    /// The last success, and the last before it by another caller.
    successes: [Option<(u64, Instant)>; 2],
}

impl Suspects {
    pub fn new() -> Self {
        Self { runs: LruCache::sparse(REMEMBERED), successes: [None; 2] }
    }

    pub fn is_barred(&self, fingerprint: RequestFingerprint, now: Instant) -> bool {
        self.runs.peek(&fingerprint.request).is_some_and(|run| run.barred_until > Some(now))
    }

    pub fn succeeded(&mut self, fingerprint: RequestFingerprint, now: Instant) {
        if self.successes[0].is_some_and(|(caller, _)| caller != fingerprint.caller) {
            self.successes[1] = self.successes[0];
        }
        self.successes[0] = Some((fingerprint.caller, now));
        if !self.runs.is_empty() {
            self.runs.pop(&fingerprint.request);
            self.runs.pop(&fingerprint.caller);
        }
    }

    /// Returns whether the failure is to be put down to its source, and not to the backend.
    pub fn failed(
        &mut self,
        fingerprint: RequestFingerprint,
        backend: BackendId,
        policy: policy::BreakerConfig,
        now: Instant,
    ) -> bool {
        let others_succeed = self
            .successes
            .iter()
            .flatten()
            .any(|(caller, at)| *caller != fingerprint.caller && now - *at < MEMORY && !self.runs.contains(caller));
        let is_bad_caller = self.note(fingerprint.caller, backend, now).is_widespread && others_succeed;
        let request = self.note(fingerprint.request, backend, now);
        // It is refused once it has failed as often as would have opened two breakers.
        if request.is_widespread && request.failures / 2 >= policy.failures.0 {
            request.barred_until = Some(now + policy.cooldown.0);
        }
        request.is_widespread || is_bad_caller
    }

    fn note(&mut self, key: u64, backend: BackendId, now: Instant) -> &mut Run {
        let new = || Run { first_on: backend, is_widespread: false, failures: 0, at: now, barred_until: None };
        let run = self.runs.get_or_insert_mut(key, new);
        if now - run.at >= MEMORY {
            *run = new();
        }
        run.is_widespread |= run.first_on != backend;
        (run.failures, run.at) = (run.failures.saturating_add(1), now);
        run
    }
}
