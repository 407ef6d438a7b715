//! A pool's keys, with their defaults.

use std::{sync::Arc, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    address::Endpoint,
    callers::Priority,
    certificates::ClientTls,
    decode::present,
    discover::DiscoveryConfig,
    failure_handling::{BreakerConfig, FallbackConfig, RetryConfig},
    pattern::{Pattern, UrlPath},
    prefill::PrefillConfig,
    provider::ProviderConfig,
    slo::Slo,
    text_value::Shorthand,
    units::{AtLeast, ByteSize, CountOrZero, Time, TimeOrZero, Weight},
    values::{Concurrency, Credential, Ranks, Secret, SessionAdmission},
};

/// Engines that serve the same models.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Pool")]
pub struct PoolConfig {
    /// The models served here. An exact name beats a glob, and a longer glob a shorter one.
    pub models: Vec<Pattern>,
    /// The engines' addresses.
    pub backends: Vec<Shorthand<Endpoint, BackendConfig>>,
    pub discover: Option<DiscoveryConfig>,
    /// Backends, listed or discovered, that finish their requests and get no new ones.
    pub cordon: Vec<Endpoint>,
    #[serde(deserialize_with = "present")]
    pub provider: Option<Arc<ProviderConfig>>,
    #[serde(deserialize_with = "present")]
    pub tls: Option<ClientTls>,
    /// The kind of engine. `auto` detects it, and `openai` assumes nothing beyond the OpenAI API.
    pub engine: Engine,
    /// The API key that is sent to the engines in place of the caller's credential.
    pub api_key: Option<Credential>,
    /// The load-balancing strategy that chooses a backend.
    pub routing: Routing,
    /// Keeps each tenant's prompts apart in the engines' prefix caches.
    #[serde(deserialize_with = "present")]
    pub isolate_tenants: Option<IsolationConfig>,
    /// Forward callers' engine controls, which are otherwise stripped or refused.
    pub trust_callers: bool,
    /// The most requests in flight on each backend. `auto` keeps each engine full and its own queue nearly empty.
    pub concurrency: Concurrency,
    /// Admits conversations against the engines' KV memory, and holds the rest at the gateway.
    pub sessions: SessionAdmission,
    /// The data-parallel ranks behind each backend's port, which are routed to one by one. `auto` detects them.
    pub ranks: Ranks,
    #[serde(deserialize_with = "present")]
    pub prefill: Option<PrefillConfig>,
    /// Whether these are the prefill engines of another pool.
    #[serde(skip)]
    pub is_prefill: bool,
    pub queue: QueueConfig,
    /// The pool's latency objectives, in place of the policy's.
    pub slo: Slo,
    pub timeouts: TimeoutsConfig,
    pub health: HealthConfig,
    pub breaker: BreakerConfig,
    pub retry: RetryConfig,
    pub warmup: WarmupConfig,
    /// The pools to try, in order, when this one fails, has every breaker open or is full.
    pub fallback: Vec<FallbackConfig>,
}

impl PoolConfig {
    pub fn is_cordoned(&self, backend: &Endpoint) -> bool {
        self.cordon.iter().any(|url| url.is_same_server(backend))
    }
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self {
            models: vec![Pattern::any()],
            backends: Vec::new(),
            discover: None,
            cordon: Vec::new(),
            provider: None,
            tls: None,
            engine: Engine::Auto,
            api_key: None,
            routing: Routing::PrefixAffinity,
            isolate_tenants: None,
            trust_callers: false,
            concurrency: Concurrency::Auto,
            sessions: SessionAdmission::Auto,
            ranks: Ranks::Auto,
            prefill: None,
            is_prefill: false,
            queue: QueueConfig::default(),
            slo: Slo::default(),
            timeouts: TimeoutsConfig::default(),
            health: HealthConfig::default(),
            breaker: BreakerConfig::default(),
            retry: RetryConfig::default(),
            warmup: WarmupConfig::default(),
            fallback: Vec::new(),
        }
    }
}

/// One engine of a pool.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Member")]
pub struct BackendConfig {
    pub url: Endpoint,
    /// The backend's share of the pool's traffic, relative to the others.
    #[serde(default)]
    pub weight: Weight,
}

