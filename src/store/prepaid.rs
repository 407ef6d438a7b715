//! Pays for a request from the budgets in the store, before this process's own are asked.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    call::{
        error::Error,
        tenant::{Account, Level, Owner, Shortfall, Tenant, ratelimit_headers},
    },
    store,
    store::{ConcurrencyLease, SharedBucket, SharedStore},
};

/// What has been taken from the tenant's budget and from everyone's. Dropping it gives that back.
#[derive(Default)]
pub struct Prepaid {
    buckets: [Option<(SharedBucket, Level)>; 2],
    amount: f64,
    leases: Vec<ConcurrencyLease>,
}

impl Prepaid {
    /// `None` for a budget that the store was not asked about, or did not answer for.
    pub fn levels(&self) -> [Option<Level>; 2] {
        self.buckets.each_ref().map(|taken| taken.as_ref().map(|(_, level)| *level))
    }

    /// Only the rest is given back.
    pub fn spend(&mut self, amount: f64) {
        self.amount -= amount;
    }
}

impl Drop for Prepaid {
    fn drop(&mut self) {
        self.buckets.iter_mut().filter_map(Option::take).for_each(|(bucket, _)| bucket.refund(self.amount));
    }
}

/// The budgets that a request answers to.
pub struct Payer {
    pub store: Arc<SharedStore>,
    pub tenant: Arc<Tenant>,
    pub overall: Arc<Account>,
}

impl Payer {
    /// Takes a request, and a place among those under way.
    pub async fn enter(self) -> Result<Prepaid, Error> {
        store::detached(async move {
            let mut paid = Prepaid { amount: 1.0, buckets: [None, None], leases: Vec::new() };
            for (at, (name, account, tenant)) in self.accounts().into_iter().enumerate() {
                let limits = account.limits();
                if let Some(limit) = limits.concurrent.map(|count| count.0)
                    && let Some(lease) = self.store.or_local(self.store.acquire_lease(&name, limit).await)?
                {
                    paid.leases.push(
                        lease.ok_or_else(|| ratelimit_headers::refusal(Shortfall::Concurrent { limit }, tenant))?,
                    );
                }
                let Some(bucket) = limits.requests.map(|bucket| self.store.bucket("requests", &name, *bucket)) else {
                    continue;
                };
                let taken = self.take(bucket, 1.0, |level| account.mirror_requests(level, Instant::now())).await?;
                paid.buckets[at] =
                    taken.map_err(|wait| ratelimit_headers::refusal(Shortfall::Requests { wait }, tenant))?;
            }
            Ok(paid)
        })
        .await
    }

    pub async fn reserve(self, needed: f64) -> Result<Prepaid, Error> {
        store::detached(async move {
            let mut paid = Prepaid { amount: needed, buckets: [None, None], leases: Vec::new() };
            for (at, (name, account, tenant)) in self.accounts().into_iter().enumerate() {
                let Some(bucket) = account.limits().tokens.map(|bucket| self.store.bucket("tokens", &name, *bucket))
                else {
                    continue;
                };
                let taken = self.take(bucket, needed, |level| account.mirror_tokens(level, Instant::now())).await?;
                paid.buckets[at] =
                    taken.map_err(|wait| ratelimit_headers::refusal(Shortfall::Tokens { wait, needed }, tenant))?;
            }
            Ok(paid)
        })
        .await
    }

    /// The inner error is the wait until there will be enough.
    async fn take(
        &self,
        bucket: SharedBucket,
        cost: f64,
        mirror: impl FnOnce(Level),
    ) -> Result<Result<Option<(SharedBucket, Level)>, Duration>, Error> {
        let Some((level, wait)) = self.store.or_local(bucket.take(cost).await)? else { return Ok(Ok(None)) };
        mirror(level);
        Ok(wait.map_or(Ok(Some((bucket, level))), Err))
    }

    /// Each with its name in the store. The tenant's comes first, so that a flood which it refuses never touches everyone's.
    fn accounts(&self) -> [(String, &Account, Option<&Tenant>); 2] {
        let own = self.tenant.name.as_ref().map(|name| hex::encode(&Owner::tenant(&name.own).0[..16]));
        [(own.unwrap_or_default(), &self.tenant.account, Some(&self.tenant)), ("all".to_owned(), &self.overall, None)]
    }
}
