//! One call to an engine under a lease: how it begins, how it is sent to a rank, and whose fault its failure is.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::Instant;

use crate::{
    balance::{BackendReport, BreakerVerdict, Lease, LeaseOutcome},
    call::{
        Attempt, Call, Handler, SentAttempt, Served,
        backend::Backend,
        error::{Error, Fault},
        reply::{Deadline, Reply},
        timeline::{DispatchRecord, new_span_id},
    },
    policy::units::round_to_u64,
    protocol::{engine, headers},
};

/// A gateway that serves as a backend has the same deadline, and may report it this much sooner.
const DEADLINE_SKEW: Duration = Duration::from_millis(20);

/// Records that `call` has left the queue, and says where it is to go.
pub fn begin(call: &Call, lease: &Lease) -> Attempt {
    let grant = &lease.grant;
    let callers_choice = || call.scan.picks_rank || call.headers.contains_key(headers::DATA_PARALLEL_RANK);
    let rank = grant.rank.filter(|_| !(call.target.pool.trust_callers && callers_choice()));
    let traceparent = call.timeline.dispatched(DispatchRecord {
        at: grant.sent_at(),
        backend: grant.backend.clone(),
        rank,
        reason: grant.reason.into(),
        predicted_tokens: round_to_u64(grant.prediction.share * call.estimate.input),
        session: grant.session,
        span: new_span_id(),
    });

    Attempt {
        call: call.clone(),
        backend: grant.backend.clone(),
        rank,
        traceparent: traceparent.map(headers::value),
        remote_prefill: None,
    }
}

/// Records that `backend` is about to work on the request. From then on the request is charged for its prompt, and a hedge
/// would avoid that backend.
pub fn record_sent(call: &Call, backend: &Backend, at: Instant) {
    call.attempts.record_sent(SentAttempt { backend: backend.id, at });
}

/// Sends an attempt. If the engine has no such rank, it is sent again without one.
pub async fn send(attempt: Attempt, lease: &Lease, next: &impl Handler<Attempt>) -> Result<Reply, Error> {
    let unranked = attempt.rank.map(|rank| Box::new((rank, Attempt { rank: None, ..attempt.clone() })));
    match (next.handle(attempt).await, unranked) {
        (Err(error), Some(unranked)) if is_rank_refusal(&error, &lease.grant.backend, unranked.0) => {
            let (rank, attempt) = *unranked;
            let backend = attempt.backend.id;
            attempt
                .call
                .timeline
                .attempt(|record| record.dispatch.iter_mut().for_each(|dispatch| dispatch.rank = None));
            // The rank is dropped only if this works: the error may merely have quoted such words from the prompt.
            let reply = Box::pin(next.handle(attempt)).await?;
            lease.pool().report(backend, BackendReport::NoSuchRank(rank));
            Ok(reply)
        }
        (result, _) => result,
    }
}

/// Whether `error` says that the engine has no such rank. On a streamed `/v1/responses` vLLM only breaks the connection,
/// which counts if the engine has reported fewer ranks.
pub fn is_rank_refusal(error: &Error, backend: &Backend, rank: u32) -> bool {
    let has_reported_fewer = (1..=rank).contains(&backend.reported_ranks.load(Relaxed));
    error.is_disconnect && error.fault == Fault::Backend && has_reported_fewer
        || error.engine_body.as_deref().is_some_and(|body| engine::is_rank_refusal(body, rank))
}

pub fn served(call: &Call, lease: &Lease) -> Served {
    Served {
        pool: call.target.pool_name.clone(),
        model: call.target.model.clone(),
        backend: lease.grant.backend.clone(),
        rank: lease.grant.rank,
        is_fallback: false,
        is_resumed: false,
    }
}

/// Decides whether an attempt's failure counts against its backend.
#[derive(Clone, Copy)]
pub struct FailureClassifier {
    deadline: Deadline,
    /// The attempt was given nearly all of `timeouts.total`.
    had_full_timeout: bool,
    /// This request has failed on that backend before. One bad request must not open a breaker by itself.
    is_repeat: bool,
}

impl FailureClassifier {
    pub fn new(call: &Call, lease: &Lease) -> Self {
        let grant = &lease.grant;
        Self {
            deadline: call.deadline,
            had_full_timeout: call.deadline.at - grant.sent_at() >= call.target.pool.timeouts.total.0.mul_f64(0.9),
            is_repeat: !grant.permit.is_probe
                && call.attempts.failed().iter().any(|failed| failed.backend == grant.backend.id),
        }
    }

    pub fn classify(self, error: &Error, now: Instant) -> LeaseOutcome {
        let is_past_deadline = now + DEADLINE_SKEW >= self.deadline.at;
        match error.fault {
            Fault::Backend | Fault::Caller
                if is_past_deadline && (self.deadline.by_caller || !self.had_full_timeout) =>
            {
                LeaseOutcome::ABANDONED
            }
            Fault::Backend if self.is_repeat => {
                LeaseOutcome { verdict: BreakerVerdict::Neutral, ..LeaseOutcome::failed(Fault::Backend) }
            }
            // One caller's spent budget says nothing of the backend's room.
            Fault::Busy if headers::is_caller_rate_limit(error.status, &error.headers) => {
                LeaseOutcome::failed(Fault::Caller)
            }
            // A connection that times out, or fails at this end, does not show that the engine is dead.
            Fault::Gone => {
                let is_down = error.was_refused || error.is_disconnect || error.engine_status.is_some();
                LeaseOutcome { is_down, ..LeaseOutcome::failed(Fault::Gone) }
            }
            fault => LeaseOutcome::failed(fault),
        }
    }
}
