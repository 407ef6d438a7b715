//! Which requests are cached, and which are the same.

use blake3::Hasher;

use crate::{
    call::Request,
    policy::CacheCondition,
    protocol::{canonical, route::Route},
};

/// Headers that change the shape of an answer, and credentials that an engine would have checked.
const VARIES_BY: [&str; 6] =
    ["authorization", "x-api-key", "api-key", "anthropic-version", "anthropic-beta", "openai-beta"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 32]);

pub fn is_cacheable(request: &Request, when: CacheCondition) -> bool {
    // With no temperature, every engine samples.
    let is_deterministic = request.route == Route::Embeddings || request.scan.temperature == Some(0.0);
    (is_deterministic || when == CacheCondition::Always)
        && !request.scan.is_follow_up()
        && request.scan.engine_control.is_none()
}

impl Key {
    /// Of everything but the value that begins at `hole` in the body. `None` if the body cannot be cached.
    pub fn of(request: &Request, hole: Option<usize>) -> Option<Self> {
        let mut hash = Hasher::new();
        hash.update(&request.caller.owner.0).update(&canonical::digest(request.route, &request.body, hole)?);
        let target = request.uri.path_and_query().map_or("", |target| target.as_str());
        let named = [target, &request.pool_name, request.model.as_deref().unwrap_or_default()].map(str::as_bytes);
        let headers = VARIES_BY.into_iter().flat_map(|name| {
            request.headers.get_all(name).into_iter().flat_map(|value| [name.as_bytes(), value.as_bytes()])
        });
        for field in named.into_iter().chain(headers) {
            hash.update(&(field.len() as u64).to_le_bytes()).update(field);
        }
        Some(Self(hash.finalize().into()))
    }
}
