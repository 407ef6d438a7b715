//! Summarises a window of the history for the live page: rates, percentiles, phases and the bottleneck.

mod bottleneck;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use indexmap::IndexMap;
use serde::Serialize;
use tokio::time::Instant;

use self::bottleneck::BottleneckDiagnosis;
use super::{
    History, HistorySeries, MAX_LISTED_REQUESTS, MAX_SLICES, SLICE_DURATION, TimeSlice,
    sample::{CAUSES, RequestSample},
    waterfall::Waterfall,
};
use crate::{
    planner::{bottleneck::LatencyCause, measurements::Measurements},
    policy::{Settings, Slo},
    stats::{Percentiles, round_significant},
};

const MAX_CHART_POINTS: u64 = 60;

/// Selects the requests of the last `window`, optionally of one pool or tenant.
#[derive(Debug, Default)]
pub struct HistoryQuery {
    pub window: Duration,
    pub pool: Option<String>,
    pub tenant: Option<String>,
}

/// The body of `/page/live`. The page reads these field names.
#[derive(Serialize)]
pub struct HistoryReport {
    window_s: u64,
    slo_ms: IndexMap<&'static str, Option<f64>>,
    #[serde(flatten)]
    overall: TrafficSummary,
    /// Oldest first.
    points: Vec<ChartPoint>,
    groups: Vec<TenantSummary>,
    phases_ms: IndexMap<&'static str, IndexMap<&'static str, f64>>,
    bottleneck: Option<BottleneckDiagnosis>,
    slowest: Vec<ListedRequest>,
    failed: Vec<ListedRequest>,
    /// The busiest pool that the query covers.
    pub measured_pool: Option<Arc<str>>,
    /// The planner's inputs, as measured on that pool.
    pub measured: Option<Measurements>,
}

#[derive(Serialize)]
struct TrafficSummary {
    requests: u64,
    failures: BTreeMap<&'static str, u64>,
    requests_per_s: f64,
    output_tokens_per_s: f64,
    /// Latency percentiles, without the requests that met a cold start.
    times_ms: IndexMap<&'static str, Option<Percentiles>>,
    cold_starts: u64,
    #[serde(skip)]
    failed_cold_starts: u64,
    #[serde(skip)]
    held_refusals: u64,
    cold_start_ms: Option<Percentiles>,
}

#[derive(Serialize)]
struct ChartPoint {
    /// Seconds from the end of its interval until now.
    age_s: f64,
    #[serde(flatten)]
    summary: TrafficSummary,
}

#[derive(Serialize)]
struct TenantSummary {
    pool: Arc<str>,
    tenant: Arc<str>,
    slo_ms: IndexMap<&'static str, Option<f64>>,
    #[serde(flatten)]
    summary: TrafficSummary,
}

#[derive(Serialize)]
struct ListedRequest {
    age_s: u64,
    #[serde(flatten)]
    request: Arc<Waterfall>,
}

/// A sample, and the number of requests that it represents.
type WeightedSample<'a> = (&'a RequestSample, f64);

