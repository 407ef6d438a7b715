//! The keys that say which answers are used again.

use std::{path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    address::Endpoint,
    decode::present,
    units::{ByteSize, Fraction, Time},
    values::Credential,
};

/// Answers that are kept for later requests. Each cache is off unless its section is present.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Cache")]
pub struct CacheConfig {
    /// Answers identical requests. Those in flight together share one generation.
    #[serde(deserialize_with = "present")]
    pub exact: Option<ExactCacheConfig>,
    /// Answers requests whose last message is a rewording of an earlier one.
    #[serde(deserialize_with = "present")]
    pub semantic: Option<SemanticCacheConfig>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Exact")]
pub struct ExactCacheConfig {
    /// How long an answer is served.
    pub ttl: Time,
    /// All answers that are kept.
    pub max_size: ByteSize,
    /// Which requests are cached: embeddings and those with a temperature of 0, or all.
    pub when: CacheCondition,
}

impl Default for ExactCacheConfig {
    fn default() -> Self {
        Self { ttl: Time::secs(600), max_size: ByteSize(128 << 20), when: CacheCondition::Deterministic }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "When")]
pub enum CacheCondition {
    Deterministic,
    Always,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Semantic")]
pub struct SemanticCacheConfig {
    /// `shadow` serves nothing, and reports what would have hit.
    pub mode: SemanticMode,
    /// The embedding model: a name on the Hugging Face hub or a folder, or its name at `endpoint`.
    pub model: Option<String>,
    /// An OpenAI-style embeddings server, to use in place of a model in this process.
    pub endpoint: Option<Endpoint>,
    /// Sent to `endpoint`.
    pub api_key: Option<Credential>,
    /// How far two prompts may differ.
    #[serde(default, rename = "match")]
    pub level: MatchLevel,
    /// How long a request may wait for embeddings.
    #[serde(default = "SemanticCacheConfig::timeout")]
    pub timeout: Time,
    /// The share of hits that are generated again, and checked against the answer that was served.
    #[serde(default = "SemanticCacheConfig::audit")]
    pub audit: Fraction,
    /// Where a relative `model` starts.
    #[serde(skip)]
    pub folder: PathBuf,
}

impl SemanticCacheConfig {
    pub const DEFAULT_MODEL: &str = "Xenova/all-MiniLM-L6-v2";

    fn timeout() -> Time {
        Time(Duration::from_millis(50))
    }

    fn audit() -> Fraction {
        Fraction(0.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Mode")]
pub enum SemanticMode {
    Serve,
    Shadow,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Match")]
pub enum MatchLevel {
    #[default]
    Strict,
    Relaxed,
}
