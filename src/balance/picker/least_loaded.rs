//! `routing: least_loaded`: weighted least requests, counting those of other gateways.

use super::{Candidate, Pick, Picker, RoutingReason, round_robin::next_in_rotation};
use crate::balance::{rank_state::RankState, request::PickRequest};

/// Chooses the lowest `requests ÷ weight`. Ties go by round robin, so that a light load still reaches every backend.
#[derive(Default)]
pub struct LeastLoaded;

impl Picker for LeastLoaded {
    fn pick(
        &mut self,
        request: &PickRequest,
        candidates: &[Candidate],
        ranks: &mut [RankState],
        _may_wait: bool,
    ) -> Option<Pick> {
        let with_room = candidates.iter().filter(|candidate| candidate.has_room);
        let load = |candidate: &Candidate| candidate.load.requests.floor() / candidate.weight;
        let min_load = with_room.clone().map(load).min_by(f64::total_cmp)?;
        let position = next_in_rotation(&with_room.filter(|candidate| load(candidate) <= min_load), ranks)?;
        Some(Pick::uncached(request, position, RoutingReason::LeastLoaded))
    }

    fn uses_load(&self) -> bool {
        true
    }

    fn predicts_cache_hits(&self) -> bool {
        false
    }
}
