//! Tells engines apart by what they call themselves.

use std::io;

use super::monitor::BackendMonitor;
use crate::{balance::BackendReport, call::backend::ModelId, policy::Engine, protocol::model_list::ModelList};

pub const MODELS: &str = "/v1/models";

/// Each engine's `owned_by`, which is also the prefix of its metrics.
const NAMES: [(&str, Engine); 3] = [("vllm", Engine::Vllm), ("sglang", Engine::Sglang), ("llamacpp", Engine::LlamaCpp)];

/// Finds its engine, unless that is `stated`, its adapters and its slots. `None` if the backend could not be asked.
pub async fn all(monitor: &BackendMonitor, stated: Engine) -> Option<()> {
    if stated != Engine::Auto {
        monitor.backend.set_engine(stated);
    }
    let catalog = catalog(monitor).await?;
    if stated == Engine::Auto {
        monitor.backend.set_engine(engine(monitor, &catalog).await?);
    }
    *monitor.backend.adapters.lock() = catalog.adapters().cloned().collect();
    monitor.report(BackendReport::Adapters(catalog.adapters().map(|entry| ModelId::of(&entry.id)).collect()));
    monitor.report(BackendReport::Slots(slots(monitor).await.ok()?));
    Some(())
}

async fn catalog(monitor: &BackendMonitor) -> Option<ModelList> {
    let models = monitor.get(MODELS).await.ok().filter(|response| !response.status().is_server_error())?;
    Some(serde_json::from_slice(models.body()).unwrap_or_default())
}

async fn engine(monitor: &BackendMonitor, catalog: &ModelList) -> Option<Engine> {
    if let Some(engine) = catalog.owner().and_then(named) {
        return Some(engine);
    }
    // The list may need a key that only callers have. Metrics seldom do.
    let metrics = monitor.get("/metrics").await.ok()?;
    let by_prefix = String::from_utf8_lossy(metrics.body()).lines().find_map(|line| named(line.split_once(':')?.0));
    Some(by_prefix.unwrap_or(Engine::OpenAi))
}

fn named(name: &str) -> Option<Engine> {
    NAMES.iter().find(|(known, _)| *known == name).map(|(_, engine)| *engine)
}

/// How many requests llama.cpp runs at once. The other engines do not say.
async fn slots(monitor: &BackendMonitor) -> io::Result<Option<u32>> {
    if monitor.backend.engine() != Engine::LlamaCpp {
        return Ok(None);
    }
    let props: serde_json::Value = serde_json::from_slice(monitor.get("/props").await?.body()).unwrap_or_default();
    Ok(props["total_slots"].as_u64().and_then(|slots| u32::try_from(slots).ok()).filter(|slots| *slots > 0))
}
