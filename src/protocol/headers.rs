//! Header names, and the rules on which headers cross the gateway.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use smallvec::SmallVec;

use super::metrics::{BackendLoad, LoadReport};
use crate::policy::units::round_to_u64;

pub const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
pub const ACCEL_BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");
pub const ANTHROPIC_VERSION: HeaderName = HeaderName::from_static("anthropic-version");
pub const ATTEMPTS: HeaderName = HeaderName::from_static("x-sluicegate-attempts");
pub const BACKEND: HeaderName = HeaderName::from_static("x-sluicegate-backend");
pub const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
pub const DATA_PARALLEL_RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");
pub const FALLBACK: HeaderName = HeaderName::from_static("x-sluicegate-fallback");
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub const HELD: HeaderName = HeaderName::from_static("x-sluicegate-held");
pub const LOAD: HeaderName = HeaderName::from_static("x-sluicegate-load");
pub const MODEL: HeaderName = HeaderName::from_static("x-sluicegate-model");
pub const PRIORITY: HeaderName = HeaderName::from_static("x-sluicegate-priority");
pub const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const RESUMING: HeaderName = HeaderName::from_static("x-sluicegate-resuming");
pub const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
pub const SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");
/// A `&str`, so that it can be used in a `match`.
pub const SESSION: &str = "x-sluicegate-session";
pub const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");
pub const TENANT: HeaderName = HeaderName::from_static("x-tenant");
pub const TIMEOUT: HeaderName = HeaderName::from_static("x-sluicegate-timeout");
pub const TRACE_ID: HeaderName = HeaderName::from_static("x-sluicegate-trace-id");
pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

