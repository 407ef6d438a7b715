//! The budgets of tokens: reserved on admission, and settled against real usage however the reply ends.

use std::{
    future::ready,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::time::Instant;
use tower::{Service, ServiceExt};

use crate::{
    call::{
        Answer, Call,
        error::{Code, Error, Fault},
        reply::{End, Outcome, Reply},
        tenant::{Account, BucketLevel, RequestShape, Tenant, TokenEstimate, ratelimit_headers},
        timeline::{Purpose, Timeline},
    },
    store::{
        SharedStore,
        prepaid::{Prepaid, SharedBudgets},
    },
};

#[derive(Clone)]
pub struct ReserveTokens<S> {
    inner: S,
    overall: Arc<Account>,
    store: Option<Arc<SharedStore>>,
}

impl<S> ReserveTokens<S> {
    pub fn new(inner: S, overall: Arc<Account>, store: Option<Arc<SharedStore>>) -> Self {
        Self { inner, overall, store }
    }
}

impl<S> Service<Call> for ReserveTokens<S>
where
    S: Service<Call, Response = Reply, Error = Error, Future = Answer> + Clone + Send + 'static,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut call: Call) -> Answer {
        let estimate = call.caller.tenant.estimator.lock().estimate(call.route, &call.scan);
        call.estimate = estimate;
        if call.purpose == Purpose::Audit {
            return self.inner.call(call);
        }
        let Some(store) = self.store.clone() else { return self.admit(call, Prepaid::default()) };
        let (shared, mut this) =
            (SharedBudgets { store, tenant: call.caller.tenant.clone(), overall: self.overall.clone() }, self.clone());
        Box::pin(async move {
            let paid = shared.reserve_tokens(estimate.reserved()).await?;
            this.ready().await?.admit(call, paid).await
        })
    }
}

impl<S: Service<Call, Future = Answer>> ReserveTokens<S> {
    fn admit(&mut self, call: Call, paid: Prepaid) -> Answer {
        let reservation = match Reservation::make(&call, &self.overall, paid, Instant::now()) {
            Ok(reservation) => reservation,
            Err(refusal) => return Box::pin(ready(Err(refusal))),
        };
        let (shape, levels) = (RequestShape::of(call.route, &call.scan), reservation.levels);
        let answer = self.inner.call(call);
        Box::pin(async move {
            let mut answer = answer.await;
            match &mut answer {
                Ok(reply) => reply.body_mut().on_end(move |outcome| reservation.settle(outcome, shape)),
                // Running out of its own time is a caller's way of leaving.
                Err(error) if error.code == Code::BackendTimeout && error.fault == Fault::Caller => {}
                Err(_) => reservation.refund(),
            }
            ratelimit_headers::TOKENS.write(levels, ratelimit_headers::headers_of(&mut answer));
            answer
        })
    }
}

/// Tokens that are set aside until this is dropped.
struct Reservation {
    tenant: Arc<Tenant>,
    overall: Arc<Account>,
    /// Of the tenant's budget and of everyone's, where tokens were taken.
    levels: [Option<BucketLevel>; 2],
    paid: Prepaid,
    estimate: TokenEstimate,
    timeline: Timeline,
    /// `None` if the caller left before there was a reply.
    spent: Option<f64>,
}

impl Reservation {
    fn make(call: &Call, overall: &Arc<Account>, paid: Prepaid, now: Instant) -> Result<Self, Error> {
        let (tenant, estimate, timeline) = (&call.caller.tenant, call.estimate, call.timeline.clone());
        let mut reservation = Self {
            tenant: tenant.clone(),
            overall: overall.clone(),
            levels: paid.levels(),
            paid,
            estimate,
            timeline,
            spent: None,
        };
        // A refusal drops the reservation, which refunds what was taken before it.
        for (level, (account, whose)) in
            reservation.levels.iter_mut().zip([(&tenant.account, Some(&**tenant)), (overall, None)])
        {
            if level.is_none() {
                *level = account
                    .reserve_tokens(estimate.reserved(), now)
                    .map_err(|exceeded| ratelimit_headers::refusal(exceeded, whose))?;
            }
        }
        Ok(reservation)
    }

    fn refund(mut self) {
        self.spent = Some(0.0);
    }

    fn settle(mut self, outcome: &Outcome, shape: RequestShape) {
        self.spent = Some(self.estimate.spent(&outcome.progress).total());
        if matches!(outcome.end, End::Complete) {
            self.tenant.estimator.lock().learn(shape, &outcome.progress);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let reached_an_engine = || self.timeline.record().grants().next().is_some();
        let spent = self.spent.unwrap_or_else(|| if reached_an_engine() { self.estimate.input } else { 0.0 });
        for (account, _) in
            [&self.tenant.account, &self.overall].into_iter().zip(self.levels).filter(|(_, level)| level.is_some())
        {
            account.settle_tokens(self.estimate.reserved(), spent, Instant::now());
        }
        self.paid.spend(spent);
    }
}
