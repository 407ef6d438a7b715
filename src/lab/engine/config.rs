//! The simulated engine's flags.

use super::fault::ScriptedFault;
use crate::policy::units::{Count, CountOrZero, TimeOrZero, parse_amount};

/// The simulated engine's settings.
#[derive(Debug, Clone, clap::Parser)]
pub struct EngineConfig {
    /// The model name listed in /v1/models. Requests may name any model
    #[arg(long, default_value = "simulated")]
    pub model: String,
    /// The engine's speed and size
    #[command(flatten)]
    pub capacity: EngineCapacity,
    /// The maximum number of queued requests. Further requests get a 503
    #[arg(long, value_name = "N", default_value = "100k")]
    pub max_queue: CountOrZero,
    /// The block size of the prefix cache
    #[arg(long, value_name = "TOKENS", default_value = "16")]
    pub block_tokens: Count,
    /// The response length when the request sets no limit
    #[arg(long, value_name = "TOKENS", default_value = "32")]
    pub output_tokens: Count,
    /// Respond with 503 for this long after starting
    #[arg(long, value_name = "DURATION", default_value = "0s")]
    pub startup_delay: TimeOrZero,
    /// Do not serve /metrics
    #[arg(long)]
    pub no_metrics: bool,
    /// The number of data-parallel ranks, each with the speed and size of a whole engine. X-data-parallel-rank picks one
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=64))]
    pub ranks: u32,
    /// Take part in prefill/decode disaggregation
    #[arg(long, value_name = "MODE")]
    pub kv_transfer: Option<TransferMode>,
    /// Inject a fault: status=CODE, error, reset, close or stall, then any of after=TOKENS, every=N, first=N,
    /// retry-after=DURATION. For example: reset,after=5,every=10
    #[arg(long = "fault", value_name = "SCRIPT")]
    pub faults: Vec<ScriptedFault>,
}

/// How an engine takes part in handoffs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum TransferMode {
    /// As vLLM with its NIXL connector, in either role
    Nixl,
    /// As SGLang in prefill mode
    SglangPrefill,
    /// As SGLang in decode mode, which serves no plain request
    SglangDecode,
}

impl EngineConfig {
    /// Whether it passes for SGLang, and not for vLLM.
    pub(super) fn is_sglang(&self) -> bool {
        matches!(self.kv_transfer, Some(TransferMode::SglangPrefill | TransferMode::SglangDecode))
    }
}

/// A simulated engine's speed and size.
#[derive(Debug, Clone, Copy, clap::Args)]
pub struct EngineCapacity {
    /// Prompt tokens per second, for all requests together. Decoding waits for the prefill in its step
    #[arg(long, value_name = "TOKENS", default_value = "10000", value_parser = parse_token_rate)]
    pub prefill_rate: f64,
    /// Output tokens per second, for each request
    #[arg(long, value_name = "TOKENS", default_value = "50", value_parser = parse_token_rate)]
    pub decode_rate: f64,
    /// Slow decoding as the batch grows, reaching half speed with this many other requests running
    #[arg(long, value_name = "N")]
    pub half_speed_at: Option<Count>,
    /// Slow decoding as contexts grow: each step also reads the running requests' contexts, at this many tokens per second
    #[arg(long, value_name = "TOKENS", default_value = "inf", value_parser = parse_token_rate)]
    pub context_rate: f64,
    /// Prompt tokens per second at which a decoder fetches a KV cache from a prefill engine
    #[arg(long, value_name = "TOKENS", default_value = "200k", value_parser = parse_token_rate)]
    pub transfer_rate: f64,
    /// The most prompt tokens that one step prefills
    #[arg(long, value_name = "TOKENS", default_value = "8192")]
    pub step_tokens: Count,
    /// The maximum number of running requests. The rest are queued
    #[arg(long, value_name = "N", default_value = "16")]
    pub seats: Count,
    /// The size of the KV memory, which running requests and the prefix cache share. 0 turns the cache off
    #[arg(long, value_name = "TOKENS", default_value = "512k")]
    pub cache_tokens: CountOrZero,
}

impl EngineCapacity {
    /// The seconds of a step that prefills `prefill` tokens, and gives a token to each of `decoding` requests, whose
    /// contexts have `context` tokens in all.
    pub(crate) fn step_seconds(&self, prefill: usize, decoding: u32, context: usize) -> f64 {
        let slowdown = |others: u32| self.half_speed_at.map_or(1.0, |half| 1.0 + f64::from(others) / f64::from(half.0));
        let decode = decoding.checked_sub(1).map_or(0.0, |others| slowdown(others) / self.decode_rate);
        prefill as f64 / self.prefill_rate + decode + context as f64 / self.context_rate
    }
}

fn parse_token_rate(text: &str) -> Result<f64, String> {
    let number = text.trim_end_matches("/s");
    let rate = number.parse().ok().or_else(|| parse_amount(number)).filter(|rate| *rate >= 0.01);
    rate.ok_or_else(|| "expected tokens a second, from 0.01 up, or `inf` for no delay".to_owned())
}
