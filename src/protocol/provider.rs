//! How a hosted provider differs from an engine: its paths, the members that it refuses, and its rate-limit headers.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, StatusCode, Uri};
use serde_json::Value;

use super::{headers, raw_object, route::REALTIME};
use crate::policy::{ProviderApi, ProviderConfig};

/// A provider that asks for a longer pause is tried again after this.
const MAX_PAUSE: Duration = Duration::from_mins(5);
/// Of a provider's response headers, only these reach the caller. The rest describe the operator's account.
const RELAYED_HEADERS: [&str; 6] =
    ["content-type", "content-encoding", "content-disposition", "x-accel-buffering", "request-id", "x-should-retry"];

/// The only parameters of a caller's query that are passed on, and only in the lookup of a stored response.
const LOOKUP_PARAMETERS: [&str; 6] = ["stream", "starting_after", "after", "limit", "order", "include[]"];

/// Whether a provider can be sent a request for `path`. A WebSocket never is, since it needs the caller's own headers.
pub fn serves(provider: &ProviderConfig, path: &str) -> bool {
    let api = match path.strip_prefix("/v1/").and_then(|route| route.split('/').next()) {
        Some("chat") => Some(ProviderApi::Chat),
        Some("completions") => Some(ProviderApi::Completions),
        Some("embeddings") => Some(ProviderApi::Embeddings),
        Some("responses") => Some(ProviderApi::Responses),
        Some("messages") => Some(ProviderApi::Messages),
        Some("audio") => Some(ProviderApi::Audio),
        Some("images") => Some(ProviderApi::Images),
        _ => None,
    };
    path != REALTIME && provider.apis.as_ref().is_none_or(|apis| api.is_some_and(|api| apis.contains(&api)))
}

/// What follows the provider's base URL in a request for `sent`, with the provider's own query.
pub fn uri(provider: &ProviderConfig, sent: &Uri) -> Option<Uri> {
    let path = sent.path();
    // OpenAI's SDKs take a base that includes the version, and Anthropic's take one that does not.
    let keeps_version = path.starts_with("/v1/messages") && !provider.url.0.base().ends_with("/v1");
    let mut uri =
        path.strip_prefix("/v1").filter(|rest| rest.starts_with('/') && !keeps_version).unwrap_or(path).to_owned();
    let asked = form_urlencoded::parse(
        sent.query().filter(|_| path.starts_with("/v1/responses/")).unwrap_or_default().as_bytes(),
    );
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(provider.query.iter().map(|(name, value)| (name, String::from_utf8_lossy(value.0.as_bytes()))))
        .extend_pairs(asked.filter(|(name, _)| LOOKUP_PARAMETERS.contains(&&**name)))
        .finish();
    uri.extend((!query.is_empty()).then(|| format!("?{query}")));
    uri.parse().ok()
}

/// Applies `drop` and `rename` to a JSON `body`. A member that has the new name already is kept in place of the renamed one.
pub fn rewritten_body(provider: &ProviderConfig, body: &[u8]) -> Option<Vec<u8>> {
    let mut members = raw_object::of_request(body)?;
    members.retain(|name, _| !provider.drop.contains(name));
    for (from, to) in &provider.rename {
        if let Some(value) = members.shift_remove(from) {
            let kept = members.entry(to.clone()).or_insert(value);
            if kept.get() == "null" {
                *kept = value;
            }
        }
    }
    serde_json::to_vec(&members).ok()
}

/// For how long a response asks that nothing more be sent: by a 429's `Retry-After`, or by a limit that it says is used up.
pub fn pause(status: StatusCode, sent: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let asked = headers::retry_after(sent, now).filter(|_| status == StatusCode::TOO_MANY_REQUESTS);
    let used_up = sent.iter().filter(|(name, value)| *value == "0" && name.as_str().contains("ratelimit-"));
    let resets = used_up.filter(|(name, _)| name.as_str().contains("remaining")).filter_map(|(name, _)| {
        let reset = headers::text(sent, &name.as_str().replace("remaining", "reset").parse::<HeaderName>().ok()?)?;
        // Anthropic gives a time, OpenAI a duration such as `6m0s`, and Azure seconds.
        let until_time = || humantime::parse_rfc3339(reset).ok()?.duration_since(now).ok();
        until_time()
            .or_else(|| humantime::parse_duration(reset).ok())
            .or_else(|| Duration::try_from_secs_f64(reset.parse().ok()?).ok())
    });
    // A reset is when the limit is full again. Providers refill steadily, so there is room well before that.
    asked
        .or_else(|| resets.max().map(|reset| reset.min(Duration::from_secs(1).max(reset / 10))))
        .map(|pause| pause.min(MAX_PAUSE))
}

/// Removes the response headers that are not for the caller.
pub fn strip_response_headers(sent: &mut HeaderMap) {
    headers::strip_hop_by_hop(sent, |name| !RELAYED_HEADERS.contains(&name.as_str()));
}

/// The `type`, `code` and `param` of an error, as far as they are plain names. Its message may quote the prompt.
pub fn error_names(body: &[u8]) -> Vec<String> {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let is_name = |text: &&str| {
        text.len() <= 64 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
    };
    ["type", "code", "param"]
        .into_iter()
        .filter_map(|name| body["error"][name].as_str())
        .filter(is_name)
        .map(str::to_owned)
        .collect()
}
