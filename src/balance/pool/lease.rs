//! A slot that frees itself.

use std::sync::Arc;

use super::Pool;
use crate::balance::{BreakerVerdict, LeaseOutcome, SlotGrant};

/// A slot on a backend, which is freed when this is dropped. Without [`release`](Self::release), the attempt counts as
/// abandoned: neither for nor against the backend.
pub struct Lease {
    pool: Arc<Pool>,
    pub grant: SlotGrant,
    outcome: LeaseOutcome,
    is_slot_free: bool,
}

impl Lease {
    pub(super) fn new(pool: Arc<Pool>, grant: SlotGrant) -> Self {
        Self { pool, grant, outcome: LeaseOutcome::ABANDONED, is_slot_free: false }
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// Records that another engine is to prefill the request.
    pub fn record_handoff(&mut self) {
        self.pool.update(|scheduler, now, _| scheduler.backends.record_handoff(&mut self.grant, now));
    }

    /// Records that the engine has begun to answer, which closes its breaker if this attempt is the probe.
    pub fn record_response(&mut self) {
        if self.grant.permit.is_probe {
            let SlotGrant { backend, permit, .. } = &mut self.grant;
            self.pool.update(|scheduler, now, _| {
                scheduler.backends.state_mut(backend.id).map(|state| state.breaker.record_response(permit, now))
            });
            tracing::info!(pool = &*self.pool.name, backend = backend.url, "circuit breaker closed");
        }
    }

    /// A callback for a stream's first token.
    pub fn first_token_hook(&self) -> impl FnOnce() + use<> {
        let (pool, slot) = (self.pool.clone(), self.grant.slot());
        move || pool.update(|scheduler, now, _| scheduler.backends.record_first_token(slot, now))
    }

    /// Frees the slot of an attempt that has ended well so far, and leaves the breaker's verdict to [`release`](Self::release).
    /// A prefill engine has done its job only once a decoder has its KV cache.
    pub fn free_slot(&mut self, outcome: LeaseOutcome) {
        let outcome = LeaseOutcome { verdict: BreakerVerdict::Neutral, ..outcome };
        if !std::mem::replace(&mut self.is_slot_free, true) {
            self.pool.update(|scheduler, now, _| scheduler.release(&self.grant, outcome, now));
        }
    }

    /// Frees the slot, and tells the scheduler how the attempt ended.
    pub fn release(mut self, outcome: LeaseOutcome) {
        self.outcome = outcome;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let has_opened = self.pool.update(|scheduler, now, _| {
            if self.is_slot_free {
                scheduler.backends.judge(&self.grant, self.outcome, now)
            } else {
                scheduler.release(&self.grant, self.outcome, now)
            }
        });
        if has_opened {
            tracing::warn!(pool = &*self.pool.name, backend = self.grant.backend.url, "circuit breaker opened");
        }
    }
}
