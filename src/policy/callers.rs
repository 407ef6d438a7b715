//! The `tenants` and `identity` sections: authentication and authorization.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use http::HeaderName;
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    LimitsConfig, Slo, WebhookConfig,
    address::Subnet,
    decode::present,
    key::{ApiKey, KeyConfig},
    pattern::Pattern,
    text_value::Shorthand,
    units::{AtLeast, Count, Weight},
    values::TenantHeader,
};

/// A caller, or a group of callers that shares its limits.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Tenant")]
pub struct TenantConfig {
    /// The tenant's API keys, in plain text or as `sha256:` and 64 hexadecimal digits.
    #[serde(deserialize_with = "present")]
    pub api_keys: Option<Vec<Shorthand<ApiKey, KeyConfig>>>,
    /// The identities that are this tenant: a token's claim, or a name in a client certificate. They may hold `*`.
    #[serde(deserialize_with = "present")]
    pub subjects: Option<Vec<Pattern>>,
    /// The models that the tenant may use. All by default.
    #[serde(deserialize_with = "present")]
    pub models: Option<Vec<Pattern>>,
    /// The pools that the tenant may use. All by default.
    #[serde(deserialize_with = "present")]
    pub pools: Option<Vec<String>>,
    /// The tenant's priority class in the queue.
    pub priority: Priority,
    /// The tenant's share of a busy pool, relative to the other tenants of its class.
    pub weight: Weight,
    pub limits: Arc<LimitsConfig>,
    /// The tenant's latency objectives, in place of its pool's or the policy's.
    pub slo: Slo,
    /// Where the end of the tenant's batches and background responses is announced.
    #[serde(deserialize_with = "present")]
    pub webhook: Option<WebhookConfig>,
}

impl TenantConfig {
    pub fn keys(&self) -> impl Iterator<Item = &KeyConfig> {
        self.api_keys.iter().flatten().map(|key| &**key)
    }

    /// Whether callers must prove who they are. True for an empty list too, so that revoking the last key does not let
    /// the identity header select this tenant.
    pub fn needs_credential(&self) -> bool {
        self.api_keys.is_some() || self.subjects.is_some()
    }

    pub fn may_use_pool(&self, pool: &str) -> bool {
        self.pools.as_ref().is_none_or(|pools| pools.iter().any(|allowed| allowed == pool))
    }

    /// Whether a route may take a request for a model, as it was `asked` for and as resolved, to `to_model` in `pool`. It is
    /// enough that the tenant may use either model.
    pub fn may_follow_route(&self, (asked, model): (&str, &str), pool: &str, to_model: &str) -> bool {
        self.may_use_pool(pool) && (self.may_use_model(asked, model) || self.may_use_model(to_model, to_model))
    }

    /// `asked` is the name in the request, and may be an alias of `model`. An alias is allowed if its model is, or if
    /// it is listed by its exact name.
    pub fn may_use_model(&self, asked: &str, model: &str) -> bool {
        let allows = |pattern: &Pattern| pattern.matches(model) || pattern.as_str() == asked;
        self.models.as_ref().is_none_or(|models| models.iter().any(allows))
    }
}

/// A priority class in the queue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    Interactive,
    #[default]
    Standard,
    Batch,
}

impl Priority {
    /// In descending urgency, which is also their `Ord` order.
    pub const ALL: [Self; 3] = [Self::Interactive, Self::Standard, Self::Batch];

    pub fn name(self) -> &'static str {
        match self {
            Self::Interactive => "interactive",
            Self::Standard => "standard",
            Self::Batch => "batch",
        }
    }
}

/// Tenant identification by a header from trusted callers.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Identity")]
pub struct IdentityConfig {
    /// The header that holds the tenant's name.
    pub header: TenantHeader,
    /// The addresses or subnets that may set the header.
    pub trusted_from: Vec<Subnet>,
    /// How many unlisted names get their own copy of `tenants.default`. Further ones share the original.
    pub max_tenants: Count,
}

impl IdentityConfig {
    pub fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted_from.iter().any(|subnet| subnet.0.contains(&peer.to_canonical()))
    }
}

impl Default for IdentityConfig {
    fn default() -> Self {
        let loopback = [IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), 8), IpAddr::from(Ipv6Addr::LOCALHOST).into()];
        Self {
            header: TenantHeader(HeaderName::from_static("x-tenant")),
            trusted_from: loopback.map(Subnet).into(),
            max_tenants: AtLeast(10_000),
        }
    }
}
