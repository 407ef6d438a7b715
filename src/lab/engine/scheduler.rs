//! The simulated engine's scheduler: admission, the timing of prefill and decode, and metrics.

use std::{fmt::Write, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use super::{
    config::EngineConfig,
    prefix_cache::PrefixCache,
    request::{EngineRequest, TOKEN_BYTES},
};
use crate::lab::clock::wait_until;

/// The output vocabulary. Each word is exactly one token.
const WORDS: [&str; 32] = [
    " the", " and", " sea", " sky", " old", " new", " red", " big", " low", " far", " fog", " oak", " fox", " owl",
    " elk", " dam", " bay", " ice", " mud", " sun", " was", " has", " saw", " met", " ran", " sat", " dug", " led",
    " but", " yet", " for", " all",
];

/// The state of one simulated engine, shared by its connections.
pub struct SimulatedEngine {
    pub(super) config: EngineConfig,
    /// When the startup delay ends.
    pub(super) ready_at: Instant,
    /// One permit for each request that may run at once.
    slots: Arc<Semaphore>,
    /// Serializes prefills. Holds the scheduled end of the last one, so that timer error does not accumulate.
    prefill: tokio::sync::Mutex<Instant>,
    cache: Mutex<PrefixCache>,
    counts: Mutex<EngineCounts>,
}

/// A simulated engine's gauges and counters.
#[derive(Debug, Default, Clone, Copy)]
pub struct EngineCounts {
    /// Generation requests received, including those that failed or were rejected.
    pub requests: u64,
    /// Requests waiting for a slot, or for their turn to prefill.
    pub waiting: u32,
    /// Requests in prefill or decode.
    pub running: u32,
    /// Requests that ran to completion.
    pub completed: u64,
    /// Requests dropped before completion.
    pub aborted: u64,
    prompt_tokens: usize,
    cached_tokens: usize,
    output_tokens: usize,
    /// The prompt tokens of running requests, reported as KV cache usage.
    resident_tokens: usize,
}

impl SimulatedEngine {
    /// Creates an engine and starts its startup delay.
    #[must_use]
    pub fn new(config: EngineConfig) -> Arc<Self> {
        let (now, block) = (Instant::now(), config.block_tokens.0 as usize);
        Arc::new(Self {
            ready_at: now + config.startup_delay.0,
            slots: Arc::new(Semaphore::new(config.capacity.seats.0 as usize)),
            prefill: tokio::sync::Mutex::new(now),
            cache: Mutex::new(PrefixCache::new(config.capacity.cache_tokens.0 as usize / block, block * TOKEN_BYTES)),
            counts: Mutex::default(),
            config,
        })
    }

    /// A snapshot of the gauges and counters.
    pub fn counts(&self) -> EngineCounts {
        *self.counts.lock()
    }

    /// Counts a request, and returns its serial number.
    pub(super) fn count_request(&self) -> u64 {
        let mut counts = self.counts.lock();
        counts.requests += 1;
        counts.requests
    }

    /// Queues a request. Returns `None` if the queue is full.
    pub(super) fn admit(self: &Arc<Self>, request: &EngineRequest) -> Option<EngineGeneration> {
        let mut counts = self.counts.lock();
        if counts.waiting + counts.running >= self.config.capacity.seats.0.saturating_add(self.config.max_queue.0) {
            return None;
        }
        counts.waiting += 1;
        Some(EngineGeneration {
            engine: self.clone(),
            slot: None,
            text_hash: fnv1a(FNV_OFFSET, &request.prompt),
            text: request.prompt.clone(),
            prompt_bytes: request.prompt.len(),
            salt: request.salt,
            cached_tokens: 0,
            target_tokens: request.output_tokens,
            is_running: false,
            due: None,
            completed: false,
        })
    }

    fn token_time(&self) -> Duration {
        Duration::from_secs_f64(self.config.capacity.token_seconds(self.counts().running))
    }

    /// Renders vLLM's metrics in the Prometheus text format.
    pub(super) fn metrics(&self) -> String {
        let (counts, config) = (self.counts(), &self.config);
        let kv_use = (counts.resident_tokens as f64 / f64::from(config.capacity.cache_tokens.0.max(1))).min(1.0);
        let labels = format!("engine=\"0\",model_name={}", serde_json::Value::from(config.model.as_str()));
        let cache_labels = format!(
            "block_size=\"{}\",engine=\"0\",num_gpu_blocks=\"{}\"",
            config.block_tokens.0,
            config.capacity.cache_tokens.0 / config.block_tokens.0
        );
        let mut text = "# A simulated engine: these figures come from no real model.\n".to_owned();
        for (name, labels, value) in [
            ("vllm:num_requests_running", &labels, counts.running.into()),
            ("vllm:num_requests_waiting", &labels, counts.waiting.into()),
            ("vllm:kv_cache_usage_perc", &labels, kv_use),
            ("vllm:cache_config_info", &cache_labels, 1.0),
            ("vllm:prompt_tokens_total", &labels, counts.prompt_tokens as f64),
            ("vllm:generation_tokens_total", &labels, counts.output_tokens as f64),
            ("vllm:prefix_cache_queries_total", &labels, counts.prompt_tokens as f64),
            ("vllm:prefix_cache_hits_total", &labels, counts.cached_tokens as f64),
            ("vllm:request_success_total", &labels, counts.completed as f64),
            ("simulated:requests_total", &labels, counts.requests as f64),
            ("simulated:requests_aborted_total", &labels, counts.aborted as f64),
        ] {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _infallible = writeln!(text, "# TYPE {name} {kind}\n{name}{{{labels}}} {value:?}");
        }
        text
    }
}

/// One request's generation. Dropping it frees its slot.
pub(super) struct EngineGeneration {
    engine: Arc<SimulatedEngine>,
    slot: Option<OwnedSemaphorePermit>,
    /// The prompt, followed by the output so far.
    text: Vec<u8>,
    prompt_bytes: usize,
    salt: u64,
    /// The running hash of `text`, which picks the next word.
    text_hash: u64,
    pub cached_tokens: usize,
    target_tokens: u32,
    is_running: bool,
    /// When the previous token was scheduled. `None` before the first token.
    due: Option<Instant>,
    completed: bool,
}

impl EngineGeneration {
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_bytes.div_ceil(TOKEN_BYTES)
    }

    pub fn output(&self) -> &str {
        str::from_utf8(&self.text[self.prompt_bytes..]).unwrap_or_default()
    }

    /// The number of output tokens so far.
    pub fn produced(&self) -> u32 {
        u32::try_from((self.text.len() - self.prompt_bytes) / TOKEN_BYTES).unwrap_or(u32::MAX)
    }

    /// Waits until the next word is due, and returns it. Returns `None` once the output is complete.
    pub async fn next(&mut self) -> Option<&'static str> {
        let due = match self.due {
            Some(last) => last + self.engine.token_time(),
            None => self.prefill().await,
        };
        if self.produced() == self.target_tokens {
            self.completed = true;
            self.engine.cache.lock().touch(self.salt, &self.text);
            return None;
        }
        wait_until(due).await;
        self.due = Some(due);
        let word = WORDS[(self.text_hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 59) as usize];
        self.text_hash = fnv1a(self.text_hash, word.as_bytes());
        self.text.extend_from_slice(word.as_bytes());
        self.engine.counts.lock().output_tokens += 1;
        Some(word)
    }

    /// Waits for a slot, for earlier prefills and then for this one. Returns the time at which it was due to end.
    async fn prefill(&mut self) -> Instant {
        let engine = self.engine.clone();
        self.slot = engine.slots.clone().acquire_owned().await.ok();
        let (admitted_at, tokens) = (Instant::now(), self.prompt_tokens());
        let mut last_end = engine.prefill.lock().await;
        {
            let mut counts = engine.counts.lock();
            self.is_running = true;
            counts.waiting -= 1;
            counts.running += 1;
            counts.resident_tokens += tokens;
        }
        self.cached_tokens = engine.cache.lock().touch(self.salt, &self.text) / TOKEN_BYTES;
        let end = admitted_at.max(*last_end)
            + Duration::from_secs_f64((tokens - self.cached_tokens) as f64 / engine.config.capacity.prefill_rate);
        wait_until(end).await;
        *last_end = end;
        let mut counts = engine.counts.lock();
        counts.prompt_tokens += tokens;
        counts.cached_tokens += self.cached_tokens;
        end
    }
}

impl Drop for EngineGeneration {
    fn drop(&mut self) {
        let mut counts = self.engine.counts.lock();
        if self.is_running {
            counts.running -= 1;
            counts.resident_tokens -= self.prompt_tokens();
        } else {
            counts.waiting -= 1;
        }
        *(if self.completed { &mut counts.completed } else { &mut counts.aborted }) += 1;
    }
}

const FNV_OFFSET: u64 = 0xcbf2_9ce4_8422_2325;

/// Extends an FNV-1a hash. The result does not depend on how the text is split between calls.
fn fnv1a(hash: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(hash, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3))
}
