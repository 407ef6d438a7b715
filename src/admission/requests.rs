//! The budgets of requests and of concurrency. They refuse before the body is read, which costs next to nothing.

use std::{
    future::ready,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::time::Instant;
use tower::Service;

use super::standing;
use crate::{
    call::{Answer, Identified},
    error::{Code, Error},
    reply::Reply,
    tenant::{Account, Level, Tenant},
};

#[derive(Clone)]
pub struct LimitRequests<S> {
    inner: S,
    overall: Arc<Account>,
}

impl<S> LimitRequests<S> {
    pub fn new(inner: S, overall: Arc<Account>) -> Self {
        Self { inner, overall }
    }
}

impl<S> Service<Identified> for LimitRequests<S>
where
    S: Service<Identified, Response = Reply, Error = Error, Future = Answer>,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Identified) -> Answer {
        let (tenant, now) = (&request.caller.tenant, Instant::now());
        let (visit, levels) = match Visit::begin(tenant, &self.overall, now) {
            Ok(entered) => entered,
            Err(refusal) => {
                return Box::pin(ready(Err(standing::metered(refusal, [&tenant.account, &self.overall], now))));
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
                    return Err(standing::metered(refusal, visit.accounts(), Instant::now()));
                }
                Err(error) => Err(error),
            };
            standing::REQUESTS.show(levels, standing::headers_of(&mut answer));
            answer
        })
    }
}

/// A request that counts as under way until this is dropped.
struct Visit {
    tenant: Arc<Tenant>,
    overall: Arc<Account>,
}

impl Visit {
    /// The tenant's budgets come first, so that a flood which they refuse never touches everyone's.
    fn begin(tenant: &Arc<Tenant>, overall: &Arc<Account>, now: Instant) -> Result<(Self, [Option<Level>; 2]), Error> {
        let own = tenant.account.enter(now).map_err(|shortfall| standing::refusal(shortfall, Some(tenant)))?;
        let shared = overall.enter(now).map_err(|shortfall| {
            tenant.account.give_request_back();
            tenant.account.leave();
            standing::refusal(shortfall, None)
        })?;
        Ok((Self { tenant: tenant.clone(), overall: overall.clone() }, [own.requests, shared.requests]))
    }

    fn accounts(&self) -> [&Account; 2] {
        [&self.tenant.account, &self.overall]
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.accounts().into_iter().for_each(Account::leave);
    }
}
