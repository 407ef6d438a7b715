//! What a scheduler answers, and what it is told afterwards.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    affinity::Prediction,
    breaker::{BreakerVerdict, Permit},
    limit::{Flight, Landing},
    queue::QueueClaim,
    refusal::Refusal,
    routing::Reason,
    suspects::RequestFingerprint,
};
use crate::{
    call::{
        backend::{Backend, BackendId},
        error::Fault,
        tenant::SpentTokens,
    },
    protocol::{reply::Usage, route::Route},
};

/// A slot on a backend. It must be released exactly once.
#[derive(Debug)]
pub struct Grant {
    pub backend: Arc<Backend>,
    pub reason: Reason,
    pub permit: Permit,
    pub sent_request: Flight,
    /// The tokens that it is expected to prefill, and whether none of ours were ahead of them.
    pub work: f64,
    pub was_alone: bool,
    pub fingerprint: RequestFingerprint,
    /// For a hedge, the backend that it races.
    pub rival: Option<BackendId>,
    pub route: Route,
    pub prediction: Prediction,
    /// What its tenant was charged in the queue, if it waited there.
    pub turn: Option<QueueClaim>,
}

impl Grant {
    pub fn sent_at(&self) -> Instant {
        self.sent_request.sent
    }
}

/// How an attempt ended.
#[derive(Debug, Clone, Copy)]
pub struct LeaseOutcome {
    pub verdict: BreakerVerdict,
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

impl LeaseOutcome {
    /// The caller left, which says nothing for or against the backend.
    pub const ABANDONED: Self = Self {
        verdict: BreakerVerdict::Neutral,
        landing: Landing::Cut,
        is_failure: false,
        is_gone: false,
        tokens: None,
        usage: None,
        first_token: None,
    };

    pub fn complete(spent: SpentTokens, usage: Usage) -> Self {
        Self {
            verdict: BreakerVerdict::Success,
            landing: Landing::Complete(spent),
            usage: Some(usage),
            ..Self::ABANDONED
        }
    }

    pub fn failed(fault: Fault) -> Self {
        let is_failure = matches!(fault, Fault::Backend | Fault::Gone);
        Self {
            verdict: if is_failure { BreakerVerdict::Failure } else { BreakerVerdict::Neutral },
            landing: if fault == Fault::Busy { Landing::Busy } else { Landing::Failed },
            is_failure,
            is_gone: fault == Fault::Gone,
            ..Self::ABANDONED
        }
    }
}

pub type Decision = Result<Grant, Refusal>;
