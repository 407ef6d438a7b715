//! The limits on request rate and on concurrent requests, for a tenant and for all callers together.
//!
//! They refuse before the body is read, so a refusal costs next to nothing.

use std::sync::Arc;

use tokio::time::Instant;

use crate::{
    call::{
        Authenticated, Handler,
        error::{Code, Error},
        reply::Reply,
        tenant::{Account, BucketLevel, Tenant, ratelimit_headers},
    },
    layers::Middleware,
    store::{
        SharedStore,
        prepaid::{Prepaid, SharedBudgets},
    },
};

#[derive(Clone)]
pub struct RateLimit {
    /// The account of all callers together.
    pub overall: Arc<Account>,
    /// `None` unless budgets are shared with other gateways.
    pub store: Option<Arc<SharedStore>>,
}

impl Middleware<Authenticated> for RateLimit {
    async fn call(&self, request: Authenticated, next: &impl Handler<Authenticated>) -> Result<Reply, Error> {
        let tenant = &request.caller.tenant;
        let (mut permit, levels) = self.acquire(tenant).await.map_err(|refusal| {
            ratelimit_headers::with_levels(refusal, [&tenant.account, &self.overall], Instant::now())
        })?;
        let mut result = match next.handle(request).await {
            Ok(mut reply) => {
                reply.body_mut().on_end(move |_| drop(permit));
                Ok(reply)
            }
            // A request that the token budget refuses does not count against the request rate.
            Err(refusal) if refusal.code == Code::TokenLimited => {
                permit.accounts().into_iter().for_each(Account::refund_request);
                permit.paid.spend(-1.0);
                return Err(ratelimit_headers::with_levels(refusal, permit.accounts(), Instant::now()));
            }
            Err(error) => Err(error),
        };
        ratelimit_headers::REQUESTS.write(levels, ratelimit_headers::headers_of(&mut result));
        result
    }
}

impl RateLimit {
    async fn acquire(&self, tenant: &Arc<Tenant>) -> Result<(ConcurrencyPermit, [Option<BucketLevel>; 2]), Error> {
        let paid = match &self.store {
            Some(store) => {
                Box::pin(
                    SharedBudgets { store: store.clone(), tenant: tenant.clone(), overall: self.overall.clone() }
                        .begin_request(),
                )
                .await?
            }
            None => Prepaid::default(),
        };
        ConcurrencyPermit::begin(tenant, &self.overall, paid)
    }
}

/// A request that counts as under way until this is dropped.
struct ConcurrencyPermit {
    tenant: Arc<Tenant>,
    overall: Arc<Account>,
    paid: Prepaid,
}

impl ConcurrencyPermit {
    /// The tenant's budgets come first, so that a flood which they refuse never touches everyone's.
    fn begin(
        tenant: &Arc<Tenant>,
        overall: &Arc<Account>,
        mut paid: Prepaid,
    ) -> Result<(Self, [Option<BucketLevel>; 2]), Error> {
        let is_paid = paid.levels().map(|level| level.is_some());
        let own = tenant
            .account
            .begin_request(is_paid[0])
            .map_err(|exceeded| ratelimit_headers::refusal(exceeded, Some(tenant)))?;
        let shared = overall.begin_request(is_paid[1]).map_err(|exceeded| {
            tenant.account.refund_request();
            tenant.account.end_request();
            ratelimit_headers::refusal(exceeded, None)
        })?;
        paid.spend(1.0);
        Ok((Self { tenant: tenant.clone(), overall: overall.clone(), paid }, [own, shared]))
    }

    fn accounts(&self) -> [&Account; 2] {
        [&self.tenant.account, &self.overall]
    }
}

impl Drop for ConcurrencyPermit {
    fn drop(&mut self) {
        self.accounts().into_iter().for_each(Account::end_request);
    }
}
