//! Continuous batching, as vLLM does it. It keeps no clock, so the HTTP engine and the simulator both run it.
//!
//! A step gives each decoding request one token, and prefills up to `--step-tokens` of the others, in order:
//!
//! ```text
//! step time = prefilled tokens ÷ prefill rate
//!           + (1 + (decoding - 1) ÷ half speed at) ÷ decode rate + their context ÷ context rate, if any are decoding
//! ```
//!
//! A step runs as two phases, prefill and then decode. A request that arrives during the second pauses it, and is
//! prefilled at once if the step has tokens left. So its first token does not depend on the decode rate.
//!
//! A request waits, in order, until it has a slot and its prompt fits in KV memory. When a decoding request needs a block
//! and none is free, the newest request is preempted: it goes back to the head of the queue, and is prefilled again.

use std::{collections::VecDeque, time::Duration};

use super::{config::EngineCapacity, kv_cache::KvCache};
use crate::call::backend::EngineGauges;

/// What the engine needs to know of a request.
pub struct BatchRequest {
    pub id: usize,
    /// The keys of the prompt's full blocks.
    pub blocks: Vec<u64>,
    pub prompt_tokens: usize,
    pub output_tokens: u32,
    /// Its prompt's KV cache has come from another engine, so it needs no prefill unless it is preempted.
    pub is_prefilled: bool,
    /// After this many tokens it makes no more, but keeps its slot until it is aborted.
    pub stalls_after: Option<u32>,
}

/// How far a request has got, once its prompt has been prefilled.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct BatchProgress {
    pub cached_tokens: usize,
    pub produced: u32,
    pub is_done: bool,
}

/// An engine's totals since it started.
#[derive(Debug, Clone, Copy, Default)]
pub struct BatchTotals {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    pub preemptions: u64,
}

struct Sequence {
    request: BatchRequest,
    /// `None` until it first runs. What it finds cached after a preemption is not reported.
    cached_tokens: Option<usize>,
    produced: u32,
    /// The tokens that are still to be prefilled.
    to_prefill: usize,
    is_decoding: bool,
    /// The blocks that it holds beyond `request.blocks`.
    anonymous_blocks: usize,
    /// The tokens that the current prefill phase computes for it. `None` if it is not in that phase.
    chunk: Option<usize>,
    /// Whether the current step gives it a token.
    is_in_step: bool,
}

pub struct Batcher {
    capacity: EngineCapacity,
    block_tokens: usize,
    pub cache: KvCache,
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Sequence>,
    /// The tokens that the current step has prefilled.
    step_prefill: usize,
    /// The share of the current step's decode phase that has passed.
    step_decoded: f64,
    pub totals: BatchTotals,
}

/// What the engine does next, and for how long.
#[derive(Debug, Clone, Copy)]
pub struct StepPhase {
    pub duration: Duration,
    /// A decode phase may be ended early, to let a request in or out. The rest of it follows later.
    pub is_decode: bool,
}

impl Batcher {
    pub fn new(capacity: EngineCapacity, block_tokens: u32) -> Self {
        Self {
            capacity,
            block_tokens: block_tokens as usize,
            cache: KvCache::new((capacity.cache_tokens.0 / block_tokens) as usize),
            waiting: VecDeque::new(),
            running: Vec::new(),
            step_prefill: 0,
            step_decoded: 0.0,
            totals: BatchTotals::default(),
        }
    }

    pub fn gauges(&self) -> EngineGauges {
        let [running, waiting] = [self.running.len(), self.waiting.len()].map(|n| u32::try_from(n).unwrap_or(u32::MAX));
        EngineGauges { running, waiting, kv_use: self.cache.usage() }
    }

    pub fn submit(&mut self, request: BatchRequest) {
        self.waiting.push_back(Sequence {
            request,
            cached_tokens: None,
            produced: 0,
            to_prefill: 0,
            is_decoding: false,
            anonymous_blocks: 0,
            chunk: None,
            is_in_step: false,
        });
    }

    /// Removes a request, if it has not finished.
    pub fn abort(&mut self, id: usize) {
        match self.running.iter().position(|sequence| sequence.request.id == id) {
            Some(position) => drop(self.stop(position)),
            None => self.waiting.retain(|sequence| sequence.request.id != id),
        }
    }

