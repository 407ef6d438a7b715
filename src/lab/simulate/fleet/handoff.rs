//! A request's way through the prefill engines of a split fleet.

use std::{sync::Arc, time::Duration};

use super::{FleetEvent, OpenRequest, SimulatedFleet};
use crate::{
    balance::{Decision, LeaseOutcome, PickRequest, SlotGrant},
    call::{RoutingHints, tenant::SpentTokens},
    lab::{
        engine::{BatchProgress, BatchRequest},
        simulate::pick_request,
    },
    protocol::reply::Usage,
};

/// What a second HTTP request costs, with the tokenizing that it repeats.
const LEG_OVERHEAD: Duration = Duration::from_millis(10);

pub(super) enum HandoffState {
    Undecided(Arc<RoutingHints>),
    /// It has a slot on a prefill engine.
    Prefilling(Box<SlotGrant>),
    Prefilled {
        cached_tokens: usize,
    },
}

impl HandoffState {
    /// What the prefill engine had cached. `None` unless one has prefilled the request.
    pub fn cached_tokens(&self) -> Option<usize> {
        if let Self::Prefilled { cached_tokens } = self { Some(*cached_tokens) } else { None }
    }
}

impl SimulatedFleet {
    /// Queues a request that has its decoder for a prefill engine, if that pays.
    pub(super) fn try_handoff(&mut self, id: usize) -> bool {
        let (Some(request), Some(prefill)) = (self.requests.get_mut(&id), &self.pool.prefill) else { return false };
        let OpenRequest {
            sidecar,
            arrived,
            prompt_tokens,
            grant: Some(grant),
            handoff: Some(HandoffState::Undecided(hints)),
            ..
        } = request
        else {
            return false;
        };
        let tokens = SpentTokens::uncached(*prompt_tokens as f64, 1.0);
        let (leg, pool) = (pick_request(hints.clone(), tokens, &self.pool, *arrived), self.sidecars + *sidecar);
        let Ok(deadline) = self.pools[pool].scheduler.weigh_handoff(&leg, grant, prefill.min_tokens, self.now) else {
            return false;
        };
        self.pools[*sidecar].scheduler.backends.record_handoff(grant, self.now);
        self.arrive(pool, id, PickRequest { deadline, ..leg });
        true
    }

    /// Acts on the prefill engines' decision. If they refuse the request, its decoder does it all.
    pub(super) fn start_prefill(&mut self, id: usize, decision: Decision) {
        let (Ok(grant), Some(OpenRequest { work: Some(work), handoff, .. })) = (decision, self.requests.get_mut(&id))
        else {
            return self.start_on_decoder(id);
        };
        let (backend, leg) =
            (grant.backend.id, BatchRequest { blocks: work.blocks.clone(), output_tokens: 1, ..*work });
        *handoff = Some(HandoffState::Prefilling(Box::new(grant)));
        self.submit(backend, leg);
    }

    pub(super) fn finish_prefill(&mut self, id: usize, BatchProgress { cached_tokens, .. }: BatchProgress) {
        let Some(OpenRequest { sidecar, prompt_tokens, work: Some(work), handoff, .. }) = self.requests.get_mut(&id)
        else {
            return;
        };
        let Some(HandoffState::Prefilling(mut grant)) = handoff.replace(HandoffState::Prefilled { cached_tokens })
        else {
            return;
        };
        work.is_prefilled = true;
        let (pool, tokens, now) = (self.sidecars + *sidecar, *prompt_tokens, self.now);
        let transfer = Duration::from_secs_f64(tokens as f64 / self.transfer_rate);
        self.schedule(now + LEG_OVERHEAD + transfer, FleetEvent::EndTransfer(id));
        let [input, output, cached] = [tokens, 1, cached_tokens].map(|count| Some(count as u64));
        let outcome =
            LeaseOutcome::complete(SpentTokens::uncached(tokens as f64, 1.0), Usage { input, output, cached });
        self.update(pool, |scheduler, _| {
            if let Some(state) = scheduler.backends.state_mut(grant.backend.id) {
                state.breaker.record_response(&mut grant.permit, now);
            }
            scheduler.backends.record_first_token(grant.slot(), now);
            scheduler.release(&grant, LeaseOutcome { first_token: Some(now), ..outcome }, now);
        });
    }
}
