//! A backend set's part in a handoff: as the prefill engines, and as the decoders.

use tokio::time::Instant;

use super::BackendSet;
use crate::balance::{grant::SlotGrant, request::PickRequest};

impl BackendSet {
    /// The fewest tokens that any usable rank would prefill before it had finished `request`, which is not placed.
    pub fn least_prefill(&mut self, request: &PickRequest, now: Instant) -> Option<f64> {
        let (rate, predicts_hits) = (self.prefill_rate.get(), self.picker().predicts_cache_hits());
        self.pickers.prefix_affinity.look_up(&request.hints.prefix);
        let totals = self.eligible(&request.hints, now).map(|(_, rank)| {
            let affinity = &self.pickers.prefix_affinity;
            let own =
                if predicts_hits { affinity.expected_prefill(request, rank, true) } else { request.prompt_tokens };
            rank.load.own_prefill(rate, now) + rank.load.others(rate, now).prefill + own
        });
        totals.reduce(f64::min)
    }

    /// Records that another engine is to prefill a request which has a slot here. It keeps the slot, but its prompt is no
    /// work for this backend, and the time to its first token says nothing about it.
    pub fn record_handoff(&mut self, grant: &mut SlotGrant, now: Instant) {
        if let Some(rank) = self.rank_mut(grant) {
            rank.load.record_end(grant.sent_request.serial, now);
            rank.limit.record_handoff(&mut grant.sent_request, grant.prefill_tokens);
        }
        (grant.is_handed_off, grant.was_next_to_prefill, grant.prefill_tokens) = (true, false, 0.0);
    }
}