    /// Begins the next phase. `None` if there is nothing to do.
    pub fn begin_phase(&mut self) -> Option<StepPhase> {
        self.allocate_for_decoding();
        if !self.running.iter().any(|sequence| sequence.is_in_step) {
            self.begin_step();
        }
        if let Some(tokens) = self.schedule_prefill() {
            let duration = Duration::from_secs_f64(self.capacity.step_seconds(tokens, 0, 0));
            return Some(StepPhase { duration, is_decode: false });
        }
        let decoding = self.running.iter().filter(|sequence| sequence.is_in_step);
        let (count, context) = decoding.fold((0, 0), |(count, context), next| (count + 1, context + next.tokens()));
        let seconds = (1.0 - self.step_decoded) * self.capacity.step_seconds(0, count, context);
        (count > 0).then(|| StepPhase { duration: Duration::from_secs_f64(seconds), is_decode: true })
    }

    /// Ends a phase after `elapsed`, and reports each request that has a new token or has finished.
    pub fn end_phase(&mut self, phase: StepPhase, elapsed: Duration, mut report: impl FnMut(usize, BatchProgress)) {
        if phase.is_decode && elapsed < phase.duration {
            self.step_decoded += (1.0 - self.step_decoded) * elapsed.div_duration_f64(phase.duration);
            return;
        }
        let mut position = 0;
        while let Some(sequence) = self.running.get_mut(position) {
            position += 1;
            let has_token = if phase.is_decode { sequence.is_in_step } else { sequence.end_chunk() };
            if !has_token {
                continue;
            }
            let cached_tokens = sequence.cached_tokens.unwrap_or(0);
            if sequence.produced == 0 {
                self.totals.prompt_tokens += sequence.request.prompt_tokens;
                self.totals.cached_tokens += cached_tokens;
            }
            // An embedding has no output.
            let tokens = u32::from(sequence.request.output_tokens > 0);
            (sequence.is_decoding, sequence.produced) = (true, sequence.produced + tokens);
            self.totals.output_tokens += tokens as usize;
            // After its prefill, a request joins whichever decode phase begins nearest.
            sequence.is_in_step = !phase.is_decode && self.step_decoded < 0.5 && !sequence.is_stalled();
            let is_done = sequence.produced == sequence.request.output_tokens && !sequence.is_stalled();
            report(sequence.request.id, BatchProgress { cached_tokens, produced: sequence.produced, is_done });
            if is_done {
                position -= 1;
                self.stop(position);
            }
        }
    }

    fn begin_step(&mut self) {
        (self.step_prefill, self.step_decoded) = (0, 0.0);
        for sequence in &mut self.running {
            sequence.is_in_step = sequence.is_decoding && !sequence.is_stalled();
        }
    }

    /// Divides what is left of the step's prefill among the requests, and starts waiting ones while some is left.
    /// Returns the tokens to prefill, which are 0 for a prompt that is all cached, or `None` if no request needs any.
    fn schedule_prefill(&mut self) -> Option<usize> {
        let (step_tokens, mut total, mut position) = (self.capacity.step_tokens.0 as usize, None, 0);
        while self.step_prefill < step_tokens && (position < self.running.len() || self.start_next()) {
            let sequence = &mut self.running[position];
            position += 1;
            if !sequence.is_decoding && !sequence.is_stalled() {
                let chunk = *sequence.chunk.insert(sequence.to_prefill.min(step_tokens - self.step_prefill));
                self.step_prefill += chunk;
                *total.get_or_insert(0) += chunk;
            }
        }
        total
    }

    /// Gives a block to each decoding request that has filled its last, preempting the newest requests if need be.
    fn allocate_for_decoding(&mut self) {
        let mut position = 0;
        while let Some(sequence) = self.running.get(position) {
            if sequence.blocks_beyond_keys(self.block_tokens) <= sequence.anonymous_blocks {
                position += 1;
            } else if self.cache.fits(&[], 1) || self.running.len() == 1 {
                self.cache.pin(&[], 1);
                self.running[position].anonymous_blocks += 1;
            } else {
                let preempted = self.stop(self.running.len() - 1);
                self.waiting.push_front(preempted);
                self.totals.preemptions += 1;
            }
        }
    }

