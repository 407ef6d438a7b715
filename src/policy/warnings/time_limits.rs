//! Waits and targets that another time limit always cuts short. Only keys that are written are warned of, and no default.

use crate::policy::{
    HedgeAfter, Priority, Settings, Slo,
    units::Time,
    yaml::{YamlNode, YamlValue},
};

pub fn contradictions(settings: &Settings, root: &YamlNode) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, pool) in settings.pools.iter().filter(|(name, _)| root.is_resolved(&["pools", name, "timeouts"])) {
        let written = |keys: &[&str]| {
            let node = root.get(&[&["pools", name], keys].concat());
            node.is_some_and(|node| matches!(node.value, YamlValue::Text(_))).then(|| keys.join("."))
        };
        let (total, first_token, max_wait) = (pool.timeouts.total, pool.timeouts.first_token, pool.queue.max_wait);
        let by_class = Priority::ALL.map(|class| (written(&["queue", "max_wait", class.name()]), max_wait.of(class)));
        let others = [
            (written(&["queue", "max_wait"]), max_wait.of(Priority::Standard)),
            (written(&["queue", "cold_start_wait"]), pool.queue.cold_start_wait.0),
            (written(&["timeouts", "first_token"]), first_token.0),
        ];
        for (key, time) in by_class.into_iter().chain(others).filter(|(_, time)| *time > total.0) {
            warnings.extend(key.map(|key| {
                format!(
                    "pools.{name}.{key}: {} is never reached, since `timeouts.total` ends a request after {total}",
                    Time(time)
                )
            }));
        }
        let why_no_hedge = match pool.retry.hedge_after.filter(|_| written(&["retry", "hedge_after"]).is_some()) {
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
    for (path, Slo { ttft, itl, total }) in [(vec!["slo"], settings.slo)].into_iter().chain(pools).chain(tenants) {
        for (key, part) in [("ttft", ttft), ("itl", itl)] {
            if part.zip(total).is_some_and(|(part, total)| part.0 > total.0)
                && root.get(&path).is_some()
                && root.is_resolved(&path)
            {
                warnings.push(format!("{}: `{key}` is above `total`, which includes it", path.join(".")));
            }
        }
    }
    warnings
}
