//! What the fleet learns from how an attempt ended.

use tokio::time::Instant;

use super::BackendSet;
use crate::{
    balance::{
        BackendHealth,
        breaker::BreakerVerdict,
        grant::{Grant, LeaseOutcome},
        outliers::{Sample, Slowness},
    },
    policy::units::round_to_u64,
    protocol::reply::Usage,
};

/// A shorter answer says little of the time for each token.
const FEW_TOKENS: u64 = 8;

impl BackendSet {
    /// Returns whether this was the failure that opened the backend's breaker.
    pub fn release(&mut self, grant: &Grant, ending: LeaseOutcome, now: Instant) -> bool {
        let Some(index) = self.states.iter().position(|seat| seat.backend.id == grant.backend.id) else { return false };
        let seat = &mut self.states[index];
        seat.limit.land(grant.sent_request, ending.landing, now);
        seat.burden.land(grant.sent_request.serial, now);
        seat.tally.failures += u64::from(ending.is_failure);
        if ending.is_gone {
            self.affinity.forget(seat.slot);
            // Until its next check, so that requests are held and do not use up their attempts on it.
            if !self.policy.queue.cold_start_wait.0.is_zero() {
                seat.health = BackendHealth::Down("it could not be reached".to_owned());
            }
        }
        match ending.usage {
            Some(usage) => self.measure(index, grant, usage, ending.first_token, now),
            None if ending.first_token.is_none() => self.affinity.doubt(seat.slot, grant.prediction),
            None => {}
        }
        let opened = self.judge(index, grant, ending, now);
        if self.states[index].is_leaving {
            self.states.retain(|seat| !seat.is_leaving || seat.in_flight() > 0);
        }
        opened
    }

    /// Takes in the counts and the times of a complete reply.
    fn measure(&mut self, index: usize, grant: &Grant, usage: Usage, first_token: Option<Instant>, now: Instant) {
        let (seat, rate) = (&mut self.states[index], self.prefill_rate.get());
        let (input, cached) =
            (usage.input.unwrap_or(0) as f64, self.affinity.check(seat.slot, grant.prediction, grant.route, usage));
        seat.tally.prompted = seat.tally.prompted.saturating_add(cached.and(usage.input).unwrap_or(0));
        let predicted = cached.map_or(0, |_| round_to_u64(grant.prediction.share * input));
        seat.tally.predicted = seat.tally.predicted.saturating_add(predicted);
        seat.tally.delivered = seat.tally.delivered.saturating_add(cached.unwrap_or(0));

        let work = cached.map_or(grant.work, |cached| (input - cached as f64).max(0.0));
        let prefill = first_token.map(|at| (at - grant.sent_request.sent).as_secs_f64());
        let decoding = ((now - grant.sent_request.sent).as_secs_f64() - prefill.unwrap_or(work / rate)).max(0.0);
        seat.burden.decoding.add(decoding, now);
        if let Some(seconds) = prefill.filter(|_| grant.was_alone) {
            self.prefill_rate.add(work, seconds, now);
            // On a shared engine it may have waited for others.
            if !seat.burden.is_shared(now) {
                seat.slowness.add(Sample::FirstToken(seconds, work / rate));
            }
        }
        if let Some(output) = usage.output.filter(|output| *output >= FEW_TOKENS) {
            seat.slowness.add(Sample::Token(decoding / output as f64));
        }
    }

    fn judge(&mut self, index: usize, grant: &Grant, ending: LeaseOutcome, now: Instant) -> bool {
        let (policy, mut verdict) = (self.policy.breaker, ending.verdict);
        if verdict == BreakerVerdict::Success {
            self.suspects.succeeded(grant.fingerprint, now);
        } else if ending.is_failure
            && !ending.is_gone
            && self.suspects.failed(grant.fingerprint, grant.backend.id, policy, now)
        {
            verdict = BreakerVerdict::Neutral;
        }
        let rival = grant.rival.and_then(|rival| self.states.iter().position(|seat| seat.backend.id == rival));
        if let Some(rival) = rival.filter(|_| verdict == BreakerVerdict::Success) {
            self.states[rival].slowness.lost_races += 1;
            // A probe that loses its race has failed, or it would be probed for ever.
            if self.states[rival].breaker.is_half_open(now) {
                self.states[rival].breaker.open_for_slowness(policy, now);
            }
            self.eject_if_slow(rival, now);
        }
        if verdict == BreakerVerdict::Success {
            self.states[index].slowness.lost_races = 0;
            self.eject_if_slow(index, now);
        }
        self.states[index].breaker.record(grant.permit, verdict, policy, now)
    }

    /// Only if half of the pool would be left.
    fn eject_if_slow(&mut self, index: usize, now: Instant) {
        let (seat, policy) = (&self.states[index], self.policy.breaker);
        let factor = f64::from(policy.slow_factor.0);
        let peers = self.states.iter().filter(|peer| peer.is_usable(now) && peer.slot != seat.slot);
        let peers = peers.map(|peer| (&peer.slowness, peer.weight / seat.weight));
        if factor > 0.0
            && seat.breaker.is_closed()
            && seat.slowness.is_outlier(&peers, factor)
            && 2 * peers.count() >= self.states.iter().filter(|seat| !seat.is_leaving).count()
        {
            tracing::warn!(
                backend = seat.backend.url,
                "circuit breaker opened, for a backend much slower than its peers"
            );
            self.states[index].breaker.open_for_slowness(policy, now);
            self.states[index].slowness = Slowness::default();
        }
    }
}
