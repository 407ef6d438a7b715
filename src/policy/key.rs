//! Callers' API keys. Only their digests are kept, and no message repeats one.

use std::{
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::text_value::{invalid, text_value};

/// One of a tenant's API keys.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Key")]
pub struct KeyConfig {
    pub key: ApiKey,
    /// What the log calls it.
    pub name: Option<Arc<str>>,
    /// The last day on which it is accepted, in UTC, or the time at which it stops being.
    pub expires: Option<Expiry>,
}

impl From<ApiKey> for KeyConfig {
    fn from(key: ApiKey) -> Self {
        Self { key, name: None, expires: None }
    }
}

/// The first moment at which a key is refused.
#[derive(Debug, Clone, Copy)]
pub struct Expiry(pub Timestamp);
text_value!(Expiry, "a date, or a time in UTC", "2099-06-30", "string");

impl FromStr for Expiry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let day_end = || format!("{text}T00:00:00Z").parse::<Timestamp>()?.checked_add(SignedDuration::from_hours(24));
        text.parse()
            .or_else(|_| format!("{text}Z").parse())
            .or_else(|_| day_end())
            .map(Self)
            .map_err(|_| invalid::<Self>(text))
    }
}

/// The SHA-256 digest of an API key, compared in constant time.
#[derive(Clone, Copy)]
pub struct ApiKey([u8; 32]);
text_value!(ApiKey, "an API key", "${SEARCH_KEY}", ["string", "number"]);

impl ApiKey {
    pub fn of(key: &[u8]) -> Self {
        Self(Sha256::digest(key).into())
    }
}

impl FromStr for ApiKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((_, digest)) = text.split_once(':').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("sha256")) else {
            let key = text.strip_prefix("Bearer ").unwrap_or(text);
            return match key {
                "" => Err("a key may not be empty".to_owned()),
                _ if key.contains(", ") || key.contains(char::is_control) => {
                    Err("this looks like several keys; write them as a list".to_owned())
                }
                _ => Ok(Self::of(key.as_bytes())),
            };
        };
        // `sha256sum` follows the digest with the name of its input.
        let digest = digest.split_whitespace().next().unwrap_or_default();
        let bytes = hex::decode(digest).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or_else(|| "`sha256:` takes 64 hexadecimal digits, from `printf %s KEY | sha256sum`".into())
    }
}

impl PartialEq for ApiKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Eq for ApiKey {}

impl Hash for ApiKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.0[..8]);
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApiKey(..)")
    }
}
