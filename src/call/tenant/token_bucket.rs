//! The rate limit on LLM tokens: a token bucket whose balance may go negative, since a request's cost is known only
//! when it ends.
//!
//! Under a steady flow of small requests the balance never reaches a large one's size. So the bucket remembers the
//! largest amount that it has refused and the time that it named, and lets that amount pass then, into debt.

use std::time::Duration;

use tokio::time::Instant;

use super::BucketLevel;
use crate::policy::BucketConfig;

/// The longest wait that is reported, however large the debt.
const MAX_WAIT_SECONDS: f64 = 1e9;
/// Amounts within this factor count as the same request, since its estimate may have changed when it is sent again.
const SAME_SIZE_FACTOR: f64 = 2.0;
/// How long after it is due a promise can be redeemed.
const PROMISE_TTL: Duration = Duration::from_mins(1);

/// A refused amount, and when the bucket would have had it if nothing else had been taken.
#[derive(Debug, Clone, Copy)]
struct RetryPromise {
    tokens: f64,
    due: Instant,
}

#[derive(Debug)]
pub struct TokenBucket {
    period: Duration,
    capacity: f64,
    per_second: f64,
    balance: f64,
    refilled_at: Instant,
    promise: Option<RetryPromise>,
}

impl TokenBucket {
    /// `before` is the level of the bucket that this one replaces.
    pub fn new(bucket: BucketConfig, before: Option<BucketLevel>, now: Instant) -> Self {
        let capacity = bucket.capacity();
        let balance = before.map_or(capacity, |level| level.remaining_after_resize(capacity));
        Self {
            period: bucket.rate.period,
            capacity,
            per_second: bucket.rate.per_second(),
            balance,
            refilled_at: now,
            promise: None,
        }
    }

    /// The wait until `tokens` may be taken. An amount above the capacity is allowed once the bucket is full or its promise
    /// is due, and leaves a debt.
    pub fn wait_for(&mut self, tokens: f64, now: Instant) -> Duration {
        self.refill(now);
        let needed = tokens.min(self.capacity);
        let wait = self.time_to(needed);
        self.promise = self.promise.filter(|it| now < it.due + PROMISE_TTL && needed <= SAME_SIZE_FACTOR * it.tokens);
        match self.promise {
            Some(larger) if SAME_SIZE_FACTOR * needed < larger.tokens => wait,
            Some(own) => wait.min(own.due - now),
            None => {
                self.promise = (!wait.is_zero()).then(|| RetryPromise { tokens: needed, due: now + wait });
                wait
            }
        }
    }

    /// Takes `tokens`, for which there is no wait. That redeems their promise, if they had one.
    pub fn take(&mut self, tokens: f64) {
        self.promise = self.promise.filter(|larger| SAME_SIZE_FACTOR * tokens.min(self.capacity) < larger.tokens);
        self.balance -= tokens;
    }

    /// Refunds tokens, or takes more if the number is negative.
    pub fn adjust(&mut self, tokens: f64, now: Instant) {
        self.refill(now);
        self.balance = (self.balance + tokens).min(self.capacity);
    }

    pub fn level(&mut self, now: Instant) -> BucketLevel {
        self.refill(now);
        BucketLevel {
            period: self.period,
            capacity: self.capacity,
            remaining: self.balance,
            full_in: self.time_to(self.capacity),
        }
    }

    fn refill(&mut self, now: Instant) {
        self.balance = (self.balance + (now - self.refilled_at).as_secs_f64() * self.per_second).min(self.capacity);
        self.refilled_at = self.refilled_at.max(now);
    }

    fn time_to(&self, balance: f64) -> Duration {
        Duration::from_secs_f64(((balance - self.balance) / self.per_second).clamp(0.0, MAX_WAIT_SECONDS))
    }
}
