//! The recent maximum of a count.

use std::time::Duration;

use tokio::time::Instant;

/// A sliding maximum over a period, approximated by two buckets: the current half period and the previous one.
#[derive(Debug, Clone, Copy)]
pub struct Peak {
    half: Duration,
    counts: [u32; 2],
    since: Option<Instant>,
}

impl Peak {
    pub fn new(period: Duration) -> Self {
        Self { half: period / 2, counts: [0; 2], since: None }
    }

    pub fn add(&mut self, count: u32, now: Instant) {
        if self.since.is_none_or(|since| since + self.half <= now) {
            (self.counts, self.since) = ([self.counts[1], 0], Some(now));
        }
        self.counts[1] = self.counts[1].max(count);
    }

    pub fn get(&self) -> u32 {
        self.counts[0].max(self.counts[1])
    }
}
