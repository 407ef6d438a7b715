//! What routing needs to know of a request.

use http::HeaderMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    call::{
        RoutingHints,
        backend::{BackendId, ModelId},
    },
    protocol::{headers, prefix::PromptPrefix, request::ScannedRequest},
};

/// Takes the prefix out of `scan`. An engine shares no cache between models or salts, so neither do their hashes.
pub fn of(
    scan: &mut ScannedRequest,
    sent: &HeaderMap,
    model: ModelId,
    salt: Option<&str>,
    pinned_backend: Option<BackendId>,
) -> RoutingHints {
    let salt = salt.or_else(|| scan.salt.as_ref()?.given.as_deref()).filter(|salt| *salt != "null");
    let seed = salt.map_or(model.0, |salt| xxh3_64_with_seed(salt.as_bytes(), model.0));
    let named = sent.get(headers::SESSION).map(http::HeaderValue::as_bytes).filter(|name| !name.is_empty());
    let keyed = [&scan.prompt_cache_key, &scan.conversation].into_iter().flatten().find(|key| !key.is_empty());
    RoutingHints {
        session: named.or(keyed.map(String::as_bytes)).map(|name| xxh3_64_with_seed(name, seed)),
        // What follows stored state is not the beginning of a prompt.
        prefix: if scan.is_follow_up() {
            PromptPrefix::default()
        } else {
            std::mem::take(&mut scan.prefix).chained(seed)
        },
        model,
        pinned_backend,
        continues: None,
    }
}
