//! How many tokens an engine's KV memory holds, and how long it takes to fill.
//!
//! In an LRU cache, a prompt is still there if fewer tokens than the capacity have been used since: its *reuse distance*.
//! So the capacity can be inferred as the distance that best divides the hits from the misses. That also corrects a
//! reported figure, which is too large if others use the engine, and too small if it offloads to CPU memory.

use std::{collections::VecDeque, time::Duration};

const MAX_REUSE_SAMPLES: usize = 64;
/// A dividing line needs this many more hits than misses below it, and as many more misses than hits above it.
const MIN_EVIDENCE: i32 = 4;
/// The inferred capacity replaces the reported one only if they differ by more than this factor.
const REPORT_TOLERANCE: f64 = 1.5;
/// With misses and no hits, the capacity is taken to be this share of the nearest miss's distance.
const MISS_DISCOUNT: f64 = 0.75;
/// The inferred capacity is at least this many prompts, and this share of the reported one. Misses that are nearer than
/// that have another cause than eviction, such as several engines behind one address, and only raise the penalty.
const MIN_PROMPTS: f64 = 2.0;
const MIN_REPORTED_SHARE: f64 = 0.25;
/// Admission keeps the distances below the estimate, so one that is too low would never be corrected. It is raised by this
/// factor at each hit in its upper half, up to the reported capacity, until misses bring it down.
const PROBE_GROWTH: f64 = 1.005;
/// Admission is suppressed where it does not help, by a penalty score. Each miss within the capacity and each held turn adds
/// to the penalty, and each hit subtracts from it. So it grows while over a quarter of the expected hits miss, or two turns
/// are held for each that hits. It also decays with every turn, so that admission is tried again.
const PENALTY_PER_MISS: f64 = 3.0;
const PENALTY_PER_HELD_TURN: f64 = 0.5;
const PENALTY_PER_HIT: f64 = -1.0;
const PENALTY_DECAY: f64 = 0.02;
const MAX_PENALTY: f64 = 64.0;
const MAX_RATE_SAMPLES: usize = 32;

#[derive(Debug, Default)]
pub struct KvCapacity {
    reported: Option<f64>,
    inferred: Option<f64>,
    /// Reuse distances, and whether each was a hit. Newest first.
    reuses: VecDeque<(f64, bool)>,
    /// The most tokens that have been decoding at once, all of which must have fitted.
    peak_decoding: f64,
    penalty: f64,
    /// Set when `penalty` reaches its maximum, and cleared when it has halved.
    is_suppressed: bool,
    /// The rates of recent cache misses, in tokens a second. Newest first.
    prefill_rates: VecDeque<f64>,
    prefill_rate: Option<f64>,
}

impl KvCapacity {
    /// `None` if it is unknown, or if holding sessions has not brought hits.
    pub fn tokens(&self) -> Option<f64> {
        self.estimate().filter(|_| !self.is_suppressed)
    }

    fn estimate(&self) -> Option<f64> {
        match (self.reported, self.inferred) {
            (Some(reported), Some(inferred)) if reported.max(inferred) < REPORT_TOLERANCE * reported.min(inferred) => {
                Some(reported)
            }
            (reported, inferred) => inferred.or(reported),
        }
    }

    /// How long the engine would take to prefill its whole memory. `None` until a miss has been timed.
    pub fn fill_time(&self) -> Option<Duration> {
        self.prefill_time(self.tokens()?.max(self.reported.unwrap_or(0.0)))
    }

    pub fn prefill_time(&self, tokens: f64) -> Option<Duration> {
        // The bound keeps multiples of it from overflowing, whatever an engine reports.
        Some(Duration::try_from_secs_f64(tokens / self.prefill_rate?).ok()?.min(Duration::from_hours(24)))
    }

    pub fn is_reported(&self) -> bool {
        self.reported.is_some()
    }

    pub fn set_reported(&mut self, tokens: Option<f64>) {
        self.reported = tokens;
    }

    pub fn record_decoding(&mut self, tokens: f64) {
        self.peak_decoding = self.peak_decoding.max(tokens);
    }

