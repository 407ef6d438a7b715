//! Runs the simulated engine's [`Batcher`] on the clock, for requests that come over HTTP, and reports its metrics.

use std::{fmt::Write, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    task::coop,
    time::Instant,
};

use super::{
    batch::{BatchProgress, BatchRequest, Batcher, StepPhase},
    config::EngineConfig,
    kv_cache::block_keys,
    request::TOKEN_BYTES,
};
use crate::lab::clock::wait_until;

/// The state of one simulated engine, shared by its connections.
pub struct SimulatedEngine {
    pub(super) config: EngineConfig,
    /// When the startup delay ends.
    pub(super) ready_at: Instant,
    state: Mutex<EngineState>,
    /// Pauses a decode phase when a request comes or goes.
    changed: Notify,
}

struct EngineState {
    batcher: Batcher,
    /// Where each unfinished request is told of its progress.
    listeners: HashMap<usize, watch::Sender<BatchProgress>>,
    /// Whether a task is running steps.
    is_stepping: bool,
    next_id: usize,
    counts: EngineCounts,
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
}

/// A request's place in the engine. Dropping it aborts the request.
pub(super) struct BatchEntry {
    engine: Arc<SimulatedEngine>,
    id: usize,
    is_complete: bool,
    pub progress: watch::Receiver<BatchProgress>,
}

impl SimulatedEngine {
    /// Creates an engine and starts its startup delay.
    #[must_use]
    pub fn new(config: EngineConfig) -> Arc<Self> {
        let state = EngineState {
            batcher: Batcher::new(config.capacity, config.block_tokens.0),
            listeners: HashMap::default(),
            is_stepping: false,
            next_id: 0,
            counts: EngineCounts::default(),
        };
        Arc::new(Self {
            ready_at: Instant::now() + config.startup_delay.0,
            state: Mutex::new(state),
            changed: Notify::new(),
            config,
        })
    }

    /// A snapshot of the gauges and counters.
    pub fn counts(&self) -> EngineCounts {
        let state = self.state.lock();
        let gauges = state.batcher.gauges();
        EngineCounts { running: gauges.running, waiting: gauges.waiting, ..state.counts }
    }

    /// Counts a request, and returns its serial number.
    pub(super) fn count_request(&self) -> u64 {
        let counts = &mut self.state.lock().counts;
        counts.requests += 1;
        counts.requests
    }

    /// Queues a request. Returns `None` if the queue is full.
    pub(super) fn submit(
        self: &Arc<Self>,
        (salt, prompt): (u64, &[u8]),
        output_tokens: u32,
        stalls_after: Option<u32>,
    ) -> Option<BatchEntry> {
        let (blocks, prompt_tokens) = (self.block_keys(salt, prompt), prompt.len().div_ceil(TOKEN_BYTES));
        let mut state = self.state.lock();
        if state.listeners.len() >= self.config.capacity.seats.0 as usize + self.config.max_queue.0 as usize {
            return None;
        }
        let (id, (sender, progress)) = (state.next_id, watch::channel(BatchProgress::default()));
        state.next_id += 1;
        state.listeners.insert(id, sender);
        state.batcher.submit(BatchRequest { id, blocks, prompt_tokens, output_tokens, stalls_after });
        drop(state);
        self.start_stepping();
        Some(BatchEntry { engine: self.clone(), id, is_complete: false, progress })
    }

    fn block_keys(&self, salt: u64, text: &[u8]) -> Vec<u64> {
        block_keys(salt, text.chunks_exact(self.config.block_tokens.0 as usize * TOKEN_BYTES))
    }

    fn start_stepping(self: &Arc<Self>) {
        self.changed.notify_waiters();
        // A request may be dropped after its runtime has shut down.
        if let Ok(runtime) = Handle::try_current()
            && !std::mem::replace(&mut self.state.lock().is_stepping, true)
        {
            runtime.spawn(self.clone().run_steps());
        }
    }

    /// Runs steps until there is nothing to do. Each phase is timed from when the last was due, so that timer error does not
    /// accumulate.
    async fn run_steps(self: Arc<Self>) {
        let mut due = Instant::now();
        while let Some(phase) = self.begin_phase() {
            let elapsed = tokio::select! {
                biased;
                () = wait_until(due + phase.duration) => phase.duration,
                () = self.changed.notified(), if phase.is_decode => due.elapsed().min(phase.duration),
            };
            due += elapsed;
            self.end_phase(phase, elapsed);
            coop::consume_budget().await;
        }
    }

    fn begin_phase(&self) -> Option<StepPhase> {
        let mut state = self.state.lock();
        let phase = state.batcher.begin_phase();
        state.is_stepping = phase.is_some();
        phase
    }

    fn end_phase(&self, phase: StepPhase, elapsed: Duration) {
        let EngineState { batcher, listeners, .. } = &mut *self.state.lock();
        batcher.end_phase(phase, elapsed, |id, progress| {
            listeners.get(&id).map(|listener| listener.send(progress));
            if progress.is_done {
                listeners.remove(&id);
            }
        });
    }

    /// Renders vLLM's metrics in the Prometheus text format.
    pub(super) fn metrics(&self) -> String {
        let (counts, config) = (self.counts(), &self.config);
        let (kv_use, totals) = {
            let batcher = &self.state.lock().batcher;
            (batcher.cache.usage(), batcher.totals)
        };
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
            ("vllm:prompt_tokens_total", &labels, totals.prompt_tokens as f64),
            ("vllm:generation_tokens_total", &labels, totals.output_tokens as f64),
            ("vllm:prefix_cache_queries_total", &labels, totals.prompt_tokens as f64),
            ("vllm:prefix_cache_hits_total", &labels, totals.cached_tokens as f64),
            ("vllm:num_preemptions_total", &labels, totals.preemptions as f64),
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

impl BatchEntry {
    /// Records that the whole answer has been read, and caches it with its prompt for the conversation's next turn.
    pub fn complete(&mut self, salt: u64, text: &[u8]) {
        let (keys, mut state) = (self.engine.block_keys(salt, text), self.engine.state.lock());
        state.batcher.cache.touch(&keys);
        state.counts.completed += u64::from(!std::mem::replace(&mut self.is_complete, true));
    }
}

impl Drop for BatchEntry {
    fn drop(&mut self) {
        let mut state = self.engine.state.lock();
        state.counts.aborted += u64::from(!self.is_complete);
        if state.listeners.remove(&self.id).is_some() {
            state.batcher.abort(self.id);
            drop(state);
            self.engine.start_stepping();
        }
    }
}
