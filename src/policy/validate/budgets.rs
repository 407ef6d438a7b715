//! The checks of `limits`, and that whatever they limit in money has a price.

use std::iter;

use super::Validator;
use crate::policy::{LimitsConfig, Pattern, TenantConfig, error::ConfigError};

/// Each rate costs every request a check, and with a store a round trip.
const MAX_RATES: usize = 8;

impl Validator<'_> {
    pub(super) fn budgets(&self) {
        let anyone = TenantConfig::default();
        let tenants =
            self.settings.listed_tenants().map(|(name, it)| (vec!["tenants", name, "limits"], &it.limits, &**it));
        for (path, limits, tenant) in iter::once((vec!["limits"], &self.settings.limits, &anyone)).chain(tenants) {
            self.rates(&path, limits);
            self.prices(&path, limits, tenant, (&Pattern::any(), None));
            for (pattern, inner) in &limits.models {
                let path = [&path[..], &["models", pattern.as_str()]].concat();
                self.model_scope(&path, pattern);
                self.prices(&path, inner, tenant, (pattern, None));
            }
            for (pool, inner) in &limits.pools {
                let path = [&path[..], &["pools", pool]].concat();
                let pools: Vec<&str> = self.settings.pools.keys().map(|name| &**name).collect();
                if !pools.contains(&pool.as_str()) {
                    self.reject(&path, ConfigError::unknown("pool", pool, &pools).to_string());
                }
                self.prices(&path, inner, tenant, (&Pattern::any(), Some(pool)));
            }
            for (key, name, inner) in limits.scopes() {
                let path = [&path[..], &[key, name]].concat();
                if inner.has_scopes() {
                    self.reject(&path, "may not have `models` or `pools` of its own");
                }
                self.rates(&path, inner);
            }
        }
    }

    /// A budget's state is found again by its period, after a reload and in the store. So no two may have the same.
    fn rates(&self, section: &[&str], limits: &LimitsConfig) {
        for (key, count, has_repeat) in [
            ("requests", limits.requests.len(), has_repeat(&limits.requests, |bucket| bucket.rate.period)),
            ("tokens", limits.tokens.len(), has_repeat(&limits.tokens, |bucket| bucket.rate.period)),
            ("cost", limits.cost.len(), has_repeat(&limits.cost, |limit| limit.per)),
        ] {
            let path = [section, &[key]].concat();
            if count > MAX_RATES {
                self.reject(&path, format!("may have at most {MAX_RATES} limits"));
            }
            if has_repeat && self.root.is_resolved(&path) {
                self.reject(&path, "has two limits for the same period; keep the lower");
            }
        }
    }

    /// A limit goes by the model that the engine is asked for, so one for any other name would never apply.
    fn model_scope(&self, path: &[&str], pattern: &Pattern) {
        let name = pattern.as_str();
        if let Some(model) = self.settings.aliases.get(name).filter(|model| *model != name && pattern.is_exact()) {
            return self.reject(path, format!("is an alias; name its model, `{model}`"));
        }
        let mut served = self.settings.pools.values().flat_map(|pool| &pool.models);
        if !served.any(|served| served.overlaps(pattern)) && self.are_models_resolved() {
            self.reject(path, "is not among the `models` of any pool");
        }
    }

    /// Checks that the `cost` of a section has a price for each of `models` that `tenant` can reach, in `only_pool` if
    /// there is one. Of a pool's pattern it is enough that a price covers a part: the other names are refused when asked for.
    fn prices(
        &self,
        section: &[&str],
        limits: &LimitsConfig,
        tenant: &TenantConfig,
        (models, only_pool): (&Pattern, Option<&str>),
    ) {
        if limits.cost.is_empty() || !self.are_models_resolved() {
            return;
        }
        let has_price =
            |model: &Pattern| self.settings.prices.iter().flatten().any(|(priced, _)| priced.overlaps(model));
        for (name, pool) in &self.settings.pools {
            if !tenant.may_use_pool(name) || only_pool.is_some_and(|only| only != &**name) {
                continue;
            }
            // Routes, fallbacks and aliases can take a tenant to a model that it may not ask for by name.
            let is_reachable = |served: &Pattern| {
                let leads_to =
                    |it: &Pattern| it.overlaps(served) || served.matches(self.settings.resolve_exact(it.as_str()));
                tenant.models.as_ref().is_none_or(|allowed| allowed.iter().any(leads_to)) || self.is_a_destination(name)
            };
            let limited = pool.models.iter().filter(|served| served.overlaps(models) && is_reachable(served));
            let narrower = |served| if models.specificity() > Pattern::specificity(served) { models } else { served };
            if let Some(model) = limited.map(narrower).find(|model| !has_price(model)) {
                let problem = format!(
                    "pool `{name}` serves `{}`, which has no price; add it to `prices`, with `input: 0` if it is free",
                    model.as_str()
                );
                self.reject(&[section, &["cost"]].concat(), problem);
            }
        }
    }

    pub(super) fn are_models_resolved(&self) -> bool {
        self.settings.pools.keys().all(|pool| self.root.is_resolved(&["pools", pool, "models"]))
    }
}

fn has_repeat<T, K: PartialEq>(items: &[T], key: impl Fn(&T) -> K) -> bool {
    let compared = &items[..items.len().min(MAX_RATES)];
    compared.iter().enumerate().any(|(position, item)| compared[..position].iter().any(|other| key(other) == key(item)))
}
