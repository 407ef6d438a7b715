//! `routing: round_robin`: smooth weighted round robin, as in nginx, over the backends that have room.

use super::{Candidate, Pick, Picker, RoutingReason, highest_scoring};
use crate::balance::{backend_state::BackendState, request::PickRequest};

#[derive(Default)]
pub struct RoundRobin;

impl Picker for RoundRobin {
    fn pick(
        &mut self,
        request: &PickRequest,
        candidates: &[Candidate],
        backends: &mut [BackendState],
        _may_wait: bool,
    ) -> Option<Pick> {
        let position = next_in_rotation(&candidates.iter().filter(|candidate| candidate.has_room), backends)?;
        Some(Pick::uncached(request, position, RoutingReason::RoundRobin))
    }

    fn uses_load(&self) -> bool {
        false
    }

    fn predicts_cache_hits(&self) -> bool {
        false
    }
}

/// Adds each candidate's weight to its credit, and chooses the one with the most, which then loses the sum of the
/// weights. Returns its position.
pub(super) fn next_in_rotation<'a>(
    candidates: &(impl Iterator<Item = &'a Candidate> + Clone),
    backends: &mut [BackendState],
) -> Option<usize> {
    let mut total_weight = 0.0;
    for candidate in candidates.clone() {
        backends[candidate.position].round_robin_credit += candidate.weight;
        total_weight += candidate.weight;
    }
    let chosen = highest_scoring(candidates.clone(), |candidate| backends[candidate.position].round_robin_credit)?;
    backends[chosen.position].round_robin_credit -= total_weight;
    Some(chosen.position)
}
