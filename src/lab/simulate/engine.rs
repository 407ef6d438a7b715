//! A discrete-event version of the simulated engine: FIFO admission to slots, one prefill at a time, and concurrent
//! decoding.

use std::collections::VecDeque;

use crate::{call::backend::EngineGauges, lab::engine::PrefixCache};

/// One engine's queue and cache. Requests are identified by their index in the workload.
pub struct EngineModel {
    pub cache: PrefixCache,
    slots: usize,
    /// Requests whose prefill has not started, in arrival order.
    waiting: VecDeque<usize>,
    running: u32,
    is_prefilling: bool,
}

impl EngineModel {
    pub fn new(cache: PrefixCache, slots: u32) -> Self {
        Self { cache, slots: slots as usize, waiting: VecDeque::new(), running: 0, is_prefilling: false }
    }

    pub fn accept(&mut self, request: usize) {
        self.waiting.push_back(request);
    }

    /// Starts the next request's prefill and returns that request, if a slot is free and no prefill is running.
    pub fn start_prefill(&mut self) -> Option<usize> {
        let request = self.waiting.pop_front_if(|_| !self.is_prefilling && (self.running as usize) < self.slots)?;
        (self.is_prefilling, self.running) = (true, self.running + 1);
        Some(request)
    }

    pub fn end_prefill(&mut self) {
        self.is_prefilling = false;
    }

    pub fn end_request(&mut self) {
        self.running -= 1;
    }

    pub fn gauges(&self) -> EngineGauges {
        EngineGauges {
            running: self.running,
            waiting: u32::try_from(self.waiting.len()).unwrap_or(u32::MAX),
            kv_use: 0.0,
        }
    }
}
