//! The format of an answer in the store: one line of JSON (the head), then the body's bytes.

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::MAX_VALUE_BYTES;

/// Encodes a record. `None` if the body is over [`MAX_VALUE_BYTES`].
pub fn write<'a>(head: &impl Serialize, body: impl IntoIterator<Item = &'a Bytes> + Clone) -> Option<Vec<u8>> {
    let length = body.clone().into_iter().map(Bytes::len).sum::<usize>();
    let mut record = serde_json::to_vec(head).ok().filter(|_| length <= MAX_VALUE_BYTES)?;
    record.reserve(length + 1);
    record.push(b'\n');
    body.into_iter().for_each(|chunk| record.extend_from_slice(chunk));
    Some(record)
}

/// Decodes a record. Unknown members of the head are ignored, so that a later release can add some.
pub fn read<H: DeserializeOwned>(record: Vec<u8>) -> Option<(H, Bytes)> {
    let end = memchr::memchr(b'\n', &record)?;
    Some((serde_json::from_slice(&record[..end]).ok()?, Bytes::from(record).slice(end + 1..)))
}
