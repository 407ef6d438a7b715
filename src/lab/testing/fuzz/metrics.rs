//! Fuzzes the parsers of engines' metrics, model lists and headers: every value that they return is in range.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::json;

use crate::{
    call::timeline::TraceContext,
    protocol::{cache_control::CacheControl, headers, metrics, model_list::ModelList},
};

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    assert_eq!(metrics::parse_rank_gauges(&text, 3).len(), 3);
    assert!(metrics::parse_gauges(&text).is_none_or(|gauges| gauges.kv_use.is_finite() && gauges.kv_use >= 0.0));
    metrics::parse_adapters(&text);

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
