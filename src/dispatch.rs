//! Queueing, routing and breaking, as one decision that is made when a backend has room.

mod breaker;
mod pool;
mod routing;
mod scheduler;
mod seat;
mod status;

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use tokio::time::Instant;
use tower::{Service, ServiceExt};

use self::{breaker::Verdict, scheduler::Want};
pub use self::{
    pool::{Pool, Pools},
    status::PoolStatus,
};
use crate::{
    call::{Answer, Attempt, Call},
    error::{Error, Fault, Origin},
    reply::{End, Reply},
    timeline::{self, new_span_id},
};

/// Waits for a slot on a backend, and holds it until the reply has ended.
#[derive(Clone)]
pub struct Dispatch<S> {
    inner: S,
    pools: Arc<Pools>,
}

impl<S> Dispatch<S> {
    pub fn new(inner: S, pools: Arc<Pools>) -> Self {
        Self { inner, pools }
    }
}

impl<S> Service<Call> for Dispatch<S>
where
    S: Service<Attempt, Response = Reply, Error = Error, Future = Answer> + Clone + Send + 'static,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    /// Backpressure is the pool's bounded queue. Readiness could not see which pool is meant.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Call) -> Answer {
        let (inner, pool) = (self.inner.clone(), self.pools.get(&call.pool_name));
        Box::pin(async move {
            let timeline = call.timeline.clone();
            timeline.queued(Instant::now());
            let answer = dispatch(inner, pool?, call).await;
            answer.inspect_err(|error| timeline.attempt(|attempt| attempt.failure = Some(error.into())))
        })
    }
}

async fn dispatch<S>(inner: S, pool: Arc<Pool>, call: Call) -> Result<Reply, Error>
where
    S: Service<Attempt, Response = Reply, Error = Error, Future = Answer>,
{
    let tried = call.tried.clone();
    let want = Want { root: call.scan.root, tried: tried.clone(), deadline: call.deadline.at };
    let mut lease = pool.acquire(want).await?;
    let backend = lease.backend().clone();
    let grant =
        timeline::Grant { at: Instant::now(), backend: backend.clone(), reason: lease.reason(), span: new_span_id() };
    call.timeline.attempt(|attempt| attempt.grant = Some(grant));

    let id = backend.id;
    match inner.oneshot(Attempt { call, backend }).await {
        Ok(mut reply) => {
            lease.answered();
            reply.body_mut().on_end(move |outcome| {
                lease.release(match &outcome.end {
                    End::Complete => Verdict::Success,
                    End::Failed(error) => verdict(error),
                    End::ClientGone => Verdict::Neutral,
                });
            });
            Ok(reply)
        }
        Err(mut error) => {
            lease.release(verdict(&error));
            error.origin = Some(Origin { backend: id, has_alternative: pool.has_alternative(id, &tried) });
            Err(error)
        }
    }
}

fn verdict(error: &Error) -> Verdict {
    match error.fault {
        Fault::Backend | Fault::Gone => Verdict::Failure,
        Fault::Caller | Fault::Refusal | Fault::Busy => Verdict::Neutral,
    }
}
