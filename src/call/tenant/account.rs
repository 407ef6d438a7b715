//! The three budgets of one tenant, or of all callers together.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Level, requests::RequestBucket, tokens::TokenBucket};
use crate::policy::LimitsConfig;

#[derive(Debug, Default)]
pub struct Account(Mutex<Budgets>);

#[derive(Debug, Default)]
struct Budgets {
    requests: Option<RequestBucket>,
    tokens: Option<TokenBucket>,
    limits: LimitsConfig,
    /// Counted with no limit too, since a reload may bring one.
    concurrent: u32,
}

/// An account at one instant.
#[derive(Debug, Clone, Copy)]
pub struct Balance {
    pub requests: Option<Level>,
    pub tokens: Option<Level>,
    pub concurrent: u32,
}

/// Which budget refused. Nothing was spent.
#[derive(Debug, Clone, Copy)]
pub enum Shortfall {
    Requests { wait: Duration },
    Tokens { wait: Duration, needed: f64 },
    Concurrent { limit: u32 },
}

impl Account {
    /// Balances carry over.
    pub fn configure(&self, limits: &LimitsConfig, now: Instant) {
        let mut budgets = self.0.lock();
        let before = budgets.balance(now);
        budgets.requests = limits.requests.as_deref().map(|bucket| RequestBucket::new(*bucket, before.requests, now));
        budgets.tokens = limits.tokens.as_deref().map(|bucket| TokenBucket::new(*bucket, before.tokens, now));
        budgets.limits = limits.clone();
    }

    pub fn limits(&self) -> LimitsConfig {
        self.0.lock().limits.clone()
    }

    /// Takes on the level of the fleet's bucket of requests, to go on from should the store fail.
    pub fn mirror_requests(&self, level: Level, now: Instant) {
        let budgets = &mut *self.0.lock();
        budgets.requests =
            budgets.limits.requests.as_deref().map(|bucket| RequestBucket::new(*bucket, Some(level), now));
    }

    pub fn mirror_tokens(&self, level: Level, now: Instant) {
        let budgets = &mut *self.0.lock();
        budgets.tokens = budgets.limits.tokens.as_deref().map(|bucket| TokenBucket::new(*bucket, Some(level), now));
    }

    /// Spends a request unless it `is_paid` for, and counts it as under way until [`leave`](Self::leave).
    pub fn enter(&self, is_paid: bool, now: Instant) -> Result<Balance, Shortfall> {
        let mut budgets = self.0.lock();
        if let Some(limit) = budgets.limits.concurrent.map(|count| count.0).filter(|limit| budgets.concurrent >= *limit)
        {
            return Err(Shortfall::Concurrent { limit });
        }
        if let Some(requests) = budgets.requests.as_mut().filter(|_| !is_paid) {
            requests.take(now).map_err(|wait| Shortfall::Requests { wait })?;
        }
        budgets.concurrent += 1;
        Ok(budgets.balance(now))
    }

    pub fn leave(&self) {
        self.0.lock().concurrent -= 1;
    }

    /// For a request that another budget has refused.
    pub fn give_request_back(&self) {
        self.0.lock().requests.iter_mut().for_each(RequestBucket::give_back);
    }

    /// Returns the level that is left, or `None` if there is no token budget and so nothing to settle.
    pub fn reserve(&self, needed: f64, now: Instant) -> Result<Option<Level>, Shortfall> {
        let Some(tokens) = &mut self.0.lock().tokens else { return Ok(None) };
        tokens.take(needed, now).map_err(|wait| Shortfall::Tokens { wait, needed })?;
        Ok(Some(tokens.level(now)))
    }

    /// Refunds what was reserved and not spent. What was spent beyond it may become debt.
    pub fn settle(&self, reserved: f64, spent: f64, now: Instant) {
        if let Some(tokens) = &mut self.0.lock().tokens {
            tokens.adjust(reserved - spent, now);
        }
    }

    pub fn balance(&self, now: Instant) -> Balance {
        self.0.lock().balance(now)
    }
}

impl Budgets {
    fn balance(&mut self, now: Instant) -> Balance {
        Balance {
            requests: self.requests.as_mut().map(|bucket| bucket.level(now)),
            tokens: self.tokens.as_mut().map(|bucket| bucket.level(now)),
            concurrent: self.concurrent,
        }
    }
}

impl Balance {
    /// Whether a new account would be no different.
    pub fn is_untouched(&self) -> bool {
        self.concurrent == 0 && [self.requests, self.tokens].iter().flatten().all(|level| level.full_in.is_zero())
    }
}
