//! One simulated engine: its ranks, its counts, and the metrics that it reports.

use std::{
    fmt::Write,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tokio::time::Instant;

use super::{config::EngineConfig, driver::RankDriver, transfer::KvTransfers};
use crate::upstream::net::{Network, Tcp};

/// The state of one simulated engine, shared by its connections.
pub struct SimulatedEngine {
    pub(super) config: EngineConfig,
    /// When the startup delay ends.
    pub(super) ready_at: Instant,
    pub(super) ranks: Vec<Arc<RankDriver>>,
    pub(super) transfers: KvTransfers,
    requests: AtomicU64,
}

/// A simulated engine's gauges and counters.
#[derive(Debug, Default, Clone, Copy)]
pub struct EngineCounts {
    /// Generation requests received, including those that failed or were rejected.
    pub requests: u64,
    /// Requests waiting for a slot, for memory, or for their turn to prefill.
    pub waiting: u32,
    /// Requests in prefill or decode.
    pub running: u32,
    /// Requests that ran to completion.
    pub completed: u64,
    /// Requests dropped before completion.
    pub aborted: u64,
    /// Requests whose KV cache came from another engine.
    pub imported: u64,
    /// KV caches that it is keeping for a decoder, or waiting for from a prefill engine.
    pub transfers: usize,
}

impl SimulatedEngine {
    /// Creates an engine and starts its startup delay.
    #[must_use]
    pub fn new(config: EngineConfig) -> Arc<Self> {
        Self::on_network(config, Arc::new(Tcp))
    }

    /// Like [`new`](Self::new), with the network on which it reaches prefill engines.
    #[must_use]
    pub fn on_network(config: EngineConfig, network: Arc<dyn Network>) -> Arc<Self> {
        Arc::new(Self {
            ready_at: Instant::now() + config.startup_delay.0,
            ranks: (0..config.ranks).map(|_| RankDriver::new(&config)).collect(),
            transfers: KvTransfers::new(network),
            requests: 0.into(),
            config,
        })
    }

    /// A snapshot of the gauges and counters, over all its ranks.
    pub fn counts(&self) -> EngineCounts {
        let (requests, (imported, transfers)) = (self.requests.load(Relaxed), self.transfers.counts());
        let own = EngineCounts { requests, imported, transfers, ..EngineCounts::default() };
        self.rank_counts().into_iter().fold(own, |sum, rank| EngineCounts {
            waiting: sum.waiting + rank.waiting,
            running: sum.running + rank.running,
            completed: sum.completed + rank.completed,
            aborted: sum.aborted + rank.aborted,
            ..sum
        })
    }

    /// The same for each rank, of the requests that reached its queue.
    pub fn rank_counts(&self) -> Vec<EngineCounts> {
        self.ranks.iter().map(|rank| rank.counts()).collect()
    }

    /// Counts a request, and returns its serial number.
    pub(super) fn count_request(&self) -> u64 {
        self.requests.fetch_add(1, Relaxed) + 1
    }

    /// The rank that a request has `asked` for, or else the least busy one. An error is the real engine's message.
    pub(super) fn choose_rank(&self, asked: Option<usize>) -> Result<usize, String> {
        let count = self.ranks.len();
        match asked {
            Some(rank) if rank < count => Ok(rank),
            Some(rank) if self.config.is_sglang() => Err(format!("routed_dp_rank={rank} out of range [0, {count})")),
            Some(rank) => Err(format!("data_parallel_rank {rank} is out of range [0, {count}).")),
            None => {
                let loads =
                    self.ranks.iter().map(|rank| rank.counts()).map(|it| (it.running + it.waiting, it.requests));
                Ok(loads.zip(0..).min().map_or(0, |(_, rank)| rank))
            }
        }
    }

    /// Renders the metrics of vLLM, or of SGLang, in the Prometheus text format.
    pub(super) fn metrics(&self) -> String {
        let (model, counts) = (serde_json::Value::from(self.config.model.as_str()), self.counts());
        let mut series: Vec<_> =
            self.ranks.iter().enumerate().flat_map(|(number, rank)| self.rank_series(number, rank)).collect();
        // A metric's series must stand together.
        series.sort_by_key(|(name, ..)| *name);
        let own = [
            ("simulated:requests_total", counts.requests),
            ("simulated:requests_aborted_total", counts.aborted),
            ("simulated:kv_imports_total", counts.imported),
            ("simulated:kv_transfers", counts.transfers as u64),
        ];
        series.extend(own.map(|(name, count)| (name, r#"engine="0""#.to_owned(), count as f64)));
        let (mut text, mut last) = ("# A simulated engine: these figures come from no real model.\n".to_owned(), "");
        for (name, labels, value) in series {
            if std::mem::replace(&mut last, name) != name {
                let _infallible =
                    writeln!(text, "# TYPE {name} {}", if name.ends_with("_total") { "counter" } else { "gauge" });
            }
            let model = if name.ends_with("_info") { String::new() } else { format!(",model_name={model}") };
            let _infallible = writeln!(text, "{name}{{{labels}{model}}} {value:?}");
        }
        text
    }

    /// Each series of one rank: its name, labels and value.
    fn rank_series(&self, number: usize, rank: &RankDriver) -> Vec<(&'static str, String, f64)> {
        let (counts, (kv_use, totals)) = (rank.counts(), rank.usage());
        let (block_tokens, cache_tokens) = (self.config.block_tokens.0, self.config.capacity.cache_tokens.0);
        if self.config.is_sglang() {
            let values = [
                ("sglang:num_running_reqs", counts.running.into()),
                ("sglang:num_queue_reqs", counts.waiting.into()),
                ("sglang:token_usage", kv_use),
                ("sglang:max_total_num_tokens", cache_tokens.into()),
                ("sglang:realtime_tokens_total", totals.output_tokens as f64),
            ];
            return values.map(|(name, value)| (name, format!(r#"dp_rank="{number}""#), value)).into();
        }
        let values = [
            ("vllm:num_requests_running", counts.running.into()),
            ("vllm:num_requests_waiting", counts.waiting.into()),
            ("vllm:kv_cache_usage_perc", kv_use),
            ("vllm:prompt_tokens_total", totals.prompt_tokens as f64),
            ("vllm:generation_tokens_total", totals.output_tokens as f64),
            ("vllm:prefix_cache_queries_total", totals.prompt_tokens as f64),
            ("vllm:prefix_cache_hits_total", totals.cached_tokens as f64),
            ("vllm:num_preemptions_total", totals.preemptions as f64),
            ("vllm:request_success_total", counts.completed as f64),
        ];
        // Each of vLLM's ranks reports the blocks of all of them.
        let blocks = u64::from(cache_tokens / block_tokens) * self.ranks.len() as u64;
        let cache_labels = format!(r#"block_size="{block_tokens}",engine="{number}",num_gpu_blocks="{blocks}""#);
        let series = values.into_iter().map(|(name, value)| (name, format!(r#"engine="{number}""#), value));
        series.chain([("vllm:cache_config_info", cache_labels, 1.0)]).collect()
    }
}
