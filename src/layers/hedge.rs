//! Hedged requests: races a second attempt against one whose first token is late, and cancels the loser.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use futures_util::future::{Either, select};
use tokio::time::{Instant, timeout_at};

use crate::{
    balance::retry_budget::RetryBudgets,
    call::{
        Attempts, Call, FailedAttempt, Handler,
        backend::BackendId,
        error::Error,
        reply::Reply,
        timeline::{Purpose, Timeline},
    },
    layers::Middleware,
    policy::HedgeAfter,
    protocol::route::Route,
};

const TIMER_RESOLUTION: Duration = Duration::from_millis(1);
/// While the first attempt is queued, it is checked no more often than this.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct Hedge {
    pub budgets: Arc<RetryBudgets>,
}

impl Middleware for Hedge {
    async fn call(&self, call: Call, next: &impl Handler) -> Result<Reply, Error> {
        match call.target.pool.retry.hedge_after.filter(|_| may_hedge(&call)) {
            Some(after) => Box::pin(self.hedge(call, after, next)).await,
            None => next.handle(call).await,
        }
    }
}

/// A generation that is not streamed shows no first token, and if it is late it may only be long.
fn may_hedge(call: &Call) -> bool {
    (call.scan.stream || call.route == Route::Embeddings)
        && call.purpose == Purpose::First
        && !call.caller.is_batch_line()
        && call.attempts.remaining() > 1
}

impl Hedge {
    async fn hedge(&self, call: Call, after: HedgeAfter, next: &impl Handler) -> Result<Reply, Error> {
        let pool = &call.target.pool_name;
        let delay = match after {
            HedgeAfter::Delay(delay) => Some(delay.max(TIMER_RESOLUTION)),
            HedgeAfter::Quantile(share) => {
                self.budgets.first_token_quantile(pool, share).map(|usual| usual + TIMER_RESOLUTION)
            }
        };
        let mut first = Box::pin(next.handle(call.clone()));
        let reply = match until_late(first.as_mut(), &call, delay).await {
            Either::Left(result) => result,
            Either::Right(backend) if self.budgets.withdraw(pool, false, Instant::now()) => {
                self.race(first, backend, &call, next).await
            }
            Either::Right(_) => first.await,
        }?;
        if let Some(sent) = call.attempts.last_sent() {
            self.budgets.record_first_token(pool, sent.at.elapsed());
        }
        Ok(reply)
    }

    /// The layers above see the race as one attempt, and count that one. The other is counted here.
    async fn race(
        &self,
        first: impl Future<Output = Result<Reply, Error>> + Unpin,
        slow: BackendId,
        call: &Call,
        next: &impl Handler,
    ) -> Result<Reply, Error> {
        let mut timeline = HedgeTimeline { request: &call.timeline, hedge: call.timeline.fork(), has_won: false };
        let attempts = Attempts::avoiding(1, vec![FailedAttempt { backend: slow, not_before: call.deadline.at }]);
        let hedge = Call {
            purpose: Purpose::Hedge,
            timeline: timeline.hedge.clone(),
            attempts: attempts.clone(),
            ..call.clone()
        };
        match select(first, pin!(next.handle(hedge))).await {
            Either::Left((Ok(reply), _)) => {
                if attempts.last_sent().is_some() {
                    call.attempts.record_cancelled();
                }
                Ok(reply)
            }
            Either::Left((Err(error), hedge)) => {
                let result = hedge.await;
                timeline.has_won = result.is_ok();
                call.attempts.record_failure(result.as_ref().err().unwrap_or(&error), Instant::now());
                result.map_err(|hedge_error| both_failed(error, &hedge_error))
            }
            Either::Right((Ok(reply), _)) => {
                call.attempts.record_cancelled();
                call.timeline.attempt(|attempt| attempt.cancelled = Some(Instant::now()));
                timeline.has_won = true;
                Ok(reply)
            }
            Either::Right((Err(hedge_error), first)) => {
                if hedge_error.served.is_none() {
                    self.budgets.refund(&call.target.pool_name, Instant::now());
                }
                call.attempts.record_failure(&hedge_error, Instant::now());
                drop(timeline);
                first.await.map_err(|error| both_failed(error, &hedge_error))
            }
        }
    }
}

/// The first attempt's result, or its backend once that has had it for `delay`. Time in the queue does not count,
/// since there is no spare capacity for a hedge then.
async fn until_late<F: Future>(
    mut first: Pin<&mut F>,
    call: &Call,
    delay: Option<Duration>,
) -> Either<F::Output, BackendId> {
    let Some(delay) = delay else { return Either::Left(first.await) };
    let mut due = Instant::now() + delay;
    loop {
        if let Ok(result) = timeout_at(due, first.as_mut()).await {
            return Either::Left(result);
        }
        due = match call.attempts.last_sent() {
            Some(sent) if sent.at + delay <= due => return Either::Right(sent.backend),
            Some(sent) => sent.at + delay,
            None => Instant::now() + delay.max(MIN_POLL_INTERVAL),
        };
    }
}

/// The first attempt's error. Only the hedge's error knows whether a backend is left that neither of them tried.
fn both_failed(mut error: Error, hedge_error: &Error) -> Error {
    if hedge_error.served.is_some() {
        error.has_alternative = hedge_error.has_alternative;
    }
    error
}

/// A hedge's own timeline, which joins the request's however the race ends.
struct HedgeTimeline<'a> {
    request: &'a Timeline,
    hedge: Timeline,
    has_won: bool,
}

impl Drop for HedgeTimeline<'_> {
    fn drop(&mut self) {
        self.request.join_hedge(&self.hedge, self.has_won, Instant::now());
    }
}
