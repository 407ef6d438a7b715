//! What the history says of a stretch of time: percentiles, phases and the bottleneck.

mod blame;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use indexmap::IndexMap;
use serde::Serialize;
use tokio::time::Instant;

use self::blame::Bottleneck;
use super::{
    History, LISTED, SLICE, SLICES, Series, Slice,
    sample::{CAUSES, Sample, Waterfall},
};
use crate::{
    planner::{bottleneck::LatencyCause, measurements::Measurements},
    policy::Slo,
    stats::{Percentiles, round_significant},
};

const MOST_POINTS: u64 = 60;

/// Which requests to look at.
#[derive(Debug, Default)]
pub struct View {
    pub window: Duration,
    pub pool: Option<String>,
    pub tenant: Option<String>,
}

#[derive(Serialize)]
pub struct Insight {
    window_s: u64,
    slo_ms: IndexMap<&'static str, Option<f64>>,
    #[serde(flatten)]
    overall: Summary,
    /// Oldest first.
    points: Vec<Point>,
    groups: Vec<Group>,
    phases_ms: IndexMap<&'static str, IndexMap<&'static str, f64>>,
    bottleneck: Option<Bottleneck>,
    slowest: Vec<Aged>,
    failed: Vec<Aged>,
    /// Of the busiest pool in view.
    pub measured_pool: Option<Arc<str>>,
    pub measured: Option<Measurements>,
}

#[derive(Serialize)]
struct Summary {
    requests: u64,
    failures: BTreeMap<&'static str, u64>,
    requests_per_s: f64,
    output_tokens_per_s: f64,
    /// Less those of cold starts.
    times_ms: IndexMap<&'static str, Option<Percentiles>>,
    cold_starts: u64,
    #[serde(skip)]
    cold_in_vain: u64,
    cold_start_ms: Option<Percentiles>,
}

#[derive(Serialize)]
struct Point {
    /// From its end until now.
    age_s: f64,
    #[serde(flatten)]
    summary: Summary,
}

#[derive(Serialize)]
struct Group {
    pool: Arc<str>,
    tenant: Arc<str>,
    #[serde(flatten)]
    summary: Summary,
}

#[derive(Serialize)]
struct Aged {
    age_s: u64,
    #[serde(flatten)]
    request: Arc<Waterfall>,
}

type Weighted<'a> = (&'a Sample, f64);

impl History {
    pub fn insight(&self, view: &View, slo: Slo, now: Instant) -> Insight {
        let (count, current) = ((view.window.as_secs() / SLICE.as_secs()).clamp(1, SLICES), self.slice_at(now));
        let first = (current + 1).saturating_sub(count);
        let mut slices: Vec<Slice> = self.slices.lock().iter().filter(|slice| slice.number >= first).cloned().collect();
        // Seconds from the start of a slice until now.
        let age = |number: u64| ((now - self.began).as_secs_f64() - (number * SLICE.as_secs()) as f64).max(0.0);
        // Quiet before the first request would thin the rates.
        let seconds = age(slices.first().map_or(first, |slice| slice.number)).max(1.0);
        for slice in &mut slices {
            slice.series.retain(|series| view.pool.as_ref().is_none_or(|pool| **pool == *series.pool));
        }
        // A pool's slots serve all its tenants, so it is measured before those are filtered.
        let (measured_pool, measured) = measure_busiest(&slices, seconds, slo).unzip();
        for slice in &mut slices {
            slice.series.retain(|series| view.tenant.as_ref().is_none_or(|tenant| **tenant == *series.tenant));
        }
        let all: Vec<&Series> = slices.iter().flat_map(|slice| &slice.series).collect();

        let step = count.div_ceil(MOST_POINTS);
        let point = |start: u64| {
            let within = slices.iter().filter(|slice| (start..start + step).contains(&slice.number));
            let length = age(start.max(first)) - age(start + step);
            let summary = Summary::of(&within.flat_map(|slice| &slice.series).collect::<Vec<_>>(), length, slo);
            // The rates of a point that has only just begun would be wild.
            (length >= SLICE.as_secs_f64() / 2.0)
                .then(|| Point { age_s: round_significant(age(start + step)), summary })
        };
        let mut groups: BTreeMap<_, Vec<&Series>> = BTreeMap::new();
        for series in &all {
            groups.entry((series.pool.clone(), series.tenant.clone())).or_default().push(series);
        }
        let listed = |of: fn(&Series) -> &[Arc<Waterfall>], order: fn(&Waterfall, &Waterfall) -> std::cmp::Ordering| {
            let mut requests: Vec<_> = all.iter().copied().flat_map(of).cloned().collect();
            requests.sort_by(|a, b| order(b, a));
            requests
                .into_iter()
                .take(LISTED)
                .map(|request| Aged { age_s: (now - request.at).as_secs(), request })
                .collect()
        };
        let (overall, samples) = (Summary::of(&all, seconds, slo), samples_of(&all));
        Insight {
            window_s: count * SLICE.as_secs(),
            slo_ms: slo.targets().into(),
            points: (first / step..=current / step).filter_map(|number| point(number * step)).collect(),
            phases_ms: [("p50", 0.5), ("p99", 0.99)].map(|(name, share)| (name, phases_at(&samples, share))).into(),
            bottleneck: Bottleneck::of(&samples, &overall, slo),
            slowest: listed(|series| &series.slowest, |a, b| a.total.cmp(&b.total)),
            failed: listed(|series| &series.failed, |a, b| a.at.cmp(&b.at)),
            measured,
            measured_pool,
            groups: groups
                .into_iter()
                .map(|((pool, tenant), series)| Group { pool, tenant, summary: Summary::of(&series, seconds, slo) })
                .collect(),
            overall,
        }
    }
}

