//! Percentiles and the mean of a set of samples.

use serde::Serialize;

use super::round_significant;

/// The median and two tail percentiles, rounded for reports.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
}

impl Percentiles {
    /// Builds them from a quantile function, which is called with 0.5, 0.95 and 0.99.
    pub fn by(at: impl Fn(f64) -> f64) -> Self {
        let [p50, p95, p99] = [0.5, 0.95, 0.99].map(|quantile| round_significant(at(quantile)));
        Self { p50, p95, p99 }
    }

    /// Nearest-rank percentiles. `None` if there are no values.
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        Self::weighted(values.map(|value| (value, 1.0)))
    }

    /// Nearest-rank percentiles of `(value, weight)` pairs. `None` if there are no values.
    pub fn weighted(values: impl Iterator<Item = (f64, f64)>) -> Option<Self> {
        let (mut ranked, mut total): (Vec<_>, _) = (values.collect(), 0.0);
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, weight) in &mut ranked {
            total += *weight;
            *weight = total;
        }
        let at = |quantile: f64| ranked[ranked.partition_point(|(_, rank)| *rank < quantile * total - 1e-9)].0;
        (!ranked.is_empty()).then(|| Self::by(at))
    }

    pub fn values(self) -> [f64; 3] {
        [self.p50, self.p95, self.p99]
    }
}

/// The arithmetic mean. `None` if there are no values.
pub fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0u64), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / count as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank_and_respect_weights() {
        let text = |found: Option<Percentiles>| format!("{:?}", found.map(Percentiles::values));
        assert_eq!(text(Percentiles::of((1..=100).map(f64::from))), "Some([50.0, 95.0, 99.0])");
        assert_eq!(text(Percentiles::weighted([(9.0, 4.0), (1.0, 96.0)].into_iter())), "Some([1.0, 1.0, 9.0])");
        assert_eq!(text(Percentiles::of([].into_iter())), "None");
    }
}
