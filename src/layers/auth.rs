//! Finds who is calling, and turns away strangers and the routes that are not served.

pub mod registry;

use std::{
    future::ready,
    sync::Arc,
    task::{Context, Poll},
};

use http::{HeaderMap, HeaderValue, Method, header};
use tower::Service;

use self::registry::TenantRegistry;
use crate::{
    call::{
        Answer, Identified, Inbound,
        error::{Code, Error},
        reply::Reply,
        tenant::Caller,
    },
    policy::{Priority, Settings},
    protocol::{headers, route, route::Route},
};

#[derive(Clone)]
pub struct Authenticate<S> {
    inner: S,
    roll: Arc<TenantRegistry>,
}

impl<S> Authenticate<S> {
    pub fn new(inner: S, roll: Arc<TenantRegistry>) -> Self {
        Self { inner, roll }
    }
}

impl<S> Service<Inbound> for Authenticate<S>
where
    S: Service<Identified, Response = Reply, Error = Error, Future = Answer>,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, inbound: Inbound) -> Answer {
        match identify(inbound, &self.roll) {
            Ok(request) => self.inner.call(request),
            Err(error) => Box::pin(ready(Err(error))),
        }
    }
}

fn identify(mut inbound: Inbound, roll: &TenantRegistry) -> Result<Identified, Error> {
    let policy = roll.policy().clone();
    let mut caller = roll.find(&inbound.head.headers, inbound.upload.peer(), inbound.upload.started())?;
    if let Some(asked) = priority(&inbound.head.headers)? {
        caller.priority = if policy.tenants.is_some() { asked.max(caller.priority) } else { asked };
    }
    vouch(&mut inbound.head.headers, &caller, &policy);

    let mut record = inbound.timeline.record();
    (record.tenant, record.priority) = (caller.tenant.name.clone(), caller.priority);
    if inbound.route == Route::Unknown {
        let path = inbound.head.uri.path();
        let mut allowed = policy.server.passthrough.iter().map(|allowed| &allowed.0);
        if !allowed.any(|allowed| allowed.as_str() == path || allowed.matches(path) && route::is_normalized(path)) {
            return Err(unknown_route(&inbound.head.method, path));
        }
        (inbound.route, record.route) = (Route::Relayed, Route::Relayed);
    }
    drop(record);
    Ok(Identified { inbound, policy, caller })
}

fn priority(headers: &HeaderMap) -> Result<Option<Priority>, Error> {
    let Some(asked) = headers.get(headers::PRIORITY) else { return Ok(None) };
    let class = Priority::ALL.into_iter().find(|class| asked.as_bytes().eq_ignore_ascii_case(class.name().as_bytes()));
    let problem = "x-sluicegate-priority must be `interactive`, `standard` or `batch`";
    class.map(Some).ok_or_else(|| Error::new(Code::InvalidRequest, problem))
}

/// The caller's key stops here. A gateway behind this one is told what was found, not what was claimed.
fn vouch(headers: &mut HeaderMap, caller: &Caller, policy: &Settings) {
    let Some(name) = &caller.tenant.name else { return };
    // First, or the caller could have what is added here stripped later, by naming it in `Connection`.
    headers::strip_hop_by_hop(headers, |name| name == header::AUTHORIZATION || name == headers::API_KEY);
    headers.insert(headers::PRIORITY, HeaderValue::from_static(caller.priority.name()));
    let header = policy.identity.as_ref().map_or(headers::TENANT, |identity| identity.header.0.clone());
    headers.insert(header, headers::value(name.actual.to_string()));
}

fn unknown_route(method: &Method, path: &str) -> Error {
    let is_served = |method: &Method, path: &str| Route::of(method, path) != Route::Unknown;
    let hint = if is_served(&Method::POST, path) {
        " (it takes POST)"
    } else if is_served(method, &format!("/v1{path}")) {
        " (the client's base URL should end in /v1)"
    } else if path.strip_prefix("/v1").is_some_and(|rest| is_served(method, rest)) {
        " (this client's base URL should not end in /v1)"
    } else if matches!(path, "/metrics" | "/status" | "/livez" | "/readyz") {
        " (it is on the admin port)"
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
