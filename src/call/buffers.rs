//! Accounts for the memory that all requests share for buffered bodies: `server.max_buffered`.
//!
//! Required buffers, which are request bodies and large events, may use all of it. Optional buffers, such as a large
//! reply or the text needed to resume a stream, are allowed only while half of it stays free.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;

/// A body's `Content-Length` is preallocated once `length / PREALLOCATION_DIVISOR` bytes have arrived, so that a
/// header alone cannot claim memory.
const PREALLOCATION_DIVISOR: usize = 8;

/// The number of bytes that the whole process has reserved.
#[derive(Debug, Default)]
pub struct Buffers(AtomicUsize);

impl Buffers {
    pub fn used(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// The process's buffer count, with the limit from one request's policy.
#[derive(Clone)]
pub struct BufferBudget {
    pub buffers: Arc<Buffers>,
    pub max_bytes: usize,
}

impl BufferBudget {
    pub fn used(&self) -> usize {
        self.buffers.used()
    }

    /// Whether an optional buffer of `bytes` is allowed: `used + bytes <= max_bytes / 2`.
    pub fn can_spare(&self, bytes: usize) -> bool {
        self.used().saturating_add(bytes) <= self.max_bytes / 2
    }

    /// An empty reservation against this budget.
    pub fn reservation(&self) -> BufferReservation {
        BufferReservation { budget: self.clone(), bytes: 0 }
    }
}

/// Bytes that count as used until this is dropped.
pub struct BufferReservation {
    budget: BufferBudget,
    bytes: usize,
}

impl BufferReservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// An empty reservation against the same budget.
    pub fn new_empty(&self) -> Self {
        self.budget.reservation()
    }

    /// Whether `bytes` would fit if nothing else were reserved.
    pub fn could_fit(&self, bytes: usize) -> bool {
        bytes <= self.budget.max_bytes
    }

    /// Grows to `bytes` for a required buffer, even past the limit. Returns whether the total is still within it.
    pub fn force_grow_to(&mut self, bytes: usize) -> bool {
        self.grow(bytes.saturating_sub(self.bytes)) <= self.budget.max_bytes
    }

    /// Grows by `bytes` without checking the limit. Returns the process's new total.
    pub fn grow(&mut self, bytes: usize) -> usize {
        self.bytes += bytes;
        self.budget.buffers.0.fetch_add(bytes, Relaxed) + bytes
    }

    /// Resizes to `bytes` for an optional buffer. Returns false, and changes nothing, if the growth cannot be spared.
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        if bytes > self.bytes {
            return self.budget.can_spare(bytes - self.bytes) && self.grow(bytes - self.bytes) > 0;
        }
        if bytes < self.bytes {
            self.budget.buffers.0.fetch_sub(mem::replace(&mut self.bytes, bytes) - bytes, Relaxed);
        }
        true
    }

    /// Moves the reserved bytes into `body`, so that they are released when its last slice is dropped.
    pub fn attach(&mut self, body: Bytes) -> Bytes {
        if self.bytes == 0 {
            return body;
        }
        Bytes::from_owner(ReservedBytes { body, _reservation: mem::replace(self, self.new_empty()) })
    }
}

impl Drop for BufferReservation {
    fn drop(&mut self) {
        self.try_resize(0);
    }
}

/// A body that owns its reservation.
struct ReservedBytes {
    body: Bytes,
    _reservation: BufferReservation,
}

impl AsRef<[u8]> for ReservedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// The capacity to allocate for a body of `declared` length, once `arrived` bytes of it have been read.
pub fn capacity_for(arrived: usize, declared: Option<usize>) -> usize {
    declared.filter(|declared| declared / PREALLOCATION_DIVISOR <= arrived).unwrap_or(arrived)
}

/// Appends a chunk to a body of `declared` length. Growth by doubling alone would copy a large body twice more.
pub fn append(body: &mut Vec<u8>, chunk: &[u8], declared: Option<usize>) {
    body.reserve(capacity_for(body.len() + chunk.len(), declared).saturating_sub(body.len()));
    body.extend_from_slice(chunk);
}
