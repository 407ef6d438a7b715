//! Parses the `Cache-Control` header (RFC 9111).

use std::time::Duration;

use http::{HeaderMap, header};

/// The directives that the response cache honours.
#[derive(Debug, Clone, Copy, Default)]
pub struct CacheControl {
    pub no_store: bool,
    pub no_cache: bool,
    pub max_age: Option<Duration>,
}

impl CacheControl {
    /// Of several `max-age` directives, the smallest wins.
    pub fn parse(headers: &HeaderMap) -> Self {
        let lists = headers.get_all(header::CACHE_CONTROL).iter().filter_map(|value| value.to_str().ok());
        let mut found = Self::default();
        for directive in lists.flat_map(|list| list.split(',')) {
            let (name, value) = directive.split_once('=').unwrap_or((directive, ""));
            let is = |known: &str| name.trim().eq_ignore_ascii_case(known);
            found.no_store |= is("no-store");
            found.no_cache |= is("no-cache");
            if is("max-age") {
                // An invalid age counts as 0, so that nothing cached is served.
                let seconds = value.trim().trim_matches('"').parse::<f64>().unwrap_or(0.0).clamp(0.0, 1e9);
                let age = Duration::try_from_secs_f64(seconds).unwrap_or_default();
                found.max_age = Some(found.max_age.map_or(age, |before| before.min(age)));
            }
        }
        found
    }

    /// Whether the request may be answered from the cache, or with another request's answer.
    pub fn may_reuse(self) -> bool {
        !self.no_store && !self.no_cache && self.max_age != Some(Duration::ZERO)
    }
}
