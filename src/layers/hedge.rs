//! Races a second attempt against one whose first token is late. The loser is cancelled.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::{Either, select};
use tokio::time::{Instant, timeout_at};
use tower::{Service, ServiceExt};

use crate::{
    balance::retry_budget::RetryBudgets,
    call::{
        Answer, Attempts, Call, FailedAttempt,
        error::Error,
        reply::Reply,
        timeline::{Purpose, Timeline},
    },
    policy::HedgeAfter,
    protocol::route::Route,
};

/// The timer's resolution.
const TICK: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct Hedge<S> {
    inner: S,
    budgets: Arc<RetryBudgets>,
}

impl<S> Hedge<S> {
    pub fn new(inner: S, budgets: Arc<RetryBudgets>) -> Self {
        Self { inner, budgets }
    }
}

impl<S> Service<Call> for Hedge<S>
where
    S: Service<Call, Response = Reply, Error = Error, Future = Answer> + Clone + Send + 'static,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, call: Call) -> Answer {
        // A whole generation that is late may only be long.
        let shows_lateness = call.scan.stream || call.route == Route::Embeddings;
        let is_first = call.purpose == Purpose::First && call.attempts.remaining() > 1;
        let Some(lateness) = call.pool.retry.hedge_after.filter(|_| shows_lateness && is_first) else {
            return self.inner.call(call);
        };
        let (first, Self { inner, budgets }) = (self.inner.call(call.clone()), self.clone());
        Box::pin(async move {
            let delay = match lateness {
                HedgeAfter::Delay(delay) => Some(delay),
                HedgeAfter::Quantile(share) => {
                    budgets.first_token_within(&call.pool_name, share).map(|usual| usual + TICK)
                }
            };
            let answer = match delay {
                Some(delay) => race(first, inner, &call, delay.max(TICK), &budgets).await,
                None => first.await,
            };
            let sent = call.timeline.record().grants().next().map(|grant| grant.at);
            if let (Ok(_), Some(sent)) = (&answer, sent) {
                budgets.note_first_token(&call.pool_name, sent.elapsed());
            }
            answer
        })
    }
}

async fn race<S>(
    mut first: Answer,
    inner: S,
    call: &Call,
    delay: Duration,
    budgets: &RetryBudgets,
) -> Result<Reply, Error>
where
    S: Service<Call, Response = Reply, Error = Error, Future = Answer> + Send + 'static,
{
    // The delay runs from when it was sent. While it is queued, there is no spare capacity anyway.
    let mut due = Instant::now() + delay;
    let backend = loop {
        if let Ok(answer) = timeout_at(due, &mut first).await {
            return answer;
        }
        match call.attempts.last_sent() {
            Some(sent) if sent.at + delay <= due => break sent.backend,
            Some(sent) => due = sent.at + delay,
            None => due = Instant::now() + delay.max(Duration::from_millis(20)),
        }
    };
    if !budgets.withdraw(&call.pool_name, false, Instant::now()) {
        return first.await;
    }
    let mut side = Side { main: &call.timeline, own: call.timeline.fork(), has_won: false };
    let own = Attempts::avoiding(1, vec![FailedAttempt { backend, not_before: call.deadline.at }]);
    let second = Call { purpose: Purpose::Hedge, timeline: side.own.clone(), attempts: own.clone(), ..call.clone() };
    let second: Answer = Box::pin(inner.oneshot(second));
    // The layers above see the race as one attempt, and count that one. The other is counted here.
    match select(first, second).await {
        Either::Left((Ok(reply), _)) => {
            own.last_sent().inspect(|_| call.attempts.record_cancelled());
            Ok(reply)
        }
        Either::Left((Err(error), second)) => match second.await {
            Ok(reply) => {
                call.attempts.record_failure(&error, Instant::now());
                side.has_won = true;
                Ok(reply)
            }
            Err(hedge_error) => {
                call.attempts.record_failure(&hedge_error, Instant::now());
                Err(both_failed(error, &hedge_error))
            }
        },
        Either::Right((Ok(reply), _)) => {
            call.attempts.record_cancelled();
            call.timeline.attempt(|attempt| attempt.cancelled = Some(Instant::now()));
            side.has_won = true;
            Ok(reply)
        }
        Either::Right((Err(hedge_error), first)) => {
            if hedge_error.origin.is_none() {
                budgets.refund(&call.pool_name, Instant::now());
            }
            call.attempts.record_failure(&hedge_error, Instant::now());
            drop(side);
            first.await.map_err(|error| both_failed(error, &hedge_error))
        }
    }
}

/// The first attempt's error. Only the hedge's knows whether a backend is left that neither of them tried.
fn both_failed(mut error: Error, hedge_error: &Error) -> Error {
    if let Some((origin, hedge)) = error.origin.as_mut().zip(hedge_error.origin) {
        origin.has_alternative = hedge.has_alternative;
    }
    error
}

/// A hedge's own timeline, which joins the request's however the race ends.
struct Side<'a> {
    main: &'a Timeline,
    own: Timeline,
    has_won: bool,
}

impl Drop for Side<'_> {
    fn drop(&mut self) {
        let Some(mut hedge) = self.own.record().attempts.pop().filter(|hedge| hedge.grant.is_some()) else { return };
        if self.has_won {
            self.main.record().attempts.push(hedge);
        } else {
            hedge.cancelled = Some(Instant::now());
            self.main.record().lost_hedge = Some(Box::new(hedge));
        }
    }
}
