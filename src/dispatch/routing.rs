//! Chooses among the backends that could take a request now.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::seat::Seat;
use crate::policy::Routing;

/// Affinity may load a backend to this multiple of its fair share, and one request more.
const LOAD_BOUND: f64 = 1.25;

/// A backend that may serve the request, now or once it has room.
#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    pub seat: usize,
    pub has_room: bool,
}

/// The seat, and the reason for it. `None` if no candidate has room.
pub fn choose(
    routing: Routing,
    root: Option<u64>,
    seats: &mut [Seat],
    candidates: &[Candidate],
) -> Option<(usize, &'static str)> {
    let free = || candidates.iter().filter(|candidate| candidate.has_room).map(|candidate| candidate.seat);
    match (routing, root) {
        (Routing::RoundRobin, _) => Some((take_turn(seats, free)?, "round_robin")),
        (Routing::PrefixAffinity, Some(root)) => {
            let all = || candidates.iter().map(|candidate| candidate.seat);
            let load: f64 = all().map(|seat| f64::from(seats[seat].in_flight())).sum();
            let weight: f64 = all().map(|seat| seats[seat].weight).sum();
            let within_bound = |seat: &usize| {
                let share = (load + 1.0) * seats[*seat].weight / weight;
                f64::from(seats[*seat].in_flight()) <= (LOAD_BOUND * share).ceil()
            };
            let home = best(all(), |seat| affinity(root, &seats[seat]))?;
            if free().filter(within_bound).any(|seat| seat == home) {
                return Some((home, "home"));
            }
            let next = best(free().filter(within_bound), |seat| affinity(root, &seats[seat]));
            Some((next.or_else(|| least_loaded(seats, free))?, "overflow"))
        }
        _ => Some((least_loaded(seats, free)?, "least_loaded")),
    }
}

/// Weighted rendezvous hashing: a backend's leaving or joining moves only the keys that are its own.
fn affinity(root: u64, seat: &Seat) -> f64 {
    let hash = xxh3_64_with_seed(&root.to_le_bytes(), seat.backend.id.0);
    let uniform = ((hash >> 11) as f64 + 0.5) / (1u64 << 53) as f64;
    -seat.weight / uniform.ln()
}

/// Equals take turns, so that a light load still reaches every backend.
fn least_loaded<I: Iterator<Item = usize>>(seats: &mut [Seat], free: impl Fn() -> I) -> Option<usize> {
    let load = |seat: usize| f64::from(seats[seat].in_flight()) / seats[seat].weight;
    let least = free().map(load).min_by(f64::total_cmp)?;
    let equals: Vec<usize> = free().filter(|seat| load(*seat) <= least).collect();
    take_turn(seats, || equals.iter().copied())
}

/// Smooth weighted round robin: each earns its weight, and the richest pays for the round.
fn take_turn<I: Iterator<Item = usize>>(seats: &mut [Seat], among: impl Fn() -> I) -> Option<usize> {
    let mut round = 0.0;
    for seat in among() {
        seats[seat].credit += seats[seat].weight;
        round += seats[seat].weight;
    }
    let chosen = best(among(), |seat| seats[seat].credit)?;
    seats[chosen].credit -= round;
    Some(chosen)
}

/// The first with the highest score.
fn best(seats: impl Iterator<Item = usize>, score: impl Fn(usize) -> f64) -> Option<usize> {
    seats.map(|seat| (seat, score(seat))).min_by(|a, b| b.1.total_cmp(&a.1)).map(|(seat, _)| seat)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;
    use tokio::time::Instant;

    use super::*;
    use crate::{backend::Backend, policy::Engine};

    fn seats(weights: &[f64]) -> Vec<Seat> {
        let backend = |index| Arc::new(Backend::new(format!("gpu-{index}:8000").parse().unwrap(), Engine::Auto));
        weights.iter().enumerate().map(|(index, weight)| Seat::new(backend(index), *weight, Instant::now())).collect()
    }

    fn pick(routing: Routing, root: u64, seats: &mut [Seat], without: Option<usize>) -> usize {
        let candidates =
            (0..seats.len()).filter(|seat| Some(*seat) != without).map(|seat| Candidate { seat, has_room: true });
        choose(routing, Some(root), seats, &candidates.collect::<Vec<_>>()).unwrap().0
    }

    #[test]
    fn shares_follow_weights() {
        for routing in [Routing::PrefixAffinity, Routing::LeastLoaded, Routing::RoundRobin] {
            let (mut seats, mut counts) = (seats(&[1.0, 2.0, 5.0]), [0i32; 3]);
            (0..8000).for_each(|root| counts[pick(routing, root, &mut seats, None)] += 1);
            for (count, expected) in counts.into_iter().zip([1000, 2000, 5000]) {
                assert!((count - expected).abs() < 120, "{routing:?}: {counts:?}");
            }
        }
    }

    #[test]
    fn one_popular_root_does_not_pin_a_backend() {
        let mut seats = seats(&[1.0; 4]);
        for _ in 0..100 {
            let seat = pick(Routing::PrefixAffinity, 7, &mut seats, None);
            seats[seat].limit.send(false, 0.0, Instant::now());
        }
        assert!(seats.iter().all(|seat| seat.in_flight() <= 33), "{seats:?}");
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn removing_a_backend_moves_only_its_keys(root: u64, gone in 0..6usize) {
            let mut seats = seats(&[1.0, 1.0, 2.0, 1.0, 3.0, 1.0]);
            let home = pick(Routing::PrefixAffinity, root, &mut seats, None);
            let after = pick(Routing::PrefixAffinity, root, &mut seats, Some(gone));
            prop_assert_eq!(home == after, home != gone);
        }
    }
}
