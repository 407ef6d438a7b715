//! Tells engines apart by what they call themselves.

use std::io;

use super::health::Checker;
use crate::{policy::Engine, wire::catalog::Catalog};

pub const MODELS: &str = "/v1/models";

/// Each engine's `owned_by`, which is also the prefix of its metrics.
const NAMES: [(&str, Engine); 3] = [("vllm", Engine::Vllm), ("sglang", Engine::Sglang), ("llamacpp", Engine::LlamaCpp)];

/// `None` if the backend could not be asked.
pub async fn catalog(checker: &Checker) -> Option<Catalog> {
    let models = checker.get(MODELS).await.ok().filter(|response| !response.status().is_server_error())?;
    Some(serde_json::from_slice(models.body()).unwrap_or_default())
}

/// `None` if the backend could not be asked.
pub async fn engine(checker: &Checker, catalog: &Catalog) -> Option<Engine> {
    if let Some(engine) = catalog.owner().and_then(named) {
        return Some(engine);
    }
    // The list may need a key that only callers have. Metrics seldom do.
    let metrics = checker.get("/metrics").await.ok()?;
    let by_prefix = String::from_utf8_lossy(metrics.body()).lines().find_map(|line| named(line.split_once(':')?.0));
    Some(by_prefix.unwrap_or(Engine::OpenAi))
}

fn named(name: &str) -> Option<Engine> {
    NAMES.iter().find(|(known, _)| *known == name).map(|(_, engine)| *engine)
}

/// How many requests llama.cpp runs at once. The other engines do not say.
pub async fn slots(checker: &Checker) -> io::Result<Option<u32>> {
    if checker.backend.engine() != Engine::LlamaCpp {
        return Ok(None);
    }
    let props: serde_json::Value = serde_json::from_slice(checker.get("/props").await?.body()).unwrap_or_default();
    Ok(props["total_slots"].as_u64().and_then(|slots| u32::try_from(slots).ok()).filter(|slots| *slots > 0))
}
