//! Waits and targets that another time limit always cuts short. Only keys that are written are warned of, and no default.

use crate::policy::{
    HedgeAfter, Priority, Settings, Slo,
    units::Time,
    yaml::{YamlNode, YamlValue},
};

pub fn contradictions(settings: &Settings, root: &YamlNode) -> Vec<String> {
    let is_unresolved =
        |path: &[&str]| root.get(path).is_some_and(|it| it.any(&|it| matches!(it, YamlValue::Unresolved)));
    let mut warnings = Vec::new();
    for (name, pool) in settings.pools.iter().filter(|(name, _)| !is_unresolved(&["pools", name, "timeouts"])) {
        let is_written = |section: &str, key: &str| {
            root.get(&["pools", name, section, key]).is_some() && !is_unresolved(&["pools", name, section, key])
        };
        let (total, first_token) = (pool.timeouts.total, pool.timeouts.first_token);
        let max_wait = Priority::ALL.map(|class| pool.queue.max_wait.of(class)).into_iter().max().unwrap_or_default();
        for (section, key, time) in [
            ("queue", "max_wait", max_wait),
            ("queue", "cold_start_wait", pool.queue.cold_start_wait.0),
            ("timeouts", "first_token", first_token.0),
        ] {
            if time > total.0 && is_written(section, key) {
                let time = Time(time);
                warnings.push(format!("pools.{name}.{section}.{key}: {time} is never reached, since `timeouts.total` ends a request after {total}"));
            }
        }
        let why_no_hedge = match pool.retry.hedge_after.filter(|_| is_written("retry", "hedge_after")) {
            Some(_) if pool.retry.attempts.0 == 1 => "`attempts` is 1",
            Some(HedgeAfter::Delay(delay)) if delay >= first_token.0.min(total.0) => {
                "the first attempt has timed out by then"
            }
            _ => continue,
        };
        warnings.push(format!("pools.{name}.retry.hedge_after: nothing is ever hedged, since {why_no_hedge}"));
    }
    let pools = settings.pools.iter().map(|(name, pool)| (vec!["pools", name, "slo"], pool.slo));
    let tenants = settings.listed_tenants().map(|(name, tenant)| (vec!["tenants", name, "slo"], tenant.slo));
    for (path, Slo { ttft, total, .. }) in [(vec!["slo"], settings.slo)].into_iter().chain(pools).chain(tenants) {
        if ttft.zip(total).is_some_and(|(ttft, total)| ttft.0 > total.0)
            && root.get(&path).is_some()
            && !is_unresolved(&path)
        {
            warnings.push(format!("{}: `ttft` is above `total`, which includes it", path.join(".")));
        }
    }
    warnings
}
