//! The checks of `routes`, and of pools that are providers.

use http::header;

use super::Validator;
use crate::policy::{TenantConfig, error::ConfigError, routes::RouteConfig};

/// The keys of a pool that need engines.
const ENGINE_KEYS: [&str; 6] = ["backends", "discover", "prefill", "cordon", "isolate_tenants", "trust_callers"];

impl Validator<'_> {
    /// Whether a route or a fallback names this pool.
    pub(super) fn is_a_destination(&self, pool: &str) -> bool {
        let arms = self.settings.routes.iter().flat_map(|route| &route.to).filter_map(|arm| arm.pool.as_deref());
        let fallbacks = self.settings.pools.values().flat_map(|pool| &pool.fallback).map(|fallback| &*fallback.pool);
        arms.chain(fallbacks).any(|name| name == pool)
    }

    pub(super) fn routes(&self) {
        let models_resolved = self.are_models_resolved();
        for (position, route) in
            self.settings.routes.iter().enumerate().filter(|_| models_resolved && self.root.is_resolved(&["routes"]))
        {
            if let Err(problem) = self.route(route) {
                self.reject_item("routes", position, problem);
            }
        }
    }

    fn route(&self, RouteConfig { model, when, to }: &RouteConfig) -> Result<(), String> {
        let settings = self.settings;
        if model.is_empty() || to.iter().all(|arm| arm.weight.0 == 0.0) {
            return Err("a route needs a `model`, and under `to` at least one arm with a weight above 0".to_owned());
        }
        let is_alias = |name: &&str| settings.resolve_exact(name) != *name;
        if let Some(alias) = model.iter().map(super::super::pattern::Pattern::as_str).find(is_alias) {
            return Err(format!("`{alias}` is an alias, and routes apply after those; name its model"));
        }
        if when.min_input_tokens.zip(when.max_input_tokens).is_some_and(|(min, max)| min.0 > max.0) {
            return Err("`min_input_tokens` is above `max_input_tokens`, so no request would match".to_owned());
        }
        if let Some(name) = when.headers.keys().find(|name| name.holds_credentials()) {
            return Err(format!("`{}` holds credentials; route by `tenants`", name.0));
        }
        let tenants: Vec<&str> = settings.listed_tenants().map(|(name, _)| &**name).collect();
        for pattern in when.tenants.iter().flatten() {
            if settings.tenants.is_none() {
                return Err("`when.tenants` needs a `tenants` section".to_owned());
            }
            if pattern.is_exact() && !tenants.contains(&pattern.as_str()) && !tenants.contains(&"default") {
                return Err(ConfigError::unknown("tenant", pattern.as_str(), &tenants).to_string());
            }
        }
        let pools: Vec<&str> = settings.pools.keys().map(|name| &**name).collect();
        for (position, arm) in to.iter().enumerate() {
            if let Some(pool) = arm.pool.as_deref().filter(|pool| !pools.contains(pool)) {
                return Err(ConfigError::unknown("pool", pool, &pools).to_string());
            }
            if to[..position].iter().any(|other| (&other.model, &other.pool) == (&arm.model, &arm.pool)) {
                return Err("two arms have the same `model` and `pool`; give one a higher `weight`".to_owned());
            }
            for asked in model.iter().filter(|pattern| pattern.is_exact() || arm.model.is_some()) {
                let name = arm.model.as_ref().map_or(asked.as_str(), |name| &name.0);
                match settings.destination(arm, asked.as_str(), &TenantConfig::default()) {
                    None => {
                        return Err(format!(
                            "no pool serves `{name}`; `to` takes a model that is in a pool's `models`, or `{{pool: NAME}}`"
                        ));
                    }
                    Some(((pool, config), model))
                        if arm.pool.is_some() && !config.models.iter().any(|it| it.matches(model)) =>
                    {
                        return Err(format!("`{model}` is not among the `models` of pool `{pool}`"));
                    }
                    Some(_) => {}
                }
            }
        }
        Ok(())
    }

    pub(super) fn providers(&self) {
        for (name, pool) in &self.settings.pools {
            let Some(provider) = &pool.provider else { continue };
            for key in ENGINE_KEYS.into_iter().filter(|key| self.root.get(&["pools", name, key]).is_some()) {
                self.reject(&["pools", name, key], "is for a pool of engines, and this one has a `provider`");
            }
            let reject = |key, problem: String| self.reject(&["pools", name, "provider", key], problem);
            if pool.tls.is_some() && !provider.url.0.is_tls() {
                reject("url", "must be `https://`, since the pool has `tls`".to_owned());
            }
            if let Some(key) = provider.forward_headers.iter().find(|key| key.holds_credentials()) {
                reject("forward_headers", format!("`{}` holds callers' credentials, which no provider is sent", key.0));
            }
            if pool.api_key.is_some() && provider.headers.keys().any(|key| key.0 == header::AUTHORIZATION) {
                reject("headers", "has `authorization`, which the pool's `api_key` sets too".to_owned());
            }
            let framing = [
                header::HOST,
                header::CONTENT_LENGTH,
                header::TRANSFER_ENCODING,
                header::CONNECTION,
                header::ACCEPT_ENCODING,
            ];
            for (key, names) in [
                ("headers", provider.headers.keys().collect::<Vec<_>>()),
                ("forward_headers", provider.forward_headers.iter().collect()),
            ] {
                if let Some(name) = names.into_iter().find(|name| framing.contains(&name.0)) {
                    reject(key, format!("`{}` belongs to the connection, and cannot be set", name.0));
                }
            }
            if provider.apis.as_ref().is_some_and(Vec::is_empty) {
                reject("apis", "needs at least one API; leave it out for all".to_owned());
            }
            // That would let a caller choose a model that the policy has not checked.
            if provider.rename.values().any(|name| name == "model") {
                reject("rename", "may not give a member the name `model`".to_owned());
            }
        }
    }
}
