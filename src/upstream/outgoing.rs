//! The request that one attempt sends.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, header};
use smallvec::SmallVec;
use tokio::time::Instant;

use crate::{
    call::Attempt,
    policy::ProviderConfig,
    protocol::{edit::EditedBody, engine, headers, http1::EncodedRequest, provider, stream_options::UsageRequest},
};

pub fn request(attempt: &Attempt, usage: UsageRequest, now: Instant) -> EncodedRequest {
    let Attempt { call, backend, .. } = attempt;
    if let Some(config) = &backend.provider {
        return to_provider(attempt, config, usage);
    }
    let own = own_headers(attempt, now);
    let is_passed_on = |name: &HeaderName| {
        // A gateway behind this one would take a continuation for another request under the same key.
        name != headers::IDEMPOTENCY_KEY
            && (call.target.pool.trust_callers || !engine::is_control_header(name))
            && (backend.credential.is_none() || name != headers::API_KEY)
            // A compressed message could not be checked for its model.
            && (name != header::SEC_WEBSOCKET_EXTENSIONS || call.caller.settings.models.is_none())
            && own.iter().all(|(own, _)| own != name)
    };
    let own = own.iter().map(|(name, value)| (name, value));
    let sent = own.chain(call.headers.iter().filter(|(name, _)| is_passed_on(name)));
    EncodedRequest::new(
        &call.method,
        (&backend.host, backend.endpoint.base(), call.target.uri.as_deref().unwrap_or(&call.uri)),
        sent,
        call.outgoing_body(usage),
    )
}

/// A provider is sent only the body with its type, the pool's credential, and what the policy lists.
fn to_provider(
    Attempt { call, backend, traceparent, .. }: &Attempt,
    config: &ProviderConfig,
    usage: UsageRequest,
) -> EncodedRequest {
    let mut sent = HeaderMap::new();
    for name in config.forward_headers.iter().map(|name| &name.0) {
        let own = traceparent.as_ref().filter(|_| name == headers::TRACEPARENT);
        for value in own.into_iter().chain(call.headers.get_all(name).iter().filter(|_| own.is_none())) {
            sent.append(name, value.clone());
        }
    }
    let content_type =
        if call.route.is_parsed() { Some(headers::JSON) } else { call.headers.get(header::CONTENT_TYPE).cloned() };
    sent.extend(content_type.map(|value| (header::CONTENT_TYPE, value)));
    for (name, value) in config
        .headers
        .iter()
        .map(|(name, value)| (&name.0, &value.0))
        .chain(backend.credential.as_ref().map(|key| (&header::AUTHORIZATION, key)))
    {
        sent.insert(name, value.clone());
    }
    let has_rewrites = !config.drop.is_empty() || !config.rename.is_empty();
    let rewritten =
        has_rewrites.then(|| provider::rewritten_body(config, &call.outgoing_body(usage).into_vec())).flatten();
    let body = rewritten.map_or_else(|| call.outgoing_body(usage), |body| EditedBody::new(&body.into(), []));
    let uri = provider::uri(config, &call.uri).unwrap_or_default();
    EncodedRequest::new(&call.method, (&backend.host, backend.endpoint.base(), &uri), &sent, body)
}

/// The headers that the gateway sets. They replace the caller's of the same names.
fn own_headers(
    Attempt { call, backend, rank, traceparent, .. }: &Attempt,
    now: Instant,
) -> SmallVec<[(HeaderName, HeaderValue); 4]> {
    let mut own = SmallVec::from_iter([
        (headers::ATTEMPTS, call.attempts.remaining().into()),
        (headers::TIMEOUT, headers::millis((call.deadline.at - now).max(Duration::from_millis(1)))),
    ]);
    if let Some(credential) = &backend.credential {
        own.push((header::AUTHORIZATION, credential.clone()));
    }
    if let Some(rank) = rank {
        own.push((headers::DATA_PARALLEL_RANK, (*rank).into()));
    }
    if call.upgrade.is_some() {
        own.extend(headers::WEBSOCKET);
    }
    if call.target.hints.continues.is_some() {
        own.push((headers::RESUMING, HeaderValue::from_static("true")));
    }
    if let Some(traceparent) = traceparent {
        own.push((headers::TRACEPARENT, traceparent.clone()));
    }
    // vLLM takes this for its own id of the request, which must be new each time.
    if let retries @ 1.. = call.attempts.failed().len()
        && let Some(id) = headers::text(&call.headers, &headers::REQUEST_ID)
    {
        own.push((headers::REQUEST_ID, headers::value(format!("{id}-{}", retries + 1))));
    }
    own
}
