//! The rate limit on LLM tokens: a token bucket whose balance may go negative, since a request's cost is known only
//! when it ends.

use std::time::Duration;

use tokio::time::Instant;

use super::BucketLevel;
use crate::policy::BucketConfig;

/// The longest wait that is reported, however large the debt.
const MAX_WAIT_SECONDS: f64 = 1e9;

#[derive(Debug)]
pub struct TokenBucket {
    capacity: f64,
    per_second: f64,
    balance: f64,
    refilled_at: Instant,
}

impl TokenBucket {
    /// `before` is the level of the bucket that this one replaces.
    pub fn new(bucket: BucketConfig, before: Option<BucketLevel>, now: Instant) -> Self {
        let capacity = bucket.capacity();
        let balance = before.map_or(capacity, |level| level.remaining_after_resize(capacity));
        Self { capacity, per_second: bucket.rate.per_second(), balance, refilled_at: now }
    }

    /// Takes `tokens`, or returns the wait until there are enough. An amount above the capacity is allowed once the
    /// bucket is full, and leaves a debt.
    pub fn take(&mut self, tokens: f64, now: Instant) -> Result<(), Duration> {
        self.refill(now);
        let wait = self.time_to(tokens.min(self.capacity));
        if !wait.is_zero() {
            return Err(wait);
        }
        self.balance -= tokens;
        Ok(())
    }

    /// Refunds tokens, or takes more if the number is negative.
    pub fn adjust(&mut self, tokens: f64, now: Instant) {
        self.refill(now);
        self.balance = (self.balance + tokens).min(self.capacity);
    }

    pub fn level(&mut self, now: Instant) -> BucketLevel {
        self.refill(now);
        BucketLevel { capacity: self.capacity, remaining: self.balance, full_in: self.time_to(self.capacity) }
    }

    fn refill(&mut self, now: Instant) {
        self.balance = (self.balance + (now - self.refilled_at).as_secs_f64() * self.per_second).min(self.capacity);
        self.refilled_at = self.refilled_at.max(now);
    }

    fn time_to(&self, balance: f64) -> Duration {
        Duration::from_secs_f64(((balance - self.balance) / self.per_second).clamp(0.0, MAX_WAIT_SECONDS))
    }
}
