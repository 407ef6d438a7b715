//! Waits for a slot on a backend.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::HeaderMap;
use tokio::time::Instant;
use tower::{Service, ServiceExt};

use crate::{
    balance::{BackendReport, BreakerVerdict, LeaseOutcome, PickRequest, Pool, Pools, WarmupRequest},
    call::{
        Answer, Attempt, Call, SentAttempt,
        backend::BackendId,
        error::{Error, Fault, Origin},
        reply::{Deadline, End, Reply},
        timeline,
        timeline::new_span_id,
    },
    policy::units::round_to_u64,
    protocol,
    protocol::{headers, prefix::PromptPrefix},
};

/// A gateway that serves as a backend has the same deadline, and may report it this much sooner.
const DEADLINE_SKEW: Duration = Duration::from_millis(20);

/// No primer is made from a larger request.
const MAX_PRIMER: usize = 1 << 20;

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
        let (inner, pool) = (self.inner.clone(), self.pools.get(&call.pool_name).cloned());
        Box::pin(async move {
            let timeline = call.timeline.clone();
            timeline.queued(call.purpose, Instant::now());
            let answer = dispatch(inner, pool?, call).await;
            answer.inspect_err(|error| timeline.attempt(|attempt| attempt.failure = Some(error.into())))
        })
    }
}

async fn dispatch<S>(inner: S, pool: Arc<Pool>, call: Call) -> Result<Reply, Error>
where
    S: Service<Attempt, Response = Reply, Error = Error, Future = Answer>,
{
    if !call.pool.queue.cold_start_wait.0.is_zero() && pool.is_cold() {
        call.timeline.attempt(|attempt| attempt.is_cold = true);
    }
    let mut lease = pool.acquire(PickRequest::of(&call)).await?;
    let backend = lease.grant.backend.clone();
    let grant = timeline::Grant {
        at: Instant::now(),
        backend: backend.clone(),
        reason: lease.grant.reason.into(),
        predicted_tokens: round_to_u64(lease.grant.prediction.share * call.estimate.input),
        span: new_span_id(),
    };
    call.timeline.attempt(|attempt| attempt.grant = Some(grant));

    if let Some(primer) = lease.grant.prediction.warmup_chunks.and_then(|pieces| primer(&call, pieces)) {
        pool.store_warmup_request(primer);
    }

    let (hints, is_chained) = (call.hints.clone(), call.chained);
    call.attempts.record_sent(SentAttempt { backend: backend.id, at: Instant::now() });
    let (id, tried, estimate, is_parsed) = (backend.id, call.attempts.failed(), call.estimate, call.route.is_parsed());
    let blame = Blame {
        deadline: call.deadline,
        had_the_time: call.deadline.at - lease.grant.sent_at() >= call.pool.timeouts.total.0.mul_f64(0.9),
        is_repeat: !lease.grant.permit.is_probe && tried.iter().any(|tried| tried.backend == id),
    };
    let first_token = call.scan.stream.then(|| lease.first_token_hook());
    match inner.oneshot(Attempt { call, backend }).await {
        Ok(mut reply) => {
            lease.record_response();
            exchange_load(&pool, id, is_chained, reply.headers_mut());
            if let Some(first_token) = first_token {
                reply.body_mut().on_first_token(first_token);
            }
            reply.body_mut().on_end(move |outcome| {
                let spent = estimate.spent(&outcome.progress);
                let ending = match &outcome.end {
                    End::Complete => LeaseOutcome::complete(spent, outcome.progress.summary.usage),
                    End::Failed(error) => blame.of(error, outcome.at),
                    End::ClientGone => LeaseOutcome::ABANDONED,
                };
                let by_engine = || lease.grant.sent_at().checked_add(outcome.progress.summary.timings.prefill?);
                let first_token = outcome.progress.tokens.map(|tokens| tokens.first).or_else(by_engine);
                lease.release(LeaseOutcome { tokens: is_parsed.then(|| spent.total()), first_token, ..ending });
            });
            Ok(reply)
        }
        Err(mut error) => {
            lease.release(blame.of(&error, Instant::now()));
            error.origin = Some(Origin { backend: id, has_alternative: pool.has_alternative(&hints, id, &tried) });
            Err(error)
        }
    }
}

/// Hears the load of a backend that is a gateway, and tells our own to a caller that is one.
fn exchange_load(pool: &Arc<Pool>, backend: BackendId, is_chained: bool, reply: &mut HeaderMap) {
    if let Some(load) = headers::parse_load(reply) {
        reply.remove(headers::LOAD);
        pool.report(backend, BackendReport::Workload(load));
    }
    if is_chained {
        reply.insert(headers::LOAD, headers::load_value(pool.workload()));
    }
}

/// The request that has an engine cache this many pieces of a call's prompt.
fn primer(call: &Call, pieces: usize) -> Option<WarmupRequest> {
    let prefix = &call.hints.prefix;
    let body = (call.body.len() <= MAX_PRIMER).then(|| call.outgoing_body().into_vec())?;
    Some(WarmupRequest {
        path: call.uri.path().to_owned(),
        body: protocol::warmup::prefix_request(call.route, &body, prefix.bytes_in(pieces))?.into(),
        prefix: PromptPrefix { chunks: prefix.chunks[..pieces].to_vec(), first_user_message: None },
    })
}

/// What decides whether a failure is held against a backend.
#[derive(Clone, Copy)]
struct Blame {
    deadline: Deadline,
    /// The attempt was given nearly all of `timeouts.total`.
    had_the_time: bool,
    /// This request has failed there before. One bad request must not make a streak by itself.
    is_repeat: bool,
}

impl Blame {
    fn of(self, error: &Error, now: Instant) -> LeaseOutcome {
        let ran_out = now + DEADLINE_SKEW >= self.deadline.at;
        match error.fault {
            Fault::Backend | Fault::Caller if ran_out && (self.deadline.by_caller || !self.had_the_time) => {
                LeaseOutcome::ABANDONED
            }
            Fault::Backend if self.is_repeat => {
                LeaseOutcome { verdict: BreakerVerdict::Neutral, ..LeaseOutcome::failed(Fault::Backend) }
            }
            // One caller's spent budget says nothing of the backend's room.
            Fault::Busy if headers::is_caller_rate_limit(error.status, &error.headers) => {
                LeaseOutcome::failed(Fault::Caller)
            }
            fault => LeaseOutcome::failed(fault),
        }
    }
}
