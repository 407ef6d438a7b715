//! An engine's throughput against the requests that it has in flight, from replies that are not streamed.
//!
//! Latency alone cannot tell a queue from a larger batch, since both slow each reply. Throughput can:
//! it rises with the batch, and is flat once requests only wait. The knee is placed as BBR places it, at
//! the throughput times the latency of a lighter load. If that is too few, the curve gains a point
//! there, and the knee moves up.

use std::collections::BTreeMap;

use crate::{call::tenant::SpentTokens, policy::units::round_to_u64};

/// Each band of the curve is this much wider than the last.
const BAND: f64 = 1.25;
/// Throughput within this share of another is no worse than it.
const NEAR: f64 = 0.85;
/// The curve is believed to be flat once it has this many replies from there.
const ENOUGH: f64 = 3.0;
/// A reply fades over about this many rounds of all that are in flight, and never to nothing.
const ROUNDS: f64 = 4.0;
const FAINTEST: f64 = 0.1;
/// Prefilling this many tokens takes about as long as decoding one.
const PREFILL_SPEEDUP: f64 = 100.0;
/// A reply this quick cannot have queued for long.
const QUICK_SECONDS: f64 = 0.02;

#[derive(Debug, Clone, Copy)]
pub enum Reading {
    Rising,
    /// More in flight than this gains nothing.
    FlatFrom(u32),
}

#[derive(Debug, Default)]
pub struct Curve {
    bands: BTreeMap<u64, Band>,
    /// Once replies have shown tokens, relayed ones, whose work is unknown, are left out.
    has_tokens: bool,
}

/// Sums over the replies, in which older ones count for less.
#[derive(Debug, Default, Clone, Copy)]
struct Band {
    replies: f64,
    levels: f64,
    work: f64,
    seconds: f64,
}

impl Band {
    fn plus(self, other: &Self, weight: f64) -> Self {
        Self {
            replies: self.replies + weight * other.replies,
            levels: self.levels + weight * other.levels,
            work: self.work + weight * other.work,
            seconds: self.seconds + weight * other.seconds,
        }
    }

    fn level(&self) -> f64 {
        self.levels / self.replies
    }

    /// Seconds for each unit of work.
    fn latency(&self) -> f64 {
        self.seconds / self.work
    }

    /// By Little's law.
    fn throughput(&self) -> f64 {
        self.level() / self.latency()
    }
}

impl Curve {
    /// `level` is how many were in flight once this request was sent.
    pub fn add(&mut self, level: u32, spent: SpentTokens, seconds: f64) -> Option<Reading> {
        if spent.total() == 0.0 && self.has_tokens {
            return None;
        }
        if spent.total() > 0.0 && !std::mem::replace(&mut self.has_tokens, true) {
            self.bands.clear();
        }
        if seconds < QUICK_SECONDS {
            return Some(Reading::Rising);
        }
        let (level, work) = (f64::from(level), 1.0 + spent.output + spent.input / PREFILL_SPEEDUP);
        for band in self.bands.values_mut().filter(|band| band.replies > FAINTEST) {
            *band = Band::default().plus(band, 1.0 - (ROUNDS * level.max(8.0)).recip());
        }
        let index = round_to_u64(level.log(BAND));
        let band = self.bands.entry(index).or_default();
        *band = band.plus(&Band { replies: 1.0, levels: level, work, seconds }, 1.0);
        let here = *band;

        // A mean, since the best of several noisy bands would be too good.
        let (sum, replies) = self.bands.range(index..).fold((0.0, 0.0), |(sum, replies), (_, band)| {
            (sum + band.throughput() * band.replies, replies + band.replies)
        });
        let throughput = sum / replies;
        let falls_short = self.bands.range(..=index).take_while(|(_, band)| band.throughput() < NEAR * throughput);
        let (_, lighter) = falls_short.last().or(self.bands.first_key_value())?;
        let knee = throughput * lighter.latency().min(here.latency());
        if level <= 1.1 * knee + 0.5 {
            return Some(Reading::Rising);
        }
        (replies >= ENOUGH).then(|| Reading::FlatFrom(count(knee)))
    }
}

fn count(requests: f64) -> u32 {
    u32::try_from(round_to_u64(requests)).unwrap_or(u32::MAX)
}
