//! The request that one attempt sends.

use std::time::Duration;

use http::{HeaderValue, Request, Uri, header};
use tokio::time::Instant;

use crate::{
    call::Attempt,
    wire::{edit::Spliced, headers},
};

pub fn request(Attempt { call, backend }: &Attempt, now: Instant) -> Request<Spliced> {
    let mut request = Request::new(call.outgoing_body());
    *request.method_mut() = call.method.clone();
    *request.uri_mut() = match (call.uri.path_and_query(), backend.endpoint.base()) {
        (Some(path), "") => Uri::from(path.clone()),
        (Some(path), base) => format!("{base}{path}").parse().unwrap_or_default(),
        (None, _) => Uri::default(),
    };

    let sent = request.headers_mut();
    sent.clone_from(&call.headers);
    // A gateway behind this one would take a continuation for another request under the same key.
    sent.remove(headers::IDEMPOTENCY_KEY);
    if !call.pool.trust_callers {
        for control in headers::ENGINE_CONTROLS {
            sent.remove(control);
        }
    }
    if let Some(key) = &call.pool.api_key {
        sent.remove(headers::API_KEY);
        sent.insert(header::AUTHORIZATION, key.0.clone());
    }
    if call.upgrade.is_some() {
        sent.extend(headers::WEBSOCKET);
    }
    sent.insert(header::HOST, backend.host.clone());
    sent.insert(headers::ATTEMPTS, call.attempts_left.into());
    if call.hints.continues.is_some() {
        sent.insert(headers::RESUMING, HeaderValue::from_static("true"));
    }
    sent.insert(headers::TIMEOUT, headers::millis((call.deadline.at - now).max(Duration::from_millis(1))));
    if let Some(traceparent) = call.timeline.record().traceparent() {
        sent.insert(headers::TRACEPARENT, headers::value(traceparent));
    }
    // vLLM takes this for its own id of the request, which must be new each time.
    if let (retries @ 1.., Some(id)) = (call.tried.len(), headers::text(&call.headers, &headers::REQUEST_ID)) {
        sent.insert(headers::REQUEST_ID, headers::value(format!("{id}-{}", retries + 1)));
    }
    request
}