impl History {
    pub(in crate::telemetry) fn report(&self, query: &HistoryQuery, policy: &Settings, now: Instant) -> HistoryReport {
        let only_pool = policy.pools.keys().next().filter(|_| policy.pools.len() == 1).map(|name| &**name);
        let slo = policy.slo_for(
            query.pool.as_deref().or(only_pool).unwrap_or_default(),
            query.tenant.as_deref().unwrap_or_default(),
        );
        let (count, current) =
            ((query.window.as_secs() / SLICE_DURATION.as_secs()).clamp(1, MAX_SLICES), self.slice_number(now));
        let first = (current + 1).saturating_sub(count);
        let mut slices: Vec<TimeSlice> =
            self.slices.lock().iter().filter(|slice| slice.number >= first).cloned().collect();
        // Seconds from the start of a slice until now.
        let age =
            |number: u64| ((now - self.started).as_secs_f64() - (number * SLICE_DURATION.as_secs()) as f64).max(0.0);
        // Rates count from the first slice with traffic, so that idle time before it does not lower them.
        let seconds = age(slices.first().map_or(first, |slice| slice.number)).max(1.0);
        for slice in &mut slices {
            slice.series.retain(|series| query.pool.as_ref().is_none_or(|pool| **pool == *series.pool));
        }
        // A pool's slots serve all its tenants, so it is measured before those are filtered.
        let (measured_pool, measured) = measure_busiest(&slices, seconds, policy).unzip();
        for slice in &mut slices {
            slice.series.retain(|series| query.tenant.as_ref().is_none_or(|tenant| **tenant == *series.tenant));
        }
        let all: Vec<&HistorySeries> = slices.iter().flat_map(|slice| &slice.series).collect();

        let step = count.div_ceil(MAX_CHART_POINTS);
        let point = |start: u64| {
            let within = slices.iter().filter(|slice| (start..start + step).contains(&slice.number));
            let length = age(start.max(first)) - age(start + step);
            let summary = TrafficSummary::of(&within.flat_map(|slice| &slice.series).collect::<Vec<_>>(), length, slo);
            // A point that has only just begun is left out, since its rates would be too noisy.
            (length >= SLICE_DURATION.as_secs_f64() / 2.0)
                .then(|| ChartPoint { age_s: round_significant(age(start + step)), summary })
        };
        let mut groups: BTreeMap<_, Vec<&HistorySeries>> = BTreeMap::new();
        for series in &all {
            groups.entry((series.pool.clone(), series.tenant.clone())).or_default().push(series);
        }
        let listed = |of: fn(&HistorySeries) -> &[Arc<Waterfall>],
                      order: fn(&Waterfall, &Waterfall) -> std::cmp::Ordering| {
            let mut requests: Vec<_> = all.iter().copied().flat_map(of).cloned().collect();
            requests.sort_by(|a, b| order(b, a));
            requests
                .into_iter()
                .take(MAX_LISTED_REQUESTS)
                .map(|request| ListedRequest { age_s: (now - request.at).as_secs(), request })
                .collect()
        };
        let (overall, samples) = (TrafficSummary::of(&all, seconds, slo), samples_of(&all));
        HistoryReport {
            window_s: count * SLICE_DURATION.as_secs(),
            slo_ms: slo.targets().into(),
            points: (first / step..=current / step).filter_map(|number| point(number * step)).collect(),
            phases_ms: [("p50", 0.5), ("p99", 0.99)].map(|(name, share)| (name, phases_at(&samples, share))).into(),
            bottleneck: BottleneckDiagnosis::of(&samples, &overall, slo),
            slowest: listed(|series| &series.slowest, |a, b| a.total.cmp(&b.total)),
            failed: listed(|series| &series.failed, |a, b| a.at.cmp(&b.at)),
            measured,
            measured_pool,
            groups: groups
                .into_iter()
                .map(|((pool, tenant), series)| TenantSummary {
                    slo_ms: policy.slo_for(&pool, &tenant).targets().into(),
                    pool,
                    tenant,
                    summary: TrafficSummary::of(&series, seconds, slo),
                })
                .collect(),
            overall,
        }
    }
}

fn samples_of<'a>(series: &[&'a HistorySeries]) -> Vec<WeightedSample<'a>> {
    series.iter().flat_map(|series| series.weighted_samples()).collect()
}

