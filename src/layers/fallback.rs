//! Sends a request to other pools when its own fails, is full, has every circuit breaker open, or has
//! too short a context.

use std::sync::Arc;

use http::HeaderValue;
use tokio::time::Instant;

use crate::{
    call::{
        Call, Handler, Target,
        error::{Code, Error, Fault},
        reply::Reply,
        timeline::Purpose,
    },
    layers::Middleware,
    policy::{self, FallbackCause, Settings},
    protocol::{engine, headers, provider},
};

#[derive(Clone)]
pub struct Fallback {
    pub policy: Arc<Settings>,
}

impl Middleware for Fallback {
    async fn call(&self, call: Call, next: &impl Handler) -> Result<Reply, Error> {
        let original = may_fall_back(&call).then(|| call.clone());
        match (next.handle(call).await, original) {
            (Err(error), Some(call)) => Box::pin(self.try_others(call, error, next)).await,
            (result, _) => result,
        }
    }
}

impl Fallback {
    async fn try_others(&self, call: Call, mut error: Error, next: &impl Handler) -> Result<Reply, Error> {
        let mut causes = causes_of(&error);
        // A line of a batch waits for room instead.
        causes.retain(|cause| *cause != FallbackCause::Overloaded || !call.caller.is_batch_line());
        let is_overflow = causes.contains(&FallbackCause::ContextLength);
        for fallback in call.target.pool.fallback.iter().take_while(|_| Instant::now() < call.deadline.at) {
            let applies = fallback.priorities.contains(&call.caller.priority)
                && causes.iter().any(|cause| fallback.causes.contains(cause));
            let Some(target) = applies.then(|| self.target(&call, fallback)).flatten() else { continue };
            call.attempts.restart(if call.is_from_gateway() { 1 } else { target.pool.retry.attempts.0 });
            let other = Call { target: Arc::new(target), purpose: Purpose::Fallback, ..call.clone() };
            let mut reply = match next.handle(other).await {
                Ok(reply) => reply,
                Err(later) => {
                    let later_causes = causes_of(&later);
                    causes.extend(&later_causes);
                    // The first pool's error is what the caller can act on, unless a pool that has the context was only busy.
                    if is_overflow && !later_causes.is_empty() && !later_causes.contains(&FallbackCause::ContextLength)
                    {
                        error = later;
                    } else if later.code.is_limit() {
                        error.message =
                            format!("{}; and for the fallback `{}`, {}", error.message, fallback.pool, later.message)
                                .into();
                    }
                    continue;
                }
            };
            if let Some(served) = reply.body_mut().served_mut() {
                served.is_fallback = true;
                call.timeline.fell_back_to(&served.pool);
                let names = [(headers::FALLBACK, Some(&*served.pool)), (headers::MODEL, served.model.as_deref())];
                let values = names.map(|(header, name)| Some((header, HeaderValue::from_str(name?).ok()?)));
                reply.headers_mut().extend(values.into_iter().flatten());
            }
            return Ok(reply);
        }
        Err(error)
    }

    /// `None` if the caller may not use that pool for this request.
    fn target(&self, call: &Call, fallback: &policy::FallbackConfig) -> Option<Target> {
        let (name, pool) = self.policy.pools.get_key_value(&fallback.pool)?;
        let is_allowed = call.caller.settings.may_use_pool(name)
            && (pool.trust_callers || call.scan.engine_control.is_none())
            && pool.provider.as_ref().is_none_or(|provider| provider::serves(provider, call.uri.path()));
        let model = fallback.model.as_deref().map(|name| self.policy.resolve_exact(name).into());
        is_allowed.then(|| Target::new(call, (name, pool), model.or_else(|| call.target.model.clone()), None))
    }
}

/// There is none for a mistake that any pool would refuse, or for a budget's refusal. There are two if
/// an engine reports an overflow as its own failure.
fn causes_of(error: &Error) -> Vec<FallbackCause> {
    let by_fault = match (error.fault, error.code) {
        (Fault::Caller, _) => None,
        (_, code) if code.is_limit() || matches!(code, Code::StoreUnavailable | Code::Deferred) => None,
        (Fault::Gone, _) | (_, Code::NoBackend | Code::CircuitOpen) => Some(FallbackCause::Unavailable),
        (Fault::Busy | Fault::Refusal, _) => Some(FallbackCause::Overloaded),
        (Fault::Backend | Fault::Credential, _) => Some(FallbackCause::Failed),
    };
    let is_overflow = error.engine_body.as_deref().is_some_and(engine::is_context_overflow);
    by_fault.into_iter().chain(is_overflow.then_some(FallbackCause::ContextLength)).collect()
}

/// Stored state is in one pool alone, and an answer must be finished by the model that began it.
fn may_fall_back(call: &Call) -> bool {
    !call.target.pool.fallback.is_empty()
        && call.purpose != Purpose::Audit
        && call.target.hints.pinned_backend.is_none()
        && !call.scan.is_follow_up()
        && !call.headers.contains_key(headers::RESUMING)
}
