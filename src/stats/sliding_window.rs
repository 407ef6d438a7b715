//! A bucketed sliding-window counter.

use std::time::Duration;

use tokio::time::Instant;

const BUCKETS: usize = 10;

/// The sum of the amounts added within a window of time. They expire one bucket, a tenth of the window, at a time.
#[derive(Debug, Clone)]
pub struct SlidingWindow {
    /// Oldest first.
    buckets: [f64; BUCKETS],
    bucket_width: Duration,
    newest_since: Instant,
}

impl SlidingWindow {
    pub fn new(length: Duration, now: Instant) -> Self {
        Self { buckets: [0.0; BUCKETS], bucket_width: length.div_f64(BUCKETS as f64), newest_since: now }
    }

    pub fn add(&mut self, amount: f64, now: Instant) {
        self.advance(now);
        self.buckets[BUCKETS - 1] += amount;
    }

    pub fn sum(&mut self, now: Instant) -> f64 {
        self.advance(now);
        self.buckets.iter().sum()
    }

    /// Removes up to `amount`, oldest first, and returns the shortfall.
    pub fn take(&mut self, amount: f64, now: Instant) -> f64 {
        self.advance(now);
        self.buckets.iter_mut().fold(amount, |remaining, bucket| {
            let taken = bucket.min(remaining);
            *bucket -= taken;
            remaining - taken
        })
    }

    /// Expires the buckets that have left the window.
    fn advance(&mut self, now: Instant) {
        for _ in 0..BUCKETS {
            if now < self.newest_since + self.bucket_width {
                return;
            }
            self.buckets.rotate_left(1);
            self.buckets[BUCKETS - 1] = 0.0;
            self.newest_since += self.bucket_width;
        }
        self.newest_since = now;
    }
}
