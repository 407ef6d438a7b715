//! The policy's top level and its `server`, `pools`, `slo` and `telemetry` sections, with their defaults.
//!
//! Doc comments on these types, and on the other sections' types, become the descriptions in the JSON Schema.

use std::{cmp::Reverse, path::PathBuf, sync::Arc, time::Duration};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    BatchesConfig, CorsConfig, KeepAliveInterval, LimitsConfig, OtlpProtocol, Price,
    address::{Collector, Endpoint, Listen},
    cache::CacheConfig,
    callers::{IdentityConfig, Priority, TenantConfig},
    certificates::{ClientTls, ServerTls},
    decode::present,
    discover::DiscoveryConfig,
    jwt::JwtConfig,
    key::ApiKey,
    pattern,
    pattern::{Pattern, UrlPath},
    prefill::PrefillConfig,
    provider::ProviderConfig,
    recovery::{BreakerConfig, FallbackConfig, IdempotencyConfig, RetryConfig},
    routes::RouteConfig,
    store::{SharedFeature, StoreConfig},
    text_value::Shorthand,
    units::{AtLeast, ByteSize, Count, CountOrZero, Fraction, Time, TimeOrZero, Weight},
    values::{Concurrency, Credential, PolicyVersion, Ranks, Secret, SessionAdmission, WorkerCount},
};

/// A Sluicegate policy.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Sluicegate policy", extend("patternProperties" = {"^(x-|\\$schema$)": true}))]
pub struct Settings {
    /// The version of the policy format.
    #[serde(default, rename = "version")]
    _version: PolicyVersion,
    /// More files with `tenants`, `pools`, `aliases` or `routes`. They may hold `*`, and start at this file's folder.
    #[serde(default, rename = "include")]
    _include: Vec<String>,
    #[serde(default)]
    pub server: ServerConfig,
    /// Groups of engines that serve the same models, by name.
    pub pools: IndexMap<Arc<str>, Arc<PoolConfig>>,
    /// Other names for models, which may be patterns with `*`. The engine is sent the real name.
    #[serde(default)]
    pub aliases: IndexMap<String, String>,
    /// Rules that send a request to another model or pool. They apply after `aliases`.
    #[serde(default)]
    pub routes: Vec<RouteConfig>,
    /// Budgets for all callers together.
    #[serde(default)]
    pub limits: Arc<LimitsConfig>,
    /// What a million tokens cost, by the model that answers. The names may be patterns with `*`.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<IndexMap<String, Price>>")]
    pub prices: Option<IndexMap<Pattern, Price>>,
    /// A header that names the tenant, from callers that are trusted to set it.
    #[serde(default, deserialize_with = "present")]
    pub identity: Option<IdentityConfig>,
    /// The issuers whose tokens name a tenant.
    #[serde(default)]
    pub jwt: Vec<JwtConfig>,
    /// Who may call, by name. Without this section, anyone may.
    #[serde(default, deserialize_with = "present")]
    pub tenants: Option<IndexMap<Arc<str>, Arc<TenantConfig>>>,
    #[serde(default)]
    pub cache: CacheConfig,
    #[serde(default)]
    pub idempotency: IdempotencyConfig,
    #[serde(default, deserialize_with = "present")]
    pub store: Option<StoreConfig>,
    #[serde(default, deserialize_with = "present")]
    pub batches: Option<BatchesConfig>,
    #[serde(default)]
    pub slo: Slo,
    #[serde(default)]
    pub telemetry: TelemetryConfig,
    /// The tenant of callers that name none. Only `demo` sets it, so that it has tenants and still needs no key.
    #[serde(skip)]
    pub guest_tenant: Option<&'static str>,
    /// Problems that do not invalidate the policy, such as an expired certificate.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

impl Settings {
    pub fn listed_tenants(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<TenantConfig>)> {
        self.tenants.iter().flatten()
    }

    /// Whether usage is totalled: when there are prices to put on it, or there is somewhere to keep it.
    pub fn counts_usage(&self) -> bool {
        self.prices.is_some()
            || self.server.data_dir.is_some()
            || self.store.as_ref().is_some_and(|store| store.share.contains(&SharedFeature::Usage))
    }

    /// The objectives of a listed tenant in a pool. A name that the policy lacks has none of its own.
    pub fn slo_for(&self, pool: &str, tenant: &str) -> Slo {
        let own = self.tenants.as_ref().and_then(|tenants| tenants.get(tenant)).map(|tenant| tenant.slo);
        own.unwrap_or_default().or(self.pools.get(pool).map_or(self.slo, |pool| pool.slo))
    }

