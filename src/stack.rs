//! The whole request path: every layer, outermost first, with the reason for its place.

use std::sync::Arc;

use http::header;
use tower::{Service, ServiceBuilder, service_fn};
use tower_http::sensitive_headers::SetSensitiveRequestHeadersLayer;

use crate::{
    app::{App, PerSnapshot, Snapshot},
    call::{
        Decoded, Handler, HttpRequest, ReplyFuture, buffers::BufferBudget, drain::InFlightRequests, error::Error,
        reply::Reply,
    },
    layers::{
        Middleware,
        auth::Authenticate,
        budget::{Meter, ReserveTokens},
        cache::ResponseCache,
        catch_panic::CatchPanic,
        cors::Cors,
        decode::Decode,
        dispatch::Dispatch,
        drain::DrainGate,
        fallback::Fallback,
        health::AnswerHealth,
        hedge::Hedge,
        idempotency::Deduplicate,
        jobs::{AcceptBackground, ResolvePrevious, ServeJobs},
        keep_alive::KeepAlive,
        loop_guard::LoopGuard,
        models::ListModels,
        observe::Observe,
        rate_limit::RateLimit,
        request_id::RequestId,
        respond::Respond,
        response_owner::RecordOwner,
        resume::Resume,
        retry::Retry,
        route::Router,
    },
    policy::SharedFeature,
    protocol::headers,
    telemetry::Recorder,
    upstream::Upstream,
};

/// A stack of layers that takes an `In`.
pub trait Stack<In>:
    Service<In, Response = Reply, Error = Error, Future = ReplyFuture> + Clone + Send + Sync + 'static
{
}

impl<S, In> Stack<In> for S where
    S: Service<In, Response = Reply, Error = Error, Future = ReplyFuture> + Clone + Send + Sync + 'static
{
}

/// What one worker keeps across reloads.
struct WorkerState {
    requests: Arc<InFlightRequests>,
    recorder: Arc<Recorder>,
    upstream: Upstream,
}

/// One worker's stack. Call this on that worker's runtime.
///
/// The layers are built once for each policy snapshot. A request holds on to the ones that it began with, so it sees
/// one policy to its end.
pub fn build(app: &Arc<App>) -> impl Stack<HttpRequest> + use<> {
    let worker = WorkerState {
        requests: app.drain.register_worker(),
        recorder: Arc::new(app.telemetry.recorder()),
        upstream: Upstream::new(app.network.clone()),
    };
    let shared = app.clone();
    let layers = PerSnapshot::new(app, move |snapshot| outer(&shared, snapshot, &worker));
    ServiceBuilder::new()
        // Marks keys before any layer sees them, so that printing a request never shows one.
        .layer(SetSensitiveRequestHeadersLayer::new([header::AUTHORIZATION, headers::API_KEY]))
        .service(service_fn(move |request| layers.get().call(request)))
}

