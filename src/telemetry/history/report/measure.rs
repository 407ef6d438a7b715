//! Derives the planner's inputs from a pool's traffic.

use std::{collections::BTreeMap, sync::Arc};

use super::traffic::{Traffic, weighted_sum};
use crate::{
    planner::{bottleneck::LatencyCause, measurements::Measurements},
    policy::{Settings, Slo},
    stats::round_significant,
    telemetry::history::{HistorySeries, sample::RequestSample},
};

/// If more than this fraction of requests is refused, the wait of the others says nothing about the load.
const MAX_REFUSED_FRACTION: f64 = 0.05;

/// Measures the pool with the most requests that have a latency.
pub fn busiest_pool<'a>(
    series: impl Iterator<Item = &'a HistorySeries>,
    seconds: f64,
    policy: &Settings,
) -> Option<(Arc<str>, Measurements)> {
    let mut pools: BTreeMap<&Arc<str>, Vec<&HistorySeries>> = BTreeMap::new();
    for series in series {
        pools.entry(&series.pool).or_default().push(series);
    }
    let (pool, series) =
        pools.into_iter().max_by_key(|(_, series)| series.iter().map(|it| it.counts.sampled).sum::<u64>())?;
    Some((pool.clone(), measure(Traffic::of(&series, &[]), seconds, policy.slo_for(pool, ""))?))
}

/// Token rates are as callers experience them, so they include prefix cache hits and contention with other requests.
fn measure(mut traffic: Traffic<'_>, seconds: f64, slo: Slo) -> Option<Measurements> {
    traffic.samples.retain(|(sample, _)| sample.tokens.is_some());
    let generated = &traffic.samples;
    let count = Some(weighted_sum(generated, |_| 1.0)).filter(|count| *count > 0.0)?;
    let tokens = |at: usize| move |sample: &RequestSample| sample.tokens.map_or(0.0, |tokens| tokens[at].into());
    let with_phases: Vec<_> =
        generated.iter().copied().filter(|(sample, _)| sample.time_in(LatencyCause::Generate) == 0.0).collect();
    let rate = |at, cause| {
        Some(round_significant(
            1e3 * weighted_sum(&with_phases, tokens(at)) / weighted_sum(&with_phases, |sample| sample.time_in(cause)),
        ))
        .filter(|rate| rate.is_normal())
    };
    let refused = traffic.counts.overload_refusals() as f64;
    let wait = traffic
        .percentiles(|sample| Some(sample.time_in(LatencyCause::Queue) + sample.time_in(LatencyCause::KvMemory)))
        .filter(|_| refused <= MAX_REFUSED_FRACTION * count);
    Some(Measurements {
        input_tokens: Some(round_significant(weighted_sum(generated, tokens(0)) / count)),
        output_tokens: Some(round_significant(weighted_sum(generated, tokens(1)) / count)),
        prefill_rate: rate(0, LatencyCause::Prefill),
        decode_rate: rate(1, LatencyCause::Decode),
        arrival_rate: Some(round_significant((count + refused) / seconds)),
        measured_wait: wait.map(|wait| format!("{:.0}ms", wait.p95)),
        ..Measurements::with_slo(slo)
    })
}
