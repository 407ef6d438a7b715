//! A backend set's part in a handoff: as the prefill engines, and as the decoders.

use tokio::time::Instant;

use super::BackendSet;
use crate::{
    balance::{
        circuit_breaker::BreakerVerdict, concurrency_limit::LimitSignal, grant::SlotGrant, outlier_ejection,
        poison_detector::RequestFingerprint, request::PickRequest,
    },
    call::backend::BackendId,
};

/// Whether a decoder got a prefill engine's KV cache. That is known only after the prefill leg has freed its slot.
#[derive(Debug, Clone, Copy)]
pub enum TransferOutcome {
    Succeeded(RequestFingerprint),
    Failed { decoder: BackendId, is_only_decoder: bool },
}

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
        (grant.is_handed_off, grant.was_next_to_prefill) = (true, false);
    }

    /// Accounts for a request that was handed off as if it had been sent here just now, with all of its prefill.
    pub fn cancel_handoff(&mut self, grant: &mut SlotGrant, is_stream: bool, now: Instant) {
        let rate = self.prefill_rate.get();
        let Some(rank) = self.rank_mut(grant) else { return };
        rank.limit.record_end(grant.sent_request, LimitSignal::Failed, now);
        grant.sent_request = rank.limit.record_send(is_stream, grant.prefill_tokens, now);
        rank.load.record_send(grant.sent_request.serial, grant.prefill_tokens, is_stream, rate, now);
        grant.is_handed_off = false;
    }

    /// Gives a prefill `engine`'s breaker its verdict, which its leg's own end left open.
    pub fn record_transfer(&mut self, engine: BackendId, outcome: TransferOutcome, now: Instant) {
        let (Some(position), policy) = (self.position(engine), self.policy.breaker) else { return };
        let state = &mut self.states[position];
        match outcome {
            TransferOutcome::Succeeded(request) => {
                state.breaker.attribution.record_success();
                state.breaker.record_late(BreakerVerdict::Success, policy, now);
                self.poison.record_success(request, now);
                outlier_ejection::eject_if_slow(&mut self.states, position, policy, now);
            }
            TransferOutcome::Failed { decoder, is_only_decoder } => {
                // While only one of several decoders fails to reach it, the fault may be that decoder's.
                if !is_only_decoder && state.last_failed_decoder.replace(decoder).is_none_or(|last| last == decoder) {
                    return;
                }
                state.counters.failures += 1;
                state.breaker.attribution.blame_backend();
                if state.breaker.record_late(BreakerVerdict::Failure, policy, now) {
                    tracing::warn!(
                        backend = state.backend.url,
                        "circuit breaker opened, for a prefill engine whose transfers fail"
                    );
                }
            }
        }
    }
}
