//! All that the planner can be told. The flags, the file's keys and the page's form are made from this one list.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde::{Deserialize, Serialize};

use super::{
    presets::{GpuPreset, ModelPreset, Precision},
    values::{Bandwidth, LatencySamples, NonNegative, PerSecond, Positive, StageSpec},
};
use crate::policy::units::{ByteSize, Count, CountOrZero, Fraction, Time, TimeOrZero};

/// A title begins a group.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct PlanInputs {
    /// The kind of work [default: language]
    #[schemars(title = "Work")]
    pub mode: Option<WorkMode>,
    /// Tokens in a prompt
    pub input_tokens: Option<NonNegative>,
    /// Tokens in an answer
    pub output_tokens: Option<NonNegative>,
    /// Prompt tokens a second
    pub prefill_rate: Option<PerSecond>,
    /// Output tokens a second, for one request among as many as there are slots
    pub decode_rate: Option<PerSecond>,
    /// Requests a second, or as in 600/min
    #[schemars(title = "Load")]
    pub arrival_rate: Option<PerSecond>,
    /// The rate to count replicas for [default: the arrival rate]
    pub peak_rate: Option<PerSecond>,
    /// Engines [default: 1]
    pub replicas: Option<Count>,
    /// Requests that each runs at once [default: 1]
    pub slots: Option<Count>,
    /// The most of the slots to plan on using [default: 80%, or 100% with a target]
    pub max_utilization: Option<Fraction>,
    /// The target for the first token, at p95, as in 1s
    #[schemars(title = "Targets")]
    pub slo_ttft: Option<Time>,
    /// The target for the time per token
    pub slo_itl: Option<Time>,
    /// The target for the whole request, at p95
    pub slo_total: Option<Time>,
    /// The share of a prompt that the prefix cache holds
    #[schemars(title = "Generation")]
    pub cached: Option<Fraction>,
    /// The share of the output tokens that stopping early saves
    pub early_stop: Option<Fraction>,
    /// Beams [default: 1]
    pub beams: Option<Count>,
    /// What each further beam adds to decoding [default: 100%]
    pub beam_cost: Option<Fraction>,
    /// What structured output adds to decoding
    pub structured_cost: Option<Fraction>,
    /// Tokens that speculative decoding drafts for each step
    pub draft_length: Option<CountOrZero>,
    /// The chance that a drafted token is accepted
    pub acceptance: Option<Fraction>,
    /// What drafting one token takes, as a share of a step
    pub draft_cost: Option<Fraction>,
    /// Images, seconds of audio, texts or jobs in a request [default: 1]
    #[schemars(title = "Other modes")]
    pub items: Option<Positive>,
    /// How many of those are computed in a second
    pub item_rate: Option<PerSecond>,
    /// The size of one, as in 2MB
    pub item_size: Option<ByteSize>,
    /// The link that they cross, as in 100MB/s or 1Gbps
    pub bandwidth: Option<Bandwidth>,
    /// A pipeline, as in "search=40ms | lookup=25ms, answer=2s"
    pub stages: Vec<StageSpec>,
    /// The round trip, as in 20ms
    #[schemars(title = "Waits")]
    pub network: Option<TimeOrZero>,
    /// The time to tokenize a prompt
    pub tokenize: Option<TimeOrZero>,
    /// The wait for a batch to fill
    pub batch_wait: Option<TimeOrZero>,
    /// How long a cold start takes
    pub cold_start: Option<TimeOrZero>,
    /// The share of requests that meet one
    pub cold_start_probability: Option<Fraction>,
    /// A generic model
    #[schemars(title = "Model")]
    pub model: Option<ModelPreset>,
    /// Its parameters, as in 8B
    pub parameters: Option<Positive>,
    /// Those that each token uses [default: all]
    pub active_parameters: Option<Positive>,
    /// Of its weights [default: fp16]
    pub precision: Option<Precision>,
    /// Of its KV cache [default: fp16]
    pub kv_precision: Option<Precision>,
    /// Its layers
    pub layers: Option<Count>,
    /// Its key-value heads
    pub kv_heads: Option<Count>,
    /// The size of a head [default: 128]
    pub head_size: Option<Count>,
    /// A replica's memory for activations, as in 2GB
    pub activations: Option<ByteSize>,
    /// A replica's memory for all else
    pub memory_overhead: Option<ByteSize>,
    /// A generic GPU
    #[schemars(title = "Hardware")]
    pub hardware: Option<GpuPreset>,
    /// GPUs in a replica [default: 1]
    pub gpus: Option<Count>,
    /// Of one GPU, as in 80GB
    pub memory: Option<ByteSize>,
    /// Of one GPU, as in 2TB/s
    pub memory_bandwidth: Option<Bandwidth>,
    /// Of one GPU, dense, at 16 bits
    pub tflops: Option<Positive>,
    /// The share of those that is reached [default: 50%]
    pub compute_efficiency: Option<Fraction>,
    /// The share of the memory's bandwidth that is reached [default: 70%]
    pub bandwidth_efficiency: Option<Fraction>,
    /// Of one GPU for an hour, in any currency
    pub price: Option<NonNegative>,
    /// Measured times of requests that did not queue, in milliseconds
    #[schemars(title = "Calibration")]
    pub samples: Vec<LatencySamples>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WorkMode {
    #[default]
    #[serde(alias = "llm")]
    Language,
    Vision,
    Speech,
    Embedding,
    Batch,
    #[serde(alias = "custom")]
    Pipeline,
}

#[derive(Debug, Serialize)]
pub struct InputField {
    pub name: String,
    pub group: String,
    pub help: String,
    pub choices: Vec<String>,
}

impl InputField {
    pub fn all() -> Vec<Self> {
        let schema = SchemaSettings::draft07().into_generator().into_root_schema_for::<PlanInputs>().to_value();
        let (mut group, text) = (String::new(), |value: &serde_json::Value| value.as_str().map(str::to_owned));
        let field = |(name, about): (&String, &serde_json::Value)| {
            group = text(&about["title"]).unwrap_or_else(|| group.clone());
            let kind = about["anyOf"][0]["$ref"].as_str().and_then(|place| schema.pointer(&place[1..]));
            let choices =
                kind.and_then(|kind| kind["enum"].as_array()).into_iter().flatten().filter_map(text).collect();
            Self {
                name: name.clone(),
                group: group.clone(),
                help: text(&about["description"]).unwrap_or_default(),
                choices,
            }
        };
        schema["properties"].as_object().into_iter().flatten().map(field).collect()
    }
}
