//! What a pool exchanges with the tasks that monitor its backends: their reports, and the work that it has for them.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use crate::{
    call::backend::{EngineGauges, LoadReport, ModelId},
    protocol::prefix::PromptPrefix,
};

/// A fact that has been learned about a backend, for its pool.
pub enum BackendReport {
    Health(BackendHealth),
    /// How many requests the engine says that it runs at once, if it says.
    Slots(Option<u32>),
    /// How many tokens the engine says that its KV memory holds, if it says.
    KvCapacity(Option<f64>),
    /// The names of the models that the engine lists, and of the LoRA adapters among them.
    Models {
        listed: Vec<ModelId>,
        adapters: Vec<ModelId>,
    },
    /// A scrape of the engine's metrics.
    Metrics {
        gauges: EngineGauges,
        /// The LoRA adapters that are on its GPU.
        loaded_adapters: Vec<ModelId>,
        /// The requests that this gateway had in flight there when the scrape began.
        in_flight: u32,
    },
    /// The load that a backend which is itself a gateway sends in `x-sluicegate-load`.
    Workload(LoadReport),
    /// The engine has served a warm-up request, and so has cached its prefix.
    WarmedUp(Arc<WarmupRequest>),
}

/// The result of a backend's health checks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum BackendHealth {
    /// Not checked yet. The backend may be used meanwhile.
    Unknown,
    Up,
    /// With the reason, for `/status`.
    Down(String),
}

/// How often a pool currently needs a backend's metrics to be scraped.
#[derive(Debug, Clone, Copy)]
pub struct ScrapePlan {
    pub interval: Duration,
    /// The requests that this gateway has in flight there, to be handed back in [`BackendReport::Metrics`].
    pub in_flight: u32,
}

impl ScrapePlan {
    pub const MIN_INTERVAL: Duration = Duration::from_millis(200);
}

/// A request that makes an engine cache a prefix which many prompts share.
#[derive(Debug)]
pub struct WarmupRequest {
    pub path: String,
    pub body: Bytes,
    pub prefix: PromptPrefix,
}
