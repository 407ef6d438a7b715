//! Detects a backend's kind of engine, its models and its size. [`EngineProfile`] says what to look for.

use std::{io, sync::atomic::Ordering::Relaxed};

use bytes::Bytes;
use http::{Response, StatusCode};

use super::monitor::BackendMonitor;
use crate::{
    balance::{BackendReport, EngineSize},
    call::backend::ModelId,
    policy::{Engine, Ranks, SessionAdmission},
    protocol::{
        engine::{EngineProfile, RankSource},
        metrics,
        model_list::ModelList,
        server_info::{self, DisaggregationMode, ServerInfo},
    },
};

pub const MODELS_PATH: &str = "/v1/models";

/// Probes the backend and reports what it finds. `None` if a probe failed, so that detection should be tried again.
///
/// The kind of engine is detected only if `configured` is `Auto`.
pub async fn probe(monitor: &BackendMonitor, configured: Engine) -> Option<()> {
    if configured != Engine::Auto {
        monitor.backend.set_engine(configured);
    }
    let models = fetch_models(monitor).await?;
    if configured == Engine::Auto {
        monitor.backend.set_engine(detect_engine(monitor, &models).await?.kind);
    }
    monitor.report(BackendReport::Models {
        listed: models.names().map(|name| ModelId::of(&name)).collect(),
        adapters: models.adapter_names().map(|name| ModelId::of(&name)).collect(),
    });
    *monitor.backend.models.lock() = models.data;
    if monitor.backend.profile().ranks == Some(RankSource::ServerInfo) && !monitor.backend.is_gateway() {
        let info = fetch_server_info(monitor).await.ok()?;
        let mode = |info: Option<ServerInfo>| info?.disaggregation_mode;
        if mode(std::mem::replace(&mut *monitor.backend.server_info.lock(), info)) != mode(info) {
            mode(info).inspect(|mode| check_role(monitor, *mode));
        }
    }
    monitor.report(BackendReport::Size(fetch_size(monitor).await.ok()?));
    _ = monitor.backend.activity.detected.set(());
    Some(())
}

/// A reply that is not a list of models, such as a 401, counts as an empty list. A 5xx counts as a failure.
async fn fetch_models(monitor: &BackendMonitor) -> Option<ModelList> {
    let response = monitor.get(MODELS_PATH).await.ok().filter(|response| !response.status().is_server_error())?;
    Some(serde_json::from_slice(response.body()).unwrap_or_default())
}

async fn detect_engine(monitor: &BackendMonitor, models: &ModelList) -> Option<&'static EngineProfile> {
    if let Some(profile) = models.owner().and_then(EngineProfile::by_identifier) {
        return Some(profile);
    }
    // Listing models may need an API key that only callers have. Reading metrics seldom does.
    let metrics = monitor.get("/metrics").await.ok()?;
    Some(EngineProfile::from_metrics(&String::from_utf8_lossy(metrics.body())))
}

/// How many requests the engine runs at once, if it is of a kind that reports this.
async fn fetch_slots(monitor: &BackendMonitor) -> io::Result<Option<u32>> {
    let Some(endpoint) = &EngineProfile::of(monitor.backend.engine()).slots else { return Ok(None) };
    let body: serde_json::Value = serde_json::from_slice(monitor.get(endpoint.path).await?.body()).unwrap_or_default();
    Ok(body[endpoint.member].as_u64().and_then(|slots| u32::try_from(slots).ok()).filter(|slots| *slots > 0))
}

/// Asks only for what the engine reports and the pool has a use for.
async fn fetch_size(monitor: &BackendMonitor) -> io::Result<EngineSize> {
    let (policy, profile, slots) = (monitor.pool.policy(), monitor.backend.profile(), fetch_slots(monitor).await?);
    if monitor.backend.is_gateway() {
        return Ok(EngineSize { slots, ..EngineSize::default() });
    }
    let rank_source = profile.ranks.filter(|_| policy.ranks != Ranks::Off);
    let wants_capacity = policy.sessions == SessionAdmission::Auto
        && profile.metrics.as_ref().is_some_and(|metrics| metrics.kv_capacity.is_some());
    let wants_metrics = wants_capacity || rank_source == Some(RankSource::Metrics);
    let text = if wants_metrics { get_unless_failing(monitor, "/metrics").await?.into_body() } else { Bytes::new() };
    let text = String::from_utf8_lossy(&text);
    let in_metrics = metrics::count_ranks(&text);
    let reported = match rank_source {
        Some(RankSource::Metrics) => Some(in_metrics),
        Some(RankSource::ServerInfo) => monitor.backend.server_info.lock().map(ServerInfo::ranks),
        None => None,
    };
    monitor.backend.reported_ranks.store(reported.unwrap_or(0), Relaxed);
    let ranks = reported.filter(|count| (1..=Ranks::MAX).contains(count));
    // The ranks that are missing from the metrics are as large as the others.
    let scale =
        ranks.filter(|_| in_metrics > 0).map_or(1.0, |ranks| (f64::from(ranks) / f64::from(in_metrics)).max(1.0));
    let kv_tokens = metrics::parse_kv_capacity(&text).filter(|_| wants_capacity).map(|tokens| scale * tokens);
    Ok(EngineSize { ranks, slots, kv_tokens })
}

/// Warns of an SGLang engine that was started for another role than the policy gives it.
fn check_role(monitor: &BackendMonitor, mode: DisaggregationMode) {
    let policy = monitor.pool.policy();
    let fits = match mode {
        DisaggregationMode::Prefill => policy.is_prefill || policy.trust_callers,
        DisaggregationMode::Decode => !policy.is_prefill && (policy.prefill.is_some() || policy.trust_callers),
        DisaggregationMode::Unified | DisaggregationMode::Other => !policy.is_prefill,
    };
    if !fits {
        tracing::warn!(
            pool = &*monitor.pool.name,
            backend = monitor.backend.url,
            ?mode,
            "the engine's `--disaggregation-mode` does not fit its place in the policy"
        );
    }
}

/// A passing failure is an error, so that the last reading stays.
async fn get_unless_failing(monitor: &BackendMonitor, path: &str) -> io::Result<Response<Bytes>> {
    let response = monitor.get(path).await?;
    if matches!(response.status().as_u16(), 429 | 500 | 502..) {
        Err(io::Error::other(response.status().to_string()))
    } else {
        Ok(response)
    }
}

/// `None` if the engine has no such route, or wants a key that the pool lacks.
async fn fetch_server_info(monitor: &BackendMonitor) -> io::Result<Option<ServerInfo>> {
    for path in server_info::PATHS {
        let response = get_unless_failing(monitor, path).await?;
        if response.status() != StatusCode::NOT_FOUND {
            return Ok(ServerInfo::parse(response.body()));
        }
    }
    Ok(None)
}
