//! Runs one rank's [`Batcher`] on the clock, for requests that come over HTTP.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    task::coop,
    time::Instant,
};

use super::{
    batch::{BatchProgress, BatchRequest, BatchTotals, Batcher, StepPhase},
    config::EngineConfig,
    instance::EngineCounts,
    kv_cache::block_keys,
    request::TOKEN_BYTES,
};
use crate::lab::clock::wait_until;

/// One data-parallel rank of a simulated engine.
pub(super) struct RankDriver {
    block_tokens: usize,
    max_requests: usize,
    state: Mutex<DriverState>,
    /// Pauses a decode phase when a request comes or goes.
    changed: Notify,
}

struct DriverState {
    batcher: Batcher,
    /// Where each unfinished request is told of its progress.
    listeners: HashMap<usize, watch::Sender<BatchProgress>>,
    /// Whether a task is running steps.
    is_stepping: bool,
    next_id: usize,
    counts: EngineCounts,
}

/// A request's place in the engine. Dropping it aborts the request.
pub(super) struct BatchEntry {
    rank: Arc<RankDriver>,
    id: usize,
    is_complete: bool,
    pub progress: watch::Receiver<BatchProgress>,
}

impl RankDriver {
    pub fn new(config: &EngineConfig) -> Arc<Self> {
        let state = DriverState {
            batcher: Batcher::new(config.capacity, config.block_tokens.0),
            listeners: HashMap::default(),
            is_stepping: false,
            next_id: 0,
            counts: EngineCounts::default(),
        };
        Arc::new(Self {
            block_tokens: config.block_tokens.0 as usize,
            max_requests: config.capacity.seats.0 as usize + config.max_queue.0 as usize,
            state: Mutex::new(state),
            changed: Notify::new(),
        })
    }

    /// A snapshot of the gauges and counters.
    pub fn counts(&self) -> EngineCounts {
        let state = self.state.lock();
        let gauges = state.batcher.gauges();
        EngineCounts { running: gauges.running, waiting: gauges.waiting, ..state.counts }
    }

    /// The share of its KV memory that running requests hold, and its totals.
    pub fn usage(&self) -> (f64, BatchTotals) {
        let batcher = &self.state.lock().batcher;
        (batcher.cache.usage(), batcher.totals)
    }

    /// Queues a request. Returns `None` if the queue is full.
    pub fn submit(
        self: &Arc<Self>,
        (salt, prompt): (u64, &[u8]),
        output_tokens: u32,
        stalls_after: Option<u32>,
        is_prefilled: bool,
    ) -> Option<BatchEntry> {
        let (blocks, prompt_tokens) = (self.block_keys(salt, prompt), prompt.len().div_ceil(TOKEN_BYTES));
        let mut state = self.state.lock();
        if state.listeners.len() >= self.max_requests {
            return None;
        }
        let (id, (sender, progress)) = (state.next_id, watch::channel(BatchProgress::default()));
        state.next_id += 1;
        state.counts.requests += 1;
        state.listeners.insert(id, sender);
        state.batcher.submit(BatchRequest { id, blocks, prompt_tokens, output_tokens, is_prefilled, stalls_after });
        drop(state);
        self.start_stepping();
        Some(BatchEntry { rank: self.clone(), id, is_complete: false, progress })
    }

    fn block_keys(&self, salt: u64, text: &[u8]) -> Vec<u64> {
        block_keys(salt, text.chunks_exact(self.block_tokens * TOKEN_BYTES))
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
        let DriverState { batcher, listeners, .. } = &mut *self.state.lock();
        batcher.end_phase(phase, elapsed, |id, progress| {
            listeners.get(&id).map(|listener| listener.send(progress));
            if progress.is_done {
                listeners.remove(&id);
            }
        });
    }
}

impl BatchEntry {
    /// Records that the whole answer has been read, and caches it with its prompt for the conversation's next turn.
    pub fn complete(&mut self, salt: u64, text: &[u8]) {
        let (keys, mut state) = (self.rank.block_keys(salt, text), self.rank.state.lock());
        state.batcher.cache.touch(&keys);
        state.counts.completed += u64::from(!std::mem::replace(&mut self.is_complete, true));
    }
}

impl Drop for BatchEntry {
    fn drop(&mut self) {
        let mut state = self.rank.state.lock();
        state.counts.aborted += u64::from(!self.is_complete);
        if state.listeners.remove(&self.id).is_some() {
            state.batcher.abort(self.id);
            drop(state);
            self.rank.start_stepping();
        }
    }
}
