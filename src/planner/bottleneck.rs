//! What takes most of a request's time, and what to try. The live page and the planner give the same advice.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LatencyCause {
    Gateway,
    Cache,
    Network,
    ColdStart,
    Queue,
    Retries,
    Tokenize,
    Batching,
    Transfer,
    Compute,
    Prefill,
    Decode,
    /// Prefill and decode together, where they cannot be told apart.
    Generate,
    /// One of a user's own pipeline.
    Stage,
}

impl LatencyCause {
    /// Its name, its verdict, and its advice.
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
            Self::Retries => [
                "retries",
                "Retries",
                "Mend or remove the backend that fails. If it hangs, lower timeouts.first_token or set retry.hedge_after.",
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
            Self::Stage => ["stage", "Stage-bound", "Speed that stage up, or run it beside another."],
        }
    }

    pub fn name(self) -> &'static str {
        self.texts()[0]
    }

    pub fn verdict(self) -> &'static str {
        self.texts()[1]
    }

    pub fn advice(self) -> &'static str {
        self.texts()[2]
    }
}
