//! The budgets of one account, which a request takes from together or not at all.
//!
//! Requests and tokens are limited by buckets, which refill steadily. Cost is limited by calendar periods: a request is let
//! in while `spent + held < limit`, where `held` is what the requests in flight have set aside.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{
    balance::{AccountBalance, BucketLevel, Spending},
    request_bucket::RequestBucket,
    token_bucket::TokenBucket,
};
use crate::{
    policy::{BucketConfig, CostLimit, LimitsConfig, Money},
    runtime::clock,
};

/// What a request takes from an account, or spends of that. `None` leaves a kind of budget alone.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Amounts {
    /// One request from `requests`, and a permit from `concurrent`.
    pub request: bool,
    pub tokens: Option<f64>,
    /// Zero is never refused.
    pub cost: Option<Money>,
}

impl Amounts {
    pub const REQUEST: Self = Self { request: true, tokens: None, cost: None };
}

/// The kinds of budget for which the shared store has admitted a request already.
#[derive(Debug, Clone, Copy, Default)]
pub struct Prechecked {
    pub requests: bool,
    pub tokens: bool,
    pub cost: bool,
}

/// The lowest of the buckets that a request took from, of each kind.
#[derive(Debug, Clone, Copy, Default)]
pub struct Levels {
    pub requests: Option<BucketLevel>,
    pub tokens: Option<BucketLevel>,
}

/// The limit that refused a request. Nothing was taken from the account.
#[derive(Debug, Clone, Copy)]
pub enum LimitExceeded {
    Requests {
        bucket: BucketConfig,
        wait: Duration,
    },
    Tokens {
        bucket: BucketConfig,
        wait: Duration,
        needed: f64,
    },
    Concurrent {
        limit: u32,
    },
    /// `spent` is below the limit if requests in flight hold the rest.
    Cost {
        limit: CostLimit,
        spent: Money,
        resets: Timestamp,
    },
}

impl LimitExceeded {
    /// The limit on cost that will refuse for longest, of those that `spending` and `held` reach.
    pub fn of_cost(limits: &[CostLimit], spending: &[Spending], held: Money) -> Option<Self> {
        let reached = limits.iter().zip(spending).filter(|(limit, it)| it.spent + held >= limit.amount);
        let (limit, spending) = reached.max_by_key(|(limit, it)| (it.spent >= limit.amount, it.until))?;
        Some(Self::Cost { limit: *limit, spent: spending.spent, resets: spending.until })
    }
}

/// Each list is in the order of the same list in `limits`.
#[derive(Debug, Default)]
pub(super) struct Budgets {
    pub limits: Arc<LimitsConfig>,
    requests: Vec<RequestBucket>,
    tokens: Vec<TokenBucket>,
    cost: Vec<Spending>,
    held: Money,
}

impl Budgets {
    /// A budget goes on from the one `before` that has the same period. So does a lone bucket from a lone one.
    pub fn configure(&mut self, limits: &Arc<LimitsConfig>, before: &AccountBalance, now: Instant) {
        let previous = |levels: &[BucketLevel], count: usize, bucket: &BucketConfig| {
            levels.iter().copied().find(|level| level.period == bucket.rate.period || (levels.len(), count) == (1, 1))
        };
        let (requests, tokens) = (&limits.requests, &limits.tokens);
        self.requests = requests
            .iter()
            .map(|it| RequestBucket::new(**it, previous(&before.requests, requests.len(), it)))
            .collect();
        self.tokens =
            tokens.iter().map(|it| TokenBucket::new(**it, previous(&before.tokens, tokens.len(), it), now)).collect();
        let spending = |limit: &CostLimit| {
            let ended = Spending { per: limit.per, until: Timestamp::MIN, spent: Money::ZERO };
            before.cost.iter().copied().find(|spending| spending.per == limit.per).unwrap_or(ended)
        };
        self.cost = limits.cost.iter().map(spending).collect();
        self.limits = limits.clone();
    }