    /// The model that a caller means by `name`: that of the most specific alias which matches, or else `name` itself.
    /// An alias with `*` does not capture a name that a pool lists exactly.
    pub fn resolve<'a>(&'a self, name: &'a str) -> &'a str {
        let by_pattern = || {
            let matching = self.aliases.iter().filter(|(alias, _)| pattern::matches(alias, name));
            let (_, model) = matching.min_by_key(|(alias, _)| Reverse(alias.len()))?;
            let mut served = self.pools.values().flat_map(|pool| &pool.models);
            served.all(|pattern| pattern.as_str() != name).then_some(model)
        };
        self.aliases.get(name).or_else(by_pattern).map_or(name, String::as_str)
    }

    /// The model that the policy itself means by `name`, to which only an exact alias applies.
    pub fn resolve_exact<'a>(&'a self, name: &'a str) -> &'a str {
        self.aliases.get(name).map_or(name, String::as_str)
    }

    /// The pool with the most specific pattern for `model`. On a tie, the first that `tenant` may use. SGLang's
    /// `base:adapter`, if no pool matches it, goes where its base does.
    pub fn pool_for(&self, model: &str, tenant: &TenantConfig) -> Option<(&Arc<str>, &Arc<PoolConfig>)> {
        let fits = self.pools.iter().flat_map(|entry| entry.1.models.iter().map(move |pattern| (entry, pattern)));
        let best = fits
            .filter(|(_, pattern)| pattern.matches(model))
            .min_by_key(|((name, _), pattern)| Reverse((pattern.specificity(), tenant.may_use_pool(name))));
        best.map(|(entry, _)| entry).or_else(|| self.pool_for(model.split_once(':')?.0, tenant))
    }
}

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

/// Service-level objectives for latency.
#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Slo {
    /// The time to first token. Under overload, a request that would miss it is refused at once.
    pub ttft: Option<Time>,
    /// The inter-token latency: a reply's mean time from one token to the next.
    pub itl: Option<Time>,
    /// The duration of a whole request.
    pub total: Option<Time>,
}

impl Slo {
    /// These objectives, with `outer`'s in place of those that are not set.
    pub fn or(self, outer: Self) -> Self {
        Self { ttft: self.ttft.or(outer.ttft), itl: self.itl.or(outer.itl), total: self.total.or(outer.total) }
    }

    /// Each objective's name, and its target in milliseconds.
    pub fn targets(self) -> [(&'static str, Option<f64>); 3] {
        [("ttft", self.ttft), ("itl", self.itl), ("total", self.total)]
            .map(|(name, time)| (name, time.map(|time| 1e3 * time.0.as_secs_f64())))
    }
}

/// Tracing and the access log.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Telemetry")]
pub struct TelemetryConfig {
    /// The OTLP collector to export spans to. The standard `OTEL_*` variables work too.
    pub otlp_endpoint: Option<Collector>,
    /// How spans are sent. By default as `OTEL_EXPORTER_OTLP_PROTOCOL` says, and otherwise over HTTP.
    pub otlp_protocol: Option<OtlpProtocol>,
    /// TLS settings for an `https://` collector.
    #[serde(deserialize_with = "present")]
    pub tls: Option<ClientTls>,
    /// Where a browser finds Jaeger, for the live page's links.
    pub jaeger_url: Option<Endpoint>,
    /// The fraction of requests that are traced. A caller's `traceparent` overrides it.
    pub sample: Option<Fraction>,
    /// Write a line of JSON to standard output for each request.
    pub access_log: bool,
    /// Write the times, lengths and keyed hashes of the traffic to a file, for `simulate`. It holds no text.
    #[serde(deserialize_with = "present")]
    pub record: Option<RecordConfig>,
}

/// A recording of the traffic.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Record")]
pub struct RecordConfig {
    /// The file. A relative path starts at the policy's folder.
    pub path: PathBuf,
    /// Recording stops when the file has reached this size.
    #[serde(default = "RecordConfig::default_max_size")]
    pub max_size: ByteSize,
}

impl RecordConfig {
    fn default_max_size() -> ByteSize {
        ByteSize(1 << 30)
    }
}

impl Default for TelemetryConfig {
    fn default() -> Self {
        Self {
            otlp_endpoint: None,
            otlp_protocol: None,
            tls: None,
            jaeger_url: None,
            sample: None,
            access_log: true,
            record: None,
        }
    }
}
