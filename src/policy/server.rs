//! The `server` section, with its defaults.

use std::{path::PathBuf, str::FromStr, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    address::{Listen, Origin},
    certificates::ServerTls,
    decode::present,
    key::ApiKey,
    pattern::UrlPath,
    text_value::{invalid, text_value},
    units::{AtLeast, ByteSize, Count, Time, TimeOrZero},
    values::WorkerCount,
};

/// The gateway's listeners, threads and memory limits.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Server")]
pub struct ServerConfig {
    /// Where callers connect.
    pub listen: Listen,
    /// Where probes, metrics and status are served.
    pub admin: Listen,
    /// The bearer token that `/usage` and a POST to the admin port need. If unset, they must come from loopback.
    pub admin_token: Option<ApiKey>,
    /// The number of threads that serve requests, or `auto` for the container's CPU quota.
    pub workers: WorkerCount,
    /// The largest request body.
    pub max_body: ByteSize,
    /// The most memory for request bodies and large replies, all together.
    pub max_buffered: ByteSize,
    /// The most connections from callers. At the limit, idle ones are closed to admit new ones.
    pub max_connections: Count,
    /// When `/readyz` passes: once the first health checks are done, or while a backend is usable.
    pub ready: ReadyCondition,
    /// How long requests may continue once draining has begun.
    pub drain_timeout: TimeOrZero,
    #[serde(deserialize_with = "present")]
    pub tls: Option<ServerTls>,
    /// Additional paths to relay to the engines.
    pub passthrough: Vec<UrlPath>,
    /// A stream that has sent nothing for this long is sent a comment, so that proxies and clients keep waiting.
    pub keep_alive: KeepAliveInterval,
    #[serde(deserialize_with = "present")]
    pub cors: Option<CorsConfig>,
    /// The folder in which budgets, usage and batches survive a restart. A relative path starts at the policy's folder.
    pub data_dir: Option<PathBuf>,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            listen: Listen::loopback(8080),
            admin: Listen::loopback(8081),
            admin_token: None,
            workers: WorkerCount::Fixed(1),
            max_body: ByteSize(32 << 20),
            max_buffered: ByteSize(256 << 20),
            max_connections: AtLeast(10_000),
            ready: ReadyCondition::Started,
            drain_timeout: TimeOrZero(Duration::from_mins(5)),
            tls: None,
            passthrough: Vec::new(),
            keep_alive: KeepAliveInterval(Some(Duration::from_secs(45))),
            cors: None,
            data_dir: None,
        }
    }
}

/// When the readiness probe passes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Ready")]
pub enum ReadyCondition {
    Started,
    Backend,
}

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
