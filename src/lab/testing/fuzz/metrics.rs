//! Fuzzes the parsers of engines' metrics, model lists, settings, errors and headers, and of issuers' keys: every value that they return is in range.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde_json::json;

use crate::{
    call::timeline::TraceContext,
    policy::KeySet,
    protocol::{
        cache_control::CacheControl, headers, metrics, model_list::ModelList, provider, server_info::ServerInfo,
    },
};

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    assert_eq!(metrics::parse_rank_gauges(&text, 3).len(), 3);
    assert!(metrics::parse_gauges(&text).is_none_or(|gauges| gauges.kv_use.is_finite() && gauges.kv_use >= 0.0));
    metrics::parse_adapters(&text);
    assert!(metrics::parse_kv_capacity(&text).is_none_or(f64::is_finite));
    assert!(ServerInfo::parse(input).is_none_or(|info| info.ranks() > 0));
    assert!(KeySet::parse(input).ok().is_none_or(|keys| keys.len() > 0));
    provider::error_names(input);

    if let Ok(models) = serde_json::from_slice::<ModelList>(input) {
        let again: ModelList = serde_json::from_value(json!(models)).expect("a list that we wrote");
        assert_eq!(json!(again), json!(models));
        assert_eq!((again.owner(), again.adapter_names().count()), (models.owner(), models.adapter_names().count()));
    }

    let header = |line: &[u8]| {
        let (name, value) = line.split_at(memchr::memchr(b':', line)?);
        Some((HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(value[1..].trim_ascii()).ok()?))
    };
    check_headers(input.split(|byte| *byte == b'\n').filter_map(header).take(100).collect());
}

fn check_headers(mut sent: HeaderMap) {
    assert!(CacheControl::parse(&sent).max_age <= Some(Duration::from_secs(1_000_000_000)));
    assert!(headers::retry_after(&sent, SystemTime::UNIX_EPOCH) <= Some(Duration::from_hours(24)));
    assert!(
        provider::pause(StatusCode::TOO_MANY_REQUESTS, &sent, SystemTime::UNIX_EPOCH) <= Some(Duration::from_hours(24))
    );
    if let Some(load) = headers::parse_load(&sent) {
        assert_eq!(
            headers::parse_load(&HeaderMap::from_iter([(headers::LOAD, headers::load_value(load))])),
            Some(load)
        );
    }
    let traceparent = headers::text(&sent, &headers::TRACEPARENT);
    if let TraceContext { id, parent: Some(parent), .. } = TraceContext::new(traceparent, None) {
        assert_eq!(traceparent.and_then(|text| text.get(2..53)), Some(&*format!("-{id:032x}-{parent:016x}-")));
    }
    headers::is_event_stream(&sent);
    headers::strip_per_request(&mut sent);
}
