//! `/page/live`: the history's report, with what only the pools know: outages, and their size for the planner.

use std::{sync::Arc, time::Duration};

use serde_json::json;
use tokio::time::Instant;

use super::run_blocking;
use crate::{
    app::App,
    balance::{BackendStatus, PoolStatus},
    planner::measurements::Measurements,
    policy::units::round_to_u64,
    server::admin::AdminError,
    stats::{abridged, mean},
    telemetry::HistoryQuery,
};

const DEFAULT_JAEGER_URL: &str = "http://127.0.0.1:16686";

pub async fn get(app: &App, query: &[(String, String)]) -> Result<String, AdminError> {
    let parameter = |name: &str| query.iter().find(|(key, _)| key == name).map(|(_, value)| value.clone());
    let window = Duration::from_secs(parameter("window").and_then(|seconds| seconds.parse().ok()).unwrap_or(300));
    let selection = Arc::new(HistoryQuery { window, pool: parameter("pool"), tenant: parameter("tenant") });
    let current = app.current();
    let mut report = {
        let (telemetry, selection, policy) = (app.telemetry.clone(), selection.clone(), current.policy.clone());
        let now = Instant::now();
        run_blocking(move || telemetry.history_report(&selection, &policy, now)).await?
    };

    let (mut outages, mut unusable) = (Vec::new(), Vec::new());
    for pool in current.pools.iter() {
        let status = pool.status();
        let mut outage = describe_outage(&pool.name, &status);
        // A pool that is scaled to zero on purpose has cold starts, and no outage.
        if pool.is_cold() {
            outage.iter().filter(|_| selection.has_pool(&pool.name)).for_each(|it| report.explain_cold_start(it));
            continue;
        }
        if let Some((outage, config)) = outage.as_mut().zip(current.policy.pools.get(&*pool.name)) {
            outage.extend(config.fallback.first().map(|it| format!(" Its fallback is the pool {}.", it.pool)));
        }
        outages.extend(outage.clone().filter(|_| selection.has_pool(&pool.name)));
        unusable.extend(outage.or_else(|| describe_unusable(&format!("the pool {}", pool.name), &status)));
        let prefill = current.pools.prefill_of(&pool.name).map(|prefill| prefill.status());
        unusable
            .extend(prefill.and_then(|it| describe_unusable(&format!("the prefill engines of {}", pool.name), &it)));
    }
    if !outages.is_empty() {
        report.declare_outage(outages.join(" "));
    }
    let pool = report.measured_pool.as_ref().and_then(|name| current.pools.get(name).ok());
    if let Some((measured, pool)) = report.measured.as_mut().zip(pool) {
        add_size(measured, &pool.status());
    }
    let mut data = json!(report);
    data["unusable_backends"] = unusable.into();
    let jaeger_url = current.policy.telemetry.jaeger_url.as_ref();
    data["jaeger_url"] = jaeger_url.map_or(DEFAULT_JAEGER_URL.to_owned(), ToString::to_string).into();
    Ok(data.to_string())
}

/// `None` if it can take requests, or has yet to be checked.
fn why_unusable(backend: &BackendStatus) -> Option<String> {
    let reason = match (backend.health, backend.breaker) {
        ("down", _) => format!("is down ({})", backend.problem.as_deref().unwrap_or_default()),
        ("leaving", _) => "is leaving".to_owned(),
        _ if backend.cordoned => "is cordoned".to_owned(),
        (_, "open") => "has an open breaker".to_owned(),
        _ => return None,
    };
    Some(format!("{} {reason}", backend.url))
}

fn describe_outage(name: &str, pool: &PoolStatus) -> Option<String> {
    let reasons: Vec<_> = pool.backends.iter().map(why_unusable).collect::<Option<_>>()?;
    Some(if reasons.is_empty() {
        format!("The pool {name} has no backends.")
    } else {
        format!("The pool {name} has no usable backend: {}.", abridged(&reasons, "; "))
    })
}

/// The backends that are out of service against the operator's will.
fn describe_unusable(place: &str, pool: &PoolStatus) -> Option<String> {
    let wanted = pool.backends.iter().filter(|backend| !backend.cordoned && backend.health != "leaving");
    let reasons: Vec<_> = wanted.filter_map(why_unusable).collect();
    (!reasons.is_empty()).then(|| format!("In {place}, {}.", abridged(&reasons, "; ")))
}

fn add_size(measured: &mut Measurements, pool: &PoolStatus) {
    let loads = || pool.backends.iter().filter(|backend| backend.health == "up").map(|backend| &backend.load);
    measured.slots = mean(loads().map(|load| load.limit.into())).map(round_to_u64);
    measured.replicas = measured.slots.map(|_| loads().count() as u64);
    measured.kv_tokens = loads().filter_map(|load| load.kv_capacity_tokens).min();
}
