//! Charges a request to an account's budgets in the shared store, before the local account is checked. A kind of budget for
//! which the store does not answer is left to the local account.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{ConcurrencyLease, SharedBucket, SharedStore, cost::CostHold};
use crate::{
    call::{
        error::Error,
        tenant::{
            Account, AccountBalance, Amounts, BucketLevel, LimitExceeded, Prechecked, ratelimit_headers::refusal,
        },
    },
    policy::{BucketConfig, LimitsConfig, Money},
};

/// What a request has taken from one account in the store. Dropping it refunds what was not `spent`, and releases its leases.
#[derive(Default)]
pub(super) struct Prepaid {
    pub checked: Prechecked,
    pub spent: Amounts,
    lease: Option<ConcurrencyLease>,
    requests: Option<Withdrawal>,
    tokens: Option<Withdrawal>,
    cost: Option<CostHold>,
}

/// The same amount, taken from each of some buckets. Dropping it puts `amount` back.
struct Withdrawal {
    buckets: Vec<SharedBucket>,
    amount: f64,
}

impl Drop for Withdrawal {
    fn drop(&mut self) {
        self.buckets.drain(..).for_each(|bucket| bucket.refund(self.amount));
    }
}

impl Prepaid {
    pub fn end_request(&mut self) {
        self.lease = None;
        self.requests.take().into_iter().for_each(|mut taken| taken.amount = 0.0);
    }
}

impl Drop for Prepaid {
    fn drop(&mut self) {
        self.requests.iter_mut().for_each(|taken| taken.amount -= f64::from(self.spent.request));
        self.tokens.iter_mut().for_each(|taken| taken.amount -= self.spent.tokens.unwrap_or(0.0));
        if let Some(hold) = self.cost.take() {
            hold.settle(self.spent.cost.unwrap_or_default());
        }
    }
}

/// One account's budgets in the store.
pub(super) struct SharedAccount {
    pub store: Arc<SharedStore>,
    pub local: Arc<Account>,
    pub limits: Arc<LimitsConfig>,
}

impl SharedAccount {
    /// It must run to its end, or what it has taken may not be refunded.
    pub async fn take(self, amounts: Amounts) -> Result<Box<Prepaid>, Error> {
        let (mut paid, mut seen) = (Box::<Prepaid>::default(), AccountBalance::default());
        let result = self.take_each(amounts, &mut paid, &mut seen).await;
        self.local.mirror(&seen, Instant::now());
        result.map(|()| paid)
    }

    async fn take_each(&self, amounts: Amounts, paid: &mut Prepaid, seen: &mut AccountBalance) -> Result<(), Error> {
        let Self { store, local, limits } = self;
        if let Some(amount) = amounts.cost {
            let mut hold = CostHold::new(store, &local.name, limits, amount);
            if amount > Money::ZERO
                && let Some((spending, exceeded)) = store.or_local(hold.acquire().await)?
            {
                (seen.cost, paid.checked.cost) = (spending, true);
                exceeded.map_or(Ok(()), |exceeded| Err(refusal(exceeded, limits)))?;
            }
            paid.cost = Some(hold);
        }
        if amounts.request {
            if let Some(limit) = limits.concurrent.map(|count| count.0)
                && let Some(lease) = store.or_local(store.acquire_lease(&local.name, limit).await)?
            {
                paid.lease = Some(lease.ok_or_else(|| refusal(LimitExceeded::Concurrent { limit }, limits))?);
            }
            let buckets = store.buckets("requests", &local.name, &limits.requests);
            let exceeded = |bucket, wait| LimitExceeded::Requests { bucket, wait };
            paid.requests = self.withdraw(buckets, 1.0, &mut seen.requests, exceeded).await?;
        }
        if let Some(needed) = amounts.tokens {
            let buckets = store.buckets("tokens", &local.name, &limits.tokens);
            let exceeded = |bucket, wait| LimitExceeded::Tokens { bucket, wait, needed };
            paid.tokens = self.withdraw(buckets, needed, &mut seen.tokens, exceeded).await?;
        }
        (paid.checked.requests, paid.checked.tokens) = (paid.requests.is_some(), paid.tokens.is_some());
        Ok(())
    }

    /// Takes `amount` from all of `buckets` or from none, and adds their levels to `seen`. `None` if the store did not answer.
    async fn withdraw(
        &self,
        buckets: Vec<SharedBucket>,
        amount: f64,
        seen: &mut Vec<BucketLevel>,
        exceeded: impl Fn(BucketConfig, Duration) -> LimitExceeded,
    ) -> Result<Option<Withdrawal>, Error> {
        let answers = futures_util::future::join_all(buckets.iter().map(|bucket| bucket.take(amount))).await;
        let (mut taken, mut refusals, mut result) = (Withdrawal { buckets: Vec::new(), amount }, Vec::new(), Ok(()));
        let mut levels = Vec::new();
        for (bucket, answer) in buckets.into_iter().zip(answers) {
            match answer {
                Ok((level, None)) => {
                    levels.push(level);
                    taken.buckets.push(bucket);
                }
                Ok((level, Some(wait))) => {
                    seen.push(level);
                    refusals.push((bucket.bucket, wait));
                }
                Err(unavailable) => result = Err(unavailable),
            }
        }
        if let Some((bucket, wait)) = refusals.into_iter().max_by_key(|(_, wait)| *wait) {
            return Err(refusal(exceeded(bucket, wait), &self.limits));
        }
        Ok(self.store.or_local(result)?.map(|()| {
            seen.extend(levels);
            taken
        }))
    }
}
