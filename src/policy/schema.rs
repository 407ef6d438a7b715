//! The policy's top level. Each section's types are in a module of their own.
//!
//! Doc comments on these types, and on the sections' types, become the descriptions in the JSON Schema.

use std::{cmp::Reverse, sync::Arc};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    BatchesConfig, LimitsConfig, PoolConfig, Price, ServerConfig, Slo, TelemetryConfig,
    cache::CacheConfig,
    callers::{IdentityConfig, TenantConfig},
    decode::present,
    failure_handling::IdempotencyConfig,
    jwt::JwtConfig,
    pattern::{self, Pattern},
    routes::RouteConfig,
    store::{SharedFeature, StoreConfig},
    values::PolicyVersion,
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
