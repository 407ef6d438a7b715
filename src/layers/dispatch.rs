//! Waits in the pool's queue for a slot on a backend, and holds the slot until the reply has ended.
//!
//! Queueing, picking a backend and circuit breaking are one decision, which `balance` makes. This layer asks for it,
//! and reports how the attempt ended. In a pool with prefill engines the slot is on a decoder, and [`handoff`] may take a
//! second one.

mod attempt;
mod handoff;
mod prefill_leg;
mod provider;

use std::sync::Arc;

use http::HeaderMap;
use tokio::time::Instant;

use self::{
    attempt::FailureClassifier,
    handoff::{Handoff, LegError},
};
use crate::{
    balance::{BackendReport, Lease, LeaseOutcome, PickRequest, Pool, Pools, WarmupRequest},
    call::{
        Attempt, Call, Handler, Served,
        backend::BackendId,
        error::{Error, Fault},
        reply::{End, Reply},
    },
    layers::Middleware,
    protocol::{self, headers, prefix::PromptPrefix, stream_options::UsageRequest},
};

/// No warm-up request is made from a larger body.
const MAX_WARMUP_BODY_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Dispatch {
    pub pools: Arc<Pools>,
}

impl Middleware<Call, Attempt> for Dispatch {
    async fn call(&self, call: Call, next: &impl Handler<Attempt>) -> Result<Reply, Error> {
        call.timeline.queued(call.purpose, Instant::now());
        let result = self.dispatch(&call, next).await;
        result.inspect_err(|error| call.timeline.attempt(|attempt| attempt.failure = Some(error.into())))
    }
}

impl Dispatch {
    async fn dispatch(&self, call: &Call, next: &impl Handler<Attempt>) -> Result<Reply, Error> {
        let pool = self.pools.get(&call.target.pool_name)?;
        if !call.target.pool.queue.cold_start_wait.0.is_zero() && pool.is_cold() {
            call.timeline.attempt(|attempt| attempt.is_cold = true);
        }
        let mut lease =
            pool.acquire(PickRequest::of(call), || call.timeline.attempt(|attempt| attempt.was_held = true)).await?;
        drop(call.caller.job.as_ref().and_then(|job| job.take_window_permit()));
        if let Some(warmup) = lease.grant.prediction.warmup_chunks.and_then(|chunks| warmup_request(call, chunks)) {
            pool.store_warmup_request(warmup);
        }
        let (backend, classifier) = (lease.grant.backend.id, FailureClassifier::new(call, &lease));
        let prefill = call.target.pool.prefill.as_ref().filter(|_| call.route.generates());
        let mut result = if let Some((config, engines)) =
            prefill.and_then(|config| Some((config, self.pools.prefill_of(&pool.name)?)))
        {
            match Box::pin(Handoff::new(config, engines, attempt::begin(call, &lease), next).serve(&mut lease)).await {
                Ok(reply) => Ok(reply),
                Err(LegError::Decode(error)) => Err(error),
                Err(LegError::Prefill(error)) => {
                    lease.release(LeaseOutcome::UNUSED);
                    return Err(error);
                }
            }
        } else {
            attempt::record_sent(call, &lease.grant.backend, lease.grant.sent_at());
            attempt::send(attempt::begin(call, &lease), &lease, next).await
        };
        if lease.grant.backend.provider.is_some() {
            provider::observe(&lease, &mut result);
        }
        let served = attempt::served(call, &lease);
        match result {
            Ok(mut reply) => {
                *reply.body_mut().served_mut() =
                    Some(Served { is_fallback: reply.headers().contains_key(headers::FALLBACK), ..served });
                hold_until_end(lease, classifier, call, &mut reply);
                exchange_load(pool, backend, call.is_from_gateway(), reply.headers_mut());
                Ok(reply)
            }
            Err(mut error) => {
                error.served = Some(served);
                let was_held_upstream = error.fault == Fault::Busy && error.headers.contains_key(headers::HELD);
                lease.release(LeaseOutcome { was_held_upstream, ..classifier.classify(&error, Instant::now()) });
                // The session keeps its place in that gateway's line, which a retry elsewhere would lose.
                if was_held_upstream {
                    error.fault = Fault::Refusal;
                }
                error.has_alternative = pool.has_alternative(&call.target.hints, backend, &call.attempts.failed());
                Err(error)
            }
        }
    }
}

/// Moves the lease into the reply, which tells the pool of its first token and of how it ends.
fn hold_until_end(mut lease: Lease, classifier: FailureClassifier, call: &Call, reply: &mut Reply) {
    lease.record_response();
    let is_prefilled = reply.body().is_stream() && lease.grant.backend.opens_stream_after_prefill(call.route);
    let prefilled_at = is_prefilled.then(Instant::now);
    if is_prefilled {
        lease.first_token_hook()();
    }
    if call.scan.stream && !reply.body().is_stream() {
        // Its events are not read, so no token will be seen.
        call.timeline.saw_first_token(Instant::now());
    }
    if call.scan.stream {
        let (timeline, tell_pool) = (call.timeline.clone(), (!is_prefilled).then(|| lease.first_token_hook()));
        reply.body_mut().on_first_token(move || {
            timeline.saw_first_token(Instant::now());
            if let Some(tell_pool) = tell_pool {
                tell_pool();
            }
        });
    }
    let (estimate, is_charged) = (call.estimate, call.route.is_charged());
    reply.body_mut().on_end(move |outcome| {
        let spent = estimate.spent(outcome);
        let result = match &outcome.end {
            End::Complete => {
                if is_charged {
                    lease.grant.backend.activity.record_progress(outcome.at);
                }
                LeaseOutcome::complete(spent, outcome.progress.summary.usage)
            }
            End::Failed(error) => classifier.classify(error, outcome.at),
            End::ClientGone => LeaseOutcome::ABANDONED,
        };
        let by_engine = || lease.grant.sent_at().checked_add(outcome.progress.summary.timings.prefill?);
        let first_token = prefilled_at.or(outcome.progress.tokens.map(|tokens| tokens.first)).or_else(by_engine);
        lease.release(LeaseOutcome { tokens: is_charged.then(|| spent.total()), first_token, ..result });
    });
}

/// Passes load reports between chained gateways: reads that of a backend, and adds our own for a caller.
fn exchange_load(pool: &Arc<Pool>, backend: BackendId, is_from_gateway: bool, reply: &mut HeaderMap) {
    if let Some(load) = headers::parse_load(reply) {
        reply.remove(headers::LOAD);
        pool.report(backend, BackendReport::Workload(load));
    }
    if is_from_gateway {
        reply.insert(headers::LOAD, headers::load_value(pool.workload()));
    }
}

/// A request that makes an engine cache the first `chunks` of a call's prompt.
fn warmup_request(call: &Call, chunks: usize) -> Option<WarmupRequest> {
    let prefix = &call.target.hints.prefix;
    let body =
        (call.body.len() <= MAX_WARMUP_BODY_BYTES).then(|| call.outgoing_body(UsageRequest::AsSent).into_vec())?;
    Some(WarmupRequest {
        path: call.uri.path().to_owned(),
        body: protocol::warmup::prefix_request(call.route, &body, prefix.bytes_in(chunks))?.into(),
        prefix: PromptPrefix { chunks: prefix.chunks[..chunks].to_vec(), first_user_message: None },
    })
}
