//! Cross-origin resource sharing (`server.cors`): answers browsers' preflights, and lets pages read our responses.

use std::time::Duration;

use http::HeaderName;
use tower::{Layer, ServiceExt, service_fn};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer, ExposeHeaders};

use crate::{
    call::{Handler, HttpRequest, error::Error, reply::Reply},
    layers::Middleware,
    policy::CorsConfig,
};

/// Chromium keeps the answer to a preflight for no longer.
const PREFLIGHT_MAX_AGE: Duration = Duration::from_hours(2);

#[derive(Clone)]
pub struct Cors(Option<Box<CorsLayer>>);

impl Cors {
    pub fn new(policy: Option<&CorsConfig>) -> Self {
        Self(policy.map(|CorsConfig { origins }| {
            let origins = origins.clone();
            let allowed = if origins.iter().any(|origin| origin.0.as_str() == "*") {
                AllowOrigin::any()
            } else {
                AllowOrigin::predicate(move |sent, _| {
                    sent.to_str().is_ok_and(|sent| origins.iter().any(|origin| origin.0.matches(sent)))
                })
            };
            let layer = CorsLayer::new()
                .allow_origin(allowed)
                .allow_methods(AllowMethods::mirror_request())
                // A `*` here would not cover `Authorization`.
                .allow_headers(AllowHeaders::mirror_request())
                .expose_headers(ExposeHeaders::list(EXPOSED.map(HeaderName::from_static)))
                .max_age(PREFLIGHT_MAX_AGE);
            Box::new(layer)
        }))
    }
}

/// The response headers that the gateway sets.
const EXPOSED: [&str; 19] = [
    "age",
    "cache-status",
    "idempotent-replayed",
    "retry-after",
    "retry-after-ms",
    "server-timing",
    "x-ratelimit-limit-requests",
    "x-ratelimit-limit-tokens",
    "x-ratelimit-remaining-requests",
    "x-ratelimit-remaining-tokens",
    "x-ratelimit-reset-requests",
    "x-ratelimit-reset-tokens",
    "x-request-id",
    "x-should-retry",
    "x-sluicegate-attempts",
    "x-sluicegate-backend",
    "x-sluicegate-fallback",
    "x-sluicegate-model",
    "x-sluicegate-trace-id",
];

impl Middleware<HttpRequest> for Cors {
    async fn call(&self, request: HttpRequest, next: &impl Handler<HttpRequest>) -> Result<Reply, Error> {
        let Some(layer) = &self.0 else { return next.handle(request).await };
        let next = next.clone();
        let service = service_fn(move |request| {
            let reply = next.handle_owned(request);
            async { reply.await.map(without_engine_cors) }
        });
        Box::pin(layer.layer(service).oneshot(request)).await
    }
}

/// vLLM and SGLang allow every origin, which would override the policy.
fn without_engine_cors(mut reply: Reply) -> Reply {
    let names = reply.headers().keys().filter(|name| name.as_str().starts_with("access-control-"));
    for name in names.cloned().collect::<Vec<_>>() {
        reply.headers_mut().remove(name);
    }
    reply
}
