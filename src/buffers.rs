//! The memory that all requests share for bodies: `server.max_buffered`.
//!
//! Requests' bodies may take all of it. What is only better kept, such as a large reply or the means to resume a stream,
//! is kept while half is free.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;

/// A declared length is believed once this fraction of it has arrived.
const EARNEST: usize = 16;

/// The bytes now held.
#[derive(Debug, Default)]
pub struct Buffers(AtomicUsize);

impl Buffers {
    pub fn held(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// The buffers, under one request's policy.
#[derive(Clone)]
pub struct Allowance {
    pub buffers: Arc<Buffers>,
    pub most: usize,
}

impl Allowance {
    pub fn held(&self) -> usize {
        self.buffers.held()
    }

    pub fn can_spare(&self, bytes: usize) -> bool {
        self.held().saturating_add(bytes) <= self.most / 2
    }

    pub fn charge(&self) -> Charge {
        Charge { allowance: self.clone(), bytes: 0 }
    }
}

/// Bytes that count as held until this is dropped.
pub struct Charge {
    allowance: Allowance,
    bytes: usize,
}

impl Charge {
    /// Returns all that is then held.
    pub fn add(&mut self, bytes: usize) -> usize {
        self.bytes += bytes;
        self.allowance.buffers.0.fetch_add(bytes, Relaxed) + bytes
    }

    /// Grows to cover `bytes`, if they can be spared.
    pub fn cover(&mut self, bytes: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        more == 0 || self.allowance.can_spare(more) && self.add(more) > 0
    }

    /// What has been charged so far then lasts until the last slice of `body` is dropped.
    pub fn attach(&mut self, body: Bytes) -> Bytes {
        if self.bytes == 0 {
            return body;
        }
        Bytes::from_owner(Charged { body, _charge: std::mem::replace(self, self.allowance.charge()) })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.allowance.buffers.0.fetch_sub(self.bytes, Relaxed);
        }
    }
}

struct Charged {
    body: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// Adds to a body that is to have `declared` bytes. Growing by doubling alone would copy a large one twice more.
pub fn append(body: &mut Vec<u8>, chunk: &[u8], declared: Option<usize>) {
    if let Some(declared) = declared.filter(|declared| declared / EARNEST <= body.len() + chunk.len()) {
        body.reserve_exact(declared.saturating_sub(body.len()));
    }
    body.extend_from_slice(chunk);
}
