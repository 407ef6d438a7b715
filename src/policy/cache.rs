//! The `cache` section: the exact and semantic response caches.

use std::{path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    address::Endpoint,
    decode::present,
    units::{ByteSize, Fraction, Time},
    values::Credential,
};

/// Response caches. Each is off unless its section is present.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Cache")]
pub struct CacheConfig {
    /// Serves identical requests from the cache. Concurrent identical requests share one generation.
    #[serde(deserialize_with = "present")]
    pub exact: Option<ExactCacheConfig>,
    /// Serves a cached answer when the last message is a rewording of an earlier one.
    #[serde(deserialize_with = "present")]
    pub semantic: Option<SemanticCacheConfig>,
}

/// The cache for identical requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Exact")]
pub struct ExactCacheConfig {
    /// How long a cached answer is served.
    pub ttl: Time,
    /// The most memory for cached answers.
    pub max_size: ByteSize,
    /// Which requests are cached: embeddings and those with a temperature of 0, or all.
    pub when: CacheCondition,
}

impl Default for ExactCacheConfig {
    fn default() -> Self {
        Self { ttl: Time::secs(600), max_size: ByteSize(128 << 20), when: CacheCondition::Deterministic }
    }
}

/// Which requests may be cached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "When")]
pub enum CacheCondition {
    Deterministic,
    Always,
}

/// The cache for reworded questions.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Semantic")]
pub struct SemanticCacheConfig {
    /// `serve` returns hits to callers. `shadow` only reports what would have hit.
    pub mode: SemanticMode,
    /// The embedding model: a name on the Hugging Face hub or a folder, or its name at `endpoint`.
    pub model: Option<String>,
    /// An OpenAI-style embeddings server, to use in place of a model in this process.
    pub endpoint: Option<Endpoint>,
    /// The API key for `endpoint`.
    pub api_key: Option<Credential>,
    /// How much two prompts may differ and still match.
    #[serde(default, rename = "match")]
    pub level: MatchLevel,
    /// How long a request may wait for embeddings.
    #[serde(default = "SemanticCacheConfig::default_timeout")]
    pub timeout: Time,
    /// The fraction of hits that are generated again and compared with the answer that was served.
    #[serde(default = "SemanticCacheConfig::default_audit")]
    pub audit: Fraction,
    /// The policy's folder, against which a relative `model` path is resolved.
    #[serde(skip)]
    pub folder: PathBuf,
}

impl SemanticCacheConfig {
    pub const DEFAULT_MODEL: &str = "Xenova/all-MiniLM-L6-v2";

    fn default_timeout() -> Time {
        Time(Duration::from_millis(50))
    }

    fn default_audit() -> Fraction {
        Fraction(0.0)
    }
}

/// Whether semantic hits are served or only reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Mode")]
pub enum SemanticMode {
    Serve,
    Shadow,
}

/// How much two prompts may differ and still match.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Match")]
pub enum MatchLevel {
    #[default]
    Strict,
    Relaxed,
}
