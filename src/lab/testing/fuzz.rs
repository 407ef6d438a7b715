//! Fuzz targets: the invariants of our parsers. `fuzz/run` searches for inputs on which a target panics.
//!
//! A target takes its input as it would arrive on the wire, so any captured request, stream or policy is a seed.

mod events;
mod files;
mod http;
mod metrics;
mod request;
mod units;

use serde::de::IgnoredAny;

/// Panics if a parser mishandles the input.
pub type FuzzTarget = fn(&[u8]);

/// The targets by name. Each has a folder of that name in `fuzz/seeds`.
pub const TARGETS: [(&str, FuzzTarget); 6] = [
    ("events", events::check),
    ("files", files::check),
    ("metrics", metrics::check),
    ("http", http::check),
    ("request", request::check),
    ("units", units::check),
];

/// Whether `bytes` are JSON by the grammar alone, which allows lone surrogates, numbers of any size and any depth.
fn is_json(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
}

#[track_caller]
fn assert_json(bytes: &[u8]) {
    assert!(is_json(bytes), "not JSON: {}", bytes.escape_ascii());
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn every_check_passes_on_its_seeds() {
        for (name, check) in TARGETS {
            for folder in [&format!("fuzz/seeds/{name}"), "tests/gateway/captures", "policies"] {
                for path in
                    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file())
                {
                    println!("{name}: {}", path.display());
                    check(&fs::read(path).unwrap());
                }
            }
        }
    }
}
