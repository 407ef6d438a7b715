//! What the scheduler grants to a request, and what it is told when the attempt has ended.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    circuit_breaker::{BreakerPermit, BreakerVerdict},
    concurrency_limit::{LimitSignal, SentRequest},
    fair_queue::QueueClaim,
    picker::{CachePrediction, RoutingReason},
    poison_detector::RequestFingerprint,
    refusal::Refusal,
};
use crate::{
    call::{
        RoutingHints,
        backend::{Backend, BackendId, BackendLoad},
        error::Fault,
        tenant::SpentTokens,
        timeline::SessionRecord,
    },
    protocol::{reply::Usage, route::Route},
};

/// The scheduler's final answer to a request.
pub type Decision = Result<SlotGrant, Refusal>;

/// A slot on a backend, with all that the scheduler needs to learn from the attempt. It must be released exactly once.
#[derive(Debug)]
pub struct SlotGrant {
    pub backend: Arc<Backend>,
    /// The data-parallel rank to ask for. `None` if the backend has only one.
    pub rank: Option<u32>,
    pub reason: RoutingReason,
    pub permit: BreakerPermit,
    pub sent_request: SentRequest,
    /// The tokens that the engine is expected to prefill: the prompt, less what it has cached.
    pub prefill_tokens: f64,
    /// Whether no prefill of this gateway's was ahead of it, so that its TTFT measures the engine's speed.
    pub was_next_to_prefill: bool,
    /// The work that it found on its rank, from all gateways.
    pub work_ahead: BackendLoad,
    /// Whether another engine prefills it.
    pub is_handed_off: bool,
    pub fingerprint: RequestFingerprint,
    /// For a hedge, the backend of the attempt that it races.
    pub hedged_backend: Option<BackendId>,
    pub route: Route,
    pub prediction: CachePrediction,
    /// What the fair queue charged its tenant, if the request waited there.
    pub queue_charge: Option<QueueClaim>,
    /// Set for a turn of a conversation.
    pub session: Option<SessionRecord>,
    /// Whether it was held for room in KV memory.
    pub was_held: bool,
    /// The prompt, if the backend is a gateway that may hold it.
    pub holdable_prompt: Option<Arc<RoutingHints>>,
}

/// Identifies the slot that a request has.
#[derive(Debug, Clone, Copy)]
pub struct SlotId {
    pub backend: BackendId,
    pub rank: u32,
    pub request: SentRequest,
}

impl SlotGrant {
    pub fn slot(&self) -> SlotId {
        SlotId { backend: self.backend.id, rank: self.rank.unwrap_or(0), request: self.sent_request }
    }

    pub fn sent_at(&self) -> Instant {
        self.sent_request.sent_at
    }
}

/// How an attempt ended, as each part of the scheduler needs to know it.
#[derive(Debug, Clone, Copy)]
#[expect(clippy::struct_excessive_bools, reason = "each is for another part")]
pub struct LeaseOutcome {
    pub verdict: BreakerVerdict,
    pub limit_signal: LimitSignal,
    /// Whether it counts in the backend's `failures`, which it may do even if the verdict is neutral.
    pub is_failure: bool,
    /// Whether the engine could not be reached or has died, and so has lost its cache.
    pub is_unreachable: bool,
    /// Whether that is certain enough to mark the backend down.
    pub is_down: bool,
    pub is_credential_refused: bool,
    /// Whether the backend is a gateway that held the request for room in KV memory, and then refused it.
    pub was_held_upstream: bool,
    /// The input and output tokens that the attempt really used, if they are known.
    pub tokens: Option<f64>,
    /// The engine's token counts, if the reply was completed.
    pub usage: Option<Usage>,
    /// When the first token came, whether or not the reply was completed.
    pub first_token: Option<Instant>,
}

impl LeaseOutcome {
    /// The caller left, which says nothing for or against the backend.
    pub const ABANDONED: Self = Self {
        verdict: BreakerVerdict::Neutral,
        limit_signal: LimitSignal::Interrupted,
        is_failure: false,
        is_unreachable: false,
        is_down: false,
        is_credential_refused: false,
        was_held_upstream: false,
        tokens: None,
        usage: None,
        first_token: None,
    };

    /// The attempt failed elsewhere, before the backend had done any work on it.
    pub const UNUSED: Self = Self { limit_signal: LimitSignal::Failed, ..Self::ABANDONED };

    pub fn complete(spent: SpentTokens, usage: Usage) -> Self {
        Self {
            verdict: BreakerVerdict::Success,
            limit_signal: LimitSignal::Complete(spent),
            usage: Some(usage),
            ..Self::ABANDONED
        }
    }

    pub fn failed(fault: Fault) -> Self {
        let is_failure = matches!(fault, Fault::Backend | Fault::Gone | Fault::Credential);
        Self {
            verdict: if is_failure { BreakerVerdict::Failure } else { BreakerVerdict::Neutral },
            limit_signal: if fault == Fault::Busy { LimitSignal::Busy } else { LimitSignal::Failed },
            is_failure,
            is_unreachable: fault == Fault::Gone,
            is_credential_refused: fault == Fault::Credential,
            ..Self::ABANDONED
        }
    }
}
