//! A sum over the recent past.

use std::time::Duration;

use tokio::time::Instant;

const SLOTS: usize = 10;

/// Amounts that are forgotten, a tenth at a time, once they are older than the window.
#[derive(Debug, Clone)]
pub struct Window {
    /// Oldest first.
    slots: [f64; SLOTS],
    step: Duration,
    newest_since: Instant,
}

impl Window {
    pub fn new(length: Duration, now: Instant) -> Self {
        Self { slots: [0.0; SLOTS], step: length.div_f64(SLOTS as f64), newest_since: now }
    }

    pub fn add(&mut self, amount: f64, now: Instant) {
        self.advance(now);
        self.slots[SLOTS - 1] += amount;
    }

    pub fn sum(&mut self, now: Instant) -> f64 {
        self.advance(now);
        self.slots.iter().sum()
    }

    /// Removes up to `amount`, oldest first, and returns what it could not find.
    pub fn take(&mut self, amount: f64, now: Instant) -> f64 {
        self.advance(now);
        self.slots.iter_mut().fold(amount, |wanted, slot| {
            let taken = slot.min(wanted);
            *slot -= taken;
            wanted - taken
        })
    }

    fn advance(&mut self, now: Instant) {
        for _ in 0..SLOTS {
            if now < self.newest_since + self.step {
                return;
            }
            self.slots.rotate_left(1);
            self.slots[SLOTS - 1] = 0.0;
            self.newest_since += self.step;
        }
        self.newest_since = now;
    }
}
