//! Charges a request to the budgets in the shared store, before the local accounts are checked. A budget for which the
//! store does not answer is left to the local account.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    call::{
        error::Error,
        tenant::{Account, BucketLevel, LimitExceeded, Owner, Tenant, ratelimit_headers},
    },
    store,
    store::{ConcurrencyLease, SharedBucket, SharedStore},
};

/// What a request has taken from the tenant's and the overall budgets in the store. Dropping it refunds what was not
/// spent, and releases its concurrency leases.
#[derive(Default)]
pub struct Prepaid {
    buckets: [Option<(SharedBucket, BucketLevel)>; 2],
    amount: f64,
    leases: Vec<ConcurrencyLease>,
}

impl Prepaid {
    /// The levels of the tenant's and the overall bucket. `None` for one that the store was not asked about, or did
    /// not answer for.
    pub fn levels(&self) -> [Option<BucketLevel>; 2] {
        self.buckets.each_ref().map(|taken| taken.as_ref().map(|(_, level)| *level))
    }

    /// Marks `amount` as spent, so that it is not refunded.
    pub fn spend(&mut self, amount: f64) {
        self.amount -= amount;
    }
}

impl Drop for Prepaid {
    fn drop(&mut self) {
        self.buckets.iter_mut().filter_map(Option::take).for_each(|(bucket, _)| bucket.refund(self.amount));
    }
}

/// The budgets in the store that apply to one request: its tenant's and the overall ones.
pub struct SharedBudgets {
    pub store: Arc<SharedStore>,
    pub tenant: Arc<Tenant>,
    pub overall: Arc<Account>,
}

impl SharedBudgets {
    /// Takes a concurrency lease and one request from each account that has such a limit.
    pub async fn begin_request(self) -> Result<Prepaid, Error> {
        store::detached(async move {
            let mut paid = Prepaid { amount: 1.0, buckets: [None, None], leases: Vec::new() };
            for (index, (name, account, tenant)) in self.accounts().into_iter().enumerate() {
                let limits = account.limits();
                if let Some(limit) = limits.concurrent.map(|count| count.0)
                    && let Some(lease) = self.store.or_local(self.store.acquire_lease(&name, limit).await)?
                {
                    paid.leases.push(
                        lease.ok_or_else(|| ratelimit_headers::refusal(LimitExceeded::Concurrent { limit }, tenant))?,
                    );
                }
                let Some(bucket) = limits.requests.map(|bucket| self.store.bucket("requests", &name, *bucket)) else {
                    continue;
                };
                let taken = self.take(bucket, 1.0, |level| account.mirror_requests(level)).await?;
                paid.buckets[index] =
                    taken.map_err(|wait| ratelimit_headers::refusal(LimitExceeded::Requests { wait }, tenant))?;
            }
            Ok(paid)
        })
        .await
    }

    /// Takes `needed` tokens from each account that has a token limit.
    pub async fn reserve_tokens(self, needed: f64) -> Result<Prepaid, Error> {
        store::detached(async move {
            let mut paid = Prepaid { amount: needed, buckets: [None, None], leases: Vec::new() };
            for (index, (name, account, tenant)) in self.accounts().into_iter().enumerate() {
                let Some(bucket) = account.limits().tokens.map(|bucket| self.store.bucket("tokens", &name, *bucket))
                else {
                    continue;
                };
                let taken = self.take(bucket, needed, |level| account.mirror_tokens(level, Instant::now())).await?;
                paid.buckets[index] =
                    taken.map_err(|wait| ratelimit_headers::refusal(LimitExceeded::Tokens { wait, needed }, tenant))?;
            }
            Ok(paid)
        })
        .await
    }

    /// Takes `cost` from a bucket and passes its new level to `mirror`. The inner error is the wait until there will be
    /// enough, and `None` means that the store did not answer.
    async fn take(
        &self,
        bucket: SharedBucket,
        cost: f64,
        mirror: impl FnOnce(BucketLevel),
    ) -> Result<Result<Option<(SharedBucket, BucketLevel)>, Duration>, Error> {
        let Some((level, wait)) = self.store.or_local(bucket.take(cost).await)? else { return Ok(Ok(None)) };
        mirror(level);
        Ok(wait.map_or(Ok(Some((bucket, level))), Err))
    }

    /// The two accounts, each with its name in the store. The tenant's comes first, so that a flood which its limits
    /// refuse never drains the overall budget.
    fn accounts(&self) -> [(String, &Account, Option<&Tenant>); 2] {
        let tenant_key = self.tenant.name.as_ref().map(|name| hex::encode(&Owner::tenant(&name.actual).0[..16]));
        [
            (tenant_key.unwrap_or_default(), &self.tenant.account, Some(&self.tenant)),
            ("all".to_owned(), &self.overall, None),
        ]
    }
}
