//! Finds a backend that answers, but much more slowly than its peers.

use tokio::time::Instant;

use super::seat::Seat;

/// A backend is judged, and is a peer, once it has this many samples.
const ENOUGH: u32 = 8;
const KEPT: f64 = 0.875;
/// Times below these, to a first token and for each token, are too short to hold against anyone.
const TRIFLING: [f64; 2] = [0.05, 0.01];

/// Geometric means, which a few long waits do not move.
#[derive(Debug, Default)]
pub struct Slowness {
    levels: [Level; 2],
    /// The hedges that have beaten it since its last first token. They leave no time to measure.
    pub lost_races: u32,
}

#[derive(Debug, Default, Clone, Copy)]
struct Level {
    samples: u32,
    weight: f64,
    logs: f64,
}

#[derive(Debug, Clone, Copy)]
pub enum Sample {
    /// The seconds that a first token took with nothing ahead of it, and those that its prompt should take.
    FirstToken(f64, f64),
    /// The seconds for each token.
    Token(f64),
}

impl Slowness {
    pub fn add(&mut self, sample: Sample) {
        let (level, value) = match sample {
            Sample::FirstToken(took, expected) => {
                (&mut self.levels[0], took.max(TRIFLING[0]) / expected.max(TRIFLING[0]))
            }
            Sample::Token(took) => (&mut self.levels[1], took.max(TRIFLING[1])),
        };
        *level = Level {
            samples: level.samples.saturating_add(1),
            weight: level.weight * KEPT + 1.0,
            logs: level.logs * KEPT + value.ln(),
        };
    }
}

impl Level {
    fn get(self) -> Option<f64> {
        (self.samples >= ENOUGH).then(|| (self.logs / self.weight).exp())
    }
}

/// Whether a backend is `factor` times slower than its peers' median, and half of the pool would be left without it.
/// One that was given a low weight is expected to be slow.
pub fn is_outlier(seats: &[Seat], suspect: &Seat, factor: f64, now: Instant) -> bool {
    let peers = || seats.iter().filter(|seat| seat.is_usable(now) && seat.slot != suspect.slot);
    let is_slow = |kind: usize| {
        let Some(own) = suspect.slowness.levels[kind].get() else { return false };
        let (known, faster) = peers()
            .filter_map(|seat| Some(seat.slowness.levels[kind].get()? * (seat.weight / suspect.weight).max(1.0)))
            .fold((0, 0), |(known, faster), level| (known + 1, faster + usize::from(own >= factor * level)));
        known >= 2 && 2 * faster > known
    };
    (is_slow(0) || is_slow(1) || suspect.slowness.lost_races >= ENOUGH)
        && 2 * peers().count() >= seats.iter().filter(|seat| !seat.is_leaving).count()
}
