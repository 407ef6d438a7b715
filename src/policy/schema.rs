//! Every key of the policy, with its default. The doc comments become the JSON Schema's help.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    address::{Collector, Endpoint, Listen},
    cache::CacheConfig,
    callers::{IdentityConfig, LimitsConfig, TenantConfig},
    certificates::{ClientTls, ServerTls},
    decode::present,
    discover::DiscoveryConfig,
    key::ApiKey,
    pattern::{Pattern, UrlPath},
    recovery::{BreakerConfig, FallbackConfig, IdempotencyConfig, RetryConfig},
    store::StoreConfig,
    text_value::Shorthand,
    units::{AtLeast, ByteSize, Count, CountOrZero, Fraction, Time, TimeOrZero, Weight},
    values::{Concurrency, Credential, PolicyVersion, Secret, WorkerCount},
};

/// A Sluicegate policy.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Sluicegate policy", extend("patternProperties" = {"^(x-|\\$schema$)": true}))]
pub struct Settings {
    /// The version of the policy format.
    #[serde(default, rename = "version")]
    _version: PolicyVersion,
    #[serde(default)]
    pub server: ServerConfig,
    /// Groups of engines that serve the same models, by name.
    pub pools: IndexMap<Arc<str>, Arc<PoolConfig>>,
    /// Other names for models. The engine is sent the real name.
    #[serde(default)]
    pub aliases: IndexMap<String, String>,
    /// Limits on all callers together.
    #[serde(default)]
    pub limits: LimitsConfig,
    /// A header that names the tenant, from callers that are trusted to set it.
    #[serde(default, deserialize_with = "present")]
    pub identity: Option<IdentityConfig>,
    /// Who may call, by name. Without this section, anyone may.
    #[serde(default, deserialize_with = "present")]
    pub tenants: Option<IndexMap<Arc<str>, Arc<TenantConfig>>>,
    #[serde(default)]
    pub cache: CacheConfig,
    #[serde(default)]
    pub idempotency: IdempotencyConfig,
    #[serde(default, deserialize_with = "present")]
    pub store: Option<StoreConfig>,
    #[serde(default)]
    pub slo: Slo,
    #[serde(default)]
    pub telemetry: TelemetryConfig,
    /// What is wrong, but is no reason to refuse the policy.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

impl Settings {
    pub fn listed_tenants(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<TenantConfig>)> {
        self.tenants.iter().flatten()
    }

    /// The model that `name` stands for.
    pub fn resolve<'a>(&'a self, name: &'a str) -> &'a str {
        self.aliases.get(name).map_or(name, String::as_str)
    }

