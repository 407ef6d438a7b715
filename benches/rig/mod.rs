//! What the benchmarks against simulated engines share: processes on loopback, and open-loop callers.

#![allow(dead_code, unused_imports, reason = "no one benchmark uses it all")]

mod callers;
mod peers;
mod process;

pub use self::{callers::*, peers::*, process::*};

pub type Result<T, E = tower::BoxError> = std::result::Result<T, E>;

/// The value that this share of the values does not exceed.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let wanted = share * values.len() as f64;
    (1u32..).zip(values).find(|(rank, _)| f64::from(*rank) >= wanted).map_or(f64::NAN, |(_, value)| value)
}

/// The times, in seconds, of a Poisson process.
pub fn poisson(per_second: f64, seed: u64) -> impl Iterator<Item = f64> {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(move || -(1.0 - random.f64()).ln() / per_second).scan(0.0, |time, gap| {
        *time += gap;
        Some(*time)
    })
}
