//! What a scheduler is asked.

use std::sync::Arc;

use tokio::time::Instant;

use super::{queue::QueueClaim, suspects::RequestFingerprint};
use crate::{
    call::{Call, FailedAttempt, RoutingHints, timeline::Purpose},
    protocol::route::Route,
};

/// What a request counts for in the queue until it has run. A caller's word must not move the queue's clock far.
const LEAST_TOKENS: f64 = 1.0;
const MOST_TOKENS: f64 = 32_768.0;
/// A relayed request has no tokens to go by.
const RELAYED_TOKENS: f64 = 256.0;

/// Each of two requests in a batch slows each step of the other by about a token of prefill.
const INTERFERENCE: f64 = 2.0;

/// What a request needs of a backend.
#[derive(Debug)]
pub struct PickRequest {
    pub claim: QueueClaim,
    pub route: Route,
    pub hints: Arc<RoutingHints>,
    pub prompt_tokens: f64,
    pub output_tokens: f64,
    pub is_stream: bool,
    pub tried: Vec<FailedAttempt>,
    pub purpose: Purpose,
    pub fingerprint: RequestFingerprint,
    pub started: Instant,
    pub deadline: Instant,
}

impl PickRequest {
    pub fn of(call: &Call) -> Self {
        let (caller, estimate) = (&call.caller, call.estimate);
        let tokens = if call.route.is_parsed() { estimate.input + estimate.output } else { RELAYED_TOKENS };
        Self {
            claim: QueueClaim {
                tenant: caller.tenant.id,
                class: caller.priority,
                weight: caller.settings.weight.0,
                tokens: tokens.clamp(LEAST_TOKENS, MOST_TOKENS),
                bytes: call.body.len(),
            },
            route: call.route,
            hints: call.target.hints.clone(),
            prompt_tokens: estimate.input,
            output_tokens: estimate.output,
            is_stream: call.scan.stream,
            tried: call.attempts.failed(),
            purpose: call.purpose,
            fingerprint: RequestFingerprint::of(caller.owner, call.scan.hash),
            started: call.started,
            deadline: call.deadline.at,
        }
    }

    /// What it costs to decode beside one more request, in tokens of prefill.
    pub fn interference(&self) -> f64 {
        INTERFERENCE * self.output_tokens.clamp(LEAST_TOKENS, MOST_TOKENS)
    }
}