    /// Replaces the budgets that `seen` has, and leaves the others.
    pub fn mirror(&mut self, seen: &AccountBalance, now: Instant) {
        let level = |levels: &[BucketLevel], it: &BucketConfig| {
            levels.iter().copied().find(|level| level.period == it.rate.period)
        };
        for (bucket, config) in self.requests.iter_mut().zip(&self.limits.requests) {
            if let level @ Some(_) = level(&seen.requests, config) {
                *bucket = RequestBucket::new(**config, level);
            }
        }
        for (bucket, config) in self.tokens.iter_mut().zip(&self.limits.tokens) {
            if let level @ Some(_) = level(&seen.tokens, config) {
                *bucket = TokenBucket::new(**config, level, now);
            }
        }
        for spending in &mut self.cost {
            *spending = seen.cost.iter().copied().find(|seen| seen.per == spending.per).unwrap_or(*spending);
        }
    }

    /// Of several buckets that refuse, the error names the one with the longest wait.
    pub fn take(&mut self, amounts: Amounts, checked: Prechecked, now: Instant) -> Result<Levels, LimitExceeded> {
        if amounts.cost > Some(Money::ZERO) && !checked.cost {
            self.begin_new_periods();
            LimitExceeded::of_cost(&self.limits.cost, &self.cost, self.held).map_or(Ok(()), Err)?;
        }
        let tokens = amounts.tokens.filter(|_| !checked.tokens);
        if let Some(needed) = tokens {
            let waits = self.tokens.iter_mut().map(|bucket| bucket.wait_for(needed, now)).zip(&self.limits.tokens);
            if let Some((wait, bucket)) = waits.max_by_key(|(wait, _)| *wait).filter(|(wait, _)| !wait.is_zero()) {
                return Err(LimitExceeded::Tokens { bucket: **bucket, wait, needed });
            }
        }
        if amounts.request && !checked.requests {
            self.take_request()?;
        }
        if let Some(needed) = tokens {
            self.tokens.iter_mut().for_each(|bucket| bucket.take(needed));
        }
        self.held += amounts.cost.unwrap_or_default();
        Ok(Levels {
            requests: amounts
                .request
                .then(|| BucketLevel::lowest(self.requests.iter().map(RequestBucket::level)))
                .flatten(),
            tokens: amounts.tokens.and_then(|_| BucketLevel::lowest(self.tokens.iter_mut().map(|it| it.level(now)))),
        })
    }

    /// governor cannot be asked without taking, so the buckets that allowed a request are refunded if another refuses it.
    fn take_request(&mut self) -> Result<(), LimitExceeded> {
        let waits: SmallVec<[_; 4]> = self.requests.iter_mut().map(|bucket| bucket.take().err()).collect();
        let Some((&Some(wait), bucket)) = waits.iter().zip(&self.limits.requests).max_by_key(|(wait, _)| **wait) else {
            return Ok(());
        };
        self.requests.iter_mut().zip(&waits).filter(|(_, wait)| wait.is_none()).for_each(|(bucket, _)| bucket.refund());
        Err(LimitExceeded::Requests { bucket: **bucket, wait })
    }

    /// Cost is charged to the period in which the request ends.
    pub fn settle(&mut self, taken: Amounts, spent: Amounts, now: Instant) {
        if taken.request && !spent.request {
            self.requests.iter_mut().for_each(RequestBucket::refund);
        }
        if let Some(reserved) = taken.tokens {
            self.tokens.iter_mut().for_each(|bucket| bucket.adjust(reserved - spent.tokens.unwrap_or(0.0), now));
        }
        if let Some(held) = taken.cost {
            self.held -= held;
            self.begin_new_periods();
            self.cost.iter_mut().for_each(|spending| spending.spent += spent.cost.unwrap_or_default());
        }
    }

    pub fn balance(&mut self, now: Instant) -> AccountBalance {
        self.begin_new_periods();
        AccountBalance {
            requests: self.requests.iter().map(RequestBucket::level).collect(),
            tokens: self.tokens.iter_mut().map(|bucket| bucket.level(now)).collect(),
            cost: self.cost.clone(),
        }
    }

    fn begin_new_periods(&mut self) {
        let time = clock::now();
        for spending in self.cost.iter_mut().filter(|spending| spending.until <= time) {
            (spending.until, spending.spent) = (spending.per.period_at(time).end, Money::ZERO);
        }
    }
}
