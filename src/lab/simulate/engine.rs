//! The simulated engine's model, moved from event to event: seats in order, one prefill at a time, and then
//! decoding side by side.

use std::collections::VecDeque;

use crate::{call::backend::EngineGauges, lab::engine::PrefixCache};

/// Requests are known by their rows.
pub struct EngineModel {
    pub cache: PrefixCache,
    seats: usize,
    /// Those that have not begun. The first has a seat if any is free.
    waiting: VecDeque<usize>,
    running: u32,
    is_prefilling: bool,
}

impl EngineModel {
    pub fn new(cache: PrefixCache, seats: u32) -> Self {
        Self { cache, seats: seats as usize, waiting: VecDeque::new(), running: 0, is_prefilling: false }
    }

    pub fn accept(&mut self, request: usize) {
        self.waiting.push_back(request);
    }

    /// The request whose prefill begins now.
    pub fn start_prefill(&mut self) -> Option<usize> {
        let request = self.waiting.pop_front_if(|_| !self.is_prefilling && (self.running as usize) < self.seats)?;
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
