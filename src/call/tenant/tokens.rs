//! The bucket of LLM tokens. Its balance is signed, since what a request costs is known only at its end.

use std::time::Duration;

use tokio::time::Instant;

use super::Level;
use crate::policy::BucketConfig;

/// Waits are cut to this, whatever the debt.
const LONGEST_SECONDS: f64 = 1e9;

#[derive(Debug)]
pub struct TokenBucket {
    capacity: f64,
    per_second: f64,
    balance: f64,
    at: Instant,
}

impl TokenBucket {
    /// `before` is the level of the bucket that this one replaces.
    pub fn new(bucket: BucketConfig, before: Option<Level>, now: Instant) -> Self {
        let capacity = bucket.capacity();
        let balance = before.map_or(capacity, |level| level.carried_to(capacity));
        Self { capacity, per_second: bucket.rate.per_second(), balance, at: now }
    }

    /// More than the bucket holds passes when it is full, into debt. `Err` holds the wait until it would pass.
    pub fn take(&mut self, tokens: f64, now: Instant) -> Result<(), Duration> {
        self.fill(now);
        let wait = self.time_to(tokens.min(self.capacity));
        if !wait.is_zero() {
            return Err(wait);
        }
        self.balance -= tokens;
        Ok(())
    }

    /// Gives tokens back, or takes more if the number is negative.
    pub fn adjust(&mut self, tokens: f64, now: Instant) {
        self.fill(now);
        self.balance = (self.balance + tokens).min(self.capacity);
    }

    pub fn level(&mut self, now: Instant) -> Level {
        self.fill(now);
        Level { capacity: self.capacity, remaining: self.balance, full_in: self.time_to(self.capacity) }
    }

    fn fill(&mut self, now: Instant) {
        self.balance = (self.balance + (now - self.at).as_secs_f64() * self.per_second).min(self.capacity);
        self.at = self.at.max(now);
    }

    fn time_to(&self, balance: f64) -> Duration {
        Duration::from_secs_f64(((balance - self.balance) / self.per_second).clamp(0.0, LONGEST_SECONDS))
    }
}
