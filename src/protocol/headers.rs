//! Header names, and the rules on which headers cross the gateway.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use smallvec::SmallVec;

use super::metrics::BackendLoad;
use crate::policy::units::round_to_u64;

pub const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
pub const ACCEL_BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");
pub const ATTEMPTS: HeaderName = HeaderName::from_static("x-sluicegate-attempts");
pub const BACKEND: HeaderName = HeaderName::from_static("x-sluicegate-backend");
pub const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
pub const FALLBACK: HeaderName = HeaderName::from_static("x-sluicegate-fallback");
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub const LOAD: HeaderName = HeaderName::from_static("x-sluicegate-load");
pub const MODEL: HeaderName = HeaderName::from_static("x-sluicegate-model");
pub const PRIORITY: HeaderName = HeaderName::from_static("x-sluicegate-priority");
pub const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const RESUMING: HeaderName = HeaderName::from_static("x-sluicegate-resuming");
pub const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
pub const SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");
pub const SESSION: HeaderName = HeaderName::from_static("x-sluicegate-session");
pub const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");
pub const TENANT: HeaderName = HeaderName::from_static("x-tenant");
pub const TIMEOUT: HeaderName = HeaderName::from_static("x-sluicegate-timeout");
pub const TRACE_ID: HeaderName = HeaderName::from_static("x-sluicegate-trace-id");
pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

const EMPTY: HeaderValue = HeaderValue::from_static("");
pub const CLOSE: HeaderValue = HeaderValue::from_static("close");
pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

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
    const EVENT_STREAM: &str = "text/event-stream";
    text(headers, &header::CONTENT_TYPE)
        .and_then(|kind| kind.get(..EVENT_STREAM.len()))
        .is_some_and(|kind| kind.eq_ignore_ascii_case(EVENT_STREAM))
}

/// Whether a 429 comes from a gateway's or a provider's limit on one caller, and not from an overloaded engine. Engines
/// send no rate-limit headers.
pub fn is_caller_rate_limit(status: StatusCode, headers: &HeaderMap) -> bool {
    status == StatusCode::TOO_MANY_REQUESTS
        && headers.keys().any(|name| name == SHOULD_RETRY || name.as_str().contains("ratelimit"))
}

/// Formats `x-sluicegate-load`, in which a gateway reports its load to the gateways in front of it.
pub fn load_value(load: BackendLoad) -> HeaderValue {
    value(format!("requests={}, prefill={}", round_to_u64(load.requests), round_to_u64(load.prefill)))
}

/// Parses `x-sluicegate-load`.
pub fn parse_load(headers: &HeaderMap) -> Option<BackendLoad> {
    let members = text(headers, &LOAD)?.split(',').filter_map(|member| member.trim().split_once('='));
    let count = |name| members.clone().find(|member| member.0 == name)?.1.parse::<u32>().ok().map(f64::from);
    Some(BackendLoad { requests: count("requests")?, prefill: count("prefill")? })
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
