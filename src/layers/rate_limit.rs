//! The budgets of requests and of concurrency. They refuse before the body is read, which costs next to nothing.

use std::{
    future::ready,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::time::Instant;
use tower::{Service, ServiceExt};

use crate::{
    call::{
        Answer, Identified,
        error::{Code, Error},
        reply::Reply,
        tenant::{Account, BucketLevel, Tenant, ratelimit_headers},
    },
    store::{
        SharedStore,
        prepaid::{Prepaid, SharedBudgets},
    },
};

#[derive(Clone)]
pub struct RateLimit<S> {
    inner: S,
    overall: Arc<Account>,
    store: Option<Arc<SharedStore>>,
}

impl<S> RateLimit<S> {
    pub fn new(inner: S, overall: Arc<Account>, store: Option<Arc<SharedStore>>) -> Self {
        Self { inner, overall, store }
    }
}

impl<S> Service<Identified> for RateLimit<S>
where
    S: Service<Identified, Response = Reply, Error = Error, Future = Answer> + Clone + Send + 'static,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Identified) -> Answer {
        let Some(store) = self.store.clone() else { return self.admit(request, Prepaid::default()) };
        let (tenant, mut this) = (request.caller.tenant.clone(), self.clone());
        Box::pin(async move {
            let paid =
                SharedBudgets { store, tenant: tenant.clone(), overall: this.overall.clone() }.begin_request().await;
            let paid = paid.map_err(|refusal| {
                ratelimit_headers::with_levels(refusal, [&tenant.account, &this.overall], Instant::now())
            })?;
            this.ready().await?.admit(request, paid).await
        })
    }
}

impl<S: Service<Identified, Future = Answer>> RateLimit<S> {
    fn admit(&mut self, request: Identified, paid: Prepaid) -> Answer {
        let (tenant, now) = (&request.caller.tenant, Instant::now());
        let (mut visit, levels) = match ConcurrencyPermit::begin(tenant, &self.overall, paid) {
            Ok(entered) => entered,
            Err(refusal) => {
                return Box::pin(ready(Err(ratelimit_headers::with_levels(
                    refusal,
                    [&tenant.account, &self.overall],
                    now,
                ))));
            }
        };
        let answer = self.inner.call(request);
        Box::pin(async move {
            let mut answer = match answer.await {
                Ok(mut reply) => {
                    reply.body_mut().on_end(move |_| drop(visit));
                    Ok(reply)
                }
                Err(refusal) if refusal.code == Code::TokenLimited => {
                    visit.accounts().into_iter().for_each(Account::refund_request);
                    visit.paid.spend(-1.0);
                    return Err(ratelimit_headers::with_levels(refusal, visit.accounts(), Instant::now()));
                }
                Err(error) => Err(error),
            };
            ratelimit_headers::REQUESTS.write(levels, ratelimit_headers::headers_of(&mut answer));
            answer
        })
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