fn samples_of<'a>(series: &[&'a Series]) -> Vec<Weighted<'a>> {
    series.iter().flat_map(|series| series.weighted()).collect()
}

fn sum(samples: &[Weighted<'_>], of: impl Fn(&Sample) -> f64) -> f64 {
    samples.iter().fold(0.0, |sum, (sample, weight)| sum + of(sample) * weight)
}

impl Summary {
    fn of(series: &[&Series], seconds: f64, slo: Slo) -> Self {
        let (cold, warm): (Vec<_>, Vec<_>) = samples_of(series).into_iter().partition(|(sample, _)| sample.is_cold());
        let (requests, mut failures) = (series.iter().map(|series| series.requests).sum(), BTreeMap::new());
        series
            .iter()
            .flat_map(|series| &series.failures)
            .for_each(|(code, count)| *failures.entry(*code).or_default() += count);
        let times = |at: usize| {
            Percentiles::weighted(warm.iter().filter_map(|(sample, weight)| Some((sample.times[at]?.into(), *weight))))
        };
        Self {
            requests,
            failures,
            requests_per_s: round_significant(requests as f64 / seconds),
            output_tokens_per_s: round_significant(
                series.iter().fold(0.0, |sum, series| sum + series.output_tokens as f64) / seconds,
            ),
            times_ms: slo.targets().into_iter().enumerate().map(|(at, (name, _))| (name, times(at))).collect(),
            cold_starts: series.iter().map(|series| series.cold).sum(),
            cold_in_vain: series.iter().map(|series| series.cold_in_vain).sum(),
            cold_start_ms: Percentiles::weighted(
                cold.iter().map(|(sample, weight)| (sample.time_in(LatencyCause::ColdStart), *weight)),
            ),
        }
    }
}

/// The percentiles of the phases do not add up to one of the total. So these are the mean phases of the requests whose
/// totals are near that percentile, scaled to it.
fn phases_at(samples: &[Weighted<'_>], share: f64) -> IndexMap<&'static str, f64> {
    let mut ranked: Vec<_> = samples.iter().copied().filter(|(sample, _)| !sample.is_cold()).collect();
    ranked.sort_by(|a, b| a.0.total().total_cmp(&b.0.total()));
    let (all, mut rank) = (sum(&ranked, |_| 1.0), 0.0);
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
    let scale = ranked[at(share)].0.total() / sum(near, Sample::total).max(f64::MIN_POSITIVE);
    CAUSES
        .into_iter()
        .map(|cause| (cause.name(), round_significant(scale * sum(near, |sample| sample.time_in(cause)))))
        .filter(|(_, ms)| *ms > 0.0)
        .collect()
}

fn measure_busiest(slices: &[Slice], seconds: f64, slo: Slo) -> Option<(Arc<str>, Measurements)> {
    let mut pools: BTreeMap<&Arc<str>, Vec<&Series>> = BTreeMap::new();
    for series in slices.iter().flat_map(|slice| &slice.series) {
        pools.entry(&series.pool).or_default().push(series);
    }
    let (pool, series) = pools.into_iter().max_by_key(|(_, series)| series.iter().map(|it| it.timed).sum::<usize>())?;
    Some((pool.clone(), measure(&series, seconds, slo)?))
}

/// Rates are as callers get them, with the prefix cache's help and the other requests' hindrance.
fn measure(series: &[&Series], seconds: f64, slo: Slo) -> Option<Measurements> {
    let mut made = samples_of(series);
    made.retain(|(sample, _)| sample.tokens.is_some());
    let count = Some(sum(&made, |_| 1.0)).filter(|count| *count > 0.0)?;
    let tokens = |at: usize| move |sample: &Sample| sample.tokens.map_or(0.0, |tokens| tokens[at].into());
    let split: Vec<_> =
        made.iter().copied().filter(|(sample, _)| sample.time_in(LatencyCause::Generate) == 0.0).collect();
    let rate = |at, cause| {
        Some(round_significant(1e3 * sum(&split, tokens(at)) / sum(&split, |sample| sample.time_in(cause))))
            .filter(|rate| rate.is_normal())
    };
    Some(Measurements {
        input_tokens: Some(round_significant(sum(&made, tokens(0)) / count)),
        output_tokens: Some(round_significant(sum(&made, tokens(1)) / count)),
        prefill_rate: rate(0, LatencyCause::Prefill),
        decode_rate: rate(1, LatencyCause::Decode),
        arrival_rate: Some(round_significant(
            (count + series.iter().map(|series| blame::turned_away(series.failures.iter().copied())).sum::<f64>())
                / seconds,
        )),
        ..Measurements::with_slo(slo)
    })
}
