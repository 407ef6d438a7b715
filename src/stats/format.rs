//! Rounding and formatting of values for reports and logs.

use std::{borrow::Borrow, time::Duration};

/// A duration in milliseconds, to the microsecond.
pub fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

pub fn rounded(number: f64, places: i32) -> f64 {
    (number * 10f64.powi(places)).round() / 10f64.powi(places)
}

/// Rounds to four significant digits, but keeps at least one decimal place.
#[expect(clippy::cast_possible_truncation, reason = "the number of places is clamped")]
pub fn round_significant(number: f64) -> f64 {
    rounded(number, (3.0 - number.abs().log10().floor()).clamp(1.0, 12.0) as i32)
}

/// Formats a number with thousands separators, as in `3,011.8`.
pub fn with_commas(number: f64, places: usize) -> String {
    let mut text = format!("{number:.places$}");
    let mut at = text.find('.').unwrap_or(text.len());
    while at > 3 {
        at -= 3;
        text.insert(at, ',');
    }
    text
}

/// Makes untrusted text safe for a terminal: truncates it, and replaces control characters with spaces.
pub fn printable(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Lists the first three `items`, and counts the rest.
pub fn abridged(items: &[impl Borrow<str>], separator: &str) -> String {
    match items.split_at(items.len().min(3)) {
        (named, []) => named.join(separator),
        (named, rest) => format!("{}{separator}and {} more", named.join(separator), rest.len()),
    }
}
