//! Estimates the work on one backend that a new request would wait behind: this gateway's, and other gateways'.
//!
//! Each `rate` here is the engine's prefill rate, in tokens per second.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::concurrency_limit::SentRequest;
use crate::{call::backend::BackendLoad, stats::Ewma};

/// A report of other gateways' requests counts half once it is this old.
const OTHERS_DECAY_TIME: Duration = Duration::from_secs(10);
/// A backend counts as shared for this long after another gateway's request was last seen on it.
const SHARED_TTL: Duration = Duration::from_secs(30);
/// For each second that a request waits for its first token on a shared engine, other gateways are assumed to queue
/// this many seconds of prefill behind it.
const TRAILING_PREFILL_SHARE: f64 = 0.4;

#[derive(Debug)]
pub struct LoadEstimate {
    /// This gateway's requests that may not have been prefilled yet, oldest first.
    prefills: VecDeque<PendingPrefill>,
    /// When the oldest of `prefills` is thought to have begun.
    oldest_started_at: Instant,
    /// How long a request keeps its slot after its prefill.
    pub decode_seconds: Ewma,
    /// Other gateways' work, as last reported.
    others: BackendLoad,
    others_reported_at: Instant,
    /// Until when the engine is likely to be prefilling what other gateways queued behind this gateway's last request.
    trailing_until: Instant,
    others_last_seen: Option<Instant>,
    /// The work of the waiters, further ahead in the pool's queue, that prefer this backend.
    pub reserved: BackendLoad,
}

#[derive(Debug)]
struct PendingPrefill {
    serial: u64,
    tokens: f64,
    /// Only a stream shows when its prefill is over. For any other request, that is estimated from the rate.
    is_stream: bool,
}

impl LoadEstimate {
    pub fn new(now: Instant) -> Self {
        Self {
            prefills: VecDeque::new(),
            oldest_started_at: now,
            decode_seconds: Ewma::default(),
            others: BackendLoad::default(),
            others_reported_at: now,
            trailing_until: now,
            others_last_seen: None,
            reserved: BackendLoad::default(),
        }
    }

    /// This gateway's tokens that are still to be prefilled.
    pub fn own_prefill(&self, rate: f64, now: Instant) -> f64 {
        let Some(oldest) = self.prefills.front() else { return 0.0 };
        let total: f64 = self.prefills.iter().map(|prefill| prefill.tokens).sum();
        let done = rate * (now - self.oldest_started_at).as_secs_f64();
        if oldest.is_stream {
            // The stream has had no token, so some prefill is left. If it is overdue, expect as long a delay again.
            total - oldest.tokens + (oldest.tokens - done).abs().max(0.1 * oldest.tokens)
        } else {
            (total - done).max(0.0)
        }
    }

    /// Other gateways' work: the last report, reduced for its age.
    pub fn others(&self, rate: f64, now: Instant) -> BackendLoad {
        let age = now - self.others_reported_at;
        BackendLoad {
            requests: self.others.requests / (1.0 + age.div_duration_f64(OTHERS_DECAY_TIME).powi(2)),
            prefill: (self.others.prefill - rate * age.as_secs_f64())
                .max(TRAILING_PREFILL_SHARE * rate * (self.trailing_until - now).as_secs_f64()),
        }
    }

    /// Whether other gateways have lately been seen to use this backend.
    pub fn is_shared(&self, now: Instant) -> bool {
        self.others_last_seen.is_some_and(|seen| now - seen < SHARED_TTL)
    }

    pub fn record_others(&mut self, others: BackendLoad, now: Instant) {
        (self.others, self.others_reported_at) = (others, now);
        self.others_last_seen = (others.requests >= 1.0).then_some(now).or(self.others_last_seen);
    }

    /// Adds a prefill, after dropping those that are not streamed and should have finished by now.
    pub fn record_send(&mut self, serial: u64, tokens: f64, is_stream: bool, rate: f64, now: Instant) {
        while let Some(oldest) = self.prefills.front().filter(|oldest| !oldest.is_stream)
            && let Ok(duration) = Duration::try_from_secs_f64(oldest.tokens / rate)
            && duration <= now - self.oldest_started_at
        {
            self.oldest_started_at += duration;
            self.prefills.pop_front();
        }
        if self.prefills.is_empty() {
            self.oldest_started_at = now;
        }
        self.prefills.push_back(PendingPrefill { serial, tokens, is_stream });
    }

    /// Engines prefill in order, so a first token shows that all earlier prefills are done too.
    pub fn record_first_token(&mut self, SentRequest { serial, sent_at, .. }: SentRequest, now: Instant) {
        if self.is_shared(now) {
            self.trailing_until = now + (now - sent_at);
        }
        while self.prefills.pop_front_if(|oldest| oldest.serial <= serial).is_some() {
            self.oldest_started_at = now;
        }
    }

    pub fn record_end(&mut self, serial: u64, now: Instant) {
        if let Ok(position) = self.prefills.binary_search_by_key(&serial, |prefill| prefill.serial) {
            self.prefills.remove(position);
            self.oldest_started_at = if position == 0 { now } else { self.oldest_started_at };
        }
    }
}
