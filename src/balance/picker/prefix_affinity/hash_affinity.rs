//! Learns how strongly to prefer a conversation's home, the backend that it hashes to.
//!
//! A lone gateway's prefix index knows all that the engines were sent, so homes need only break ties. With many
//! gateways, the home is where the others have sent the conversation's earlier turns, and where they will send the next.
//! The engines show which case applies: with many gateways, a home has more cached than this gateway sent there.
//!
//! ```text
//! home discount = min(max(3 × √evidence, reuse rate ÷ 8), 0.8)
//! ```

/// The weight that earlier samples keep at each new one.
const DECAY: f64 = 0.99;
/// A rate starts at one half, with this share of the first sample's weight, so other gateways are assumed at first.
const PRIOR_WEIGHT: f64 = 0.25;
/// The discount grows with the square root of the evidence. Even a few unexpected hits show that conversations move
/// between gateways, and each conversation that begins away from its home hides some.
const EVIDENCE_GAIN: f64 = 3.0;
/// The discount also grows with the reuse that the index sees itself, since another gateway may join, or this restart.
const REUSE_GAIN: f64 = 0.125;
/// This rate of unexpected hits is ignored: engines match finer blocks than the index does, so there are always a few.
const UNEXPECTED_HIT_NOISE: f64 = 0.03;
const MAX_DISCOUNT: f64 = 0.8;

#[derive(Debug, Default)]
pub struct HashAffinityWeight {
    /// Of the tokens that the index thought a home lacked, the share that the home had cached.
    unexpected_hits: DecayingRate,
    /// Of prompts' tokens beyond their common prefix, the share that the index had seen before.
    reuse: DecayingRate,
    /// Whether any home has reported its cached tokens.
    has_replies: bool,
}

impl HashAffinityWeight {
    /// The share by which the cost of a cache miss is reduced on a conversation's home. `is_shared` says whether other
    /// gateways have been seen on the backends.
    pub fn home_discount(&self, is_shared: bool) -> f64 {
        let (unexpected_hits, reuse) = (self.unexpected_hits.get(), self.reuse.get());
        let evidence = match (self.has_replies, is_shared) {
            (true, true) => unexpected_hits.max(reuse),
            (true, false) => (unexpected_hits - UNEXPECTED_HIT_NOISE).max(0.0),
            (false, _) => reuse,
        };
        (EVIDENCE_GAIN * evidence.sqrt()).max(REUSE_GAIN * reuse).min(MAX_DISCOUNT)
    }

    /// Of the tokens that the index thinks a home lacks, the share that it is likely to have cached.
    pub fn unexpected_hit_rate(&self) -> f64 {
        if self.has_replies { self.unexpected_hits.get() } else { 0.0 }
    }

    /// Records that the index had seen `seen_tokens` of the `unique_tokens` that follow a prompt's common prefix.
    pub fn record_lookup(&mut self, seen_tokens: f64, unique_tokens: f64) {
        self.reuse.add(seen_tokens, unique_tokens);
    }

    /// Records that a home had cached `hit_tokens` of the `unexplained_tokens` that the index thought it lacked.
    pub fn record_home_reply(&mut self, hit_tokens: f64, unexplained_tokens: f64) {
        self.has_replies = true;
        self.unexpected_hits.add(hit_tokens, unexplained_tokens);
    }
}

/// A ratio of two exponentially decaying sums, so that larger prompts and later samples count for more.
#[derive(Debug, Default)]
struct DecayingRate {
    part: f64,
    total: f64,
}

impl DecayingRate {
    fn add(&mut self, part: f64, total: f64) {
        if self.total == 0.0 {
            (self.part, self.total) = (PRIOR_WEIGHT * total / 2.0, PRIOR_WEIGHT * total);
        }
        (self.part, self.total) = (self.part * DECAY + part.clamp(0.0, total), self.total * DECAY + total);
    }

    fn get(&self) -> f64 {
        if self.total > 0.0 { self.part / self.total } else { 0.5 }
    }
}
