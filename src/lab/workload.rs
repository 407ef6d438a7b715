//! Workloads for routing simulations: requests that are read from a trace or generated, with their arrival times scaled
//! to a target load.

mod agent_sessions;
mod recording;
mod synthetic;
mod trace;

use std::{fmt::Write, path::PathBuf};

pub use self::agent_sessions::{AgentTraces, AgentUser, ReplayArgs};
use self::synthetic::SyntheticWorkload;
use super::engine::{EngineCapacity, KvCache, block_keys};
use crate::policy::units::{Count, parse_amount};

const MAX_REQUESTS: u32 = 2_000_000;
const DEFAULT_BLOCK_TOKENS: u32 = 512;
const MIN_BLOCK_TOKENS: u32 = 8;
const MAX_BLOCK_TOKENS: u32 = 4096;
const MAX_SECONDS: f64 = 1e8;
/// The load of a synthetic workload, which has no timestamps of its own.
const DEFAULT_LOAD: f64 = 0.55;

/// The flags that choose a workload's requests and their arrival times.
#[derive(Debug, Clone, clap::Args)]
#[command(group = clap::ArgGroup::new("traffic").args(["trace", "workload"]).required(true))]
pub struct WorkloadArgs {
    /// A recording, a trace in Mooncake's format, or with --sessions a folder of agent sessions
    #[arg(long, value_name = "PATH")]
    pub(crate) trace: Option<PathBuf>,
    /// A synthetic workload, instead of a trace
    #[arg(long, value_name = "NAME", ignore_case = true)]
    workload: Option<SyntheticWorkload>,
    /// The number of requests [default: the whole trace, or 250 per engine]
    #[arg(long, value_name = "N")]
    requests: Option<Count>,
    /// Scale arrival times so that the load is this fraction of the fleet's capacity with one pooled cache, as in 0.7
    /// or 70% [default: the trace's own times, or 0.55]
    #[arg(long, value_name = "X", value_parser = parse_load)]
    load: Option<f64>,
    /// Use Poisson arrivals instead of the trace's timestamps
    #[arg(long)]
    poisson: bool,
    /// The number of tokens that each hash id stands for [default: 512, or 64 for a recording]
    #[arg(long, value_name = "TOKENS")]
    block_tokens: Option<Count>,
    /// Give every response this length
    #[arg(long, value_name = "TOKENS")]
    output_tokens: Option<Count>,
    /// The random seed for synthetic workloads, Poisson arrivals and the choice of each request's sidecar
    #[arg(long, value_name = "N", default_value = "1")]
    pub(crate) seed: u64,
}

fn parse_load(text: &str) -> Result<f64, String> {
    let share = text
        .strip_suffix('%')
        .map_or_else(|| parse_amount(text.trim_end_matches(['x', '×'])), |text| Some(parse_amount(text)? / 100.0));
    let share = share.filter(|share| (0.001..=20.0).contains(share));
    share.ok_or_else(|| "expected a share of the fleet's capacity from 0.001 to 20, as in 0.7 or 70%".to_owned())
}

/// One request of a workload.
#[derive(Debug, Clone, Default)]
pub struct WorkloadRequest {
    /// The arrival time, in seconds from the start.
    pub at: f64,
    /// Selects the sidecar that receives the request, modulo the number of sidecars.
    pub sidecar: usize,
    /// The ids of the prompt's blocks.
    pub blocks: Vec<u64>,
    /// The number of blocks in each chat message, starting with the system message. Empty for a plain completion.
    turns: Vec<usize>,
    /// The length of the response.
    pub output_tokens: u32,
}

/// The requests of a simulation, with their summary statistics.
#[derive(Debug)]
pub struct SimulationWorkload {
    /// Sorted by arrival time, and never empty.
    pub requests: Vec<WorkloadRequest>,
    /// The number of tokens in a prompt block.
    pub block_tokens: u32,
    /// The token hit rate of a single LRU cache as large as all the engines' caches together.
    pub pooled_hit_rate: f64,
    /// The offered load, as a fraction of the fleet's capacity at the pooled hit rate. `None` if all the requests
    /// arrive at once.
    pub load: Option<f64>,
}

