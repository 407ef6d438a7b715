//! How much a prompt's home is worth.
//!
//! A lone gateway's index knows all, and its homes need only break ties. Among many, the home is where the
//! others have sent this conversation, and where they will look for it. The engines show which is the
//! case, by having more cached at a home than this gateway sent there.

/// How much of the past each reply keeps.
const KEPT: f64 = 0.99;
/// It begins as if this much of a reply had shown other gateways at work.
const PRIOR: f64 = 0.25;
/// A home's pull grows with the root of the share that is found there unforeseen. Even a little shows that
/// conversations move between gateways, and each that begins away from home hides some of that.
const FOR_SURPRISE: f64 = 2.0;
/// It also grows with the share that the index finds itself, for a gateway that may join or restart.
const FOR_REUSE: f64 = 0.125;
/// Engines match finer blocks than the index does, so a little is always unforeseen.
const ROUNDING: f64 = 0.03;
const STRONGEST: f64 = 0.8;

#[derive(Debug)]
pub struct Kinship {
    surprise: Ratio,
    reuse: Ratio,
    is_informed: bool,
}

/// The mean of some shares, in which larger prompts and later replies count for more.
#[derive(Debug)]
struct Ratio {
    part: f64,
    whole: f64,
}

impl Ratio {
    fn add(&mut self, part: f64, whole: f64) {
        if self.whole == 0.0 {
            (self.part, self.whole) = (PRIOR * whole / 2.0, PRIOR * whole);
        }
        (self.part, self.whole) = (self.part * KEPT + part.clamp(0.0, whole), self.whole * KEPT + whole);
    }

    fn get(&self) -> f64 {
        if self.whole > 0.0 { self.part / self.whole } else { 0.5 }
    }
}

impl Kinship {
    pub fn new() -> Self {
        let nothing = || Ratio { part: 0.0, whole: 0.0 };
        Self { surprise: nothing(), reuse: nothing(), is_informed: false }
    }

    /// The share of a miss's cost that is forgiven at home.
    pub fn pull(&self, is_shared: bool) -> f64 {
        let (surprise, reuse) = (self.surprise.get(), self.reuse.get());
        let evidence = match (self.is_informed, is_shared) {
            (true, true) => surprise.max(reuse),
            (true, false) => (surprise - ROUNDING).max(0.0),
            (false, _) => reuse,
        };
        (FOR_SURPRISE * evidence.sqrt()).max(FOR_REUSE * reuse).min(STRONGEST)
    }

    /// The share that a home is likely to hold of what the index thinks it lacks.
    pub fn surprise(&self) -> f64 {
        if self.is_informed { self.surprise.get() } else { 0.0 }
    }

    /// The index had seen `known` of a prompt's `private` tokens.
    pub fn saw(&mut self, known: f64, private: f64) {
        self.reuse.add(known, private);
    }

    /// A home had `found` of the `unknown` tokens that the index thought it lacked.
    pub fn heard(&mut self, found: f64, unknown: f64) {
        self.is_informed = true;
        self.surprise.add(found, unknown);
    }
}
