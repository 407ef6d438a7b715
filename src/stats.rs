//! Moving averages, sliding windows and percentiles, and how their figures are printed.

pub mod figures;
pub mod moving;
pub mod window;
