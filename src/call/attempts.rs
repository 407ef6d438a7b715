//! The attempts of one request: how many remain, which backends have failed it, and where it was last sent.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    call::{backend::BackendId, error::Error},
    protocol::headers,
};

/// A handle on a request's attempts. Retries, hedges and resumed streams share one, so that together they stay within
/// `retry.attempts`.
#[derive(Clone)]
pub struct Attempts(Arc<Mutex<AttemptLog>>);

struct AttemptLog {
    remaining: u32,
    failed: Vec<FailedAttempt>,
    last_sent: Option<SentAttempt>,
}

/// A backend that has failed a request.
#[derive(Debug, Clone, Copy)]
pub struct FailedAttempt {
    pub backend: BackendId,
    /// When the backend may be sent the request again, by its `Retry-After`.
    pub not_before: Instant,
}

/// An attempt that left the queue for a backend.
#[derive(Debug, Clone, Copy)]
pub struct SentAttempt {
    pub backend: BackendId,
    pub at: Instant,
}

impl Attempts {
    pub fn new(limit: u32) -> Self {
        Self::avoiding(limit, Vec::new())
    }

    /// Attempts that go to the `failed` backends only if there is no other.
    pub fn avoiding(limit: u32, failed: Vec<FailedAttempt>) -> Self {
        Self(Arc::new(Mutex::new(AttemptLog { remaining: limit, failed, last_sent: None })))
    }

    /// How many more may be made, counting the one under way.
    pub fn remaining(&self) -> u32 {
        self.0.lock().remaining
    }

    /// The attempts that failed, oldest first.
    pub fn failed(&self) -> Vec<FailedAttempt> {
        self.0.lock().failed.clone()
    }

    /// `None` until the request has reached a backend, in any pool.
    pub fn last_sent(&self) -> Option<SentAttempt> {
        self.0.lock().last_sent
    }

    pub fn record_sent(&self, attempt: SentAttempt) {
        self.0.lock().last_sent = Some(attempt);
    }

    /// Spends the attempt that ended in `error`, if it had reached a backend.
    pub fn record_failure(&self, error: &Error, now: Instant) {
        let Some(served) = &error.served else { return };
        // A gateway that serves as a backend says how many attempts it made, and they all count.
        let made = headers::text(&error.headers, &headers::ATTEMPTS).and_then(|made| made.parse().ok()).unwrap_or(1u32);
        let log = &mut *self.0.lock();
        // Finding that a backend is dead is free, once for each backend.
        let is_free = error.was_refused && log.failed.iter().all(|failed| failed.backend != served.backend.id);
        log.remaining = log.remaining.saturating_sub(if is_free { 0 } else { made.max(1) });
        log.failed.push(FailedAttempt {
            backend: served.backend.id,
            not_before: now + error.retry_after.unwrap_or_default(),
        });
    }

    /// Spends an attempt on a backend that may have failed, and avoids that from now on.
    pub fn record_suspect(&self, backend: BackendId, now: Instant) {
        self.record_cancelled();
        self.0.lock().failed.push(FailedAttempt { backend, not_before: now });
    }

    /// Spends an attempt that was cancelled because another answered first.
    pub fn record_cancelled(&self) {
        let log = &mut *self.0.lock();
        log.remaining = log.remaining.saturating_sub(1);
    }

    /// Starts counting afresh, for another pool.
    pub fn restart(&self, limit: u32) {
        let log = &mut *self.0.lock();
        log.remaining = limit;
        log.failed.clear();
    }
}
