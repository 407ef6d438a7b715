//! Estimates that follow what has been seen lately.

use std::time::Duration;

use tokio::time::Instant;

/// A mean over the last few seconds, or the last several samples if those take longer.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ewma {
    sum: f64,
    weight: f64,
    last: Option<Instant>,
}

impl Ewma {
    const SECONDS: f64 = 3.0;
    const MOST_FORGOTTEN: f64 = 0.1;

    pub fn add(&mut self, sample: f64, now: Instant) {
        let elapsed = self.last.replace(now).map_or(0.0, |last| (now - last).as_secs_f64());
        let kept = 1.0 - (elapsed / Self::SECONDS).min(Self::MOST_FORGOTTEN);
        (self.sum, self.weight) = (self.sum * kept + sample, self.weight * kept + 1.0);
    }

    pub fn get(&self) -> Option<f64> {
        self.last.map(|_| self.sum / self.weight)
    }
}

/// The highest count of this half of a period and the last.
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

/// How a quantity grows with a number of tokens: a line through the last several samples.
#[derive(Debug, Clone, Copy, Default)]
pub struct Trend {
    weight: f64,
    x: f64,
    y: f64,
    variance: f64,
    covariance: f64,
}

/// Neither part is negative.
#[derive(Debug, Clone, Copy)]
pub struct Line {
    pub base: f64,
    pub slope: f64,
}

impl Line {
    pub fn at(self, tokens: f64) -> f64 {
        self.base + self.slope * tokens
    }
}

impl Trend {
    const KEPT: f64 = 0.875;
    /// Samples this small say little about the slope.
    const FEW_TOKENS: f64 = 100.0;

    pub fn add(&mut self, tokens: f64, value: f64) {
        self.weight = self.weight * Self::KEPT + 1.0;
        let (share, dx, dy) = (self.weight.recip(), tokens - self.x, value - self.y);
        self.x += share * dx;
        self.y += share * dy;
        self.variance = (1.0 - share) * (self.variance + share * dx * dx);
        self.covariance = (1.0 - share) * (self.covariance + share * dx * dy);
    }

    /// Samples of one size show no slope. It then leans to proportion, or for small ones to `usual_slope`.
    pub fn line(&self, usual_slope: f64) -> Option<Line> {
        if self.weight == 0.0 {
            return None;
        }
        let prior = (self.y + Self::FEW_TOKENS * usual_slope) / (self.x + Self::FEW_TOKENS);
        let strength = (0.1 * (self.x + Self::FEW_TOKENS)).powi(2);
        let fitted = (self.covariance + strength * prior) / (self.variance + strength);
        let slope = fitted.min(self.y / self.x.max(1.0)).max(0.0);
        Some(Line { base: (self.y - slope * self.x).max(0.0), slope })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trend_finds_its_line() {
        let mut trend = Trend::default();
        for x in [10.0, 4000.0, 300.0, 9000.0] {
            trend.add(x, 30.0 + 2.0 * x);
        }
        let line = trend.line(1.0).unwrap();
        assert!((line.at(10.0) - 50.0).abs() < 5.0 && (line.slope - 2.0).abs() < 0.01, "{line:?}");
    }

    #[test]
    fn the_overhead_of_small_samples_is_not_taken_for_a_slope() {
        let mut trend = Trend::default();
        (0..50).for_each(|_| trend.add(8.0, 38.0));
        assert!(trend.line(1.0).unwrap().at(10_000.0) < 13_000.0);
    }
}
