//! Gives a request to other pools when its own fails, is resting or is full.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::HeaderValue;
use tokio::time::Instant;
use tower::{Service, ServiceExt};

use crate::{
    call,
    call::{
        Answer, Call, Request, RoutingHints,
        backend::ModelId,
        error::{Error, Fault},
        reply::Reply,
        timeline::Purpose,
    },
    policy::{FallbackConfig, Settings},
    protocol::headers,
};

#[derive(Clone)]
pub struct PoolFallback<S> {
    inner: S,
    policy: Arc<Settings>,
}

impl<S> PoolFallback<S> {
    pub fn new(inner: S, policy: Arc<Settings>) -> Self {
        Self { inner, policy }
    }
}

impl<S> Service<Call> for PoolFallback<S>
where
    S: Service<Call, Response = Reply, Error = Error, Future = Answer> + Clone + Send + 'static,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, call: Call) -> Answer {
        // Stored state is in one pool alone, and an answer must be ended by the model that began it.
        let is_bound = || {
            call.hints.pinned_backend.is_some()
                || call.scan.is_follow_up()
                || call.headers.contains_key(headers::RESUMING)
        };
        if call.pool.fallback.is_empty() || is_bound() {
            return self.inner.call(call);
        }
        let (first, Self { mut inner, policy }) = (self.inner.call(call.clone()), self.clone());
        Box::pin(async move {
            let error = match first.await {
                Err(error) if error.fault != Fault::Caller => error,
                answer => return answer,
            };
            let others = call.pool.fallback.iter().filter_map(|fallback| redirected(&call, fallback, &policy));
            for other in others.take_while(|_| Instant::now() < call.deadline.at) {
                let request = other.request.clone();
                if let Ok(mut reply) = inner.ready().await?.call(other).await {
                    if let Some(asked) = &mut call.timeline.record().asked {
                        asked.pool = request.pool_name.clone();
                    }
                    let names =
                        [(headers::FALLBACK, Some(&*request.pool_name)), (headers::MODEL, request.model.as_deref())];
                    let values = names
                        .into_iter()
                        .filter_map(|(header, name)| Some((header, HeaderValue::from_str(name?).ok()?)));
                    reply.headers_mut().extend(values);
                    return Ok(reply);
                }
            }
            // Why its own pool failed is what the caller can act on.
            Err(error)
        })
    }
}

/// `None` if the caller may not go there.
fn redirected(call: &Call, fallback: &FallbackConfig, policy: &Settings) -> Option<Call> {
    let pool = policy.pools.get(&fallback.pool).filter(|_| call.caller.settings.may_use_pool(&fallback.pool))?;
    if call.scan.engine_control.is_some() && !pool.trust_callers {
        return None;
    }
    let model = fallback.model.as_deref().map(|name| policy.resolve(name).to_owned()).or_else(|| call.model.clone());
    let hints = Arc::new(RoutingHints {
        model: model.as_deref().map(ModelId::of).unwrap_or_default(),
        ..(*call.hints).clone()
    });
    let mut request =
        Request { pool_name: fallback.pool.clone(), pool: pool.clone(), model, hints, ..(*call.request).clone() };
    request.aim(call::salt(pool, call.caller.owner, &call.scan).as_deref());
    call.attempts.restart(if call.chained { 1 } else { pool.retry.attempts.0 });
    Some(Call { request: Arc::new(request), purpose: Purpose::Fallback, ..call.clone() })
}