fn weighted_sum(samples: &[WeightedSample<'_>], of: impl Fn(&RequestSample) -> f64) -> f64 {
    samples.iter().fold(0.0, |total, (sample, weight)| total + of(sample) * weight)
}

impl TrafficSummary {
    fn of(series: &[&HistorySeries], seconds: f64, slo: Slo) -> Self {
        let (cold, warm): (Vec<_>, Vec<_>) = samples_of(series).into_iter().partition(|(sample, _)| sample.is_cold());
        let (requests, mut failures) = (series.iter().map(|series| series.counts.requests).sum(), BTreeMap::new());
        series
            .iter()
            .flat_map(|series| &series.counts.failures)
            .for_each(|(code, count)| *failures.entry(*code).or_default() += count);
        let latencies = |at: usize| {
            Percentiles::weighted(
                warm.iter().filter_map(|(sample, weight)| Some((sample.latencies[at]?.into(), *weight))),
            )
        };
        Self {
            requests,
            failures,
            requests_per_s: round_significant(requests as f64 / seconds),
            output_tokens_per_s: round_significant(
                series.iter().fold(0.0, |total, series| total + series.counts.output_tokens as f64) / seconds,
            ),
            times_ms: slo.targets().into_iter().enumerate().map(|(at, (name, _))| (name, latencies(at))).collect(),
            cold_starts: series.iter().map(|series| series.counts.cold_starts).sum(),
            failed_cold_starts: series.iter().map(|series| series.counts.failed_cold_starts).sum(),
            held_refusals: series.iter().map(|series| series.counts.held_refusals).sum(),
            cold_start_ms: Percentiles::weighted(
                cold.iter().map(|(sample, weight)| (sample.time_in(LatencyCause::ColdStart), *weight)),
            ),
        }
    }
}

/// Splits a percentile of the total time into phases.
///
/// The phases' own percentiles would not add up to it. So these are the mean phases of the requests whose totals are
/// near that percentile, scaled to match it.
fn phases_at(samples: &[WeightedSample<'_>], share: f64) -> IndexMap<&'static str, f64> {
    let mut ranked: Vec<_> = samples.iter().copied().filter(|(sample, _)| !sample.is_cold()).collect();
    ranked.sort_by(|a, b| a.0.total().total_cmp(&b.0.total()));
    let (all, mut rank) = (weighted_sum(&ranked, |_| 1.0), 0.0);
    let ranks: Vec<f64> = ranked
        .iter()
        .map(|(_, weight)| {
            rank += weight;
            rank
        })
        .collect();
    let at = |share: f64| ranks.partition_point(|rank| *rank < share * all - 1e-9);
    let margin = (1.0 - share).min(0.1) / 2.0;
    let Some(near) = ranked.get(at(share - margin)..=at(share + margin)) else { return IndexMap::new() };
    let scale = ranked[at(share)].0.total() / weighted_sum(near, RequestSample::total).max(f64::MIN_POSITIVE);
    CAUSES
        .into_iter()
        .map(|cause| (cause.name(), round_significant(scale * weighted_sum(near, |sample| sample.time_in(cause)))))
        .filter(|(_, ms)| *ms > 0.0)
        .collect()
}

/// Measures the pool with the most answered requests.
fn measure_busiest(slices: &[TimeSlice], seconds: f64, policy: &Settings) -> Option<(Arc<str>, Measurements)> {
    let mut pools: BTreeMap<&Arc<str>, Vec<&HistorySeries>> = BTreeMap::new();
    for series in slices.iter().flat_map(|slice| &slice.series) {
        pools.entry(&series.pool).or_default().push(series);
    }
    let (pool, series) =
        pools.into_iter().max_by_key(|(_, series)| series.iter().map(|it| it.counts.answered).sum::<usize>())?;
    Some((pool.clone(), measure(&series, seconds, policy.slo_for(pool, ""))?))
}

/// Derives the planner's inputs from one pool's series. Token rates are as callers experience them, so they include
/// prefix cache hits and contention with other requests.
fn measure(series: &[&HistorySeries], seconds: f64, slo: Slo) -> Option<Measurements> {
    let mut generated = samples_of(series);
    generated.retain(|(sample, _)| sample.tokens.is_some());
    let count = Some(weighted_sum(&generated, |_| 1.0)).filter(|count| *count > 0.0)?;
    let tokens = |at: usize| move |sample: &RequestSample| sample.tokens.map_or(0.0, |tokens| tokens[at].into());
    let with_phases: Vec<_> =
        generated.iter().copied().filter(|(sample, _)| sample.time_in(LatencyCause::Generate) == 0.0).collect();
    let rate = |at, cause| {
        Some(round_significant(
            1e3 * weighted_sum(&with_phases, tokens(at)) / weighted_sum(&with_phases, |sample| sample.time_in(cause)),
        ))
        .filter(|rate| rate.is_normal())
    };
    Some(Measurements {
        input_tokens: Some(round_significant(weighted_sum(&generated, tokens(0)) / count)),
        output_tokens: Some(round_significant(weighted_sum(&generated, tokens(1)) / count)),
        prefill_rate: rate(0, LatencyCause::Prefill),
        decode_rate: rate(1, LatencyCause::Decode),
        arrival_rate: Some(round_significant(
            (count
                + series
                    .iter()
                    .map(|series| bottleneck::overload_refusals(series.counts.failures.iter().copied()))
                    .sum::<f64>())
                / seconds,
        )),
        ..Measurements::with_slo(slo)
    })
}
