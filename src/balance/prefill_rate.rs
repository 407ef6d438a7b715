//! Estimates how fast a pool's engines prefill, which converts between tokens and seconds.

use tokio::time::Instant;

use crate::stats::Ewma;

/// Each sample is joined by an imagined prompt of `PRIOR_TOKENS` at this rate, so that tiny prompts cannot decide it.
const PRIOR_TOKENS_PER_SECOND: f64 = 10_000.0;
const PRIOR_TOKENS: f64 = 100.0;

/// A least-squares line through the origin, `rate = Σ tokens² ÷ Σ (tokens × seconds)`. Long prompts decide it, and the
/// fixed overhead of short ones does not.
#[derive(Debug)]
pub struct PrefillRate {
    tokens_per_second: f64,
    squares: Ewma,
    products: Ewma,
}

impl PrefillRate {
    /// In tokens per second.
    pub fn get(&self) -> f64 {
        self.tokens_per_second
    }

    /// Adds a prefill that had no other ahead of it.
    pub fn add(&mut self, tokens: f64, seconds: f64, now: Instant) {
        self.squares.add(tokens * tokens + PRIOR_TOKENS * PRIOR_TOKENS, now);
        self.products.add(tokens * seconds + PRIOR_TOKENS * PRIOR_TOKENS / PRIOR_TOKENS_PER_SECOND, now);
        let means = self.squares.get().zip(self.products.get());
        self.tokens_per_second = means.map_or(PRIOR_TOKENS_PER_SECOND, |(squares, products)| squares / products);
    }
}

impl Default for PrefillRate {
    fn default() -> Self {
        Self { tokens_per_second: PRIOR_TOKENS_PER_SECOND, squares: Ewma::default(), products: Ewma::default() }
    }
}
