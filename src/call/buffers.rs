//! The memory that all requests share for bodies: `server.max_buffered`.
//!
//! Requests' bodies and large events may take all of it. What is only better kept, such as a large reply or the means to
//! resume a stream, is kept while half is free.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;

/// A declared length is believed once this fraction of it has arrived.
const EARNEST: usize = 8;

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
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// An empty one, against the same allowance.
    pub fn another(&self) -> Self {
        self.allowance.charge()
    }

    /// Whether `bytes` would fit if nothing else were held.
    pub fn could_fit(&self, bytes: usize) -> bool {
        bytes <= self.allowance.most
    }

    /// Grows to `bytes`, and says whether all that is held is still within the allowance.
    pub fn insist(&mut self, bytes: usize) -> bool {
        self.add(bytes.saturating_sub(self.bytes)) <= self.allowance.most
    }

    /// Returns all that is then held.
    pub fn add(&mut self, bytes: usize) -> usize {
        self.bytes += bytes;
        self.allowance.buffers.0.fetch_add(bytes, Relaxed) + bytes
    }

    /// Becomes `bytes`, unless that is more and they cannot be spared.
    pub fn cover(&mut self, bytes: usize) -> bool {
        if bytes > self.bytes {
            return self.allowance.can_spare(bytes - self.bytes) && self.add(bytes - self.bytes) > 0;
        }
        if bytes < self.bytes {
            self.allowance.buffers.0.fetch_sub(mem::replace(&mut self.bytes, bytes) - bytes, Relaxed);
        }
        true
    }

    /// What has been charged so far then lasts until the last slice of `body` is dropped.
    pub fn attach(&mut self, body: Bytes) -> Bytes {
        if self.bytes == 0 {
            return body;
        }
        Bytes::from_owner(Charged { body, _charge: mem::replace(self, self.another()) })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.cover(0);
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

/// What a body takes once this much of it has `arrived`.
pub fn room(arrived: usize, declared: Option<usize>) -> usize {
    declared.filter(|declared| declared / EARNEST <= arrived).unwrap_or(arrived)
}

/// Adds to a body that is to have `declared` bytes. Growing by doubling alone would copy a large one twice more.
pub fn append(body: &mut Vec<u8>, chunk: &[u8], declared: Option<usize>) {
    body.reserve(room(body.len() + chunk.len(), declared).saturating_sub(body.len()));
    body.extend_from_slice(chunk);
}
