//! Sends a request to other pools when its own fails, is full, or has every circuit breaker open.

use std::sync::Arc;

use http::HeaderValue;
use tokio::time::Instant;

use crate::{
    call::{
        Call, Handler, Target,
        error::{Error, Fault},
        reply::Reply,
        timeline::Purpose,
    },
    layers::Middleware,
    policy::{self, Settings},
    protocol::headers,
};

#[derive(Clone)]
pub struct Fallback {
    pub policy: Arc<Settings>,
}

impl Middleware for Fallback {
    async fn call(&self, call: Call, next: &impl Handler) -> Result<Reply, Error> {
        let original = may_fall_back(&call).then(|| call.clone());
        match (next.handle(call).await, original) {
            // If every pool fails, the first one's error is what the caller can act on.
            (Err(error), Some(call)) if error.fault != Fault::Caller => {
                Box::pin(self.try_others(call, next)).await.ok_or(error)
            }
            (result, _) => result,
        }
    }
}

impl Fallback {
    async fn try_others(&self, call: Call, next: &impl Handler) -> Option<Reply> {
        let targets = call.target.pool.fallback.iter().filter_map(|fallback| self.target(&call, fallback));
        for target in targets.take_while(|_| Instant::now() < call.deadline.at) {
            call.attempts.restart(if call.is_from_gateway() { 1 } else { target.pool.retry.attempts.0 });
            let other = Call { target: Arc::new(target), purpose: Purpose::Fallback, ..call.clone() };
            let Ok(mut reply) = next.handle(other).await else { continue };
            if let Some(served) = reply.body_mut().served_mut() {
                served.is_fallback = true;
                call.timeline.fell_back_to(&served.pool);
                let names = [(headers::FALLBACK, Some(&*served.pool)), (headers::MODEL, served.model.as_deref())];
                let values = names.map(|(header, name)| Some((header, HeaderValue::from_str(name?).ok()?)));
                reply.headers_mut().extend(values.into_iter().flatten());
            }
            return Some(reply);
        }
        None
    }

    /// `None` if the caller may not use that pool for this request.
    fn target(&self, call: &Call, fallback: &policy::FallbackConfig) -> Option<Target> {
        let (name, pool) = self.policy.pools.get_key_value(&fallback.pool)?;
        let is_allowed =
            call.caller.settings.may_use_pool(name) && (pool.trust_callers || call.scan.engine_control.is_none());
        let model = fallback.model.as_deref().map(|name| self.policy.resolve_exact(name).into());
        is_allowed.then(|| Target::new(call, (name, pool), model.or_else(|| call.target.model.clone()), None))
    }
}

/// Stored state is in one pool alone, and an answer must be finished by the model that began it.
fn may_fall_back(call: &Call) -> bool {
    !call.target.pool.fallback.is_empty()
        && call.target.hints.pinned_backend.is_none()
        && !call.scan.is_follow_up()
        && !call.headers.contains_key(headers::RESUMING)
}
