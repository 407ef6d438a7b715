//! `GET /health`, by which this gateway can be another's backend.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::future::Either;
use http::{Method, Request, header};
use tower::Service;

use crate::{
    balance::Pools,
    call::{
        drain,
        drain::{Drain, Stage},
        error::{Code, Error},
        reply::{Progress, Reply, ReplyBody},
    },
    layers::respond,
    protocol::{headers, route::Dialect},
    server::connection::state::RequestBody,
};

#[derive(Clone)]
pub struct HealthCheck<S> {
    inner: S,
    pools: Arc<Pools>,
    drain: Arc<Drain>,
}

impl<S> HealthCheck<S> {
    pub fn new(inner: S, pools: Arc<Pools>, drain: Arc<Drain>) -> Self {
        Self { inner, pools, drain }
    }
}

impl<S> Service<Request<RequestBody>> for HealthCheck<S>
where
    S: Service<Request<RequestBody>, Response = Reply, Error = Infallible>,
{
    type Response = Reply;
    type Error = Infallible;
    type Future = Either<S::Future, Ready<Result<Reply, Infallible>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        if request.uri().path() != "/health" || !matches!(*request.method(), Method::GET | Method::HEAD) {
            return Either::Left(self.inner.call(request));
        }
        let reply = if self.drain.stage() > Stage::Serving {
            respond::reply(drain::refusal(), Dialect::OpenAi)
        } else if self.pools.any_usable() {
            let mut reply =
                Reply::new(ReplyBody::whole(Bytes::from_static(br#"{"status":"ok"}"#), Progress::default()));
            reply.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
            reply.headers_mut().insert(headers::LOAD, headers::load_value(self.pools.workload()));
            reply
        } else {
            respond::reply(
                Error::new(Code::NoBackend, "no backend is usable; the admin port's /status says why"),
                Dialect::OpenAi,
            )
        };
        Either::Right(ready(Ok(reply)))
    }
}
