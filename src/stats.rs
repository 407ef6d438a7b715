//! Statistics that several modules share, and the formatting of reports.

mod ewma;
mod format;
pub mod output;
mod peak;
mod percentiles;
mod regression;
mod sliding_window;

pub use self::{
    ewma::Ewma,
    format::{abridged, millis, printable, round_significant, rounded, with_commas},
    peak::Peak,
    percentiles::{Percentiles, mean},
    regression::{LinearFit, LinearRegression},
    sliding_window::SlidingWindow,
};
