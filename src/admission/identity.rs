//! Pins the policy for a request, and turns away what that policy does not serve.

use std::{
    future::ready,
    sync::Arc,
    task::{Context, Poll},
};

use http::Method;
use tower::Service;

use crate::{
    call::{Answer, Identified, Inbound},
    error::{Code, Error},
    policy::Settings,
    reply::Reply,
    wire::route::{self, Route},
};

#[derive(Clone)]
pub struct Identify<S> {
    inner: S,
    policy: Arc<Settings>,
}

impl<S> Identify<S> {
    pub fn new(inner: S, policy: Arc<Settings>) -> Self {
        Self { inner, policy }
    }
}

impl<S> Service<Inbound> for Identify<S>
where
    S: Service<Identified, Response = Reply, Error = Error, Future = Answer>,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut inbound: Inbound) -> Answer {
        let policy = self.policy.clone();
        if inbound.route == Route::Unknown {
            let (method, path) = (&inbound.head.method, inbound.head.uri.path());
            let passes = policy
                .server
                .passthrough
                .iter()
                .any(|allowed| allowed.0.as_str() == path || allowed.0.matches(path) && route::is_literal(path));
            if !passes {
                return Box::pin(ready(Err(unknown_route(method, path))));
            }
            inbound.route = Route::Relayed;
            inbound.timeline.record().route = Route::Relayed;
        }
        self.inner.call(Identified { inbound, policy })
    }
}

fn unknown_route(method: &Method, path: &str) -> Error {
    let is_served = |method: &Method, path: &str| Route::of(method, path) != Route::Unknown;
    let hint = if is_served(&Method::POST, path) {
        " (it takes POST)"
    } else if is_served(method, &format!("/v1{path}")) {
        " (the client's base URL should end in /v1)"
    } else {
        ""
    };
    let route = format!("{method} {path}");
    let route = &route[..route.floor_char_boundary(200)];
    Error::new(
        Code::UnknownRoute,
        format!(
            "{route} is not a route of this gateway{hint}; to relay a path to the engines, list it in `server.passthrough`"
        ),
    )
}