impl WorkloadArgs {
    /// Reads or generates the workload, and scales it for a fleet of `engines`.
    ///
    /// # Errors
    ///
    /// If a flag is out of range, or the trace cannot be read. An error in the trace names its line.
    pub fn workload(&self, engines: usize, capacity: &EngineCapacity) -> Result<SimulationWorkload, String> {
        let mut block_tokens = self.block_tokens.map(|count| count.0);
        if block_tokens.is_some_and(|tokens| !(MIN_BLOCK_TOKENS..=MAX_BLOCK_TOKENS).contains(&tokens)) {
            return Err(format!("--block-tokens must be from {MIN_BLOCK_TOKENS} to {MAX_BLOCK_TOKENS}"));
        }
        if self.requests.is_some_and(|count| count.0 > MAX_REQUESTS) {
            return Err(format!("--requests may be at most {MAX_REQUESTS}"));
        }
        let (mut random, count) = (fastrand::Rng::with_seed(self.seed), self.requests.map(|count| count.0 as usize));
        let mut requests = match (&self.trace, self.workload) {
            (Some(path), _) => trace::read(path, count.unwrap_or(usize::MAX), &mut block_tokens)?,
            (None, kind) => {
                kind.unwrap_or(SyntheticWorkload::Agents).requests(count.unwrap_or(250 * engines), engines, &mut random)
            }
        };
        let (trace_span, mut time) = (requests.last().map_or(0.0, |last| last.at), 0.0);
        for request in &mut requests {
            request.sidecar = usize::from(random.u16(..));
            request.output_tokens = self.output_tokens.map_or(request.output_tokens, |count| count.0);
            if self.poisson || self.trace.is_none() {
                time -= (1.0 - random.f64()).ln();
                request.at = time;
            }
        }

        let mut workload = SimulationWorkload {
            requests,
            block_tokens: block_tokens.unwrap_or(DEFAULT_BLOCK_TOKENS),
            pooled_hit_rate: 0.0,
            load: None,
        };
        workload.pooled_hit_rate = workload.hit_rate(engines, capacity);
        let busy = workload.min_service_seconds(capacity) / engines as f64;
        let load = self.load.or(self.trace.is_none().then_some(DEFAULT_LOAD));
        let (span, scaled_span) = (workload.seconds(), load.map_or(trace_span, |load| busy / load));
        if scaled_span > MAX_SECONDS {
            return Err("the traffic would last for years; check that timestamps are in milliseconds".to_owned());
        }
        if span > 0.0 && scaled_span > 0.0 {
            workload.requests.iter_mut().for_each(|request| request.at *= scaled_span / span);
            workload.load = Some(busy / scaled_span);
        } else if load.is_some() && workload.requests.len() > 1 {
            return Err("--load needs finite engine rates, and either distinct timestamps or --poisson".to_owned());
        }
        Ok(workload)
    }
}

impl SimulationWorkload {
    /// The arrival time of the last request.
    #[must_use]
    pub fn seconds(&self) -> f64 {
        self.requests.last().map_or(0.0, |last| last.at)
    }

    /// The tokens in a request's prompt.
    #[must_use]
    pub fn input_tokens(&self, request: &WorkloadRequest) -> f64 {
        request.blocks.len() as f64 * f64::from(self.block_tokens)
    }

    fn hit_rate(&self, engines: usize, capacity: &EngineCapacity) -> f64 {
        let mut cache = KvCache::new(engines * (capacity.cache_tokens.0 / self.block_tokens) as usize);
        let hits: usize = self.requests.iter().map(|request| cache.touch(&request.block_keys())).sum();
        hits as f64 / self.requests.iter().map(|request| request.blocks.len()).sum::<usize>() as f64
    }

    /// A lower bound on the time that one engine needs for the whole workload: all the prefill, and all the decoding
    /// in full batches.
    fn min_service_seconds(&self, capacity: &EngineCapacity) -> f64 {
        let input: f64 = self.requests.iter().map(|request| self.input_tokens(request)).sum();
        let decode = self.requests.iter().map(|request| {
            let context = capacity.seats.0 as usize * request.blocks.len() * self.block_tokens as usize;
            f64::from(request.output_tokens - 1) * capacity.step_seconds(0, capacity.seats.0, context)
        });
        input * (1.0 - self.pooled_hit_rate) / capacity.prefill_rate + decode.sum::<f64>() / f64::from(capacity.seats.0)
    }
}

impl WorkloadRequest {
    /// Renders it as an HTTP path and body. The request is streamed, and asks for usage.
    #[must_use]
    pub fn render(&self, block_tokens: u32) -> (&'static str, String) {
        const WORDS: &str = " the lock keeper winds the paddle";
        let filler = WORDS.repeat(block_tokens as usize / 8);
        let text = |blocks: &[u64]| {
            blocks.iter().fold(String::new(), |mut text, id| {
                // Each block starts with its id, bit-reversed, so that even consecutive ids differ in their first
                // bytes.
                let _infallible =
                    write!(text, "{:016x}{}", id.reverse_bits(), &filler[..4 * block_tokens as usize - 16]);
                text
            })
        };
        let options = format!(
            r#""model":"simulated","stream":true,"stream_options":{{"include_usage":true}},"max_tokens":{}"#,
            self.output_tokens
        );
        if self.turns.is_empty() {
            return ("/v1/completions", format!(r#"{{{options},"prompt":"{}"}}"#, text(&self.blocks)));
        }
        let (mut rest, roles) =
            (&self.blocks[..], std::iter::once("system").chain(["user", "assistant"].into_iter().cycle()));
        let messages = self.turns.iter().zip(roles).map(|(blocks, role)| {
            format!(r#"{{"role":"{role}","content":"{}"}}"#, text(rest.split_off(..*blocks).unwrap_or_default()))
        });
        ("/v1/chat/completions", format!(r#"{{{options},"messages":[{}]}}"#, messages.collect::<Vec<_>>().join(",")))
    }

    /// The keys of the prompt's blocks in an engine's cache.
    pub(super) fn block_keys(&self) -> Vec<u64> {
        block_keys(0, self.blocks.iter().map(|id| id.to_le_bytes()))
    }
}
