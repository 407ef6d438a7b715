//! Authentication: finds which tenant is calling. It refuses unknown callers, and routes that are not served.

mod credentials;
mod jwt;
pub mod registry;

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Method, header};

use self::registry::TenantRegistry;
use crate::{
    call::{
        Authenticated, Handler, Inbound,
        error::{Code, Error},
        reply::Reply,
        tenant::Caller,
    },
    layers::Middleware,
    policy::{Priority, Settings},
    protocol::{
        headers,
        route::{self, Route},
    },
};

#[derive(Clone)]
pub struct Authenticate {
    pub tenants: Arc<TenantRegistry>,
}

impl Middleware<Box<Inbound>, Authenticated> for Authenticate {
    async fn call(&self, mut inbound: Box<Inbound>, next: &impl Handler<Authenticated>) -> Result<Reply, Error> {
        let caller = self.authenticate(&mut inbound)?;
        next.handle(Authenticated { inbound, caller }).await
    }
}

impl Authenticate {
    fn authenticate(&self, Inbound { head, body, route, timeline }: &mut Inbound) -> Result<Caller, Error> {
        let policy = self.tenants.policy();
        if *route == Route::Relayed && head.uri.path() == route::REALTIME {
            headers::move_subprotocol_key(&mut head.headers);
        }
        // Read now, since a tenant's hop-by-hop headers are removed below.
        let wants_websocket = *route == Route::Unknown && head.headers.contains_key(header::UPGRADE);
        let mut caller = self.tenants.find(&head.headers, body.peer(), body.started())?;
        if let Some(asked) = requested_priority(&head.headers)? {
            caller.priority = if policy.tenants.is_some() { asked.max(caller.priority) } else { asked };
        }
        replace_credentials(&mut head.headers, &caller, policy);
        timeline.authenticated(&caller);
        if *route == Route::Unknown && policy.batches.is_some() && route::is_files_or_batches(head.uri.path()) {
            *route = Route::Jobs;
            timeline.found_route(*route);
        }
        if *route == Route::Unknown {
            let path = head.uri.path();
            if wants_websocket && path == "/v1/responses" {
                // Codex tries a WebSocket first, and falls back at once only on this status.
                return Err(Error::new(
                    Code::UpgradeNotServed,
                    "responses are not served over a WebSocket; send a POST",
                ));
            }
            let mut allowed = policy.server.passthrough.iter().map(|allowed| &allowed.0);
            if !allowed.any(|allowed| allowed.as_str() == path || allowed.matches(path) && route::is_normalized(path)) {
                return Err(unknown_route(&head.method, path));
            }
            *route = Route::Relayed;
            timeline.found_route(*route);
        }
        Ok(caller)
    }
}

fn invalid_credential(message: String) -> Error {
    let mut error = Error::new(Code::InvalidApiKey, message);
    error.headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    error
}

fn requested_priority(headers: &HeaderMap) -> Result<Option<Priority>, Error> {
    let Some(asked) = headers.get(headers::PRIORITY) else { return Ok(None) };
    let class = Priority::ALL.into_iter().find(|class| asked.as_bytes().eq_ignore_ascii_case(class.name().as_bytes()));
    let problem = "x-sluicegate-priority must be `interactive`, `standard` or `batch`";
    class.map(Some).ok_or_else(|| Error::new(Code::InvalidRequest, problem))
}

/// Removes a tenant's key, and adds its verified name and priority for any gateway behind this one.
fn replace_credentials(headers: &mut HeaderMap, caller: &Caller, policy: &Settings) {
    let Some(name) = &caller.tenant.name else { return };
    // Hop-by-hop headers go first. Otherwise a caller could name the headers below in `Connection`, to have them removed.
    headers::strip_hop_by_hop(headers, |name| name == header::AUTHORIZATION || name == headers::API_KEY);
    headers.insert(headers::PRIORITY, HeaderValue::from_static(caller.priority.name()));
    let header = policy.identity.as_ref().map_or(headers::TENANT, |identity| identity.header.0.clone());
    headers.insert(header, headers::value(name.actual.to_string()));
}

fn unknown_route(method: &Method, path: &str) -> Error {
    let is_served = |method: &Method, path: &str| Route::of(method, path) != Route::Unknown;
    let hint = if method == Method::OPTIONS {
        " (a browser's preflight needs `server.cors`)"
    } else if is_served(&Method::POST, path) {
        " (it takes POST)"
    } else if is_served(method, &format!("/v1{path}")) {
        " (the client's base URL should end in /v1)"
    } else if path.strip_prefix("/v1").is_some_and(|rest| is_served(method, rest)) {
        " (this client's base URL should not end in /v1)"
    } else if matches!(path, "/metrics" | "/status" | "/livez" | "/readyz") {
        " (it is on the admin port)"
    } else if route::is_files_or_batches(path) {
        " (it needs `batches` in the policy)"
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
