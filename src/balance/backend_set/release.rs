//! Frees an attempt's slot, and feeds its outcome to the limit, the load estimate, the prefix index and the breaker.

use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::BackendSet;
use crate::{
    balance::{
        circuit_breaker::BreakerVerdict,
        concurrency_limit::LimitSignal,
        grant::{LeaseOutcome, SlotGrant},
        outlier_ejection,
        report::BackendHealth,
    },
    policy::units::round_to_u64,
    protocol::reply::Usage,
};

/// A shorter answer is no fair sample of the time per output token.
const MIN_TOKENS_FOR_TPOT: u64 = 8;
/// Nor is one that spent more than this share of its time behind other requests' prefills.
const MAX_STALLED_SHARE: f64 = 0.5;

impl BackendSet {
    /// Frees a grant's slot. Returns whether this was the failure that opened the backend's breaker.
    pub fn release(&mut self, grant: &SlotGrant, outcome: LeaseOutcome, now: Instant) -> bool {
        let Some(rank_position) = self.rank_position(grant.slot()) else { return false };
        let position = self.ranks[rank_position].backend_position;
        let outcome = if self.shows_stall(position, grant, outcome, now) {
            LeaseOutcome { verdict: BreakerVerdict::Failure, is_failure: true, ..outcome }
        } else {
            outcome
        };
        if outcome.is_unreachable {
            self.forget_caches(position);
        }
        let (state, rank) = (&mut self.states[position], &mut self.ranks[rank_position]);
        rank.limit.record_end(grant.sent_request, outcome.limit_signal, now);
        rank.load.record_end(grant.sent_request.serial, now);
        state.counters.failures += u64::from(outcome.is_failure);
        if outcome.is_failure || matches!(outcome.limit_signal, LimitSignal::Busy) {
            state.backend.activity.has_failed.store(true, Relaxed);
        }

        // It is down until a health check passes, so that other requests do not try it. A provider has no health
        // checks, and is left to its breaker.
        let is_down = outcome.is_down || outcome.is_unreachable && !self.policy.queue.cold_start_wait.0.is_zero();
        if is_down && state.is_up() && state.backend.provider.is_none() {
            state.health = BackendHealth::Down("it could not be reached".to_owned());
            state.backend.activity.check_now.notify_one();
        }
        if outcome.is_credential_refused || outcome.usage.is_some() {
            state.refuses_credential = outcome.is_credential_refused;
        }
        if outcome.usage.is_none() && outcome.first_token.is_none() {
            self.pickers.prefix_affinity.record_aborted(rank.index, grant.prediction);
        }
        let usage = outcome
            .usage
            .map(|usage| self.record_complete_reply(rank_position, grant, usage, outcome.first_token, now));
        self.record_turn_end(rank_position, grant, LeaseOutcome { usage, ..outcome }, now);
        let opened = self.update_breakers(position, grant, outcome, now);
        let rank = &self.ranks[rank_position];
        if rank.in_flight() == 0 && (rank.is_retired || self.states[position].is_leaving) {
            self.rebuild_ranks(now);
        }
        opened
    }

    /// Whether an attempt was abandoned on a backend that has been silent for too long.
    fn shows_stall(&mut self, position: usize, grant: &SlotGrant, outcome: LeaseOutcome, now: Instant) -> bool {
        let (stall, timeouts) = (&mut self.states[position].breaker.stall, self.policy.timeouts);
        let timeout = if grant.sent_request.is_stream { timeouts.first_token } else { timeouts.total };
        // Only the routes that are charged record progress. Any other, such as a WebSocket, may have been served well.
        matches!(outcome.limit_signal, LimitSignal::Interrupted)
            && grant.route.is_charged()
            && !grant.is_handed_off
            && stall.record_abandoned(grant.sent_at(), timeout.0, &grant.backend.activity, now)
    }