/// The layers that deal with an HTTP caller, on top of the [`inner`] ones.
fn outer(app: &App, snapshot: &Snapshot, worker: &WorkerState) -> impl Stack<HttpRequest> + use<> {
    let Snapshot { policy, tenants, pools, .. } = snapshot;
    let requests = &worker.requests;
    let observe = Observe {
        recorder: worker.recorder.clone(),
        requests: requests.clone(),
        sampler: app.telemetry.sampler(&policy.telemetry),
        is_tls: policy.server.tls.is_some(),
    };
    let buffers = BufferBudget { buffers: app.buffers.clone(), max_bytes: policy.server.max_buffered.0 };
    ServiceBuilder::new()
        // A preflight has no key, and a page must be able to read every response, refusals too.
        .layer(Cors::new(policy.server.cors.as_ref()).layer())
        // Every response has an id, even one to a request that panicked.
        .layer(RequestId.layer())
        .layer(CatchPanic.layer())
        // Another gateway's health checks are not traffic: they are not counted, limited or logged.
        .layer(AnswerHealth { pools: pools.clone(), drain: app.drain.clone() }.layer())
        // Outside all that can refuse, so that refusals are counted too.
        .layer(observe.layer())
        // Below here a failure is an `Error`. Above, it is a response.
        .layer(Respond.layer())
        // Outside all that can wait, so that the end of a drain reaches every request.
        .layer(DrainGate { drain: app.drain.clone(), requests: requests.clone() }.layer())
        // Before any budget is spent on a request that is going round in circles.
        .layer(LoopGuard { via: app.via.clone() }.layer())
        // An unknown caller gets no further, and learns nothing.
        .layer(Authenticate { tenants: tenants.clone() }.layer())
        // Before the body is read, so that a refusal is cheap.
        .layer(
            RateLimit { overall: tenants.overall.clone(), store: snapshot.store_for(SharedFeature::Budgets) }.layer(),
        )
        // The list of models spans pools and takes no slot, so it leaves the stack here.
        .layer(ListModels { policy: policy.clone(), pools: pools.clone(), network: app.network.clone() }.layer())
        // So do files and batches. A file is written as it arrives, and never held whole.
        .layer(ServeJobs { jobs: app.jobs_under(policy) }.layer())
        // The body is read and parsed once.
        .layer(Decode { policy: policy.clone(), buffers }.layer())
        // Outside every wait: for a shared generation, in the queue, for prefill, and between attempts.
        .layer(KeepAlive { interval: policy.server.keep_alive.0 }.layer())
        .service(inner(app, snapshot, worker.upstream.clone()))
}

/// The layers that serve a request which has been read. They need no connection to a caller.
pub fn inner(app: &App, snapshot: &Snapshot, upstream: Upstream) -> impl Stack<Decoded> + Handler<Decoded> + use<> {
    let Snapshot { policy, tenants, retries, pools, caches, .. } = snapshot;
    let ledger = policy.counts_usage().then(|| app.accounting.ledger.clone());
    let idempotency_store = snapshot.store_for(SharedFeature::Idempotency);
    ServiceBuilder::new()
        // Before routing, which looks up the engine that has a stored response.
        .layer(ResolvePrevious { jobs: app.jobs_under(policy) }.layer())
        // Chooses the pool and the model. Every layer below is given a `Call`.
        .layer(Router { policy: policy.clone(), owners: app.response_owners.clone() }.layer())
        // Outside the token budget, so that a repeated request is not charged.
        .layer(
            Deduplicate { table: app.idempotency.clone(), policy: policy.idempotency, store: idempotency_store }
                .layer(),
        )
        // After routing, so that an unknown model is refused at once. The runner sends the request down the stack again.
        .layer(AcceptBackground { jobs: app.jobs_under(policy) }.layer())
        // A hit needs neither tokens nor a slot, and requests that share a generation are charged once.
        .layer(ResponseCache { caches: caches.clone(), policy: policy.clone(), ledger: ledger.clone() }.layer())
        // Outside retries, so that it learns which backend answered in the end.
        .layer(RecordOwner { owners: app.response_owners.clone() }.layer())
        // Once for a request, however many attempts it takes.
        .layer(
            ReserveTokens {
                overall: tenants.overall.clone(),
                background: app.background_reservations.clone(),
                store: snapshot.store_for(SharedFeature::Budgets),
            }
            .layer(),
        )
        // Each pool has its own retries, and is given up on only when they are spent.
        .layer(Fallback { policy: policy.clone() }.layer())
        // Inside the fallback, since prices and these limits go by the pool and the model that are tried.
        .layer(
            Meter {
                policy: policy.clone(),
                overall: tenants.overall.clone(),
                store: snapshot.store_for(SharedFeature::Budgets),
                background: app.background_reservations.clone(),
                ledger,
            }
            .layer(),
        )
        // Outside the queue, so that each attempt picks its backend afresh. It acts until the first event.
        .layer(Retry { budgets: retries.clone() }.layer())
        // Takes over from retries once a stream has begun.
        .layer(Resume { budgets: retries.clone(), pools: pools.clone(), network: app.network.clone() }.layer())
        // Inside retries, which see a race as one attempt.
        .layer(Hedge { budgets: retries.clone() }.layer())
        // The queue, the picker and the circuit breakers are one decision, which yields a lease on a backend.
        .layer(Dispatch { pools: pools.clone() }.layer())
        .service(upstream)
}
