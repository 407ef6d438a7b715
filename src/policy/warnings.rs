//! What is valid in a policy, but cannot be what its author meant.

mod tenants;
mod time_limits;

use jiff::SignedDuration;

use super::{Pattern, Settings, yaml::YamlNode};
use crate::runtime::clock;

const EXPIRY_NOTICE: SignedDuration = SignedDuration::from_hours(14 * 24);

pub fn of(settings: &Settings, root: &YamlNode) -> Vec<String> {
    let is_resolved = |key| root.is_resolved(&[key]);
    let mut warnings: Vec<_> =
        expiring_keys(settings).chain(shadowed_routes(settings).filter(|_| is_resolved("routes"))).collect();
    warnings.extend(prices(settings));
    if is_resolved("tenants") && is_resolved("identity") {
        warnings.extend(tenants::unreachable(settings));
    }
    if ["tenants", "pools", "aliases", "routes"].into_iter().all(is_resolved) {
        warnings.extend(tenants::unserved(settings));
    }
    warnings.extend(time_limits::contradictions(settings, root));
    if root.get(&["server", "max_body"]).is_some()
        && is_resolved("server")
        && settings.server.max_body.0 > settings.server.max_buffered.0
    {
        warnings.push("server.max_body: is above `max_buffered`, so a body of that size is always refused".to_owned());
    }
    if settings.tenants.as_ref().is_some_and(indexmap::IndexMap::is_empty) && is_resolved("tenants") {
        let cause = root.get(&["include"]).map_or("tenants: is empty", |_| "`include` has brought in no tenants");
        warnings.push(format!("{cause}, so nobody may call"));
    }
    warnings.extend(cordoned_pools(settings).filter(|_| is_resolved("pools")));
    warnings
}

fn expiring_keys(settings: &Settings) -> impl Iterator<Item = String> {
    let keys = settings.listed_tenants().flat_map(|(tenant, config)| config.keys().map(move |key| (tenant, key)));
    keys.filter_map(|(tenant, key)| {
        let expiry = key.expires.filter(|expiry| clock::now().duration_until(expiry.0) < EXPIRY_NOTICE)?.0;
        let name = key.name.as_ref().map_or_else(|| "a key".to_owned(), |name| format!("the key `{name}`"));
        Some(format!("tenants.{tenant}.api_keys: {name} is refused from {expiry}"))
    })
}

fn cordoned_pools(settings: &Settings) -> impl Iterator<Item = String> {
    let listed = settings.pools.iter().filter(|(_, pool)| pool.discover.is_none() && !pool.backends.is_empty());
    listed
        .filter(|(_, pool)| pool.backends.iter().all(|it| pool.is_cordoned(&it.url)))
        .map(|(name, _)| format!("pools.{name}.cordon: has every backend, so the pool serves no request"))
}

fn shadowed_routes(settings: &Settings) -> impl Iterator<Item = String> {
    // A tenant that may not use every pool can pass a route by.
    let is_restricted = settings.listed_tenants().any(|(_, tenant)| tenant.pools.is_some());
    settings.routes.iter().enumerate().filter_map(move |(position, route)| {
        let catches = |model: &Pattern| {
            let earlier = settings.routes[..position].iter().filter(|earlier| earlier.when.is_empty());
            earlier.flat_map(|earlier| &earlier.model).any(|pattern| pattern.matches(model.as_str()))
        };
        let model = route
            .model
            .first()
            .filter(|_| route.model.iter().all(catches) && !(is_restricted && route.when.is_empty()))?;
        Some(format!(
            "routes: route {} follows one for `{}` that has no `when`, which decides first",
            position + 1,
            model.as_str()
        ))
    })
}

fn prices(settings: &Settings) -> Vec<String> {
    let Some(prices) = settings.prices.as_ref().filter(|prices| !prices.is_empty()) else { return Vec::new() };
    let served = || settings.pools.values().flat_map(|pool| &pool.models);
    let mut warnings = Vec::new();
    for (pattern, price) in prices {
        let name = pattern.as_str();
        if let Some(model) = settings.aliases.get(name).filter(|model| *model != name && pattern.is_exact()) {
            warnings.push(format!("prices: `{name}` is an alias, and a request is priced by its model, `{model}`"));
        } else if !served().any(|served| served.overlaps(pattern) || served.matches_or_base(name)) {
            warnings.push(format!("prices: no pool serves `{name}`"));
        }
        if price.has_dearer_cache() {
            warnings.push(format!("prices: the `cached_input` of `{name}` is above its `input`"));
        }
    }
    let unpriced = served().filter(|model| !prices.keys().any(|priced| priced.overlaps(model)));
    warnings.extend(unpriced.map(|model| format!("prices: `{}` has no price, so its usage costs 0", model.as_str())));
    for (name, pool) in &settings.pools {
        for fallback in pool.fallback.iter().filter(|fallback| fallback.model.is_none()) {
            let other = settings.pools.get(&fallback.pool).map(|pool| &pool.models[..]).unwrap_or_default();
            if !pool.models.iter().any(|model| other.iter().any(|served| served.overlaps(model))) {
                let other = &fallback.pool;
                warnings.push(format!("pools.{name}.fallback: pool `{other}` is asked for, and priced as, a model that it does not list; give a `model`"));
            }
        }
    }
    warnings
}
