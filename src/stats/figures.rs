//! Percentiles, and how figures are written out.

mod output;

use std::time::Duration;

use serde::Serialize;

pub use self::output::{Format, Render, STYLE, cell, csv};

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
}

impl Percentiles {
    pub fn by(at: impl Fn(f64) -> f64) -> Self {
        let [p50, p95, p99] = [0.5, 0.95, 0.99].map(|share| tidy(at(share)));
        Self { p50, p95, p99 }
    }

    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        Self::weighted(values.map(|value| (value, 1.0)))
    }

    /// By nearest rank, of values that each stand for so many. `None` if there are none.
    pub fn weighted(values: impl Iterator<Item = (f64, f64)>) -> Option<Self> {
        let (mut ranked, mut all): (Vec<_>, _) = (values.collect(), 0.0);
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, weight) in &mut ranked {
            all += *weight;
            *weight = all;
        }
        let at = |share: f64| ranked[ranked.partition_point(|(_, rank)| *rank < share * all - 1e-9)].0;
        (!ranked.is_empty()).then(|| Self::by(at))
    }

    pub fn values(self) -> [f64; 3] {
        [self.p50, self.p95, self.p99]
    }
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

pub fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0u64), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / count as f64)
}

pub fn rounded(number: f64, places: i32) -> f64 {
    (number * 10f64.powi(places)).round() / 10f64.powi(places)
}

/// To four figures, but to a tenth at least.
#[expect(clippy::cast_possible_truncation, reason = "it is clamped")]
pub fn tidy(number: f64) -> f64 {
    rounded(number, (3.0 - number.abs().log10().floor()).clamp(1.0, 12.0) as i32)
}

/// As in `3,011.8`.
pub fn grouped(number: f64, places: usize) -> String {
    let mut text = format!("{number:.places$}");
    let mut at = text.find('.').unwrap_or(text.len());
    while at > 3 {
        at -= 3;
        text.insert(at, ',');
    }
    text
}

/// Text from elsewhere, made fit for a terminal.
pub fn printable(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank_and_heed_weights() {
        let text = |found: Option<Percentiles>| format!("{:?}", found.map(Percentiles::values));
        assert_eq!(text(Percentiles::of((1..=100).map(f64::from))), "Some([50.0, 95.0, 99.0])");
        assert_eq!(text(Percentiles::weighted([(9.0, 4.0), (1.0, 96.0)].into_iter())), "Some([1.0, 1.0, 9.0])");
        assert_eq!(text(Percentiles::of([].into_iter())), "None");
    }
}
