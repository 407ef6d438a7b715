//! The `store` section: the Valkey or Redis server through which a fleet of gateways shares state.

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
    /// TLS settings for a `rediss://` address.
    #[serde(default, deserialize_with = "present")]
    pub tls: Option<ClientTls>,
    /// The prefix of every key. Gateways with the same prefix are one fleet.
    #[serde(default)]
    pub prefix: StoreKeyPrefix,
    /// The features whose state is shared by the fleet. The others keep theirs in each process. By default
    /// it has `usage` too, if there are `prices` or a `server.data_dir`.
    #[serde(default = "StoreConfig::default_share")]
    pub share: Vec<SharedFeature>,
    /// How long a request waits for one reply from the store.
    #[serde(default = "StoreConfig::default_timeout")]
    pub timeout: Time,
    /// What to do when a request's budget or idempotency key cannot be looked up.
    #[serde(default)]
    pub on_failure: OnFailure,
}

impl StoreConfig {
    fn default_share() -> Vec<SharedFeature> {
        vec![SharedFeature::Budgets, SharedFeature::Cache, SharedFeature::Idempotency]
    }

    fn default_timeout() -> Time {
        Time(Duration::from_millis(50))
    }
}

/// A feature whose state can be kept in the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Shared")]
pub enum SharedFeature {
    Budgets,
    Cache,
    Idempotency,
    Usage,
}

/// While the store is unavailable, `local` falls back to this gateway's own state, and `refuse` answers 503.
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

    /// Rejects braces, which Redis Cluster would read as a hash tag, and so put every key on one node.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_valid = (1..=128).contains(&text.len()) && !text.contains(['{', '}']);
        is_valid.then(|| Self(text.to_owned())).ok_or_else(|| invalid::<Self>(text))
    }
}

/// A parsed `redis://` URL. Its `Debug` output omits the credentials.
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
        let (userinfo, location) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = userinfo.split_once(':').unwrap_or(("", userinfo));
        let (host, database) = location.split_once('/').unwrap_or((location, ""));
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