    /// Learns from the token counts and the timing of a complete reply. Returns them with any omitted zero filled in.
    fn record_complete_reply(
        &mut self,
        position: usize,
        grant: &SlotGrant,
        usage: Usage,
        first_token: Option<Instant>,
        now: Instant,
    ) -> Usage {
        let (rank, rate) = (&mut self.ranks[position], self.prefill_rate.get());
        let state = &mut self.states[rank.backend_position];
        let input = usage.input.unwrap_or(0);
        let affinity = &mut self.pickers.prefix_affinity;
        let cached = if grant.is_handed_off {
            affinity.record_completed(rank.index, grant.prediction);
            None
        } else {
            affinity.record_reply(rank.index, grant.prediction, grant.route, usage)
        };
        if let Some(cached) = cached {
            let predicted = round_to_u64(grant.prediction.share * input as f64);
            state.counters.cache_usage.add(input, predicted, cached);
            rank.cache_usage.add(input, predicted, cached);
        }

        let prefill_tokens = cached.map_or(if grant.is_handed_off { 0.0 } else { grant.prefill_tokens }, |cached| {
            (input as f64 - cached as f64).max(0.0)
        });
        let expected_ttft = prefill_tokens / rate;
        let ttft = first_token.map(|at| (at - grant.sent_at()).as_secs_f64());
        let decode_seconds = ((now - grant.sent_at()).as_secs_f64() - ttft.unwrap_or(expected_ttft)).max(0.0);
        rank.load.decode_seconds.add(decode_seconds, now);
        if let Some(ttft) = ttft.filter(|_| grant.was_next_to_prefill) {
            self.prefill_rate.add(prefill_tokens, ttft, now);
            // On a shared engine, the request may have waited behind other gateways' prefills.
            if !rank.load.is_shared(now) {
                state.outlier.record_ttft(ttft, expected_ttft);
            }
        }
        // Prefills stall the whole batch, so a reply that ran beside long ones shows the engine's load and not its speed.
        let was_stalled = rank.limit.prefill_since(grant.sent_request) / rate > MAX_STALLED_SHARE * decode_seconds;
        let includes_wait = (grant.holdable_prompt.is_some() || grant.is_handed_off) && first_token.is_none();
        if let Some(output) =
            usage.output.filter(|output| *output >= MIN_TOKENS_FOR_TPOT && !was_stalled && !includes_wait)
        {
            let seconds = (now - first_token.unwrap_or(grant.sent_at())).as_secs_f64();
            let unseen_prefill = if first_token.is_some() { 0 } else { round_to_u64(prefill_tokens) };
            state.outlier.record_tpot(seconds, output, unseen_prefill);
        }
        Usage { cached, ..usage }
    }

    /// Gives the verdict to the backend's breaker, unless the request itself is to blame, and ejects a backend that this
    /// attempt has shown to be slow. Returns whether the verdict opened the breaker.
    fn update_breakers(&mut self, position: usize, grant: &SlotGrant, outcome: LeaseOutcome, now: Instant) -> bool {
        let (policy, mut verdict) = (self.policy.breaker, outcome.verdict);
        if verdict == BreakerVerdict::Success {
            self.poison.record_success(grant.fingerprint, now);
            if let Some(loser) = grant.hedged_backend.and_then(|backend| self.position(backend)) {
                let state = &mut self.states[loser];
                state.outlier.lost_hedges += 1;
                // A probe that loses to a hedge has failed. Otherwise the backend would be probed for ever.
                if state.breaker.is_half_open(now) {
                    state.breaker.open_for_slowness(policy, now);
                }
                outlier_ejection::eject_if_slow(&mut self.states, loser, policy, now);
            }
            self.states[position].outlier.lost_hedges = 0;
            outlier_ejection::eject_if_slow(&mut self.states, position, policy, now);
        } else if outcome.is_failure
            && !outcome.is_unreachable
            && self.poison.record_failure(grant.fingerprint, grant.backend.id, policy, now)
        {
            verdict = BreakerVerdict::Neutral;
        }
        let breaker = &mut self.states[position].breaker;
        match verdict {
            BreakerVerdict::Success => breaker.attribution.record_success(),
            BreakerVerdict::Neutral => {}
            BreakerVerdict::Failure if outcome.is_unreachable => breaker.attribution.blame_backend(),
            BreakerVerdict::Failure => breaker.attribution.record_failure(grant.fingerprint, now),
        }
        breaker.record(grant.permit, verdict, policy, now)
    }
}