    /// The pool with the closest pattern for `model`. Among equals, the first that `tenant` may use.
    pub fn pool_for(&self, model: &str, tenant: &TenantConfig) -> Option<(&Arc<str>, &Arc<PoolConfig>)> {
        let fits = self.pools.iter().flat_map(|entry| entry.1.models.iter().map(move |pattern| (entry, pattern)));
        let best = fits
            .filter(|(_, pattern)| pattern.matches(model))
            .min_by_key(|((name, _), pattern)| Reverse((pattern.specificity(), tenant.may_use_pool(name))));
        best.map(|(entry, _)| entry)
    }
}

/// The gateway's own listeners and memory.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Server")]
pub struct ServerConfig {
    /// Where callers connect.
    pub listen: Listen,
    /// Where probes, metrics and status are served.
    pub admin: Listen,
    /// What a POST to the admin port must have as its bearer token. Without one, it must come from loopback.
    pub admin_token: Option<ApiKey>,
    /// Threads that serve requests, or `auto` for the CPU allowance.
    pub workers: WorkerCount,
    /// The largest request body.
    pub max_body: ByteSize,
    /// All request bodies and large replies that are held at once.
    pub max_buffered: ByteSize,
    /// Callers' connections. Idle ones make way for new ones.
    pub max_connections: Count,
    /// When `/readyz` passes: once the first health checks are done, or while a backend is usable.
    pub ready: ReadyCondition,
    /// How long requests may go on once draining has begun.
    pub drain_timeout: TimeOrZero,
    #[serde(deserialize_with = "present")]
    pub tls: Option<ServerTls>,
    /// More paths to relay to the engines.
    pub passthrough: Vec<UrlPath>,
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
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Ready")]
pub enum ReadyCondition {
    Started,
    Backend,
}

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
    #[serde(deserialize_with = "present")]
    pub tls: Option<ClientTls>,
    /// What the engines are. `openai` assumes nothing.
    pub engine: Engine,
    /// Sent to the engines in place of the caller's credential.
    pub api_key: Option<Credential>,
    /// How a backend is chosen.
    pub routing: Routing,
    /// Keeps each tenant's prompts apart in the engines' prefix caches.
    #[serde(deserialize_with = "present")]
    pub isolate_tenants: Option<IsolationConfig>,
    /// Pass on the engine controls that are otherwise stripped or refused.
    pub trust_callers: bool,
    /// Requests in flight on each backend. `auto` keeps each engine full and its own queue nearly empty.
    pub concurrency: Concurrency,
    pub queue: QueueConfig,
    pub timeouts: TimeoutsConfig,
    pub health: HealthConfig,
    pub breaker: BreakerConfig,
    pub retry: RetryConfig,
    pub warmup: WarmupConfig,
    /// Where a request goes, in order, when this pool fails, is resting or is full.
    pub fallback: Vec<FallbackConfig>,
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self {
            models: vec![Pattern::any()],
            backends: Vec::new(),
            discover: None,
            tls: None,
            engine: Engine::Auto,
            api_key: None,
            routing: Routing::PrefixAffinity,
            isolate_tenants: None,
            trust_callers: false,
            concurrency: Concurrency::Auto,
            queue: QueueConfig::default(),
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
    /// Its share of the pool's traffic, relative to the others.
    #[serde(default)]
    pub weight: Weight,
}

impl From<Endpoint> for BackendConfig {
    fn from(url: Endpoint) -> Self {
        Self { url, weight: Weight::default() }
    }
}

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
    /// How many may wait.
    pub max_requests: CountOrZero,
    /// How large their bodies may be, all together.
    pub max_bytes: ByteSize,
    /// How long one may wait.
    pub max_wait: TimeOrZero,
    /// How long one is held while no backend is up.
    pub cold_start_wait: TimeOrZero,
}

impl Default for QueueConfig {
    fn default() -> Self {
        Self {
            max_requests: AtLeast(1024),
            max_bytes: ByteSize(128 << 20),
            max_wait: TimeOrZero(Duration::from_secs(30)),
            cold_start_wait: TimeOrZero::default(),
        }
    }
}

/// How long to wait for an engine.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Timeouts")]
pub struct TimeoutsConfig {
    /// For a new connection.
    pub connect: Time,
    /// For a stream's first token, on each attempt.
    pub first_token: Time,
    /// For the next piece of a reply, and for a caller that has stopped reading.
    pub idle: Time,
    /// For the whole request, with its queueing and all its attempts.
    pub total: Time,
}

impl Default for TimeoutsConfig {
    fn default() -> Self {
        Self { connect: Time::secs(2), first_token: Time::secs(120), idle: Time::secs(60), total: Time::secs(1800) }
    }
}

/// How each backend is checked.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Health")]
pub struct HealthConfig {
    /// A backend without this route is checked by its `/v1/models`.
    pub path: UrlPath,
    /// The pause between checks.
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
    /// Its weight rises from a tenth to the whole over this time.
    pub ramp: TimeOrZero,
    /// How many of the hottest shared prefixes it is sent first. Their text is kept in memory.
    pub prefixes: CountOrZero,
}

impl Default for WarmupConfig {
    fn default() -> Self {
        Self { ramp: TimeOrZero(Duration::from_secs(30)), prefixes: AtLeast(0) }
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Isolation")]
pub struct IsolationConfig {
    /// Each tenant's `cache_salt` is derived from it. Give every gateway of a fleet the same one.
    pub secret: Secret,
}

/// What callers are promised.
#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Slo {
    /// The time to first token. Under overload, a request that would miss it is refused at once.
    pub ttft: Option<Time>,
    /// A reply's mean time from one token to the next.
    pub itl: Option<Time>,
    /// The time of a whole request.
    pub total: Option<Time>,
}

impl Slo {
    /// By name, in milliseconds.
    pub fn targets(self) -> [(&'static str, Option<f64>); 3] {
        [("ttft", self.ttft), ("itl", self.itl), ("total", self.total)]
            .map(|(name, time)| (name, time.map(|time| 1e3 * time.0.as_secs_f64())))
    }
}

/// Spans and logs.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Telemetry")]
pub struct TelemetryConfig {
    /// Where spans go. The standard `OTEL_*` variables work too.
    pub otlp_endpoint: Option<Collector>,
    /// For an `https://` collector.
    #[serde(deserialize_with = "present")]
    pub tls: Option<ClientTls>,
    /// Where a browser finds Jaeger, for the live page's links.
    pub jaeger_url: Option<Endpoint>,
    /// The share of requests that are traced. A caller's `traceparent` decides where there is one.
    pub sample: Option<Fraction>,
    /// Write a line of JSON to standard output for each request.
    pub access_log: bool,
}

impl Default for TelemetryConfig {
    fn default() -> Self {
        Self { otlp_endpoint: None, tls: None, jaeger_url: None, sample: None, access_log: true }
    }
}
