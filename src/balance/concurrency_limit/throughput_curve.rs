//! Finds the knee in an engine's curve of throughput against concurrency, from replies that are not streamed.
//!
//! Latency alone cannot tell a queue from a larger batch, since both slow each reply. Throughput can: it rises with the
//! batch, and is flat once further requests only wait. As in BBR, `knee = plateau throughput × latency under a lighter
//! load`. If that is too low, the curve gains a point there, and the knee moves up.

use std::collections::BTreeMap;

use crate::{call::tenant::SpentTokens, policy::units::round_to_u64};

/// Replies are grouped into bands by concurrency, each this many times as wide as the one before.
const BAND_RATIO: f64 = 1.25;
/// A band with at least this share of the plateau's throughput is on the plateau.
const FLAT_THRESHOLD: f64 = 0.85;
/// The curve counts as flat from a band on once there are this many replies from that band and those above.
const MIN_FLAT_REPLIES: f64 = 3.0;
/// A reply's weight decays over about this many turnovers of the requests in flight, but a band's stays near the
/// minimum.
const DECAY_ROUNDS: f64 = 4.0;
const MIN_BAND_WEIGHT: f64 = 0.1;
/// Prefilling this many tokens takes about as long as decoding one.
const PREFILL_SPEEDUP: f64 = 100.0;
/// A faster reply cannot have queued for long.
const MIN_QUEUED_SECONDS: f64 = 0.02;

/// The curve's slope at a reply's concurrency.
#[derive(Debug, Clone, Copy)]
pub enum CurveShape {
    Rising,
    /// More requests in flight than this add no throughput.
    FlatFrom(u32),
}

#[derive(Debug, Default)]
pub struct ThroughputCurve {
    bands: BTreeMap<u64, ConcurrencyBand>,
    /// Whether any reply has had token counts. From then on, relayed replies are left out, since their work is unknown.
    has_tokens: bool,
}

/// Exponentially decaying sums over the replies in one range of concurrency.
#[derive(Debug, Default, Clone, Copy)]
struct ConcurrencyBand {
    replies: f64,
    concurrency_sum: f64,
    /// In output tokens, or their equivalent.
    work: f64,
    seconds: f64,
}

impl ConcurrencyBand {
    fn plus(self, other: &Self, weight: f64) -> Self {
        Self {
            replies: self.replies + weight * other.replies,
            concurrency_sum: self.concurrency_sum + weight * other.concurrency_sum,
            work: self.work + weight * other.work,
            seconds: self.seconds + weight * other.seconds,
        }
    }

    fn concurrency(&self) -> f64 {
        self.concurrency_sum / self.replies
    }

    /// Seconds per unit of work.
    fn latency(&self) -> f64 {
        self.seconds / self.work
    }

    /// By Little's law.
    fn throughput(&self) -> f64 {
        self.concurrency() / self.latency()
    }
}

impl ThroughputCurve {
    /// Adds a reply, and returns the curve's shape there if it is known. `concurrency` is how many requests were in
    /// flight when this one was sent, itself included.
    pub fn add(&mut self, concurrency: u32, spent: SpentTokens, seconds: f64) -> Option<CurveShape> {
        if spent.total() == 0.0 && self.has_tokens {
            return None;
        }
        if spent.total() > 0.0 && !std::mem::replace(&mut self.has_tokens, true) {
            self.bands.clear();
        }
        if seconds < MIN_QUEUED_SECONDS {
            return Some(CurveShape::Rising);
        }
        let (concurrency, work) = (f64::from(concurrency), 1.0 + spent.output + spent.input / PREFILL_SPEEDUP);
        for band in self.bands.values_mut().filter(|band| band.replies > MIN_BAND_WEIGHT) {
            *band = ConcurrencyBand::default().plus(band, 1.0 - (DECAY_ROUNDS * concurrency.max(8.0)).recip());
        }
        let index = round_to_u64(concurrency.log(BAND_RATIO));
        let band = self.bands.entry(index).or_default();
        *band = band.plus(&ConcurrencyBand { replies: 1.0, concurrency_sum: concurrency, work, seconds }, 1.0);
        let current = *band;

        // The plateau is a mean, since the maximum of several noisy bands would overestimate it.
        let (sum, replies) = self.bands.range(index..).fold((0.0, 0.0), |(sum, replies), (_, band)| {
            (sum + band.throughput() * band.replies, replies + band.replies)
        });
        let throughput = sum / replies;
        let below_plateau =
            self.bands.range(..=index).take_while(|(_, band)| band.throughput() < FLAT_THRESHOLD * throughput);
        let (_, lighter) = below_plateau.last().or(self.bands.first_key_value())?;
        let knee = throughput * lighter.latency().min(current.latency());
        if concurrency <= 1.1 * knee + 0.5 {
            return Some(CurveShape::Rising);
        }
        (replies >= MIN_FLAT_REPLIES).then(|| CurveShape::FlatFrom(round_to_u32(knee)))
    }
}

fn round_to_u32(requests: f64) -> u32 {
    u32::try_from(round_to_u64(requests)).unwrap_or(u32::MAX)
}
