//! Trying again, for as long as the caller has been sent nothing.

mod budget;
mod plan;

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use tokio::time::{Instant, sleep};
use tower::{Service, ServiceExt};

pub use self::budget::Budgets;
use self::plan::Next;
use crate::{
    call::{Answer, Call},
    error::{Error, Fault},
    reply::Reply,
};

/// Repeats a failed attempt, on another backend where there is one, within one deadline.
#[derive(Clone)]
pub struct Retry<S> {
    inner: S,
    budgets: Arc<Budgets>,
}

impl<S> Retry<S> {
    pub fn new(inner: S, budgets: Arc<Budgets>) -> Self {
        Self { inner, budgets }
    }
}

impl<S> Service<Call> for Retry<S>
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
        let first = self.inner.call(call.clone());
        let Self { mut inner, budgets } = self.clone();
        Box::pin(async move {
            budgets.deposit(&call.pool_name, call.pool.retry.budget, Instant::now());
            let mut answer = first.await;
            loop {
                let Err(mut error) = answer else { return answer };
                let now = Instant::now();
                let pause = match plan::next(&mut call, &error, now, fastrand::f64()) {
                    Next::Report => return Err(error),
                    Next::Retry(pause) if error.fault == Fault::Gone || budgets.withdraw(&call.pool_name, now) => pause,
                    Next::Retry(_) | Next::Spent => {
                        error.retries_spent = true;
                        return Err(error);
                    }
                };
                if !pause.is_zero() {
                    call.timeline.attempt(|attempt| attempt.backoff = Some(now));
                    sleep(pause).await;
                }
                answer = inner.ready().await?.call(call.clone()).await;
                // That no backend would take the retry says less than why one was needed.
                if answer.as_ref().is_err_and(|refusal| refusal.origin.is_none()) {
                    error.retries_spent = true;
                    return Err(error);
                }
            }
        })
    }
}
