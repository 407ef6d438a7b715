//! How many requests an engine may have in flight.
//!
//! It rises fast for as long as the engine runs all that it is sent, and then rests at the number that
//! was running. From there it tries one more, ever more seldom, in case the engine has gained room.

use std::time::Duration;

use tokio::time::Instant;

/// What an engine that nothing is known of is sent.
const FIRST: u32 = 16;
const MOST: u32 = 1 << 16;
/// A probe waits for 2ⁿ requests to end, or for that many steps, after the nth time that it fails.
const MOST_DOUBLINGS: u32 = 5;
const STEP: Duration = Duration::from_millis(250);
/// With no sign either way for this long, an engine that has never been full is sent twice as much.
const SILENCE: Duration = Duration::from_secs(1);
/// This many more than when it was full show that the engine really has gained room.
const CONVINCING: u32 = 3;

#[derive(Debug)]
pub struct Ceiling {
    /// The engine's own word, which needs no search.
    pub slots: Option<u32>,
    /// How many it is known to run at once.
    proven: u32,
    /// How many more it may be sent.
    stretch: u32,
    /// `proven` when it was last full.
    full_at: Option<u32>,
    failed_probes: u32,
    ends_to_probe: u32,
    /// When waiting requests may next raise it with no evidence.
    dare_at: Option<Instant>,
}

impl Ceiling {
    pub fn new() -> Self {
        Self {
            slots: None,
            proven: 0,
            stretch: FIRST,
            full_at: None,
            failed_probes: 0,
            ends_to_probe: 0,
            dare_at: None,
        }
    }

    pub fn value(&self) -> u32 {
        self.slots.unwrap_or((self.proven + self.stretch).min(MOST))
    }

    pub fn is_rising(&self) -> bool {
        self.slots.is_none() && self.full_at.is_none_or(|full_at| self.proven >= full_at + CONVINCING.max(full_at / 8))
    }

    /// The share of the requests in flight that are thought to be waiting inside the engine.
    pub fn overhang(&self) -> f64 {
        let seats = self.full_at.filter(|_| self.slots.is_none() && !self.is_rising());
        seats.map_or(0.0, |_| f64::from(self.stretch) / f64::from(self.value()))
    }

    /// The engine ran this many at once.
    pub fn has_run(&mut self, count: u32) {
        let Some(gain @ 1..) = count.min(MOST).checked_sub(self.proven) else { return };
        self.proven += gain;
        self.dare_at = None;
        self.stretch = match self.full_at {
            None => (self.stretch + 2 * gain).min(MOST),
            Some(full_at) => self.proven - full_at,
        };
        if self.is_rising() {
            self.failed_probes = 0;
        }
    }

    /// The engine ran `count`, and kept the rest waiting. It may go on being sent `margin` more.
    pub fn is_full_at(&mut self, count: u32, margin: u32, now: Instant) {
        (self.proven, self.stretch) = (count.clamp(1, MOST), margin);
        self.full_at = Some(self.proven);
        self.ends_to_probe = 1 << self.failed_probes;
        self.dare_at = Some(now + STEP * self.ends_to_probe);
        self.failed_probes = (self.failed_probes + 1).min(MOST_DOUBLINGS);
    }

    pub fn is_known_full_at(&self, count: u32) -> bool {
        self.full_at.is_some_and(|full_at| count >= full_at - full_at / 8)
    }

    /// The engine runs `count`, and keeps others waiting for a reason that may pass.
    pub fn hold_at(&mut self, count: u32, margin: u32) {
        (self.proven, self.stretch, self.full_at, self.dare_at) = (count.clamp(1, MOST), margin, None, None);
    }

    pub fn one_ended(&mut self) {
        self.ends_to_probe = self.ends_to_probe.saturating_sub(1);
        if self.ends_to_probe == 0 {
            self.stretch = self.stretch.max(1);
        }
    }

    pub fn press(&mut self, now: Instant) {
        if self.slots.is_none() && *self.dare_at.get_or_insert(now + SILENCE) <= now {
            self.dare_at = None;
            self.stretch =
                if self.full_at.is_some() { self.stretch.max(1) } else { (self.stretch + self.value()).min(MOST) };
        }
    }
}
