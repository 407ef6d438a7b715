//! Prefill/decode disaggregation: whether to hand a prompt to a prefill engine, when its decoder could prefill it too.
//!
//! A prefill on a decoder stalls each request that is decoding there for as long as it takes. So a handoff may take
//! longer, by as much as it spares the others:
//!
//! ```text
//! local     = (tokens queued on the decoder + tokens that it lacks) ÷ prefill rate
//! remote    = (tokens queued on the best prefill engine + tokens that it lacks) ÷ prefill rate + OVERHEAD
//! allowance = tokens that the decoder lacks ÷ prefill rate × clamp(its other requests, 1, MAX_STALLED_REQUESTS)
//!
//! hand off if remote ≤ local + allowance, unless only local would meet `slo.ttft`
//! ```

use std::time::Duration;

use tokio::time::Instant;

use super::{Scheduler, grant::SlotGrant, request::PickRequest};
use crate::{
    call::timeline::{HandoffResult, Purpose},
    policy::MinTokens,
};

/// With `min_tokens: auto`. A shorter prefill stalls a batch for only about one step.
const AUTO_MIN_TOKENS: f64 = 512.0;
/// The assumed cost of the second request and of the transfer.
const OVERHEAD_SECONDS: f64 = 0.03;
/// Without a cap, a first token could be made to wait for as many prefills as the decoder has requests.
const MAX_STALLED_REQUESTS: f64 = 4.0;
/// The least allowance under a fixed `min_tokens`, so that only a real queue overrules the policy.
const FIXED_ALLOWANCE_SECONDS: f64 = 1.0;
/// A forecast may be wrong, so a request waits for a prefill engine up to this multiple of the time that it could spare.
const WAIT_FACTOR: f64 = 2.0;

impl<W> Scheduler<W> {
    /// Decides whether a request with a slot on a `decoder` should go to this pool of prefill engines first. If so, returns
    /// when it should stop waiting for one.
    pub fn weigh_handoff(
        &mut self,
        request: &PickRequest,
        decoder: &SlotGrant,
        min_tokens: MinTokens,
        now: Instant,
    ) -> Result<Instant, HandoffResult> {
        let (min_tokens, min_allowance) = match min_tokens {
            MinTokens::Auto => (AUTO_MIN_TOKENS, 0.0),
            MinTokens::Fixed(tokens) => (f64::from(tokens), FIXED_ALLOWANCE_SECONDS),
        };
        // The prefix index counts a prompt as cached once it has been sent, even if that attempt was refused.
        let was_refused =
            request.purpose == Purpose::Retry && request.tried.iter().any(|tried| tried.backend == decoder.backend.id);
        let lacking = if was_refused { request.prompt_tokens } else { decoder.prefill_tokens };
        if lacking < min_tokens {
            return Err(HandoffResult::Short);
        }
        let queued = self.queued() as f64 * self.backends.mean_prefill_tokens();
        let queued = queued / self.backends.usable(now).count().max(1) as f64;
        let Some(remote_tokens) = self.backends.least_prefill(request, now).map(|tokens| queued + tokens) else {
            self.record_unmet_demand(now);
            return Err(HandoffResult::Unavailable);
        };
        // The decoders prefill too seldom for their own rate to be known, and they run the same model.
        let rate = self.backends.prefill_rate.get();
        let (local, remote) = ((decoder.work_ahead.prefill + lacking) / rate, remote_tokens / rate + OVERHEAD_SECONDS);
        let stall = lacking / rate * decoder.work_ahead.requests.clamp(1.0, MAX_STALLED_REQUESTS);
        let to_target = self.ttft_target_for(request).map(|target| (request.started + target - now).as_secs_f64());
        let to_target = to_target.filter(|seconds| *seconds >= local).unwrap_or(f64::INFINITY);
        let affordable = (local + stall.max(min_allowance)).min(to_target);
        if remote > affordable {
            if self.backends.in_flight() > 0 {
                self.record_unmet_demand(now);
            }
            return Err(HandoffResult::Slower);
        }
        let wait = Duration::try_from_secs_f64(WAIT_FACTOR * affordable).unwrap_or(Duration::MAX);
        Ok(now + wait.min((request.deadline - now) / 2))
    }
}
