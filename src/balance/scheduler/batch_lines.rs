//! The lines of batches, which wait apart from the queue and are served only while nothing is in it.
//!
//! The queue's bounds and `max_wait` do not apply: each batch keeps only a few lines waiting. While the pool is down they
//! are refused, and wait in their batch instead, where they hold nothing of any budget. The refusals still count as demand.

use std::time::Duration;

use tokio::time::Instant;

use super::{Arrival, MIN_LOOKAHEAD, QueueTicket, Scheduler, TICK_INTERVAL};
use crate::balance::{
    backend_set::Placement, fair_queue::QueueKey, grant::Decision, refusal::Refusal, request::PickRequest,
};

/// A line is then sent through the stack again, so that it gets the current policy and a whole `timeouts.total`.
const MAX_WAIT: Duration = Duration::from_mins(1);

pub(super) struct WaitingLine<W> {
    request: PickRequest,
    expires: Instant,
    notifier: W,
}

impl<W> Scheduler<W> {
    pub fn waiting_batch_lines(&self) -> usize {
        self.batch_lines.len()
    }

    pub(super) fn queue_batch_line(
        &mut self,
        request: PickRequest,
        notifier: impl FnOnce() -> W,
        now: Instant,
    ) -> Arrival {
        if self.backends.usable(now).next().is_none() {
            self.refused.add(1.0, now);
            return Arrival::Decided(Err(Refusal::DownForBatches));
        }
        let (claim, waiter) = (
            request.claim,
            WaitingLine { expires: now + MAX_WAIT.min((request.deadline - now) / 4), request, notifier: notifier() },
        );
        self.is_next_tick_too_late |= self.next_tick.is_none_or(|planned| now + TICK_INTERVAL < planned);
        Arrival::Queued(QueueTicket::BatchLine(self.batch_lines.push(claim, now, waiter)))
    }

    pub(super) fn dispatch_batch_lines(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) {
        if self.batch_lines.len() == 0 || self.waiter_count() > 0 {
            return;
        }
        // Any line may take a backend that it prefers, before the first takes one that it does not.
        while self.backends.find_spare_room(now)
            && let Some((key, decision)) =
                self.place_batch_line(true, now).or_else(|| self.place_batch_line(false, now))
        {
            let waiter = if decision.is_ok() { self.batch_lines.serve(key) } else { self.batch_lines.remove(key) };
            decided.extend(waiter.map(|waiter| (waiter.notifier, decision)));
        }
        self.backends.clear_reservations();
        let due = self.next_batch_line_check(now);
        self.is_next_tick_too_late |= due.is_some_and(|due| self.next_tick.is_none_or(|planned| due < planned));
    }

    fn place_batch_line(&mut self, may_wait: bool, now: Instant) -> Option<(QueueKey, Decision)> {
        self.backends.clear_reservations();
        self.batch_lines.in_order().take(2 * MIN_LOOKAHEAD).find_map(|(key, waiter)| {
            match self.backends.place(&waiter.request, None, may_wait, now) {
                Placement::Decided(Ok(grant)) => Some((key, Ok(grant))),
                Placement::Decided(Err(refusal @ Refusal::PinnedBackendRemoved)) => Some((key, Err(refusal))),
                Placement::Decided(Err(_)) | Placement::Wait { .. } => None,
            }
        })
    }

    pub(super) fn expire_batch_lines(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) {
        let is_down = self.batch_lines.len() > 0 && self.backends.usable(now).next().is_none();
        let refusal = if is_down { Refusal::DownForBatches } else { Refusal::NoSpareCapacity };
        let expired = self.batch_lines.iter().filter(|(_, waiter)| is_down || waiter.expires <= now);
        for key in expired.map(|(key, _)| key).collect::<Vec<_>>() {
            decided.extend(self.batch_lines.remove(key).map(|waiter| (waiter.notifier, Err(refusal))));
            self.refused.add(f64::from(is_down), now);
        }
    }

    /// `None` if no line is waiting.
    pub(super) fn next_batch_line_check(&self, now: Instant) -> Option<Instant> {
        let periodic = now + TICK_INTERVAL;
        (self.batch_lines.len() > 0)
            .then(|| self.backends.next_spare_check(now).map_or(periodic, |due| due.min(periodic)))
    }
}
