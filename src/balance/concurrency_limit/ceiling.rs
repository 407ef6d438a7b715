//! The bound on an engine's requests in flight: `the number that it is proven to run at once + headroom`.
//!
//! Like a TCP congestion window, it grows exponentially for as long as the engine runs all that it is sent, and then
//! settles at the number that was running. From there it probes with one more request, with exponential backoff, in
//! case the engine has gained capacity.

use std::time::Duration;

use tokio::time::Instant;

const INITIAL_CEILING: u32 = 16;
const MAX_CEILING: u32 = 1 << 16;
/// After its nth failure, a probe waits for 2ⁿ requests to end, or for `2ⁿ × PROBE_BACKOFF_BASE`. This caps n.
const MAX_BACKOFF_DOUBLINGS: u32 = 5;
const PROBE_BACKOFF_BASE: Duration = Duration::from_millis(250);
/// After this long without evidence either way, the ceiling of an engine that has never been full is doubled.
const NO_EVIDENCE_TIMEOUT: Duration = Duration::from_secs(1);
/// An engine has really gained capacity once it runs this many more than when it was last full, and an eighth more.
const MIN_REAL_GAIN: u32 = 3;

#[derive(Debug)]
pub struct InFlightCeiling {
    /// The capacity that the engine itself reports, which makes the search needless.
    pub reported_slots: Option<u32>,
    /// How many requests the engine is known to run at once.
    proven: u32,
    /// How many more than `proven` it may be sent.
    headroom: u32,
    /// The value of `proven` when the engine was last full.
    full_at: Option<u32>,
    failed_probes: u32,
    ends_until_probe: u32,
    /// When the ceiling may next be raised without evidence, if requests are waiting.
    next_probe_at: Option<Instant>,
}

impl InFlightCeiling {
    pub fn new() -> Self {
        Self {
            reported_slots: None,
            proven: 0,
            headroom: INITIAL_CEILING,
            full_at: None,
            failed_probes: 0,
            ends_until_probe: 0,
            next_probe_at: None,
        }
    }

    pub fn value(&self) -> u32 {
        self.reported_slots.unwrap_or((self.proven + self.headroom).min(MAX_CEILING))
    }

    pub fn proven(&self) -> u32 {
        self.proven
    }

    /// Whether the engine's capacity has yet to be found.
    pub fn is_rising(&self) -> bool {
        self.reported_slots.is_none()
            && self.full_at.is_none_or(|full_at| self.proven >= full_at + MIN_REAL_GAIN.max(full_at / 8))
    }

    /// The share of the requests in flight that are thought to be waiting inside the engine.
    pub fn queued_share(&self) -> f64 {
        let capacity = self.full_at.filter(|_| self.reported_slots.is_none() && !self.is_rising());
        capacity.map_or(0.0, |_| f64::from(self.headroom) / f64::from(self.value()))
    }

    /// Records that the engine ran `count` requests at once.
    pub fn record_running(&mut self, count: u32) {
        let Some(gain @ 1..) = count.min(MAX_CEILING).checked_sub(self.proven) else { return };
        self.proven += gain;
        self.next_probe_at = None;
        self.headroom = match self.full_at {
            None => (self.headroom + 2 * gain).min(MAX_CEILING),
            Some(full_at) => self.proven - full_at,
        };
        if self.is_rising() {
            self.failed_probes = 0;
        }
    }

    /// Records that the engine ran `count` requests and kept the rest waiting. It may still be sent `headroom` more.
    pub fn record_full(&mut self, count: u32, headroom: u32, now: Instant) {
        (self.proven, self.headroom) = (count.clamp(1, MAX_CEILING), headroom);
        self.full_at = Some(self.proven);
        self.ends_until_probe = 1 << self.failed_probes;
        self.next_probe_at = Some(now + PROBE_BACKOFF_BASE * self.ends_until_probe);
        self.failed_probes = (self.failed_probes + 1).min(MAX_BACKOFF_DOUBLINGS);
    }

    /// Whether `count` is at least seven eighths of what the engine ran when it was last full.
    pub fn is_near_known_capacity(&self, count: u32) -> bool {
        self.full_at.is_some_and(|full_at| count >= full_at - full_at / 8)
    }

    /// Lowers the ceiling without backing off: the engine runs `count`, and keeps others waiting for a cause that may
    /// pass.
    pub fn hold_at(&mut self, count: u32, headroom: u32) {
        (self.proven, self.headroom, self.full_at, self.next_probe_at) =
            (count.clamp(1, MAX_CEILING), headroom, None, None);
    }

    pub fn record_end(&mut self) {
        self.ends_until_probe = self.ends_until_probe.saturating_sub(1);
        if self.ends_until_probe == 0 {
            self.headroom = self.headroom.max(1);
        }
    }

    /// Raises the ceiling if requests have waited long enough without evidence.
    pub fn probe(&mut self, now: Instant) {
        if self.reported_slots.is_none() && *self.next_probe_at.get_or_insert(now + NO_EVIDENCE_TIMEOUT) <= now {
            self.next_probe_at = None;
            self.headroom = if self.full_at.is_some() {
                self.headroom.max(1)
            } else {
                (self.headroom + self.value()).min(MAX_CEILING)
            };
        }
    }
}
