//! A slot that frees itself.

use std::sync::Arc;

use super::Pool;
use crate::balance::{LeaseOutcome, SlotGrant};

/// A slot on a backend, which is freed when this is dropped. Without [`release`](Self::release), the attempt counts as
/// abandoned: neither for nor against the backend.
pub struct Lease {
    pool: Arc<Pool>,
    pub grant: SlotGrant,
    outcome: LeaseOutcome,
}

impl Lease {
    pub(super) fn new(pool: Arc<Pool>, grant: SlotGrant) -> Self {
        Self { pool, grant, outcome: LeaseOutcome::ABANDONED }
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// Records that another engine is to prefill the request.
    pub fn record_handoff(&mut self) {
        self.pool.update(|scheduler, now, _| scheduler.backends.record_handoff(&mut self.grant, now));
    }

    /// Undoes [`record_handoff`](Self::record_handoff), if that was called: the backend is to prefill the request after all.
    pub fn cancel_handoff(&mut self, is_stream: bool) {
        if self.grant.is_handed_off {
            self.pool.update(|scheduler, now, _| scheduler.backends.cancel_handoff(&mut self.grant, is_stream, now));
        }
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

    /// Frees the slot, and tells the scheduler how the attempt ended.
    pub fn release(mut self, outcome: LeaseOutcome) {
        self.outcome = outcome;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.pool.update(|scheduler, now, _| scheduler.release(&self.grant, self.outcome, now)) {
            tracing::warn!(pool = &*self.pool.name, backend = self.grant.backend.url, "circuit breaker opened");
        }
    }
}
