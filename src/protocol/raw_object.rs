//! A JSON object whose members are kept as they were written, for deriving one request from another.

use indexmap::IndexMap;
use serde_json::value::RawValue;

pub type RawObject<'a> = IndexMap<String, &'a RawValue>;

/// Parses a request body. Like the request scan, it skips a byte-order mark.
pub fn of_request(body: &[u8]) -> Option<RawObject<'_>> {
    serde_json::from_slice(super::json::strip_bom(body)).ok()
}