    /// Starts the request at the head of the queue, if it can run. One that is larger than the memory runs alone.
    fn start_next(&mut self) -> bool {
        let Some(mut sequence) = self.waiting.pop_front_if(|next| {
            self.running.is_empty()
                || self.running.len() < self.capacity.seats.0 as usize
                    && self.cache.fits(&next.request.blocks, next.blocks_beyond_keys(self.block_tokens))
        }) else {
            return false;
        };
        sequence.anonymous_blocks = sequence.blocks_beyond_keys(self.block_tokens);
        let cached = self.block_tokens * self.cache.pin(&sequence.request.blocks, sequence.anonymous_blocks);
        let computed =
            if sequence.request.is_prefilled && sequence.cached_tokens.is_none() { sequence.tokens() } else { cached };
        sequence.cached_tokens.get_or_insert(cached);
        (sequence.to_prefill, sequence.is_decoding, sequence.is_in_step) =
            (sequence.tokens().saturating_sub(computed), false, false);
        self.running.push(sequence);
        true
    }

    /// Takes a request out of the batch, and leaves what it has computed in the cache.
    fn stop(&mut self, position: usize) -> Sequence {
        let sequence = self.running.remove(position);
        let computed = (sequence.tokens() - sequence.to_prefill) / self.block_tokens;
        self.cache.unpin(&sequence.request.blocks, sequence.anonymous_blocks, computed);
        sequence
    }
}

impl Sequence {
    /// Ends its part of a prefill phase. Returns whether that finished its prompt.
    fn end_chunk(&mut self) -> bool {
        self.chunk.take().is_some_and(|chunk| {
            self.to_prefill -= chunk;
            self.to_prefill == 0
        })
    }

    fn tokens(&self) -> usize {
        self.request.prompt_tokens + self.produced as usize
    }

    fn blocks_beyond_keys(&self, block_tokens: usize) -> usize {
        self.tokens().div_ceil(block_tokens).saturating_sub(self.request.blocks.len())
    }

    fn is_stalled(&self) -> bool {
        self.request.stalls_after.is_some_and(|tokens| self.produced >= tokens)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::lab::engine::EngineConfig;

    /// Runs requests of `(prompt, output)` tokens, with blocks of ten. Returns the millisecond of each one's every token.
    fn token_times(flags: &str, requests: &[(usize, u32)]) -> (Vec<Vec<u128>>, BatchTotals) {
        let flags = format!("engine --prefill-rate 1000 --decode-rate 100 --step-tokens 100 {flags}");
        let mut batcher = Batcher::new(EngineConfig::parse_from(flags.split_whitespace()).capacity, 10);
        for (id, &(prompt_tokens, output_tokens)) in requests.iter().enumerate() {
            let blocks = (0..prompt_tokens / 10).map(|block| (1000 * id + block) as u64).collect();
            batcher.submit(BatchRequest {
                id,
                blocks,
                prompt_tokens,
                output_tokens,
                stalls_after: None,
                is_prefilled: false,
            });
        }
        let (mut now, mut times) = (Duration::from_micros(1), vec![Vec::new(); requests.len()]);
        while let Some(phase) = batcher.begin_phase() {
            now += phase.duration;
            batcher.end_phase(phase, phase.duration, |id, _| times[id].push(now.as_millis()));
        }
        assert_eq!(batcher.gauges(), EngineGauges::default());
        (times, batcher.totals)
    }

    #[test]
    fn a_prefill_is_chunked_and_slows_the_requests_that_decode() {
        assert_eq!(token_times("", &[(100, 5), (250, 1)]).0, [vec![100, 110, 220, 330, 390], vec![380]]);
    }

    #[test]
    fn long_contexts_slow_decoding() {
        assert_eq!(token_times("--context-rate 10000", &[(99, 2)]).0, [[99, 119]]);
    }

    #[test]
    fn a_request_waits_until_its_prompt_fits_and_one_too_large_runs_alone() {
        let (times, _) = token_times("--cache-tokens 150", &[(90, 2), (90, 1), (300, 1)]);
        assert_eq!(times, [vec![90, 100], vec![190], vec![490]]);
    }

    #[test]
    fn the_newest_request_is_preempted_when_memory_runs_out_and_still_finishes() {
        let (times, totals) = token_times("--cache-tokens 100", &[(30, 50), (30, 50)]);
        assert_eq!((times[0].len(), times[1].len(), totals.preemptions), (50, 50, 1));
        assert!(times[1][21] > times[0][49], "{times:?}");
    }
}