    /// Records a cache miss. Most have also waited behind others, so the engine's own speed is that of the fastest tenth.
    pub fn record_prefill(&mut self, tokens: f64, elapsed: Duration) {
        self.prefill_rates.truncate(MAX_RATE_SAMPLES - 1);
        self.prefill_rates.push_front(tokens / elapsed.as_secs_f64());
        let mut rates = Vec::from(self.prefill_rates.clone());
        self.prefill_rate = Some(*rates.select_nth_unstable_by(self.prefill_rates.len() / 10, |a, b| b.total_cmp(a)).1);
    }

    /// Records whether a prompt of `size` tokens found its last turn cached, after `distance` tokens had been used since.
    pub fn record_reuse(&mut self, size: f64, distance: f64, is_hit: bool) {
        let is_within = self.estimate().is_some_and(|tokens| distance < tokens);
        let change = match (is_within, is_hit) {
            (true, true) => PENALTY_PER_HIT,
            (true, false) => PENALTY_PER_MISS,
            (false, _) => 0.0,
        };
        self.add_penalty(change);
        if is_hit && let Some(tokens) = self.inferred.as_mut().filter(|tokens| 2.0 * distance > **tokens) {
            *tokens = (*tokens * PROBE_GROWTH).min(self.reported.unwrap_or(f64::INFINITY).max(*tokens));
        }
        self.reuses.truncate(MAX_REUSE_SAMPLES - 1);
        self.reuses.push_front((distance, is_hit));
        let floor = (MIN_PROMPTS * size).max(self.peak_decoding).max(MIN_REPORTED_SHARE * self.reported.unwrap_or(0.0));
        self.inferred = self.infer().map(|tokens| tokens.max(floor)).or(self.inferred);
    }

    /// Records a turn that is being sent. It `is_assumed_hit` if it should hit, and the engine will not say whether it did.
    pub fn record_turn(&mut self, is_assumed_hit: bool) {
        self.add_penalty(if is_assumed_hit && !self.is_suppressed { PENALTY_PER_HIT } else { -PENALTY_DECAY });
    }

    pub fn record_held_turn(&mut self) {
        self.add_penalty(PENALTY_PER_HELD_TURN);
    }

    fn add_penalty(&mut self, change: f64) {
        self.penalty = (self.penalty + change).clamp(0.0, MAX_PENALTY);
        self.is_suppressed = self.penalty >= if self.is_suppressed { MAX_PENALTY / 2.0 } else { MAX_PENALTY };
    }

    /// `None` if the samples say nothing new.
    fn infer(&self) -> Option<f64> {
        let mut samples = Vec::from(self.reuses.clone());
        samples.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        // The line is best drawn where the hits below it most outnumber the misses.
        let (mut lead, mut best_lead, mut below) = (0, 0, 0);
        for (position, (_, is_hit)) in samples.iter().enumerate() {
            lead += if *is_hit { 1 } else { -1 };
            if lead > best_lead {
                (best_lead, below) = (lead, position + 1);
            }
        }
        if best_lead < MIN_EVIDENCE {
            // An engine that is thrashing has no hits to learn from, until admission has brought the distances down.
            let upper_bound = MISS_DISCOUNT * samples[below..].first().filter(|_| lead <= -2 * MIN_EVIDENCE)?.0;
            return Some(self.inferred.or(self.reported).map_or(upper_bound, |tokens| tokens.min(upper_bound)));
        }
        if best_lead - lead >= MIN_EVIDENCE {
            // Admission leaves a wide gap between the hits and the misses, so an estimate that lies in it stands.
            let (farthest_hit, nearest_miss) = (samples[below - 1].0, samples[below].0);
            return Some(self.inferred.or(self.reported).unwrap_or(farthest_hit).max(farthest_hit).min(nearest_miss));
        }
        // Without enough misses, the hits give only a lower bound. The farthest few may have been cached for another reason.
        let (distance, _) = samples[below - MIN_EVIDENCE.unsigned_abs() as usize];
        (distance > self.inferred.or(self.reported)?).then_some(distance)
    }
}
