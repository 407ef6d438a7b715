//! Online linear regression: exponentially weighted least squares, with a ridge prior on the slope.

/// Fits `value = intercept + slope * tokens` to the last several samples.
#[derive(Debug, Clone, Copy, Default)]
pub struct LinearRegression {
    weight: f64,
    mean_x: f64,
    mean_y: f64,
    variance: f64,
    covariance: f64,
}

/// A fitted line. Neither coefficient is negative.
#[derive(Debug, Clone, Copy)]
pub struct LinearFit {
    pub intercept: f64,
    pub slope: f64,
}

impl LinearFit {
    pub fn at(self, tokens: f64) -> f64 {
        self.intercept + self.slope * tokens
    }
}

impl LinearRegression {
    /// Each new sample multiplies the weight of the earlier ones by this.
    const DECAY: f64 = 0.875;
    /// How many tokens the default slope counts for. Samples of about this size say little about the slope.
    const PRIOR_TOKENS: f64 = 100.0;

    pub fn add(&mut self, tokens: f64, value: f64) {
        self.weight = self.weight * Self::DECAY + 1.0;
        let (share, dx, dy) = (self.weight.recip(), tokens - self.mean_x, value - self.mean_y);
        self.mean_x += share * dx;
        self.mean_y += share * dy;
        self.variance = (1.0 - share) * (self.variance + share * dx * dx);
        self.covariance = (1.0 - share) * (self.covariance + share * dx * dy);
    }

    /// The fitted line, or `None` before the first sample.
    ///
    /// Samples of a single size do not determine a slope. The slope then tends to the prior, which is `value / tokens`
    /// for large samples and `default_slope` for small ones.
    pub fn fit(&self, default_slope: f64) -> Option<LinearFit> {
        if self.weight == 0.0 {
            return None;
        }
        let prior = (self.mean_y + Self::PRIOR_TOKENS * default_slope) / (self.mean_x + Self::PRIOR_TOKENS);
        let strength = (0.1 * (self.mean_x + Self::PRIOR_TOKENS)).powi(2);
        let fitted = (self.covariance + strength * prior) / (self.variance + strength);
        let slope = fitted.min(self.mean_y / self.mean_x.max(1.0)).max(0.0);
        Some(LinearFit { intercept: (self.mean_y - slope * self.mean_x).max(0.0), slope })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fit_recovers_a_line() {
        let mut regression = LinearRegression::default();
        for x in [10.0, 4000.0, 300.0, 9000.0] {
            regression.add(x, 30.0 + 2.0 * x);
        }
        let line = regression.fit(1.0).unwrap();
        assert!((line.at(10.0) - 50.0).abs() < 5.0 && (line.slope - 2.0).abs() < 0.01, "{line:?}");
    }

    #[test]
    fn the_overhead_of_small_samples_is_not_taken_for_a_slope() {
        let mut regression = LinearRegression::default();
        (0..50).for_each(|_| regression.add(8.0, 38.0));
        assert!(regression.fit(1.0).unwrap().at(10_000.0) < 13_000.0);
    }
}
