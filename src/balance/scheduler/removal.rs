//! Removes waiters that will not be served: those that have expired, and those beyond the queue's bounds.

use tokio::time::Instant;

use super::{QueueTicket, QueuedRequest, Scheduler};
use crate::balance::{
    fair_queue::QueueBound,
    grant::Decision,
    refusal::{Refusal, WaitLimit},
};

impl<W> Scheduler<W> {
    pub(super) fn expire(&mut self, now: Instant, decided: &mut Vec<(W, Decision)>) {
        let expiries = self.waiters().map(|(ticket, waiter)| (ticket, self.expiry(waiter, now)));
        for (ticket, (_, limit)) in expiries.filter(|(_, (at, _))| *at <= now).collect::<Vec<_>>() {
            self.refuse(ticket, Refusal::TimedOut(limit), now, decided);
        }
    }

    /// Sheds waiters until the queue is back within its bounds, which `newcomer` may have exceeded.
    pub(super) fn shed(&mut self, newcomer: QueueTicket, now: Instant, decided: &mut Vec<(W, Decision)>) {
        let bounds = self.backends.policy.queue;
        let max_requests = bounds.max_requests.0 as usize;
        loop {
            let is_too_long = self.waiter_count() > max_requests;
            if !is_too_long && self.waiter_bytes() <= bounds.max_bytes.0 {
                return;
            }
            let bound =
                if is_too_long { QueueBound::Requests(max_requests) } else { QueueBound::Bytes(bounds.max_bytes.0) };
            let is_mostly_held =
                if is_too_long { self.held.len() > self.queued() } else { self.held.bytes() > self.queue.bytes() };
            let victim = if is_mostly_held {
                self.held_shed_victim(now)
            } else {
                self.queue.shed_victim(bound).map(QueueTicket::First)
            };
            let victim = victim.unwrap_or(newcomer);
            self.refuse(victim, Refusal::QueueFull, now, decided);
            // If a reload has lowered the bounds, refuse newcomers, but do not shed all who were admitted before.
            if victim == newcomer || is_too_long && self.waiter_bytes() <= bounds.max_bytes.0 {
                return;
            }
        }
    }

    pub(super) fn refuse(
        &mut self,
        ticket: QueueTicket,
        refusal: Refusal,
        now: Instant,
        decided: &mut Vec<(W, Decision)>,
    ) {
        let refusal = match (ticket, refusal) {
            (QueueTicket::Held(_), Refusal::QueueFull) => Refusal::Held(None),
            (QueueTicket::Held(_), Refusal::TimedOut(limit)) if limit != WaitLimit::ColdStart => {
                Refusal::Held(Some(limit))
            }
            _ => refusal,
        };
        if let Some(waiter) = self.remove(ticket, true, now) {
            self.refused.add(1.0, now);
            decided.push((waiter.notifier, Err(refusal)));
        }
    }

    pub(super) fn remove(&mut self, ticket: QueueTicket, is_refused: bool, now: Instant) -> Option<QueuedRequest<W>> {
        match ticket {
            QueueTicket::Retry(serial) => self.retries.remove(&serial),
            QueueTicket::First(key) => self.queue.remove(key),
            QueueTicket::BatchLine(key) => {
                self.batch_lines.remove(key);
                None
            }
            QueueTicket::Held(serial) => {
                self.keep_place(serial, is_refused, now);
                self.held.remove(serial)
            }
        }
    }
}
