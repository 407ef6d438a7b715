//! A JSON object whose members are kept as they were written, for making one request out of another.

use indexmap::IndexMap;
use serde_json::value::RawValue;

pub type Members<'a> = IndexMap<String, &'a RawValue>;

/// Like the request scan, it passes over a byte-order mark.
pub fn of_request(body: &[u8]) -> Option<Members<'_>> {
    serde_json::from_slice(super::json::strip_bom(body)).ok()
}
