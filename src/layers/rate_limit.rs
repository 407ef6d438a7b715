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
        tenant::{Account, Level, Tenant, ratelimit_headers},
    },
    store::{
        SharedStore,
        prepaid::{Payer, Prepaid},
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
            let paid = Payer { store, tenant: tenant.clone(), overall: this.overall.clone() }.enter().await;
            let paid = paid.map_err(|refusal| {
                ratelimit_headers::metered(refusal, [&tenant.account, &this.overall], Instant::now())
            })?;
            this.ready().await?.admit(request, paid).await
        })
    }
}

impl<S: Service<Identified, Future = Answer>> RateLimit<S> {
    fn admit(&mut self, request: Identified, paid: Prepaid) -> Answer {
        let (tenant, now) = (&request.caller.tenant, Instant::now());
        let (mut visit, levels) = match ConcurrencyPermit::begin(tenant, &self.overall, paid, now) {
            Ok(entered) => entered,
            Err(refusal) => {
                return Box::pin(ready(Err(ratelimit_headers::metered(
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
                    visit.accounts().into_iter().for_each(Account::give_request_back);
                    visit.paid.spend(-1.0);
                    return Err(ratelimit_headers::metered(refusal, visit.accounts(), Instant::now()));
                }
                Err(error) => Err(error),
            };
            ratelimit_headers::REQUESTS.show(levels, ratelimit_headers::headers_of(&mut answer));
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
        now: Instant,
    ) -> Result<(Self, [Option<Level>; 2]), Error> {
        let is_paid = paid.levels().map(|level| level.is_some());
        let own = tenant
            .account
            .enter(is_paid[0], now)
            .map_err(|shortfall| ratelimit_headers::refusal(shortfall, Some(tenant)))?;
        let shared = overall.enter(is_paid[1], now).map_err(|shortfall| {
            tenant.account.give_request_back();
            tenant.account.leave();
            ratelimit_headers::refusal(shortfall, None)
        })?;
        paid.spend(1.0);
        Ok((Self { tenant: tenant.clone(), overall: overall.clone(), paid }, [own.requests, shared.requests]))
    }

    fn accounts(&self) -> [&Account; 2] {
        [&self.tenant.account, &self.overall]
    }
}

impl Drop for ConcurrencyPermit {
    fn drop(&mut self) {
        self.accounts().into_iter().for_each(Account::leave);
    }
}
