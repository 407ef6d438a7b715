//! The planner's inputs. The flags, the YAML keys and the live page's form are all generated from [`PlanInputs`].

use schemars::{JsonSchema, generate::SchemaSettings};
use serde::{Deserialize, Serialize};

use super::{
    presets::{GpuPreset, ModelPreset, Precision},
    samples::LatencySamples,
    values::{Bandwidth, NonNegative, PerSecond, Positive, StageSpec},
};
use crate::policy::units::{ByteSize, Count, CountOrZero, Fraction, Time, TimeOrZero};

/// Every input. A field's doc comment is its help text, and a `title` starts a new group of fields.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct PlanInputs {
    /// The kind of work [default: language]
    #[schemars(title = "Work")]
    pub mode: Option<WorkMode>,
    /// Tokens in a prompt
    pub input_tokens: Option<NonNegative>,
    /// Tokens in a response
    pub output_tokens: Option<NonNegative>,
    /// Prompt tokens per second
    pub prefill_rate: Option<PerSecond>,
    /// Output tokens per second for one request, with every slot busy
    pub decode_rate: Option<PerSecond>,
    /// Requests per second, or a rate such as 600/min
    #[schemars(title = "Load")]
    pub arrival_rate: Option<PerSecond>,
    /// The arrival rate to size the fleet for [default: the arrival rate]
    pub peak_rate: Option<PerSecond>,
    /// The number of engines [default: 1]
    pub replicas: Option<Count>,
    /// Concurrent requests per replica [default: 1]
    pub slots: Option<Count>,
    /// The tokens that one replica's KV memory holds, which can limit its slots
    pub kv_tokens: Option<Positive>,
    /// The p95 wait for a slot that was measured at this very load. It is shown in place of the model's
    pub measured_wait: Option<TimeOrZero>,
    /// The maximum slot utilization to plan for [default: 80%, or 100% with a target]
    pub max_utilization: Option<Fraction>,
    /// The p95 target for time to first token, as in 1s
    #[schemars(title = "Targets")]
    pub slo_ttft: Option<Time>,
    /// The target for time per output token
    pub slo_itl: Option<Time>,
    /// The p95 target for total request time
    pub slo_total: Option<Time>,
    /// The fraction of a prompt that hits the prefix cache
    #[schemars(title = "Generation")]
    pub cached: Option<Fraction>,
    /// The fraction of output tokens that early stopping saves
    pub early_stop: Option<Fraction>,
    /// The beam search width [default: 1]
    pub beams: Option<Count>,
    /// The extra decode time for each additional beam [default: 100%]
    pub beam_cost: Option<Fraction>,
    /// The extra decode time for structured output, as in 10%
    pub structured_cost: Option<Fraction>,
    /// Draft tokens per step of speculative decoding
    pub draft_length: Option<CountOrZero>,
    /// The probability that a draft token is accepted
    pub acceptance: Option<Fraction>,
    /// The time to draft one token, as a fraction of a decode step
    pub draft_cost: Option<Fraction>,
    /// Images, seconds of audio, texts or jobs in a request [default: 1]
    #[schemars(title = "Other modes")]
    pub items: Option<Positive>,
    /// Items processed per second
    pub item_rate: Option<PerSecond>,
    /// The size of one item, as in 2MB
    pub item_size: Option<ByteSize>,
    /// The bandwidth for transferring items, as in 100MB/s or 1Gbps
    pub bandwidth: Option<Bandwidth>,
    /// Pipeline stages, as in "search=40ms | lookup=25ms, answer=2s"
    pub stages: Vec<StageSpec>,
    /// The network round-trip time, as in 20ms
    #[schemars(title = "Waits")]
    pub network: Option<TimeOrZero>,
    /// The time to tokenize a prompt
    pub tokenize: Option<TimeOrZero>,
    /// The wait for a batch to fill
    pub batch_wait: Option<TimeOrZero>,
    /// How long a cold start takes
    pub cold_start: Option<TimeOrZero>,
    /// The fraction of requests that hit a cold start
    pub cold_start_probability: Option<Fraction>,
    /// A preset for a generic model
    #[schemars(title = "Model")]
    pub model: Option<ModelPreset>,
    /// The parameter count, as in 8B
    pub parameters: Option<Positive>,
    /// The parameters that are active for each token [default: all]
    pub active_parameters: Option<Positive>,
    /// The precision of the weights [default: fp16]
    pub precision: Option<Precision>,
    /// The precision of the KV cache [default: fp16]
    pub kv_precision: Option<Precision>,
    /// The number of layers
    pub layers: Option<Count>,
    /// The number of key-value heads
    pub kv_heads: Option<Count>,
    /// The dimension of an attention head [default: 128]
    pub head_size: Option<Count>,
    /// A replica's memory for activations, as in 2GB
    pub activations: Option<ByteSize>,
    /// A replica's memory for everything else
    pub memory_overhead: Option<ByteSize>,
    /// A preset for a generic GPU
    #[schemars(title = "Hardware")]
    pub hardware: Option<GpuPreset>,
    /// GPUs in a replica [default: 1]
    pub gpus: Option<Count>,
    /// The memory of one GPU, as in 80GB
    pub memory: Option<ByteSize>,
    /// The memory bandwidth of one GPU, as in 2TB/s
    pub memory_bandwidth: Option<Bandwidth>,
    /// The dense 16-bit TFLOPS of one GPU
    pub tflops: Option<Positive>,
    /// The fraction of peak TFLOPS that is achieved [default: 50%]
    pub compute_efficiency: Option<Fraction>,
    /// The fraction of peak memory bandwidth that is achieved [default: 70%]
    pub bandwidth_efficiency: Option<Fraction>,
    /// The price of one GPU-hour, in any currency
    pub price: Option<NonNegative>,
    /// Measured latencies of requests that did not queue, in milliseconds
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

/// The description of one input, from which its flag and its form control are built.
#[derive(Debug, Serialize)]
pub struct InputField {
    pub name: String,
    pub group: String,
    pub help: String,
    /// The allowed values of an enum input. Empty for any other input.
    pub choices: Vec<String>,
    /// Whether changing it makes a `measured_wait` wrong.
    pub changes_load: bool,
}

impl InputField {
    pub(super) fn changes_load(name: &str) -> bool {
        !(name.starts_with("slo_") || matches!(name, "peak_rate" | "max_utilization" | "price" | "measured_wait"))
    }

    /// Lists the inputs in declaration order, by reading the JSON Schema of [`PlanInputs`].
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
                changes_load: Self::changes_load(name),
            }
        };
        schema["properties"].as_object().into_iter().flatten().map(field).collect()
    }
}
