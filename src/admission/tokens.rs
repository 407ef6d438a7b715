//! The budgets of tokens: reserved on admission, and settled against real usage however the reply ends.

use std::{
    future::ready,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::time::Instant;
use tower::Service;

use super::standing;
use crate::{
    call::{Answer, Call},
    error::{Code, Error, Fault},
    reply::{End, Outcome, Reply},
    tenant::{Account, Estimate, Lesson, Level, Tenant},
    timeline::{Purpose, Timeline},
};

#[derive(Clone)]
pub struct ReserveTokens<S> {
    inner: S,
    overall: Arc<Account>,
}

impl<S> ReserveTokens<S> {
    pub fn new(inner: S, overall: Arc<Account>) -> Self {
        Self { inner, overall }
    }
}

impl<S> Service<Call> for ReserveTokens<S>
where
    S: Service<Call, Response = Reply, Error = Error, Future = Answer>,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut call: Call) -> Answer {
        let estimate = call.caller.tenant.habits.lock().estimate(call.route, &call.scan);
        call.estimate = estimate;
        if call.purpose == Purpose::Audit {
            return self.inner.call(call);
        }
        let reservation = match Reservation::make(&call, &self.overall, Instant::now()) {
            Ok(reservation) => reservation,
            Err(refusal) => return Box::pin(ready(Err(refusal))),
        };
        let (lesson, levels) = (Lesson::of(call.route, &call.scan), reservation.levels);
        let answer = self.inner.call(call);
        Box::pin(async move {
            let mut answer = answer.await;
            match &mut answer {
                Ok(reply) => reply.body_mut().on_end(move |outcome| reservation.settle(outcome, lesson)),
                // Running out of its own time is a caller's way of leaving.
                Err(error) if error.code == Code::BackendTimeout && error.fault == Fault::Caller => {}
                Err(_) => reservation.refund(),
            }
            standing::TOKENS.show(levels, standing::headers_of(&mut answer));
            answer
        })
    }
}

/// Tokens that are set aside until this is dropped.
struct Reservation {
    tenant: Arc<Tenant>,
    overall: Arc<Account>,
    /// Of the tenant's budget and of everyone's, where tokens were taken.
    levels: [Option<Level>; 2],
    estimate: Estimate,
    timeline: Timeline,
    /// `None` if the caller left before there was a reply.
    spent: Option<f64>,
}

impl Reservation {
    fn make(call: &Call, overall: &Arc<Account>, now: Instant) -> Result<Self, Error> {
        let (tenant, estimate) = (&call.caller.tenant, call.estimate);
        let own = tenant
            .account
            .reserve(estimate.reserved(), now)
            .map_err(|shortfall| standing::refusal(shortfall, Some(tenant)))?;
        let mut reservation = Self {
            tenant: tenant.clone(),
            overall: overall.clone(),
            levels: [own, None],
            estimate,
            timeline: call.timeline.clone(),
            spent: None,
        };
        // A refusal here drops the reservation, which refunds the tenant.
        reservation.levels[1] =
            overall.reserve(estimate.reserved(), now).map_err(|shortfall| standing::refusal(shortfall, None))?;
        Ok(reservation)
    }

    fn refund(mut self) {
        self.spent = Some(0.0);
    }

    fn settle(mut self, outcome: &Outcome, lesson: Lesson) {
        self.spent = Some(self.estimate.spent(&outcome.progress).total());
        if matches!(outcome.end, End::Complete) {
            self.tenant.habits.lock().learn(lesson, &outcome.progress);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let reached_an_engine = || self.timeline.record().grants().next().is_some();
        for (account, _) in
            [&self.tenant.account, &self.overall].into_iter().zip(self.levels).filter(|(_, level)| level.is_some())
        {
            let spent = self.spent.unwrap_or_else(|| if reached_an_engine() { self.estimate.input } else { 0.0 });
            account.settle(self.estimate.reserved(), spent, Instant::now());
        }
    }
}
