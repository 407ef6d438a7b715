//! The keys under `server` that keep proxies and browsers working: `keep_alive` and `cors`.

use std::{str::FromStr, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Origin,
    text_value::{invalid, text_value},
    units::Time,
};

/// How long a stream may be silent before it is sent a comment. `None` is `off`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KeepAliveInterval(pub Option<Duration>);

text_value!(KeepAliveInterval as "KeepAlive", "a duration, or `off`", "45s", ["string", "boolean"]);

impl FromStr for KeepAliveInterval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            // Helm turns `off` into `false`.
            "off" | "false" => Ok(Self(None)),
            "0" | "0s" | "0ms" => Err("to send no keep-alives, write `off`".to_owned()),
            word if word.starts_with(char::is_alphabetic) => Err(invalid::<Self>(text)),
            _ => text.parse().map(|time: Time| Self(Some(time.0))),
        }
    }
}

/// Cross-origin resource sharing: which web pages may call the gateway from a browser.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Cors")]
pub struct CorsConfig {
    /// The pages' origins, or "*" for any.
    pub origins: Vec<Origin>,
}
