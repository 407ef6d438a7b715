//! What a request takes from one account, wherever that account's budgets are kept.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    SharedStore, detached,
    prepaid::{Prepaid, SharedAccount},
};
use crate::{
    call::{
        error::Error,
        tenant::{Account, Amounts, BucketLevel, Levels, LimitExceeded, Prechecked, ratelimit_headers},
    },
    policy::{BucketConfig, text_value::Shorthand, units::Rate},
};

/// The share of each rate, and of `concurrent`, that batches leave alone.
const HEADROOM: f64 = 0.25;
/// A bucket of tokens for a longer period is a quota, all of which a batch may use.
const MAX_RATE_PERIOD: Duration = Duration::from_mins(10);
/// A bucket with this share of its capacity counts as full.
const FULL_SHARE: f64 = 0.95;

/// Amounts that are set aside from an account. Dropping it refunds whatever was not `spent`.
pub struct Debit {
    pub account: Arc<Account>,
    pub levels: Levels,
    pub taken: Amounts,
    pub spent: Amounts,
    shared: Option<Box<Prepaid>>,
}

impl Debit {
    /// `store` is `None` unless budgets are shared with other gateways.
    pub async fn take(
        account: &Arc<Account>,
        amounts: Amounts,
        store: Option<&Arc<SharedStore>>,
    ) -> Result<Self, Error> {
        let limits = store
            .and_then(|_| account.limits())
            .filter(|limits| amounts != Amounts::REQUEST || !limits.requests.is_empty() || limits.concurrent.is_some());
        let shared = match store.zip(limits) {
            Some((store, limits)) => {
                let account = SharedAccount { store: store.clone(), local: account.clone(), limits };
                Some(Box::pin(detached(account.take(amounts))).await?)
            }
            None => None,
        };
        let checked = shared.as_ref().map_or_else(Prechecked::default, |paid| paid.checked);
        let levels = account
            .take(amounts, checked, Instant::now())
            .map_err(|exceeded| ratelimit_headers::refusal(exceeded, &account.limits().unwrap_or_default()))?;
        Ok(Self { account: account.clone(), levels, taken: amounts, spent: Amounts::default(), shared })
    }

    /// Refuses a line of a batch that has left too little of a rate, or of `concurrent`, for the callers that are waiting.
    /// A line that found a bucket full is let through however large it is.
    pub fn leave_headroom(&self) -> Result<(), Error> {
        let Some(limits) = self.account.limits() else { return Ok(()) };
        let shortage = |level: Option<BucketLevel>, taken: f64, buckets: &[Shorthand<Rate, BucketConfig>]| {
            let level = level?;
            let bucket = **buckets.iter().find(|bucket| bucket.rate.period == level.period)?;
            let lacking =
                (HEADROOM * level.capacity).floor().min(FULL_SHARE * level.capacity - taken) - level.remaining;
            (lacking > 0.0).then(|| (bucket, Duration::from_secs_f64(lacking / bucket.rate.per_second())))
        };
        let needed = self.taken.tokens.unwrap_or(0.0);
        let crowded = |limit: &u32| {
            self.taken.request && f64::from(self.account.in_flight()) > ((1.0 - HEADROOM) * f64::from(*limit)).max(1.0)
        };
        let exceeded = limits
            .concurrent
            .map(|limit| limit.0)
            .filter(crowded)
            .map(|limit| LimitExceeded::Concurrent { limit })
            .or_else(|| {
                shortage(self.levels.requests, 1.0, &limits.requests)
                    .map(|(bucket, wait)| LimitExceeded::Requests { bucket, wait })
            })
            .or_else(|| {
                shortage(self.levels.tokens.filter(|level| level.period <= MAX_RATE_PERIOD), needed, &limits.tokens)
                    .map(|(bucket, wait)| LimitExceeded::Tokens { bucket, wait, needed })
            });
        exceeded.map_or(Ok(()), |exceeded| Err(ratelimit_headers::refusal(exceeded, &limits)))
    }

    /// Spends the request and frees its place under `concurrent`, while the tokens and the cost stay set aside.
    pub fn end_request(&mut self) {
        if std::mem::take(&mut self.taken.request) {
            self.account.settle(Amounts::REQUEST, Amounts::REQUEST);
            self.shared.iter_mut().for_each(|paid| paid.end_request());
        }
    }
}

impl Drop for Debit {
    fn drop(&mut self) {
        self.account.settle(self.taken, self.spent);
        if let Some(paid) = &mut self.shared {
            paid.spent = self.spent;
        }
    }
}
