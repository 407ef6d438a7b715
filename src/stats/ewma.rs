//! An exponentially weighted moving average (EWMA) that decays with time.

use tokio::time::Instant;

/// An EWMA over the last few seconds, or over about the last ten samples if those take longer.
///
/// Each new sample multiplies the weight of the earlier ones by `1 - min(elapsed / 3 s, 0.1)`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ewma {
    sum: f64,
    weight: f64,
    last: Option<Instant>,
}

impl Ewma {
    const TIME_CONSTANT_SECS: f64 = 3.0;
    const MAX_DECAY_PER_SAMPLE: f64 = 0.1;

    pub fn add(&mut self, sample: f64, now: Instant) {
        let elapsed = self.last.replace(now).map_or(0.0, |last| (now - last).as_secs_f64());
        let kept = 1.0 - (elapsed / Self::TIME_CONSTANT_SECS).min(Self::MAX_DECAY_PER_SAMPLE);
        (self.sum, self.weight) = (self.sum * kept + sample, self.weight * kept + 1.0);
    }

    /// `None` before the first sample.
    pub fn get(&self) -> Option<f64> {
        self.last.map(|_| self.sum / self.weight)
    }
}
