//! The tower stack that every request passes through.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, header};
use http_body::Body;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_http::{
    catch_panic::CatchPanicLayer,
    request_id::{PropagateRequestIdLayer, SetRequestIdLayer},
    sensitive_headers::SetSensitiveRequestHeadersLayer,
};

use crate::{
    app::{App, Snapshot},
    call::{drain::DrainGate, response_owners::RecordOwner},
    layers::{
        auth::Authenticate, budget::ReserveTokens, cache::ResponseCache, decode::Decode, dispatch::Dispatch,
        fallback::PoolFallback, health::HealthCheck, hedge::Hedge, idempotency::Deduplicate, models::ListModels,
        observe::Observe, rate_limit::RateLimit, request_id, respond, respond::Respond, retry::Retry,
    },
    policy::SharedFeature,
    protocol::headers,
    server::connection::state::RequestBody,
    upstream::Upstream,
};

/// A whole stack, as a listener sees it.
pub trait Stack:
    Service<Request<RequestBody>, Response = Response<Self::Body>, Error = Infallible, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
    type Body: Body<Data = Bytes, Error: Into<BoxError> + Send + Unpin> + Send + Unpin + 'static;
}

impl<S, B> Stack for S
where
    S: Service<Request<RequestBody>, Response = Response<B>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError> + Send + Unpin> + Send + Unpin + 'static,
{
    type Body = B;
}

/// One worker's stack. Call it on that worker's runtime.
///
/// The layers are put together for each request, which costs what cloning them would. So a request
/// sees one policy to its end, and a reload is one swap.
pub fn build(app: &Arc<App>) -> impl Stack + use<> {
    let (app, upstream) = (app.clone(), Upstream::new(app.network.clone()));
    service_fn(move |request| layers(&app, &app.current(), upstream.clone()).oneshot(request))
}

/// Outermost first.
fn layers(
    app: &App,
    Snapshot { policy, tenants, retries, pools, caches, store }: &Snapshot,
    upstream: Upstream,
) -> impl Stack + use<> {
    let sharing = |what| store.as_ref().filter(|store| store.shares(what)).cloned();
    ServiceBuilder::new()
        // Every response has an id, even one to a request that panicked.
        .map_request(request_id::drop_unfit_id)
        .layer(SetRequestIdLayer::x_request_id(request_id::NewRequestId))
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(SetSensitiveRequestHeadersLayer::new([header::AUTHORIZATION, headers::API_KEY]))
        .layer(CatchPanicLayer::custom(respond::after_panic))
        // Another gateway's health checks are not traffic: they are not counted, limited or logged.
        .layer_fn(|inner| HealthCheck::new(inner, pools.clone(), app.drain.clone()))
        // Outside all that can refuse, so that refusals are counted too.
        .layer_fn(|inner| Observe::new(inner, app.telemetry.clone(), policy))
        // The only place where an error becomes a status, a body and advice on retrying.
        .layer_fn(Respond::new)
        // Outside all that can wait, so that the end of a drain reaches every request.
        .layer_fn(|inner| DrainGate::new(inner, app.drain.clone()))
        // A stranger gets no further, and learns nothing.
        .layer_fn(|inner| Authenticate::new(inner, tenants.clone()))
        // Before the body is read, so that a refusal is cheap.
        .layer_fn(|inner| RateLimit::new(inner, tenants.overall.clone(), sharing(SharedFeature::Budgets)))
        // The list spans pools and takes no slot, so it leaves the stack here.
        .layer_fn(|inner| ListModels::new(inner, pools.clone(), app.network.clone()))
        // The body is read and parsed once. Every layer below is given a `Call`.
        .layer_fn(|inner| Decode::new(inner, app.buffers.clone(), app.response_owners.clone()))
        // Outside the budget of tokens, so that a repeat is not charged.
        .layer_fn(|inner| {
            Deduplicate::new(inner, app.ledger.clone(), policy.idempotency, sharing(SharedFeature::Idempotency))
        })
        // A hit needs neither tokens nor a slot, and requests that share a generation are charged once.
        .layer_fn(|inner| ResponseCache::new(inner, caches.clone()))
        // Outside retries, so that it learns which engine answered in the end.
        .layer_fn(|inner| RecordOwner::new(inner, app.response_owners.clone()))
        // Once for a request, however many attempts it takes.
        .layer_fn(|inner| ReserveTokens::new(inner, tenants.overall.clone(), sharing(SharedFeature::Budgets)))
        // Each pool has its own retries, and is given up on only when they are spent.
        .layer_fn(|inner| PoolFallback::new(inner, policy.clone()))
        // Outside the queue, so that each attempt chooses its backend afresh.
        .layer_fn(|inner| Retry::new(inner, retries.clone(), app.network.clone()))
        // Inside retries, which see a race as one attempt.
        .layer_fn(|inner| Hedge::new(inner, retries.clone()))
        // Queue, routing and breakers are one decision, which yields a slot on a backend.
        .layer_fn(|inner| Dispatch::new(inner, pools.clone()))
        .service(upstream)
}
