//! `Cache-Control`

use std::time::Duration;

use http::{HeaderMap, header};

#[derive(Debug, Clone, Copy, Default)]
pub struct CacheControl {
    pub no_store: bool,
    pub no_cache: bool,
    pub max_age: Option<Duration>,
}

impl CacheControl {
    pub fn parse(headers: &HeaderMap) -> Self {
        let lists = headers.get_all(header::CACHE_CONTROL).iter().filter_map(|value| value.to_str().ok());
        let mut found = Self::default();
        for directive in lists.flat_map(|list| list.split(',')) {
            let (name, value) = directive.split_once('=').unwrap_or((directive, ""));
            let is = |known: &str| name.trim().eq_ignore_ascii_case(known);
            found.no_store |= is("no-store");
            found.no_cache |= is("no-cache");
            if is("max-age") {
                // An age that cannot be read lets nothing be served.
                let seconds = value.trim().trim_matches('"').parse::<f64>().unwrap_or(0.0).clamp(0.0, 1e9);
                let age = Duration::try_from_secs_f64(seconds).unwrap_or_default();
                found.max_age = Some(found.max_age.map_or(age, |before| before.min(age)));
            }
        }
        found
    }

    /// Whether a request accepts an answer that was not made for it.
    pub fn may_reuse(self) -> bool {
        !self.no_store && !self.no_cache && self.max_age != Some(Duration::ZERO)
    }
}
