//! How long a request may wait: whether it is let into the queue at all, and when it expires there.

use std::time::Duration;

use tokio::time::Instant;

use super::{QueuedRequest, Scheduler};
use crate::{
    balance::{
        load_shedding::{TtftDeadline, WaitForecast},
        refusal::{Refusal, WaitLimit},
        request::PickRequest,
    },
    policy::Priority,
};

impl<W> Scheduler<W> {
    pub(in crate::balance) fn ttft_target_for(&self, request: &PickRequest) -> Option<Duration> {
        request.ttft_target.or(self.ttft_target).filter(|_| request.claim.class != Priority::Batch)
    }

    /// Load shedding: refuses a request that found no room if its predicted wait is too long. Otherwise returns its
    /// deadline for `slo.ttft`, if it has one.
    pub(super) fn admit_to_queue(
        &mut self,
        request: &PickRequest,
        prefill_tokens: f64,
        now: Instant,
    ) -> Result<Option<TtftDeadline>, Refusal> {
        let queue = self.backends.policy.queue;
        let (max_wait, max_bytes) = (queue.max_wait.of(request.claim.class), queue.max_bytes.0);
        if max_wait.is_zero() && !self.backends.is_cold() || request.claim.bytes > max_bytes {
            return Err(Refusal::QueueFull);
        }
        let is_sheddable = request.claim.class != Priority::Batch && request.tried.is_empty();
        if !is_sheddable {
            return Ok(None);
        }
        let ttft_target = self.ttft_target_for(request);
        if let Some(target) = ttft_target.filter(|_| self.backends.has_standing_queues(now)) {
            return Ok(Some(self.shedder.behind_standing_queue(request.claim.tenant, target, request.started)));
        }
        let ttft = self.backends.mean(now, |rank| Some(rank.limit.expected_ttft_seconds(prefill_tokens)));
        let Some(admission_rate) = self.backends.admission_rate(now) else {
            return Ok(ttft_target.map(|target| TtftDeadline::without_forecast(request.started, target, ttft)));
        };
        let relative_size = (request.claim.tokens / self.claimed_tokens.get().unwrap_or(1.0)).min(1.0);
        let forecast = WaitForecast {
            turns_ahead: self.retries.len() as f64 + self.queue.turns_ahead(request.claim),
            admission_rate,
            ttft,
            service_time: relative_size * self.backends.mean(now, |rank| rank.limit.mean_slot_seconds()),
        };
        let predicted_wait = Duration::try_from_secs_f64(forecast.wait()).unwrap_or(Duration::MAX);
        let ttft_deadline =
            ttft_target.map(|target| self.shedder.admit(request.claim.tenant, &forecast, target, request.started, now));
        let limit = match ttft_deadline {
            Some(None) => WaitLimit::Ttft,
            _ if predicted_wait > max_wait => WaitLimit::MaxWait,
            _ if forecast.wait() + forecast.service_time > (request.deadline - now).as_secs_f64() => {
                WaitLimit::Deadline
            }
            _ => return Ok(ttft_deadline.flatten()),
        };
        Err(Refusal::WaitTooLong(limit, predicted_wait))
    }

    /// When a waiter expires as things stand, and by which limit. Time spent in a cold start does not count against
    /// `max_wait` or `slo.ttft`.
    pub(super) fn expiry(&self, waiter: &QueuedRequest<W>, now: Instant) -> (Instant, WaitLimit) {
        let queue = self.backends.policy.queue;
        let wait = match self.warm_since {
            None => (waiter.arrived + queue.cold_start_wait.0, WaitLimit::ColdStart),
            // The nanosecond lets requests held in a cold start take the new slots, even if `max_wait` is zero.
            Some(since) => (
                waiter.arrived.max(since) + queue.max_wait.of(waiter.request.claim.class).max(Duration::from_nanos(1)),
                WaitLimit::MaxWait,
            ),
        };
        let ttft_deadline =
            waiter.ttft_deadline.filter(|_| self.warm_since.is_some_and(|since| since <= waiter.arrived));
        let is_overloaded =
            || self.ttft_target_for(&waiter.request).is_some_and(|target| self.shedder.is_overloaded(target, now));
        let ttft = ttft_deadline.map(|deadline| match is_overloaded() {
            true if deadline.is_marginal => (now, WaitLimit::Ttft),
            true => (deadline.strict, WaitLimit::Ttft),
            false => (deadline.lenient, WaitLimit::Ttft),
        });
        [(waiter.request.deadline, WaitLimit::Deadline), wait]
            .into_iter()
            .chain(ttft)
            .min_by_key(|(at, _)| *at)
            .unwrap_or(wait)
    }
}
