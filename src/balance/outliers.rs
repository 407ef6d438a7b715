//! Finds a backend that answers, but much more slowly than its peers.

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

    /// Whether it is `factor` times slower than the median of its `peers`. Each comes with its weight over this
    /// backend's, since one that was given a low weight is expected to be slow.
    pub fn is_outlier<'a>(&self, peers: &(impl Iterator<Item = (&'a Self, f64)> + Clone), factor: f64) -> bool {
        let is_slow = |kind: usize| {
            let Some(own) = self.levels[kind].get() else { return false };
            let (known, faster) = peers
                .clone()
                .filter_map(|(peer, weight)| Some(peer.levels[kind].get()? * weight.max(1.0)))
                .fold((0, 0), |(known, faster), level| (known + 1, faster + usize::from(own >= factor * level)));
            known >= 2 && 2 * faster > known
        };
        is_slow(0) || is_slow(1) || self.lost_races >= ENOUGH
    }
}

impl Level {
    fn get(self) -> Option<f64> {
        (self.samples >= ENOUGH).then(|| (self.logs / self.weight).exp())
    }
}
