//! How an answer is written down in the store: a line of JSON that describes it, and then its bytes.

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::MAX_VALUE;

/// `None` if it is too large to share.
pub fn write<'a>(head: &impl Serialize, body: impl IntoIterator<Item = &'a Bytes> + Clone) -> Option<Vec<u8>> {
    let length = body.clone().into_iter().map(Bytes::len).sum::<usize>();
    let mut record = serde_json::to_vec(head).ok().filter(|_| length <= MAX_VALUE)?;
    record.reserve(length + 1);
    record.push(b'\n');
    body.into_iter().for_each(|chunk| record.extend_from_slice(chunk));
    Some(record)
}

/// Members of the head that are not known are passed over, so that a later release may add some.
pub fn read<H: DeserializeOwned>(record: Vec<u8>) -> Option<(H, Bytes)> {
    let end = memchr::memchr(b'\n', &record)?;
    Some((serde_json::from_slice(&record[..end]).ok()?, Bytes::from(record).slice(end + 1..)))
}
