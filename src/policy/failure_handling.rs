//! The sections on failure handling: `breaker`, `retry`, `fallback` and `idempotency`.

use std::{str::FromStr, sync::Arc, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Priority,
    text_value::{invalid, text_value},
    units::{AtLeast, ByteSize, Count, CountOrZero, Fraction, Time, TimeOrZero},
};

/// The circuit breaker that takes a failing or slow backend out of service.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Breaker")]
pub struct BreakerConfig {
    /// Opens after this many consecutive failures.
    pub failures: Count,
    /// Opens at this failure rate, over at least 20 outcomes in 30 s. 1 turns the rule off.
    pub failure_rate: Fraction,
    /// Outlier ejection: opens for a backend that is this many times slower than its peers. 0 turns the rule off.
    pub slow_factor: CountOrZero,
    /// How long the breaker first stays open before it admits one probe request.
    pub cooldown: Time,
}

impl Default for BreakerConfig {
    fn default() -> Self {
        Self { failures: AtLeast(5), failure_rate: Fraction(0.5), slow_factor: AtLeast(5), cooldown: Time::secs(5) }
    }
}

/// Retries, stream resumption and hedging.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Retry")]
pub struct RetryConfig {
    /// The most attempts for one request, the first included. 1 turns retries, resuming and hedging off.
    pub attempts: Count,
    /// Retries, resumes and hedges, as a fraction of the last 10 s of requests, beyond a reserve of ten.
    pub budget: Fraction,
    /// Resume a broken stream from the text that has already been sent.
    pub resume: bool,
    /// Hedge with a second attempt when the first token is this late: a duration, or a percentile such as `p95`.
    pub hedge_after: Option<HedgeAfter>,
}

impl Default for RetryConfig {
    fn default() -> Self {
        Self { attempts: AtLeast(3), budget: Fraction(0.2), resume: true, hedge_after: None }
    }
}

/// How long to wait for a first token before hedging.
#[derive(Debug, Clone, Copy)]
pub enum HedgeAfter {
    Delay(Duration),
    /// This quantile of recent times to first token, from 0.5 to 0.999.
    Quantile(f64),
}
text_value!(HedgeAfter as "Lateness", "a duration, or a percentile from `p50` to `p99.9`", "p95", "string");

impl FromStr for HedgeAfter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.ends_with('%') {
            return Err(invalid::<Self>(text));
        }
        let Some(percent) = text.strip_prefix(['p', 'P']) else {
            return text.parse().map(|time: Time| Self::Delay(time.0));
        };
        let percent = percent.parse().ok().filter(|percent| (50.0..=99.9).contains(percent));
        percent.map(|percent: f64| Self::Quantile(percent / 100.0)).ok_or_else(|| invalid::<Self>(text))
    }
}

/// Another pool to try.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Fallback")]
pub struct FallbackConfig {
    /// The pool's name.
    pub pool: Arc<str>,
    /// The model to request from that pool. The request's own by default.
    pub model: Option<String>,
    /// The failures after which it is tried. By default all but `context_length`.
    #[serde(default = "FallbackCause::defaults")]
    pub causes: Vec<FallbackCause>,
    /// The classes of request that may use it. All by default.
    #[serde(default = "FallbackConfig::all_priorities")]
    pub priorities: Vec<Priority>,
}

impl FallbackConfig {
    fn all_priorities() -> Vec<Priority> {
        Priority::ALL.into()
    }
}

/// Why a pool did not serve a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Cause")]
pub enum FallbackCause {
    Overloaded,
    Unavailable,
    Failed,
    ContextLength,
}

impl FallbackCause {
    fn defaults() -> Vec<Self> {
        vec![Self::Overloaded, Self::Unavailable, Self::Failed]
    }
}

/// Retention of answers for requests that have an `Idempotency-Key`.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Idempotency")]
pub struct IdempotencyConfig {
    /// How long a finished answer can be replayed.
    pub ttl: Time,
    /// The most memory for answers, running or finished.
    pub max_size: ByteSize,
    /// How long a generation continues after its last caller has disconnected.
    pub linger: TimeOrZero,
}

impl Default for IdempotencyConfig {
    fn default() -> Self {
        Self { ttl: Time::secs(3600), max_size: ByteSize(64 << 20), linger: TimeOrZero(Duration::from_secs(10)) }
    }
}
