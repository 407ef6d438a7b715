//! Detects a backend's kind of engine, its models, its slots and its KV capacity. [`EngineProfile`] says what to look for.

use std::io;

use super::monitor::BackendMonitor;
use crate::{
    balance::BackendReport,
    call::backend::ModelId,
    policy::{Engine, SessionAdmission},
    protocol::{engine::EngineProfile, metrics, model_list::ModelList},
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
    monitor.report(BackendReport::Slots(fetch_slots(monitor).await.ok()?));
    monitor.report(BackendReport::KvCapacity(fetch_kv_capacity(monitor).await.ok()?));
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

/// How many tokens the engine's KV memory holds, if it reports this and the pool has a use for it.
async fn fetch_kv_capacity(monitor: &BackendMonitor) -> io::Result<Option<f64>> {
    let is_reported = monitor.backend.profile().metrics.as_ref().is_some_and(|metrics| metrics.kv_capacity.is_some());
    if !is_reported || monitor.backend.is_gateway() || monitor.pool.policy().sessions == SessionAdmission::Off {
        return Ok(None);
    }
    Ok(metrics::parse_kv_capacity(&String::from_utf8_lossy(monitor.get("/metrics").await?.body())))
}