impl From<Endpoint> for BackendConfig {
    fn from(url: Endpoint) -> Self {
        Self { url, weight: Weight::default() }
    }
}

/// A kind of inference server.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Auto,
    Vllm,
    Sglang,
    #[serde(rename = "llama.cpp")]
    LlamaCpp,
    OpenAi,
}

/// A load-balancing strategy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Routing {
    PrefixAffinity,
    LeastLoaded,
    RoundRobin,
}

impl Routing {
    pub fn name(self) -> &'static str {
        match self {
            Self::PrefixAffinity => "prefix_affinity",
            Self::LeastLoaded => "least_loaded",
            Self::RoundRobin => "round_robin",
        }
    }
}

/// Where requests wait while every backend is full.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Queue")]
pub struct QueueConfig {
    /// The most requests that may wait.
    pub max_requests: CountOrZero,
    /// The most memory for the waiting requests' bodies.
    pub max_bytes: ByteSize,
    /// How long a request may wait: one duration, or one for each class.
    pub max_wait: Shorthand<TimeOrZero, MaxWait>,
    /// How long a request is held while no backend is up.
    pub cold_start_wait: TimeOrZero,
}

impl Default for QueueConfig {
    fn default() -> Self {
        Self {
            max_requests: AtLeast(1024),
            max_bytes: ByteSize(128 << 20),
            max_wait: MaxWait::default().into(),
            cold_start_wait: TimeOrZero::default(),
        }
    }
}

/// How long a request of each class may wait in the queue.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct MaxWait {
    interactive: TimeOrZero,
    standard: TimeOrZero,
    batch: TimeOrZero,
}

impl MaxWait {
    pub fn of(self, class: Priority) -> Duration {
        match class {
            Priority::Interactive => self.interactive.0,
            Priority::Standard => self.standard.0,
            Priority::Batch => self.batch.0,
        }
    }
}

impl From<TimeOrZero> for MaxWait {
    fn from(wait: TimeOrZero) -> Self {
        Self { interactive: wait, standard: wait, batch: wait }
    }
}

impl Default for MaxWait {
    fn default() -> Self {
        TimeOrZero(Duration::from_secs(30)).into()
    }
}

/// How long to wait for an engine.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Timeouts")]
pub struct TimeoutsConfig {
    /// The timeout for a new connection.
    pub connect: Time,
    /// The timeout for a stream's first token, on each attempt.
    pub first_token: Time,
    /// The timeout for the next chunk of a reply, and for a caller that has stopped reading.
    pub idle: Time,
    /// The timeout for the whole request, with its queueing and all its attempts.
    pub total: Time,
}

impl Default for TimeoutsConfig {
    fn default() -> Self {
        Self { connect: Time::secs(2), first_token: Time::secs(120), idle: Time::secs(60), total: Time::secs(1800) }
    }
}

/// Active health checks of each backend.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Health")]
pub struct HealthConfig {
    /// The path to request. A backend without this route is checked by its `/v1/models`.
    pub path: UrlPath,
    /// The interval between checks.
    pub interval: Time,
    /// How long one check may take.
    pub timeout: Time,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self { path: UrlPath::health(), interval: Time::secs(2), timeout: Time::secs(5) }
    }
}

/// How a backend that is new, or has recovered, is brought into service.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Warmup")]
pub struct WarmupConfig {
    /// Slow start: the backend's weight rises from 10% to 100% over this time.
    pub ramp: TimeOrZero,
    /// How many of the hottest shared prefixes are sent first, to prime its cache. Their text is kept in memory.
    pub prefixes: CountOrZero,
}

impl Default for WarmupConfig {
    fn default() -> Self {
        Self { ramp: TimeOrZero(Duration::from_secs(30)), prefixes: AtLeast(0) }
    }
}

/// Tenant isolation in the engines' prefix caches.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Isolation")]
pub struct IsolationConfig {
    /// The secret from which each tenant's `cache_salt` is derived. Give every gateway of a fleet the same one.
    pub secret: Secret,
}
