//! A request as the scheduler sees it.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{fair_queue::QueueClaim, poison_detector::RequestFingerprint};
use crate::{
    call::{Call, FailedAttempt, RoutingHints, timeline::Purpose},
    protocol::route::Route,
};

/// Bounds on what the fair queue charges for a request before it has run. The estimate rests on the caller's
/// `max_tokens`, which must not be able to move the queue's virtual time far.
const MIN_CLAIM_TOKENS: f64 = 1.0;
const MAX_CLAIM_TOKENS: f64 = 32_768.0;
/// The charge for a request on a relayed route, whose tokens are unknown.
const RELAYED_CLAIM_TOKENS: f64 = 256.0;

/// Two requests in one batch slow each other's every step, each by about the time of one token of prefill.
const INTERFERENCE_PER_OUTPUT_TOKEN: f64 = 2.0;

/// All that the scheduler needs to queue a request and to pick its backend.
#[derive(Debug)]
pub struct PickRequest {
    pub claim: QueueClaim,
    pub route: Route,
    pub hints: Arc<RoutingHints>,
    /// An estimate, as is `output_tokens`.
    pub prompt_tokens: f64,
    pub output_tokens: f64,
    pub is_stream: bool,
    /// It takes only the capacity that other requests leave.
    pub is_batch_line: bool,
    /// The request's earlier attempts, whose backends are avoided.
    pub tried: Vec<FailedAttempt>,
    pub purpose: Purpose,
    pub fingerprint: RequestFingerprint,
    /// When the request's first byte arrived, which `slo.ttft` counts from.
    pub started: Instant,
    pub deadline: Instant,
    /// Its tenant's `slo.ttft`, which takes the place of the pool's.
    pub ttft_target: Option<Duration>,
}

impl PickRequest {
    pub fn of(call: &Call) -> Self {
        let (caller, estimate) = (&call.caller, call.estimate);
        let hints = &call.target.hints;
        let kind = call.scan.shape ^ hints.model.0 ^ hints.session.or(hints.agent_session).unwrap_or(0);
        let tokens = if call.route.is_charged() { estimate.input + estimate.output } else { RELAYED_CLAIM_TOKENS };
        Self {
            claim: QueueClaim {
                tenant: caller.tenant.id,
                class: caller.priority,
                weight: caller.settings.weight.0,
                tokens: tokens.clamp(MIN_CLAIM_TOKENS, MAX_CLAIM_TOKENS),
                bytes: call.body.len(),
            },
            route: call.route,
            hints: hints.clone(),
            prompt_tokens: estimate.input,
            output_tokens: estimate.output,
            is_stream: call.scan.stream,
            is_batch_line: caller.is_batch_line(),
            tried: call.attempts.failed(),
            purpose: call.purpose,
            fingerprint: RequestFingerprint::of(caller.owner, kind, call.scan.hash),
            started: call.started,
            deadline: call.deadline.at,
            ttft_target: caller.settings.slo.ttft.map(|ttft| ttft.0),
        }
    }

    /// The cost of decoding this request beside one other, in tokens of prefill.
    pub fn interference(&self) -> f64 {
        INTERFERENCE_PER_OUTPUT_TOKEN * self.output_tokens.clamp(MIN_CLAIM_TOKENS, MAX_CLAIM_TOKENS)
    }
}
