//! The canonical digest of a request body, for cache keys: equal for bodies that differ only in how they are serialised.
//!
//! Whitespace, the spelling of escapes and the order of the top-level members are ignored. Nested order matters, since
//! a model reads tools and schemas as they are written.

use blake3::Hasher;
use smallvec::SmallVec;

use super::{
    json,
    json::{JsonReader, JsonResult},
    route::Route,
};

/// Members that do not change the answer. `model` does, but the cache key adds it once its alias is resolved.
const IGNORED_MEMBERS: [&str; 5] = ["stream", "stream_options", "user", "metadata", "model"];

const MAX_MEMBERS: usize = 256;
/// Text of this length gets a hasher of its own: BLAKE3 is several times as fast on input that begins at its offset 0.
const LONG_TEXT_BYTES: usize = 2048;

/// Digests `body`, leaving out the value that begins at byte `skipped_at`.
///
/// `None` if the request must not be cached: it is not JSON, asks the engine to store something, repeats a member
/// (parsers disagree on which copy counts) or has too many members.
pub fn digest(route: Route, body: &[u8], skipped_at: Option<usize>) -> Option<[u8; 32]> {
    let (mut members, mut is_uncacheable) = (SmallVec::<[[[u8; 32]; 2]; 8]>::new(), false);
    let read = json::read(body, |reader| {
        reader.members(|reader, name| {
            // The Responses API echoes these two in its reply.
            if IGNORED_MEMBERS.contains(&name) && !(route == Route::Responses && matches!(name, "user" | "metadata")) {
                return Ok(());
            }
            let mut hash = Hasher::new();
            let value = reader.capture(|reader| hash_value(reader, &mut hash, skipped_at))?;
            is_uncacheable |= matches!(name, "store" | "background") && !matches!(value.raw, "false" | "null");
            if name == "temperature" && value.number() == Some(0.0) {
                // Some clients write 0, and others 0.0.
                hash = Hasher::new();
            }
            if members.len() == MAX_MEMBERS {
                is_uncacheable = true;
                return Ok(());
            }
            members.push([blake3::hash(name.as_bytes()).into(), hash.finalize().into()]);
            Ok(())
        })
    });
    members.sort_unstable();
    let is_ambiguous = members.windows(2).any(|pair| pair[0][0] == pair[1][0]);
    let digest = blake3::hash(members.as_flattened().as_flattened());
    (read.is_ok() && !is_uncacheable && !is_ambiguous).then(|| digest.into())
}

/// Feeds one value to `hash` in its canonical form.
fn hash_value(reader: &mut JsonReader<'_>, hash: &mut Hasher, skipped_at: Option<usize>) -> JsonResult {
    if skipped_at == Some(reader.offset()) {
        hash.update(b"?");
        return reader.value().map(drop);
    }
    if reader.at_object() {
        hash.update(b"{");
        reader.members(|reader, name| {
            hash_text(hash, b':', name);
            hash_value(reader, hash, skipped_at)
        })?;
        hash.update(b"}");
    } else if reader.at_array() {
        hash.update(b"[");
        reader.elements(|reader| hash_value(reader, hash, skipped_at))?;
        hash.update(b"]");
    } else {
        let before = reader.optional_escapes();
        let value = reader.value()?;
        let has_optional_escapes = reader.optional_escapes() > before;
        let normalized = has_optional_escapes.then(|| serde_json::to_string(&value.text()?).ok()).flatten();
        hash_text(hash, b'=', normalized.as_deref().unwrap_or(value.raw));
    }
    Ok(())
}

/// Feeds tagged, length-prefixed text to `hash`, so that neighbouring texts cannot run together.
fn hash_text(hash: &mut Hasher, tag: u8, text: &str) {
    hash.update(&[tag]).update(&(text.len() as u64).to_le_bytes());
    if text.len() < LONG_TEXT_BYTES {
        hash.update(text.as_bytes());
    } else {
        hash.update(blake3::hash(text.as_bytes()).as_bytes());
    }
}
