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
    Size(EngineSize),
    /// The engine has no rank of this number, as after a restart with fewer.
    NoSuchRank(u32),
    /// The names of the models that the engine lists, and of the LoRA adapters among them.
    Models {
        listed: Vec<ModelId>,
        adapters: Vec<ModelId>,
    },
    /// A scrape of the engine's metrics.
    Metrics {
        /// By rank, for those that have gauges.
        gauges: Vec<Option<EngineGauges>>,
        /// The LoRA adapters that are on its GPU.
        loaded_adapters: Vec<ModelId>,
        /// The requests that this gateway had in flight on each rank when the scrape began.
        in_flight: Vec<u32>,
    },
    /// How a provider has answered.
    ProviderReply {
        /// `None` if it served the request.
        error: Option<String>,
        /// How long it wants no more requests.
        pause: Option<Duration>,
    },
    /// The load that a backend which is itself a gateway sends in `x-sluicegate-load`.
    Workload(LoadReport),
    /// The engine has served a warm-up request on each rank, and so has cached its prefix.
    WarmedUp(Arc<WarmupRequest>),
}

/// What has been detected of an engine's size. The figures are for all its ranks together, and `None` if it does not say.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct EngineSize {
    /// Its data-parallel ranks.
    pub ranks: Option<u32>,
    /// How many requests it runs at once.
    pub slots: Option<u32>,
    /// How many tokens its KV memory holds.
    pub kv_tokens: Option<f64>,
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
#[derive(Debug, Clone)]
pub struct ScrapePlan {
    pub interval: Duration,
    /// The requests that this gateway has in flight on each rank, to be handed back in [`BackendReport::Metrics`].
    pub in_flight: Vec<u32>,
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
