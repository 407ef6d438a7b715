//! The causes of latency, with advice for when each is the bottleneck. Shared by the live page and the planner.

use serde::Serialize;

/// A category of the time that a request takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LatencyCause {
    Gateway,
    Cache,
    Network,
    ColdStart,
    Queue,
    /// Waiting for room in an engine's KV memory.
    KvMemory,
    Retries,
    Tokenize,
    Batching,
    Transfer,
    Compute,
    Prefill,
    Decode,
    /// Prefill and decode together, for a response that was not streamed.
    Generate,
    /// A stage of a user-defined pipeline.
    Stage,
}

impl LatencyCause {
    /// The cause's name, verdict and advice.
    fn texts(self) -> [&'static str; 3] {
        match self {
            Self::Gateway => [
                "gateway",
                "Upload-bound",
                "Look for slow uploads and large bodies. If the gateway's CPU is full, raise server.workers.",
            ],
            Self::Cache => [
                "cache",
                "Cache-bound",
                "Requests wait on a shared generation, the store or the embedding model. Look at their misses, or lower their timeouts.",
            ],
            Self::Network => {
                ["network", "Network-bound", "Move callers and engines closer together, and keep connections open."]
            }
            Self::ColdStart => {
                ["cold_start", "Cold starts", "Keep a replica warm, scale down later, or keep the weights on the node."]
            }
            Self::Queue => [
                "queue",
                "Queue-bound",
                "Add replicas, or raise the concurrency if the engines have room. Send bulk work at batch priority.",
            ],
            Self::KvMemory => [
                "kv_memory",
                "KV-bound",
                "The conversations do not all fit in KV memory. Add replicas, quantize or offload the KV cache, or have agents compact their context sooner.",
            ],
            Self::Retries => [
                "retries",
                "Retries",
                "Fix or remove the backend that fails. If it hangs, lower timeouts.first_token or set retry.hedge_after.",
            ],
            Self::Tokenize => ["tokenize", "Tokenizer-bound", "Give the engine more CPU, or shorten the prompts."],
            Self::Batching => ["batching", "Batching-bound", "Shorten the wait for a batch to fill."],
            Self::Transfer => {
                ["transfer", "Transfer-bound", "Send smaller or compressed inputs, or use a faster link."]
            }
            Self::Compute => [
                "compute",
                "Compute-bound",
                "Use a smaller model or a faster GPU, or split a request's items across replicas.",
            ],
            Self::Prefill => [
                "prefill",
                "Prefill-bound",
                "Shorten prompts, and put what they share first so that the prefix cache hits. If prompts wait for each other, add replicas.",
            ],
            Self::Decode => [
                "decode",
                "Decode-bound",
                "Ask for shorter answers, run fewer at once on each engine, or try quantization or speculative decoding.",
            ],
            Self::Generate => {
                ["generate", "Engine-bound", "Stream the requests, so that prefill and decode can be told apart."]
            }
            Self::Stage => ["stage", "Stage-bound", "Speed that stage up, or run it in parallel with another."],
        }
    }

    pub fn name(self) -> &'static str {
        self.texts()[0]
    }

    /// The heading that is shown when this cause is the bottleneck.
    pub fn verdict(self) -> &'static str {
        self.texts()[1]
    }

    pub fn advice(self) -> &'static str {
        self.texts()[2]
    }
}
