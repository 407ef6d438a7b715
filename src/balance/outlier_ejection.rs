//! Outlier ejection by latency (`breaker.slow_factor`): opens the breaker of a backend that answers, but much more
//! slowly than its peers.
//!
//! Two latencies are compared: the time to first token (TTFT), relative to what the prompt should take, and the time per
//! output token (TPOT). A reply that is not streamed hides where its prefill ended, so its TPOT includes the prefill, and is
//! compared only among replies with about as many prompt tokens for each output token.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::backend_state::BackendState;
use crate::policy::BreakerConfig;

/// A latency is compared, as a backend's own or as a peer's, once it has this many samples.
const MIN_SAMPLES: u32 = 8;
/// A backend that loses to this many hedges in a row is an outlier, whatever its latencies.
const MAX_LOST_HEDGES: u32 = 8;
/// The weight that earlier samples keep at each new one.
const DECAY: f64 = 0.875;
/// Shorter times are rounded up to these, since differences among them do no harm.
const MIN_TTFT_SECONDS: f64 = 0.05;
const MIN_TPOT_SECONDS: f64 = 0.01;
/// Prefilling fewer tokens than this takes less time than decoding one.
const NEGLIGIBLE_PREFILL_TOKENS: u64 = 8;

/// Opens the breaker of the backend at `position` if it is an outlier, and at least half of the pool would stay usable.
pub fn eject_if_slow(backends: &mut [BackendState], position: usize, policy: BreakerConfig, now: Instant) {
    let (state, factor) = (&backends[position], f64::from(policy.slow_factor.0));
    let peers = backends.iter().filter(|peer| peer.is_usable(now) && peer.backend.id != state.backend.id);
    let peers = peers.map(|peer| (&peer.outlier, peer.weight / state.weight));
    if factor > 0.0
        && state.breaker.is_closed()
        && 2 * peers.clone().count() >= backends.iter().filter(|state| !state.is_leaving).count()
        && state.outlier.is_outlier(&peers, factor)
    {
        tracing::warn!(backend = state.backend.url, "circuit breaker opened, for a backend much slower than its peers");
        backends[position].breaker.open_for_slowness(policy, now);
        backends[position].outlier = OutlierDetector::default();
    }
}

/// One backend's recent latencies.
#[derive(Debug, Default)]
pub struct OutlierDetector {
    relative_ttft: GeometricMean,
    /// By the prefill that the time includes. Band 0 has next to none, and each further band twice as much as the last.
    tpot: BTreeMap<u32, GeometricMean>,
    /// The hedges that have beaten this backend since its last first token. A lost attempt is cancelled, so it leaves no
    /// latency to measure.
    pub lost_hedges: u32,
}

impl OutlierDetector {
    /// Records the TTFT of a request that had no prefill ahead of it.
    pub fn record_ttft(&mut self, seconds: f64, expected_seconds: f64) {
        self.relative_ttft.add(seconds.max(MIN_TTFT_SECONDS) / expected_seconds.max(MIN_TTFT_SECONDS));
    }

    /// Records that `output_tokens` took `seconds`, which include the prefill of `prefill_tokens`.
    pub fn record_tpot(&mut self, seconds: f64, output_tokens: u64, prefill_tokens: u64) {
        let ratio = prefill_tokens / output_tokens.max(1) / NEGLIGIBLE_PREFILL_TOKENS;
        let band = ratio.checked_ilog2().map_or(0, |doublings| doublings + 1);
        self.tpot.entry(band).or_default().add((seconds / output_tokens as f64).max(MIN_TPOT_SECONDS));
    }

    /// Whether either latency is `factor` times the median of at least two `peers`. Each peer comes with its weight
    /// divided by this backend's, since a backend that was given a low weight is expected to be slow.
    fn is_outlier<'a>(&self, peers: &(impl Iterator<Item = (&'a Self, f64)> + Clone), factor: f64) -> bool {
        let is_slow = |latency: &dyn Fn(&Self) -> Option<f64>| {
            let Some(own) = latency(self) else { return false };
            let (known, faster) = peers
                .clone()
                .filter_map(|(peer, weight)| Some(latency(peer)? * weight.max(1.0)))
                .fold((0, 0), |(known, faster), peer| (known + 1, faster + usize::from(own >= factor * peer)));
            known >= 2 && 2 * faster > known
        };
        is_slow(&|backend| backend.relative_ttft.get())
            || self.tpot.keys().any(|band| is_slow(&|backend| backend.tpot.get(band)?.get()))
            || self.lost_hedges >= MAX_LOST_HEDGES
    }
}

/// An exponentially weighted geometric mean, which a few long waits hardly move.
#[derive(Debug, Default)]
struct GeometricMean {
    samples: u32,
    weight: f64,
    log_sum: f64,
}

impl GeometricMean {
    fn add(&mut self, value: f64) {
        self.samples = self.samples.saturating_add(1);
        self.weight = self.weight * DECAY + 1.0;
        self.log_sum = self.log_sum * DECAY + value.ln();
    }

    fn get(&self) -> Option<f64> {
        (self.samples >= MIN_SAMPLES).then(|| (self.log_sum / self.weight).exp())
    }
}
