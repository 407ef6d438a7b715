//! A digest of a request body that is the same however the body was written out.
//!
//! Spacing, escapes and the order of the top-level members do not count. All other order does, since a model reads
//! tools and schemas as they are written.

use blake3::Hasher;
use smallvec::SmallVec;

use super::{json, json::JsonReader, route::Route};

/// These do not change the answer. `model` is digested by the caller, once its alias is resolved.
const IGNORED: [&str; 5] = ["stream", "stream_options", "user", "metadata", "model"];

const MOST_MEMBERS: usize = 256;
/// BLAKE3 is several times as fast on a long text that it is given from the start, so such a one is digested apart.
const LONG: usize = 2048;

/// Leaves out the value that begins at `hole`. `None` for a request that has the engine keep something, and
/// for one whose meaning depends on which of two members counts.
pub fn digest(route: Route, body: &[u8], hole: Option<usize>) -> Option<[u8; 32]> {
    let (mut members, mut is_unfit) = (SmallVec::<[[[u8; 32]; 2]; 8]>::new(), false);
    let read = json::read(body, |reader| {
        reader.members(|reader, name| {
            // A response repeats these two.
            if IGNORED.contains(&name) && !(route == Route::Responses && matches!(name, "user" | "metadata")) {
                return Ok(());
            }
            let mut hash = Hasher::new();
            let value = reader.spanning(|reader| write(reader, &mut hash, hole))?;
            is_unfit |= matches!(name, "store" | "background") && !matches!(value.raw, "false" | "null");
            if name == "temperature" && value.number() == Some(0.0) {
                // One language writes 0, and another 0.0.
                hash = Hasher::new();
            }
            if members.len() == MOST_MEMBERS {
                is_unfit = true;
                return Ok(());
            }
            members.push([blake3::hash(name.as_bytes()).into(), hash.finalize().into()]);
            Ok(())
        })
    });
    members.sort_unstable();
    let is_ambiguous = members.windows(2).any(|pair| pair[0][0] == pair[1][0]);
    let whole = blake3::hash(members.as_flattened().as_flattened());
    (read.is_ok() && !is_unfit && !is_ambiguous).then(|| whole.into())
}

fn write(reader: &mut JsonReader<'_>, hash: &mut Hasher, hole: Option<usize>) -> json::Result {
    if hole == Some(reader.offset()) {
        hash.update(b"?");
        return reader.value().map(drop);
    }
    if reader.at_object() {
        hash.update(b"{");
        reader.members(|reader, name| {
            text(hash, b':', name);
            write(reader, hash, hole)
        })?;
        hash.update(b"}");
    } else if reader.at_array() {
        hash.update(b"[");
        reader.elements(|reader| write(reader, hash, hole))?;
        hash.update(b"]");
    } else {
        let before = reader.needless_escapes();
        let value = reader.value()?;
        let has_choices = reader.needless_escapes() > before;
        let respelled = has_choices.then(|| serde_json::to_string(&value.text()?).ok()).flatten();
        text(hash, b'=', respelled.as_deref().unwrap_or(value.raw));
    }
    Ok(())
}

fn text(hash: &mut Hasher, tag: u8, text: &str) {
    hash.update(&[tag]).update(&(text.len() as u64).to_le_bytes());
    if text.len() < LONG {
        hash.update(text.as_bytes());
    } else {
        hash.update(blake3::hash(text.as_bytes()).as_bytes());
    }
}
