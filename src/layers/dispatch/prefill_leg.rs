//! The first leg of a handoff: a slot on a prefill engine, and the call to it.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout_at};

use super::attempt::{self, FailureClassifier};
use crate::{
    balance::{BreakerVerdict, Lease, LeaseOutcome, PickRequest, Pool, RequestFingerprint},
    call::{
        Attempt, Attempts, Call, Handler, Request, Target,
        backend::{Backend, BackendId},
        error::{Code, Error, Fault},
        reply::Reply,
        tenant::SpentTokens,
        timeline::{Purpose, Timeline},
    },
    policy::HandoffProtocol,
    protocol::{envelope, handoff, headers, reply::Usage},
};

/// How many prefill engines one handoff tries, besides those that turn out to be dead.
const MAX_LEGS: u32 = 2;
/// A prefill engine's reply has one token, and the ids of the prompt's blocks.
const MAX_REPLY_BYTES: usize = 8 << 20;

/// What a prefill engine has answered. Its breaker has had no verdict yet, since that depends on the transfer.
pub struct Prefilled {
    pub engine: BackendId,
    pub request: RequestFingerprint,
    pub usage: Usage,
    /// Set in the NIXL protocol.
    pub transfer_params: Option<Box<RawValue>>,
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
    let mut request = PickRequest { is_stream: true, is_batch_line: false, ..PickRequest::of(call) };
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

    /// Sends `body`, and reads the whole reply by `until`.
    pub async fn send(
        self,
        protocol: HandoffProtocol,
        body: Bytes,
        until: Instant,
        next: impl Handler<Attempt>,
    ) -> Result<Prefilled, Error> {
        let Self { mut attempt, lease } = self;
        let (call, engine) = (attempt.call.clone(), lease.grant.backend.clone());
        attempt.call.target = Arc::new(call.target.with_body(&call, body));
        let exchange = async {
            // SGLang's other leg names this one's rank, so this one cannot be sent again without it.
            let reply = match protocol {
                HandoffProtocol::Sglang => next.handle(attempt).await,
                _ => attempt::send(attempt, &lease, &next).await,
            };
            let (usage, reply) = read(reply.map_err(|error| explain_sidecar(error, &engine))?).await?;
            let params =
                (protocol == HandoffProtocol::Nixl).then(|| handoff::transfer_params(&reply).ok_or_else(no_connector));
            Ok(Prefilled {
                engine: engine.id,
                request: lease.grant.fingerprint,
                usage,
                transfer_params: params.transpose()?,
            })
        };
        let prefilled = match timeout_at(until, exchange).await.unwrap_or_else(|_| Err(timeout_error(&call, &lease))) {
            Ok(prefilled) => prefilled,
            Err(error) => return Err(fail(&call, lease, error)),
        };
        let (now, input) = (Instant::now(), prefilled.usage.input.map_or(call.estimate.input, |input| input as f64));
        record_end(&call, None);
        engine.activity.record_progress(now);
        lease.first_token_hook()();
        let outcome = LeaseOutcome::complete(SpentTokens::uncached(input, 1.0), prefilled.usage);
        lease.release(LeaseOutcome {
            verdict: BreakerVerdict::Neutral,
            tokens: Some(input),
            first_token: Some(now),
            ..outcome
        });
        Ok(prefilled)
    }
}

/// An engine sidecar refuses a leg as it would a caller's own transfer parameters. That is no mistake of the caller's.
pub fn explain_sidecar(error: Error, backend: &Backend) -> Error {
    let body = error.engine_body.as_deref().filter(|_| backend.is_gateway()).unwrap_or_default();
    let is_refusal = envelope::error_code(body).is_some_and(|code| code == Code::InvalidRequest.name())
        && envelope::error_message(body).is_some_and(|message| message.ends_with("`trust_callers`"));
    if is_refusal {
        Error::new(
            Code::BackendFailed,
            "the engine's sidecar refuses handoffs; set `trust_callers` in the sidecar's own policy",
        )
    } else {
        error
    }
}

/// Ends the last leg of `call` with `error`, which is returned with who failed and whether another engine is left.
fn fail(call: &Call, lease: Lease, mut error: Error) -> Error {
    let (engines, backend, now) = (lease.pool().clone(), lease.grant.backend.id, Instant::now());
    error.message = error.message.replacen("the engine", "the prefill engine", 1).into();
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

fn no_connector() -> Error {
    Error::new(
        Code::BackendFailed,
        "the prefill engine sent no `kv_transfer_params`; start it with `--kv-transfer-config`",
    )
}

pub fn record_end(call: &Call, error: Option<&Error>) {
    call.timeline.attempt(|leg| {
        leg.ended.get_or_insert_with(Instant::now);
        leg.failure = error.map(Into::into);
    });
}
