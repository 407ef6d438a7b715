//! Decides which requests are cacheable, and computes their cache keys.

use blake3::Hasher;

use crate::{
    call::{Call, Request},
    policy::CacheCondition,
    protocol::{canonical, route::Route},
};

/// The request headers in the key: those that change a response's shape, and credentials that an engine would check.
const VARY_HEADERS: [&str; 6] =
    ["authorization", "x-api-key", "api-key", "anthropic-version", "anthropic-beta", "openai-beta"];

/// A hash of a request's owner, canonical body, path, pool, model and `VARY_HEADERS`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheKey(pub [u8; 32]);

/// Whether the policy allows caching the request. One that depends on state in an engine is never cached.
pub fn is_cacheable(request: &Request, when: CacheCondition) -> bool {
    // A missing temperature is not deterministic: every engine samples by default.
    let is_deterministic = request.route == Route::Embeddings || request.scan.temperature == Some(0.0);
    (is_deterministic || when == CacheCondition::Always)
        && !request.scan.is_follow_up()
        && request.scan.engine_control.is_none()
}

impl CacheKey {
    /// The key of a request, or `None` if its body cannot be cached. `skipped_value` is the offset in the body of a
    /// JSON value to leave out, which the semantic cache uses to hash everything but the question.
    pub fn of(request: &Call, skipped_value: Option<usize>) -> Option<Self> {
        let mut hash = Hasher::new();
        hash.update(&request.caller.owner.0).update(&canonical::digest(request.route, &request.body, skipped_value)?);
        let target = request.uri.path_and_query().map_or("", |target| target.as_str());
        let fields =
            [target, &request.target.pool_name, request.target.model.as_deref().unwrap_or_default()].map(str::as_bytes);
        let headers = VARY_HEADERS.into_iter().flat_map(|name| {
            request.headers.get_all(name).into_iter().flat_map(|value| [name.as_bytes(), value.as_bytes()])
        });
        for field in fields.into_iter().chain(headers) {
            hash.update(&(field.len() as u64).to_le_bytes()).update(field);
        }
        Some(Self(hash.finalize().into()))
    }
}
