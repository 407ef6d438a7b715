//! Tenants that nobody can call as, and what they are allowed but can never get.

use crate::policy::{Pattern, Settings, TenantConfig, error::most_similar};

pub fn unreachable(settings: &Settings) -> Vec<String> {
    let has_header = settings.identity.as_ref().is_some_and(|identity| !identity.trusted_from.is_empty());
    let has_subjects = |tenant: &TenantConfig| tenant.subjects.iter().flatten().next().is_some();
    let mut warnings = Vec::new();
    for (name, tenant) in settings.listed_tenants() {
        if tenant.keys().next().is_some() || has_subjects(tenant) {
            continue;
        }
        if tenant.needs_credential() {
            warnings.push(format!(
                "tenants.{name}: nobody can call as this tenant, since its list of keys or subjects is empty"
            ));
        } else if !has_header {
            warnings.push(format!(
                "tenants.{name}: nobody can call as this tenant; give it `api_keys` or `subjects`, or add `identity`"
            ));
        }
    }
    if !settings.jwt.is_empty() && !settings.listed_tenants().any(|(_, tenant)| has_subjects(tenant)) {
        warnings.push("jwt: no tenant has `subjects`, so every token is refused".to_owned());
    }
    warnings
}

pub fn unserved(settings: &Settings) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, tenant) in settings.listed_tenants() {
        for (key, is_empty) in [
            ("models", tenant.models.as_ref().is_some_and(Vec::is_empty)),
            ("pools", tenant.pools.as_ref().is_some_and(Vec::is_empty)),
        ] {
            warnings.extend(is_empty.then(|| format!("tenants.{name}.{key}: is empty, so every request is refused")));
        }
        let problems = tenant.models.iter().flatten().filter_map(|model| why_unserved(settings, tenant, model));
        warnings.extend(problems.map(|problem| format!("tenants.{name}.models: {problem}")));
    }
    let is_used = |pool: &str| settings.listed_tenants().any(|(_, tenant)| tenant.may_use_pool(pool));
    let unused = settings.pools.keys().filter(|pool| settings.listed_tenants().next().is_some() && !is_used(pool));
    warnings.extend(unused.map(|pool| format!("pools.{pool}: no tenant has it in its `pools`, so it gets no request")));
    warnings
}

fn why_unserved(settings: &Settings, tenant: &TenantConfig, model: &Pattern) -> Option<String> {
    let name = model.as_str();
    let real = if model.is_exact() { settings.resolve(name) } else { name };
    let covers = |served: &Pattern| served.overlaps(model) || served.matches_or_base(real);
    // A request may name a LoRA adapter by its id, which the model `lora` permits.
    if name == "lora" || settings.routes.iter().flat_map(|route| &route.model).any(covers) {
        return None;
    }
    let pools: Vec<_> = settings.pools.iter().filter(|(_, pool)| pool.models.iter().any(covers)).collect();
    match pools.first() {
        Some(_) if pools.iter().any(|(pool, _)| tenant.may_use_pool(pool)) => None,
        Some((pool, _)) => Some(format!("`{name}` is served by pool `{pool}`, which is not in the tenant's `pools`")),
        None => {
            let served: Vec<_> = settings.pools.values().flat_map(|pool| &pool.models).map(Pattern::as_str).collect();
            let hint = most_similar(name, &served).map(|meant| format!("; did you mean `{meant}`?"));
            Some(format!("no pool serves `{name}`{}", hint.unwrap_or_default()))
        }
    }
}
