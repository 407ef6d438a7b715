//! Whose requests a backend has lately failed, so that one caller's mistakes never shut out another.
//!
//! Engines answer some bad requests with a server error, and on a single backend that looks just like a broken engine. So
//! until several callers have failed, an open breaker that would leave a request no backend at all stops only requests
//! like those that failed. Any other goes through as a probe.

use std::time::Duration;

use tokio::time::Instant;

use super::RequestFingerprint;

/// With this many callers failing in a row, it is the backend's fault.
const CALLERS_TO_BLAME_BACKEND: usize = 3;
const MAX_KINDS: usize = 64;
/// Failures are forgotten this long before the latest.
const WINDOW: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct FailureAttribution {
    kinds: Vec<FailedKind>,
    is_backend_at_fault: bool,
}

/// One caller's failed requests of one shape.
#[derive(Debug)]
struct FailedKind {
    latest: RequestFingerprint,
    /// Whether different requests of the kind have failed, and not only one again and again.
    has_several: bool,
    /// Whether no request has succeeded on the backend since.
    is_in_streak: bool,
    last_failure: Instant,
}

impl FailureAttribution {
    pub fn record_success(&mut self) {
        self.is_backend_at_fault = false;
        self.kinds.iter_mut().for_each(|kind| kind.is_in_streak = false);
    }

    /// Records a failure that no request could have caused.
    pub fn blame_backend(&mut self) {
        self.is_backend_at_fault = true;
    }

    pub fn record_failure(&mut self, request: RequestFingerprint, now: Instant) {
        self.kinds.retain(|kind| now - kind.last_failure < WINDOW);
        let earlier =
            self.kinds.iter().position(|kind| kind.latest.is_same_kind(request)).map(|index| self.kinds.remove(index));
        let has_several = earlier.is_some_and(|earlier| earlier.has_several || earlier.latest != request);
        if self.kinds.len() == MAX_KINDS {
            self.kinds.remove(0);
        }
        self.kinds.push(FailedKind { latest: request, has_several, is_in_streak: true, last_failure: now });

        let mut callers: Vec<_> =
            self.kinds.iter().filter(|kind| kind.is_in_streak).map(|kind| kind.latest.caller).collect();
        callers.sort_unstable();
        callers.dedup();
        self.is_backend_at_fault |= callers.len() >= CALLERS_TO_BLAME_BACKEND;
    }

    /// Whether the failures so far may all be their callers' own doing.
    pub fn is_in_doubt(&self) -> bool {
        !self.is_backend_at_fault && !self.kinds.is_empty()
    }

    /// Whether `request` may go through an open breaker, if it has no other backend.
    pub fn exempts(&self, request: RequestFingerprint) -> bool {
        let is_alike =
            |kind: &FailedKind| kind.latest == request || kind.has_several && kind.latest.is_same_kind(request);
        self.is_in_doubt() && !self.kinds.iter().any(is_alike)
    }
}
