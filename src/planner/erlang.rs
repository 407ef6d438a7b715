//! Queueing delay in an M/M/c queue (Erlang C), with the Allen-Cunneen correction for other service times.

use crate::stats::mean;

/// The distribution of the queueing delay: exponential for requests that wait, and zero for the rest.
#[derive(Debug, Clone, Copy)]
pub struct ErlangQueue {
    /// The probability that a request waits.
    pub probability: f64,
    /// The mean delay over all requests.
    pub mean_ms: f64,
}

impl ErlangQueue {
    /// `load` is the offered load in erlangs: the mean number of busy slots. Returns `None` if the queue is unstable.
    ///
    /// `mean_ms = erlang_c * service_ms / (slots - load) * (1 + squared_cv) / 2`
    pub fn of(slots: f64, load: f64, service_ms: f64, squared_cv: f64) -> Option<Self> {
        let probability = (load < slots).then(|| erlang_c(slots, load))?;
        Some(Self { probability, mean_ms: probability * service_ms / (slots - load) * f64::midpoint(1.0, squared_cv) })
    }

    /// The queue whose p95 delay is `p95_ms`. `modelled` is the model's own, whose probability is kept if it can be.
    pub fn with_p95(modelled: Option<Self>, p95_ms: f64) -> Self {
        let probability = if p95_ms > 0.0 { modelled.map_or(1.0, |it| it.probability).max(0.25) } else { 0.0 };
        Self { probability, mean_ms: (probability * p95_ms / (probability / 0.05).ln()).abs() }
    }

    /// A quantile of the total latency, found by bisection. The total is one of the equally likely `times`, plus the
    /// queueing delay, plus a cold start of `cold_ms` with probability `cold_probability`.
    pub fn percentile(self, times: &[f64], (cold_ms, cold_probability): (f64, f64), quantile: f64) -> f64 {
        let scale = if self.probability > 0.0 { self.mean_ms / self.probability } else { 0.0 };
        let wait_survival = |limit: f64| {
            if limit < 0.0 {
                1.0
            } else if scale > 0.0 {
                self.probability * (-limit / scale).exp()
            } else {
                0.0
            }
        };
        let total_survival = |limit: f64| {
            let each = |time: &f64| {
                (1.0 - cold_probability) * wait_survival(limit - time)
                    + cold_probability * wait_survival(limit - time - cold_ms)
            };
            mean(times.iter().map(each)).unwrap_or(0.0)
        };
        let (mut low, mut high) = (0.0, times.iter().copied().fold(0.0, f64::max) + cold_ms + 10.0 * scale);
        for _ in 0..60 {
            let middle = f64::midpoint(low, high);
            *(if total_survival(middle) > 1.0 - quantile + 1e-12 { &mut low } else { &mut high }) = middle;
        }
        high
    }
}

/// The Erlang C formula: the probability that a request waits.
///
/// Sums the reciprocal of Erlang B term by term, with no factorials to overflow, and stops early, in O(√load) steps.
fn erlang_c(slots: f64, load: f64) -> f64 {
    let (mut inverse, mut term, mut left) = (1.0, 1.0, slots);
    while left >= 1.0 && term > inverse * 1e-17 {
        term *= left / load;
        inverse += term;
        left -= 1.0;
        if inverse > 1e30 {
            return 0.0;
        }
    }
    slots / (inverse * (slots - load) + load)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::Percentiles;

    #[test]
    fn erlang_c_matches_published_tables() {
        let table = [
            (1.0, 0.5, 0.5),
            (2.0, 1.0, 0.3333),
            (3.0, 2.0, 0.4444),
            (5.0, 4.0, 0.5541),
            (10.0, 8.0, 0.4092),
            (11.0, 10.0, 0.6821),
            (14.0, 10.0, 0.1741),
            (100.0, 90.0, 0.2169),
        ];
        for (slots, load, waiting) in table {
            assert!((erlang_c(slots, load) - waiting).abs() < 6e-5, "{slots} {load}: {}", erlang_c(slots, load));
        }
    }

    #[test]
    fn many_slots_approach_the_limit_of_halfin_and_whitt() {
        // With √load spare slots, the limit is 1 / (1 + Φ(1) / φ(1)).
        assert!((erlang_c(100_000.0, 100_000.0 - 315.7) - 0.2234).abs() < 1e-3);
        assert!(
            erlang_c(100_000.0, 99_999.999) > 0.999 && erlang_c(100_000.0, 10.0) < 1e-30 && erlang_c(1.0, 0.0) < 1e-30
        );
    }

    #[test]
    fn it_agrees_with_a_simulated_queue() {
        for (slots, load, is_exponential) in [(1u8, 0.7, true), (8, 6.4, true), (32, 29.0, true), (4, 3.4, false)] {
            let mut random = fastrand::Rng::with_seed(1);
            let mut exponential = |mean: f64| -mean * (1.0 - random.f64()).ln();
            let (mut free_at, mut now) = (vec![0.0f64; slots.into()], 0.0);
            let serve = |_| {
                now += exponential(100.0 / load);
                let slot = free_at.iter_mut().min_by(|a, b| a.total_cmp(b)).unwrap();
                let began = slot.max(now);
                *slot = began + if is_exponential { exponential(100.0) } else { 100.0 };
                began - now
            };
            let waits: Vec<f64> = (0..40_000 * (10 + usize::from(slots))).map(serve).collect();
            let queue = ErlangQueue::of(slots.into(), load, 100.0, is_exponential.into()).unwrap();
            let p95 = Percentiles::of(waits.iter().copied()).unwrap().p95;
            let ratios =
                [queue.mean_ms / mean(waits.into_iter()).unwrap(), queue.percentile(&[0.0], (0.0, 0.0), 0.95) / p95];
            assert!(ratios.iter().all(|ratio| (ratio - 1.0).abs() < 0.1), "{slots}: {ratios:?}");
        }
    }
}
