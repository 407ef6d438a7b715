//! The keys that say what a fleet of gateways shares.

use std::{fmt, str::FromStr, time::Duration};

use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    address::Endpoint,
    certificates::ClientTls,
    decode::present,
    text_value::{TextValue, invalid, text_value},
    units::Time,
};

/// A Valkey or Redis server, through which gateways share state.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Store")]
pub struct StoreConfig {
    pub url: StoreUrl,
    /// For a `rediss://` address.
    #[serde(default, deserialize_with = "present")]
    pub tls: Option<ClientTls>,
    /// Gateways with the same prefix are one fleet.
    #[serde(default)]
    pub prefix: StoreKeyPrefix,
    /// What holds for the whole fleet. The rest holds for each process.
    #[serde(default = "StoreConfig::everything")]
    pub share: Vec<SharedFeature>,
    /// How long a request waits for one answer from the store.
    #[serde(default = "StoreConfig::timeout")]
    pub timeout: Time,
    /// What becomes of a request whose budget or idempotency key cannot be looked up.
    #[serde(default)]
    pub on_failure: OnFailure,
}

impl StoreConfig {
    fn everything() -> Vec<SharedFeature> {
        vec![SharedFeature::Budgets, SharedFeature::Cache, SharedFeature::Idempotency]
    }

    fn timeout() -> Time {
        Time(Duration::from_millis(50))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Shared")]
pub enum SharedFeature {
    Budgets,
    Cache,
    Idempotency,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnFailure {
    #[default]
    Local,
    Refuse,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StoreKeyPrefix(pub String);
text_value!(StoreKeyPrefix as "Prefix", "a prefix for keys, with no braces", "sluicegate", ["string", "number"]);

impl Default for StoreKeyPrefix {
    fn default() -> Self {
        Self(Self::EXAMPLE.to_owned())
    }
}

impl FromStr for StoreKeyPrefix {
    type Err = String;

    /// Braces would send every key to one node of a cluster.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_valid = (1..=128).contains(&text.len()) && !text.contains(['{', '}']);
        is_valid.then(|| Self(text.to_owned())).ok_or_else(|| invalid::<Self>(text))
    }
}

/// It never prints its password.
#[derive(Clone, PartialEq, Eq)]
pub struct StoreUrl {
    pub server: Endpoint,
    pub user: Option<String>,
    pub password: Option<String>,
    pub database: u16,
}
text_value!(StoreUrl, "a Valkey or Redis address", "redis://valkey:6379", "string");

impl FromStr for StoreUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed =
            || "expected `redis://[[user]:password@]host[:port][/database]`, or `rediss://` for TLS".to_owned();
        let (scheme, rest) = text.split_once("://").unwrap_or(("redis", text));
        let scheme = match &*scheme.to_ascii_lowercase() {
            "redis" | "valkey" => "http",
            "rediss" | "valkeys" => "https",
            _ => return Err(malformed()),
        };
        let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = login.split_once(':').unwrap_or(("", login));
        let (host, database) = place.split_once('/').unwrap_or((place, ""));
        let port = if host.rsplit(']').next().is_some_and(|end| end.contains(':')) { "" } else { ":6379" };
        let decoded =
            |text: &str| (!text.is_empty()).then(|| percent_decode_str(text).decode_utf8_lossy().into_owned());
        Ok(Self {
            server: format!("{scheme}://{host}{port}").parse().map_err(|_| malformed())?,
            user: decoded(user),
            password: decoded(password),
            database: if database.is_empty() { 0 } else { database.parse().map_err(|_| malformed())? },
        })
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.server.authority(), self.database)
    }
}
