//! `routing: round_robin`: smooth weighted round robin, as in nginx, over the backends that have room.

use super::{Candidate, Pick, Picker, RoutingReason, highest_scoring};
use crate::balance::{rank_state::RankState, request::PickRequest};

#[derive(Default)]
pub struct RoundRobin;

impl Picker for RoundRobin {
    fn pick(
        &mut self,
        request: &PickRequest,
        candidates: &[Candidate],
        ranks: &mut [RankState],
        _may_wait: bool,
    ) -> Option<Pick> {
        let position = next_in_rotation(&candidates.iter().filter(|candidate| candidate.has_room), ranks)?;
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
    ranks: &mut [RankState],
) -> Option<usize> {
    let mut total_weight = 0.0;
    for candidate in candidates.clone() {
        ranks[candidate.position].round_robin_credit += candidate.weight;
        total_weight += candidate.weight;
    }
    let chosen = highest_scoring(candidates.clone(), |candidate| ranks[candidate.position].round_robin_credit)?;
    ranks[chosen.position].round_robin_credit -= total_weight;
    Some(chosen.position)
}
