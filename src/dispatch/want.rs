//! What a scheduler is asked, what it answers, and what it is told afterwards.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    affinity::Prediction,
    breaker::{Permit, Verdict},
    limit::{Flight, Landing},
    queue::Claim,
    routing::Reason,
    suspects::Source,
};
use crate::{
    backend::{Backend, BackendId},
    call::{Call, Hints, Tried},
    error::{Code, Error, Fault},
    tenant::Spent,
    timeline::Purpose,
    wire::{reply::Usage, route::Route},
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
pub struct Want {
    pub claim: Claim,
    pub route: Route,
    pub hints: Arc<Hints>,
    pub prompt_tokens: f64,
    pub output_tokens: f64,
    pub is_stream: bool,
    pub tried: Vec<Tried>,
    pub purpose: Purpose,
    pub source: Source,
    pub started: Instant,
    pub deadline: Instant,
}

impl Want {
    pub fn of(call: &Call) -> Self {
        let (caller, estimate) = (&call.caller, call.estimate);
        let tokens = if call.route.is_understood() { estimate.input + estimate.output } else { RELAYED_TOKENS };
        Self {
            claim: Claim {
                tenant: caller.tenant.id,
                class: caller.priority,
                weight: caller.terms.weight.0,
                tokens: tokens.clamp(LEAST_TOKENS, MOST_TOKENS),
                bytes: call.body.len(),
            },
            route: call.route,
            hints: call.hints.clone(),
            prompt_tokens: estimate.input,
            output_tokens: estimate.output,
            is_stream: call.scan.stream,
            tried: call.tried.clone(),
            purpose: call.purpose,
            source: Source::of(caller.owner, *call.hash.get_or_init(|| xxh3_64(&call.body))),
            started: call.started,
            deadline: call.deadline.at,
        }
    }

    /// What it costs to decode beside one more request, in tokens of prefill.
    pub fn interference(&self) -> f64 {
        INTERFERENCE * self.output_tokens.clamp(LEAST_TOKENS, MOST_TOKENS)
    }
}

/// A slot on a backend. It must be released exactly once.
#[derive(Debug)]
pub struct Grant {
    pub backend: Arc<Backend>,
    pub reason: Reason,
    pub permit: Permit,
    pub flight: Flight,
    /// The tokens that it is expected to prefill, and whether none of ours were ahead of them.
    pub work: f64,
    pub was_alone: bool,
    pub source: Source,
    /// For a hedge, the backend that it races.
    pub rival: Option<BackendId>,
    pub route: Route,
    pub prediction: Prediction,
    /// What its tenant was charged in the queue, if it waited there.
    pub turn: Option<Claim>,
}

/// How an attempt ended.
#[derive(Debug, Clone, Copy)]
pub struct Ending {
    pub verdict: Verdict,
    pub landing: Landing,
    /// It counts among the backend's failures, even if its breaker is not told.
    pub is_failure: bool,
    pub is_gone: bool,
    /// The tokens that it took, where that is known.
    pub tokens: Option<f64>,
    /// Of a reply that was completed.
    pub usage: Option<Usage>,
    /// Of any reply that had one.
    pub first_token: Option<Instant>,
}

impl Ending {
    /// The caller left, which says nothing for or against the backend.
    pub const ABANDONED: Self = Self {
        verdict: Verdict::Neutral,
        landing: Landing::Cut,
        is_failure: false,
        is_gone: false,
        tokens: None,
        usage: None,
        first_token: None,
    };

    pub fn complete(spent: Spent, usage: Usage) -> Self {
        Self { verdict: Verdict::Success, landing: Landing::Complete(spent), usage: Some(usage), ..Self::ABANDONED }
    }

    pub fn failed(fault: Fault) -> Self {
        let is_failure = matches!(fault, Fault::Backend | Fault::Gone);
        Self {
            verdict: if is_failure { Verdict::Failure } else { Verdict::Neutral },
            landing: if fault == Fault::Busy { Landing::Busy } else { Landing::Failed },
            is_failure,
            is_gone: fault == Fault::Gone,
            ..Self::ABANDONED
        }
    }
}

pub type Decision = Result<Grant, Refusal>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    QueueFull,
    /// With the wait that was foreseen.
    WouldMiss(Bound, Duration),
    Missed(Bound),
    AllDown,
    HolderAway,
    HolderGone,
    Poisonous,
    /// With the time until the first breaker lets a probe through.
    AllOpen(Duration),
}

/// What limits a wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bound {
    Target,
    Deadline,
    MaxWait,
    ColdStart,
}

impl Refusal {
    /// `jitter` is from 0 to 1: callers that were refused together should not return together.
    pub fn explain(self, pool: &str, jitter: f64) -> Error {
        const SOON: Duration = Duration::from_secs(1);
        const LEAST: Duration = Duration::from_millis(250);
        let (code, message, wait) = match self {
            Self::QueueFull => (
                Code::Overloaded,
                format!("every backend of pool `{pool}` is busy and its queue is full; try again shortly"),
                SOON,
            ),
            Self::WouldMiss(bound, wait) => (
                Code::Overloaded,
                format!(
                    "pool `{pool}` is busy: a wait of about {wait:.1?} would not fit in {}; try again later",
                    bound.name()
                ),
                wait.max(LEAST),
            ),
            Self::Missed(Bound::ColdStart) => (
                Code::NoBackend,
                format!("no backend of pool `{pool}` started within {}", Bound::ColdStart.name()),
                SOON,
            ),
            Self::Missed(bound) => (
                if bound == Bound::Target { Code::Overloaded } else { Code::QueueTimeout },
                format!("no backend of pool `{pool}` had room within {}; try again shortly", bound.name()),
                SOON,
            ),
            Self::AllDown => (
                Code::NoBackend,
                format!(
                    "no backend of pool `{pool}` that has this model is passing its health check; the admin port's /status says why"
                ),
                SOON,
            ),
            Self::HolderGone => {
                let message = "the backend that held this response has left the pool; send the whole input instead";
                return Error::new(Code::ResponseNotFound, message);
            }
            Self::Poisonous => {
                let message = format!("this request has kept failing on several backends of pool `{pool}`; change it");
                let mut error = Error::new(Code::CircuitOpen, message);
                error.retries_spent = true;
                return error;
            }
            Self::HolderAway => (
                Code::NoBackend,
                "the backend that holds this response is not usable; try again shortly, or send the whole input"
                    .to_owned(),
                SOON,
            ),
            Self::AllOpen(wait) => (
                Code::CircuitOpen,
                format!("every backend of pool `{pool}` has been failing and is resting; try again shortly"),
                wait.max(SOON),
            ),
        };
        Error::new(code, message).retry_in(wait + wait.min(10 * SOON).mul_f64(jitter / 2.0))
    }
}

impl Bound {
    fn name(self) -> &'static str {
        match self {
            Self::Target => "`slo.ttft`",
            Self::Deadline => "the request's timeout",
            Self::MaxWait => "`queue.max_wait`",
            Self::ColdStart => "`queue.cold_start_wait`",
        }
    }
}
