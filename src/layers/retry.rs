//! What follows a failure: retries, resumed streams, hedges and fallbacks.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::OptionFuture};
use tokio::time::{Instant, sleep};
use tower::{Service, ServiceExt};

use crate::{
    balance::{retry_budget::RetryBudgets, retry_policy, retry_policy::Next},
    call::{
        Answer, Call, Request,
        error::{Error, Fault},
        reply::Reply,
        timeline::Purpose,
    },
    layers::resume::Resumer,
    upstream::net::Network,
};

/// Repeats a failed attempt, on another backend where there is one, within one deadline. Once a stream has
/// begun, it is continued instead.
#[derive(Clone)]
pub struct Retry<S> {
    pub inner: S,
    budgets: Arc<RetryBudgets>,
    pub network: Arc<dyn Network>,
}

impl<S> Retry<S> {
    pub fn new(inner: S, budgets: Arc<RetryBudgets>, network: Arc<dyn Network>) -> Self {
        Self { inner, budgets, network }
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
        let (first, mut retry) = (self.inner.call(call.clone()), self.clone());
        Box::pin(async move {
            retry.budgets.deposit(&call.pool_name, call.pool.retry.budget, Instant::now());
            let mut reply = match first.await {
                Ok(reply) => reply,
                Err(error) => Box::pin(retry.again(&mut call, error)).await?,
            };
            if reply.body().is_resumable() {
                Arc::get_mut(&mut call.request).map(Request::detach);
                reply.body_mut().resume_with(call.route, Box::new(Resumer { retry, call }));
            }
            Ok(reply)
        })
    }
}

impl<S: Service<Call, Response = Reply, Error = Error>> Retry<S> {
    async fn again(&mut self, call: &mut Call, mut error: Error) -> Result<Reply, Error> {
        call.purpose = Purpose::Retry;
        loop {
            self.prepare(call, &mut error).await.ok_or_else(|| error.clone())?;
            match self.inner.ready().await?.call(call.clone()).await {
                // That no backend would take the retry says less than why one was needed.
                Err(refusal) if refusal.origin.is_none() => {
                    error.retries_spent = true;
                    return Err(error);
                }
                Err(next) => error = next,
                reply => return reply,
            }
        }
    }

    /// Notes a failure, pays for the next attempt and waits until it is due. `None` if there is to be none.
    pub fn prepare(&self, call: &mut Call, error: &mut Error) -> impl Future<Output = Option<()>> + use<S> {
        let (now, is_free) = (Instant::now(), error.fault == Fault::Gone);
        let pause = match retry_policy::next(call, error, now, fastrand::f64()) {
            Next::Report => None,
            Next::Retry(pause) if self.budgets.withdraw(&call.pool_name, is_free, now) => Some(pause),
            Next::Retry(_) | Next::Spent => {
                error.retries_spent = true;
                None
            }
        };
        let wait = pause.filter(|pause| !pause.is_zero()).map(|pause| {
            call.timeline.attempt(|attempt| attempt.backoff = Some(now));
            sleep(pause)
        });
        OptionFuture::from(wait).map(move |_| pause.map(drop))
    }
}
