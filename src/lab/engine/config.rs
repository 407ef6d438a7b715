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
    /// Inject a fault: status=CODE, error, reset, close or stall, then any of after=TOKENS, every=N, first=N,
    /// retry-after=DURATION. For example: reset,after=5,every=10
    #[arg(long = "fault", value_name = "SCRIPT")]
    pub faults: Vec<ScriptedFault>,
}

/// A simulated engine's speed and size.
#[derive(Debug, Clone, Copy, clap::Args)]
pub struct EngineCapacity {
    /// Prompt tokens per second. Requests are prefilled one at a time
    #[arg(long, value_name = "TOKENS", default_value = "10000", value_parser = parse_token_rate)]
    pub prefill_rate: f64,
    /// Output tokens per second, for each request
    #[arg(long, value_name = "TOKENS", default_value = "50", value_parser = parse_token_rate)]
    pub decode_rate: f64,
    /// Slow decoding as the batch grows, reaching half speed with this many other requests running
    #[arg(long, value_name = "N")]
    pub half_speed_at: Option<Count>,
    /// The maximum number of running requests. The rest are queued
    #[arg(long, value_name = "N", default_value = "16")]
    pub seats: Count,
    /// The size of the prefix cache
    #[arg(long, value_name = "TOKENS", default_value = "512k")]
    pub cache_tokens: CountOrZero,
}

impl EngineCapacity {
    /// The inter-token latency in seconds: `(1 + (running - 1) / half_speed_at) / decode_rate`.
    pub(crate) fn token_seconds(&self, running: u32) -> f64 {
        let others = f64::from(running.saturating_sub(1));
        self.half_speed_at.map_or(1.0, |half| 1.0 + others / f64::from(half.0)) / self.decode_rate
    }
}

fn parse_token_rate(text: &str) -> Result<f64, String> {
    let number = text.trim_end_matches("/s");
    let rate = number.parse().ok().or_else(|| parse_amount(number)).filter(|rate| *rate >= 0.01);
    rate.ok_or_else(|| "expected tokens a second, from 0.01 up, or `inf` for no delay".to_owned())
}
