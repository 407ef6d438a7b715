//! The strategies that pay no heed to the prompt.

use crate::balance::{
    routing::{Candidate, best},
    seat::Seat,
};

/// Equals take turns, so that a light load still reaches every backend.
pub fn least_loaded(states: &mut [Seat], candidates: &[Candidate]) -> Option<usize> {
    let (free, load) = (candidates.iter().filter(|it| it.has_room), |it: &Candidate| it.requests.floor() / it.weight);
    let least = free.clone().map(load).min_by(f64::total_cmp)?;
    take_turn(states, &free.filter(|candidate| load(candidate) <= least))
}

pub fn round_robin(states: &mut [Seat], candidates: &[Candidate]) -> Option<usize> {
    take_turn(states, &candidates.iter().filter(|candidate| candidate.has_room))
}

/// Smooth weighted round robin: each earns its weight, and the richest pays for the round.
fn take_turn<'a>(states: &mut [Seat], among: &(impl Iterator<Item = &'a Candidate> + Clone)) -> Option<usize> {
    let mut round = 0.0;
    for candidate in among.clone() {
        states[candidate.seat].credit += candidate.weight;
        round += candidate.weight;
    }
    let chosen = best(among.clone(), |candidate| states[candidate.seat].credit)?.seat;
    states[chosen].credit -= round;
    Some(chosen)
}
