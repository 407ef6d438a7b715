//! The first leg of a handoff: a slot on a prefill engine, and the call to it.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use tokio::time::{Instant, timeout_at};

use super::attempt::{self, FailureClassifier};
use crate::{
    balance::{Lease, LeaseOutcome, PickRequest, Pool},
    call::{
        Attempt, Attempts, Call, Handler, Request, Target,
        error::{Code, Error, Fault},
        reply::Reply,
        tenant::SpentTokens,
        timeline::{Purpose, Timeline},
    },
    protocol::{headers, reply::Usage},
};

/// How many prefill engines one handoff tries, besides those that turn out to be dead.
const MAX_LEGS: u32 = 2;
/// A prefill engine's reply has one token, and the ids of the prompt's blocks.
const MAX_REPLY_BYTES: usize = 8 << 20;

/// What a prefill engine has answered. Its slot is free, and the lease awaits the verdict on the transfer.
pub struct Prefilled {
    pub lease: Lease,
    pub usage: Usage,
    pub reply: Bytes,
}

/// The call that the prefill legs of `call` are made from. Its failures are counted apart from those of the decoders.
pub fn call_for(call: &Call, engines: &Pool, timeline: &Timeline) -> Call {
    let mut request = Request::clone(call);
    (request.scan.stream, request.scan.stream_options, request.scan.picks_rank) = (false, None, false);
    request.headers.remove(headers::DATA_PARALLEL_RANK);
    let mut estimate = call.estimate;
    estimate.output = 1.0;
    Call {
        request: Arc::new(request),
        target: Arc::new(Target { pool: engines.policy(), ..Target::clone(&call.target) }),
        estimate,
        attempts: Attempts::avoiding(MAX_LEGS.min(call.target.pool.retry.attempts.0), call.attempts.failed()),
        keeps_text: false,
        timeline: timeline.clone(),
        ..call.clone()
    }
}

/// A leg as the prefill engines' scheduler sees it: a stream that ends at its first token.
pub fn pick_request(call: &Call) -> PickRequest {
    let mut request = PickRequest { is_stream: true, ..PickRequest::of(call) };
    // A stored response is on a decoder.
    if request.hints.pinned_backend.is_some() {
        let hints = Arc::make_mut(&mut request.hints);
        (hints.pinned_backend, hints.pinned_rank) = (None, None);
    }
    request
}

/// A slot on a prefill engine.
pub struct PrefillLeg {
    pub attempt: Attempt,
    lease: Lease,
}

impl PrefillLeg {
    /// Waits in the prefill engines' queue, `until` then at the latest.
    pub async fn acquire(call: &Call, engines: &Arc<Pool>, until: Instant) -> Result<Self, Error> {
        call.timeline.queued(Purpose::Prefill, Instant::now());
        let lease = engines.acquire(PickRequest { deadline: until, ..pick_request(call) }, || {}).await;
        let lease = lease.inspect_err(|error| record_end(call, Some(error)))?;
        Ok(Self { attempt: attempt::begin(call, &lease), lease })
    }

    /// Sends `body`, and reads the whole reply by `until`. With `must_keep_rank`, it is not sent again without its rank.
    pub async fn send(
        self,
        body: Bytes,
        (until, must_keep_rank): (Instant, bool),
        next: impl Handler<Attempt>,
    ) -> Result<Prefilled, Error> {
        let Self { mut attempt, mut lease } = self;
        let call = attempt.call.clone();
        attempt.call.target = Arc::new(call.target.with_body(&call, body));
        let exchange = async {
            let reply =
                if must_keep_rank { next.handle(attempt).await } else { attempt::send(attempt, &lease, &next).await };
            read(reply?).await
        };
        match timeout_at(until, exchange).await.unwrap_or_else(|_| Err(timeout_error(&call, &lease))) {
            Ok((usage, reply)) => {
                let now = Instant::now();
                record_end(&call, None);
                lease.grant.backend.activity.record_progress(now);
                lease.record_response();
                lease.first_token_hook()();
                let spent =
                    SpentTokens { input: usage.input.map_or(call.estimate.input, |input| input as f64), output: 1.0 };
                let outcome = LeaseOutcome::complete(spent, usage);
                lease.free_slot(LeaseOutcome { tokens: Some(spent.total()), first_token: Some(now), ..outcome });
                Ok(Prefilled { lease, usage, reply })
            }
            Err(error) => Err(fail(&call, lease, error)),
        }
    }
}

/// Ends the last leg of `call` with `error`, which is returned with who failed and whether another engine is left.
pub fn fail(call: &Call, lease: Lease, mut error: Error) -> Error {
    let (engines, backend, now) = (lease.pool().clone(), lease.grant.backend.id, Instant::now());
    record_end(call, Some(&error));
    error.served = Some(attempt::served(call, &lease));
    let outcome = FailureClassifier::new(call, &lease).classify(&error, now);
    lease.release(outcome);
    call.attempts.record_failure(&error, now);
    error.has_alternative = engines.has_alternative(&pick_request(call).hints, backend, &call.attempts.failed());
    error
}

/// Whether another prefill engine should be tried after `error`.
pub fn may_try_another(call: &Call, error: &Error) -> bool {
    error.has_alternative && error.fault != Fault::Caller && call.attempts.remaining() > 0
}

async fn read(reply: Reply) -> Result<(Usage, Bytes), Error> {
    let usage = reply.body().progress().summary.usage;
    let body = Limited::new(reply.into_body(), MAX_REPLY_BYTES).collect().await;
    let body =
        body.map_err(|_| Error::new(Code::BackendFailed, "the prefill engine's reply broke off, or was too large"))?;
    Ok((usage, body.to_bytes()))
}

/// A leg that was given less than `timeouts.first_token`, to leave time for the rest, does not count against the engine.
fn timeout_error(call: &Call, lease: &Lease) -> Error {
    let limit = call.target.pool.timeouts.first_token;
    if lease.grant.sent_at().elapsed() >= limit.0 {
        let message = format!("the prefill engine did not answer within {limit} (`timeouts.first_token`)");
        return Error::new(Code::BackendTimeout, message);
    }
    Error::new(Code::BackendTimeout, "the prefill engine did not answer in the request's time").blaming(Fault::Caller)
}

fn record_end(call: &Call, error: Option<&Error>) {
    call.timeline.attempt(|leg| {
        leg.ended.get_or_insert_with(Instant::now);
        leg.failure = error.map(Into::into);
    });
}