const EMPTY: HeaderValue = HeaderValue::from_static("");
pub const CLOSE: HeaderValue = HeaderValue::from_static("close");
pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// The headers of a stream of events. The second stops an nginx in front from buffering it.
pub const EVENT_STREAM: [(HeaderName, HeaderValue); 2] = [
    (header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream")),
    (ACCEL_BUFFERING, HeaderValue::from_static("no")),
];
/// The headers that ask for, or accept, an upgrade to WebSocket.
pub const WEBSOCKET: [(HeaderName, HeaderValue); 2] = [
    (header::CONNECTION, HeaderValue::from_static("upgrade")),
    (header::UPGRADE, HeaderValue::from_static("websocket")),
];

/// Removes the hop-by-hop headers (RFC 9110, section 7.6.1), the framing headers, and any for which `also` is true.
pub fn strip_hop_by_hop(headers: &mut HeaderMap, also: impl Fn(&HeaderName) -> bool) {
    let named_in_connection: SmallVec<[&str; 2]> = headers
        .get_all(header::CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(',').map(str::trim))
        .collect();
    let is_hop_by_hop = |name: &str| {
        matches!(
            name,
            "connection"
                | "content-length"
                | "expect"
                | "keep-alive"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "proxy-connection"
                | "te"
                | "trailer"
                | "transfer-encoding"
                | "upgrade"
        ) || named_in_connection.iter().any(|token| token.eq_ignore_ascii_case(name))
    };
    let to_remove: SmallVec<[HeaderName; 4]> =
        headers.keys().filter(|name| is_hop_by_hop(name.as_str()) || also(name)).cloned().collect();
    drop(named_in_connection);
    for name in to_remove {
        headers.remove(name);
    }
}

/// Prepares a stored reply for another request: removes the rate-limit and load headers, which are out of date, and the
/// hop-by-hop ones.
pub fn strip_per_request(headers: &mut HeaderMap) {
    strip_hop_by_hop(headers, |name| name.as_str().starts_with("x-ratelimit-") || name == LOAD);
}

/// Copies headers for long-term storage. Received values are slices of a connection's buffer, and would pin all of it.
pub fn deep_copy(headers: &HeaderMap) -> HeaderMap {
    headers.iter().map(|(name, value)| (name.clone(), concat_value(&[value.as_bytes()]))).collect()
}

/// A header's value, if it is present and is visible ASCII.
pub fn text<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The items of a comma-separated value.
pub fn list_items(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    value.as_bytes().split(|byte| *byte == b',').map(<[u8]>::trim_ascii)
}

/// The name that the caller gave its conversation, in our header or in a coding agent's own.
pub fn session(headers: &HeaderMap) -> Option<SessionName<'_>> {
    // One pass over the few names costs less than hashing each of these.
    let names = headers.iter().filter(|(_, value)| !value.is_empty()).filter_map(|(name, value)| match name.as_str() {
        SESSION => Some(SessionName::Explicit(value.as_bytes())),
        "x-claude-code-session-id" | "session-id" | "session_id" | "x-session-id" | "x-session-affinity" => {
            Some(SessionName::Agent(value.as_bytes()))
        }
        _ => None,
    });
    names.min()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SessionName<'a> {
    /// It was given for routing's sake, and names one conversation.
    Explicit(&'a [u8]),
    /// It names one run of a coding agent, which may hold unrelated prompts: subagents', or a request for a title.
    Agent(&'a [u8]),
}

/// A browser cannot set a WebSocket's headers, so OpenAI's SDK sends its key as a subprotocol with this prefix.
const KEY_SUBPROTOCOL: &[u8] = b"openai-insecure-api-key.";

/// Moves an API key from a WebSocket's subprotocols to `Authorization`, where the rules for any other key apply to it.
pub fn move_subprotocol_key(headers: &mut HeaderMap) {
    let offered = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).into_iter().flat_map(list_items);
    let (keys, others): (Vec<_>, Vec<_>) = offered.partition(|protocol| protocol.starts_with(KEY_SUBPROTOCOL));
    let Some(key) = keys.first() else { return };
    let mut bearer = concat_value(&[b"Bearer ", &key[KEY_SUBPROTOCOL.len()..]]);
    bearer.set_sensitive(true);
    match concat_value(&[&others.join(&b", "[..])]) {
        none if none.is_empty() => headers.remove(header::SEC_WEBSOCKET_PROTOCOL),
        others => headers.insert(header::SEC_WEBSOCKET_PROTOCOL, others),
    };
    headers.entry(header::AUTHORIZATION).or_insert(bearer);
}

/// A value from text that the gateway formatted itself, and that is therefore visible ASCII.
pub fn value(text: String) -> HeaderValue {
    HeaderValue::try_from(text).unwrap_or(EMPTY)
}

/// Concatenates bytes that are known to be valid in a header value. It costs much less than `format!`.
pub fn concat_value(parts: &[&[u8]]) -> HeaderValue {
    let mut text = SmallVec::<[u8; 64]>::new();
    for part in parts {
        text.extend_from_slice(part);
    }
    HeaderValue::from_bytes(&text).unwrap_or(EMPTY)
}

/// A time as `1500ms`, rounded down.
pub fn millis(time: Duration) -> HeaderValue {
    let millis = time.as_secs().saturating_mul(1000).saturating_add(time.subsec_millis().into());
    concat_value(&[itoa::Buffer::new().format(millis).as_bytes(), b"ms"])
}

/// An id as 32 hexadecimal digits.
pub fn hex(id: u128) -> HeaderValue {
    let mut digits = [0; 32];
    hex::encode_to_slice(id.to_be_bytes(), &mut digits)
        .map_or(EMPTY, |()| HeaderValue::from_bytes(&digits).unwrap_or(EMPTY))
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    const MEDIA_TYPE: &str = "text/event-stream";
    text(headers, &header::CONTENT_TYPE)
        .and_then(|kind| kind.get(..MEDIA_TYPE.len()))
        .is_some_and(|kind| kind.eq_ignore_ascii_case(MEDIA_TYPE))
}

/// Whether a 429 comes from a gateway's or a provider's limit on one caller, and not from an overloaded engine. Engines
/// send no rate-limit headers.
pub fn is_caller_rate_limit(status: StatusCode, headers: &HeaderMap) -> bool {
    status == StatusCode::TOO_MANY_REQUESTS
        && headers.keys().any(|name| name == SHOULD_RETRY || name.as_str().contains("ratelimit"))
}

/// Formats `x-sluicegate-load`, in which a gateway reports its load to the gateways in front of it.
pub fn load_value(LoadReport { load, kv_room }: LoadReport) -> HeaderValue {
    let kv_room = kv_room.map(|tokens| format!(", kv_room={tokens:.0}")).unwrap_or_default();
    value(format!("requests={}, prefill={}{kv_room}", round_to_u64(load.requests), round_to_u64(load.prefill)))
}

/// Parses `x-sluicegate-load`.
pub fn parse_load(headers: &HeaderMap) -> Option<LoadReport> {
    let members = text(headers, &LOAD)?.split(',').filter_map(|member| member.trim().split_once('='));
    let member = |name| members.clone().find(|member| member.0 == name).map(|member| member.1);
    let count = |name| member(name)?.parse::<u32>().ok().map(f64::from);
    let kv_room = member("kv_room").and_then(|tokens| tokens.parse::<i32>().ok()).map(f64::from);
    Some(LoadReport { load: BackendLoad { requests: count("requests")?, prefill: count("prefill")? }, kv_room })
}

/// The delay in `retry-after-ms`, or else in `Retry-After` (seconds or a date), capped at a day.
pub fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let number = |name, unit: f64| Duration::try_from_secs_f64(text(headers, &name)?.parse::<f64>().ok()? * unit).ok();
    let date = || {
        let date = httpdate::parse_http_date(text(headers, &header::RETRY_AFTER)?).ok()?;
        Some(date.duration_since(now).unwrap_or_default())
    };
    let wait = number(RETRY_AFTER_MS, 1e-3).or_else(|| number(header::RETRY_AFTER, 1.0)).or_else(date)?;
    Some(wait.min(Duration::from_hours(24)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_read_in_all_its_forms() {
        let wait = |pairs: &[(&'static str, &'static str)]| {
            let pairs =
                pairs.iter().map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)));
            retry_after(&pairs.collect(), SystemTime::UNIX_EPOCH).map(|wait| wait.as_millis())
        };
        assert_eq!(wait(&[("retry-after", "2")]), Some(2000));
        assert_eq!(wait(&[("retry-after", "2"), ("retry-after-ms", "1500")]), Some(1500));
        assert_eq!(wait(&[("retry-after", "Thu, 01 Jan 1970 00:00:03 GMT")]), Some(3000));
        assert_eq!(wait(&[("retry-after", "-1")]), None);
    }
}
