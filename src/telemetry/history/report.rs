//! Summarises a window of the history, and the requests that are still open, for the live page.

mod bottleneck;
mod lists;
mod measure;
mod traffic;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use indexmap::IndexMap;
use serde::Serialize;
use tokio::time::Instant;

use self::{
    bottleneck::BottleneckDiagnosis,
    lists::RequestLists,
    traffic::{Traffic, TrafficSummary},
};
use super::{History, HistorySeries, MAX_SLICES, PendingRequest, SLICE_DURATION, TimeSlice};
use crate::{
    planner::measurements::Measurements,
    policy::{Settings, Slo},
    stats::round_significant,
};

const MAX_CHART_POINTS: u64 = 60;
/// The slices that count as the present, so that trouble which has just begun is not hidden by a healthy window.
const RECENT_SLICES: u64 = 3;

/// Selects the requests of the last `window`, optionally of one pool or tenant.
#[derive(Debug, Default)]
pub struct HistoryQuery {
    pub window: Duration,
    pub pool: Option<String>,
    pub tenant: Option<String>,
}

impl HistoryQuery {
    pub fn has_pool(&self, pool: &str) -> bool {
        self.pool.as_ref().is_none_or(|wanted| wanted == pool)
    }

    fn has_tenant(&self, tenant: &str) -> bool {
        self.tenant.as_ref().is_none_or(|wanted| wanted == tenant)
    }
}

/// The body of `/page/live`. The page reads these field names.
#[derive(Serialize)]
pub struct HistoryReport {
    window_s: u64,
    slo_ms: IndexMap<&'static str, Option<f64>>,
    #[serde(flatten)]
    overall: TrafficSummary,
    /// With a pool chosen, the failures that came before any pool was: most refusals by a tenant's limits.
    unrouted_failures: BTreeMap<&'static str, u64>,
    /// Oldest first.
    points: Vec<ChartPoint>,
    groups: Vec<TenantSummary>,
    phases_ms: IndexMap<&'static str, IndexMap<&'static str, f64>>,
    bottleneck: Option<BottleneckDiagnosis>,
    stalled_backends: BTreeSet<String>,
    #[serde(flatten)]
    lists: RequestLists,
    /// The busiest pool that the query covers.
    pub measured_pool: Option<Arc<str>>,
    /// The planner's inputs, as measured on that pool.
    pub measured: Option<Measurements>,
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
    pool: String,
    tenant: String,
    slo_ms: IndexMap<&'static str, Option<f64>>,
    #[serde(flatten)]
    summary: TrafficSummary,
}

impl HistoryReport {
    /// Replaces the diagnosis: while a pool has no usable backend, nothing that was measured matters as much.
    pub fn declare_outage(&mut self, evidence: String) {
        self.bottleneck = Some(BottleneckDiagnosis::outage(evidence));
    }

    pub fn explain_cold_start(&mut self, reasons: &str) {
        self.bottleneck.iter_mut().for_each(|diagnosis| diagnosis.explain_cold_start(reasons));
    }
}

impl History {
    pub(in crate::telemetry) fn report(
        &self,
        query: &HistoryQuery,
        policy: &Settings,
        open: &[PendingRequest],
        now: Instant,
    ) -> HistoryReport {
        let (count, current) =
            ((query.window.as_secs() / SLICE_DURATION.as_secs()).clamp(1, MAX_SLICES), self.slice_number(now));
        let first = (current + 1).saturating_sub(count);
        let slices: Vec<TimeSlice> = self.slices.lock().iter().filter(|slice| slice.number >= first).cloned().collect();
        // Seconds from the start of a slice until now.
        let age =
            |number: u64| ((now - self.started).as_secs_f64() - (number * SLICE_DURATION.as_secs()) as f64).max(0.0);
        // Rates count from the first slice with traffic, so that idle time before it does not lower them.
        let seconds = age(slices.first().map_or(first, |slice| slice.number)).max(1.0);
        let every_series = || slices.iter().flat_map(|slice| &slice.series);
        let selected = |numbers: std::ops::Range<u64>| -> Vec<&HistorySeries> {
            let within = slices.iter().filter(|slice| numbers.contains(&slice.number)).flat_map(|slice| &slice.series);
            within.filter(|series| query.has_pool(&series.pool) && query.has_tenant(&series.tenant)).collect()
        };
        let all = selected(first..u64::MAX);
        let open: Vec<&PendingRequest> = open
            .iter()
            .filter(|it| query.has_pool(&it.waterfall.pool) && query.has_tenant(&it.waterfall.tenant))
            .collect();
        let unrouted: Vec<&HistorySeries> = every_series()
            .filter(|series| series.pool.is_empty() && !query.has_pool("") && query.has_tenant(&series.tenant))
            .collect();

        let step = count.div_ceil(MAX_CHART_POINTS);
        let point = |start: u64| {
            let length = age(start.max(first)) - age(start + step);
            // A point that has only just begun is left out, since its rates would be too noisy.
            (length >= SLICE_DURATION.as_secs_f64() / 2.0).then(|| {
                let is_latest = age(start + step) < SLICE_DURATION.as_secs_f64() / 2.0;
                let traffic = Traffic::of(&selected(start..start + step), if is_latest { &open } else { &[] });
                ChartPoint { age_s: round_significant(age(start + step)), summary: traffic.summary(length) }
            })
        };
        let (traffic, lists) = (Traffic::of(&all, &open), RequestLists::of(&all, &unrouted, &open, now));
        let recent = Traffic::of(&selected((current + 1).saturating_sub(RECENT_SLICES)..u64::MAX), &open);
        // A pool's slots serve all its tenants, so it is measured whichever tenant is chosen.
        let (measured_pool, measured) =
            measure::busiest_pool(every_series().filter(|series| query.has_pool(&series.pool)), seconds, policy)
                .unzip();
        HistoryReport {
            window_s: count * SLICE_DURATION.as_secs(),
            slo_ms: common_slo(query, policy).targets().into(),
            overall: traffic.summary(seconds),
            unrouted_failures: Traffic::of(&unrouted, &[]).summary(seconds).failures,
            points: (first / step..=current / step).filter_map(|number| point(number * step)).collect(),
            groups: groups(&all, &open, policy, seconds),
            phases_ms: [("p50", 0.5), ("p99", 0.99)].map(|(name, share)| (name, traffic.phases_at(share))).into(),
            bottleneck: BottleneckDiagnosis::of(&traffic, &recent),
            stalled_backends: open.iter().filter_map(|it| it.stalled_for.and(it.waterfall.backend.clone())).collect(),
            lists,
            measured,
            measured_pool,
        }
    }
}

/// The targets that are drawn on the charts. Each request is judged by its own, which may differ.
fn common_slo(query: &HistoryQuery, policy: &Settings) -> Slo {
    let only_pool = policy.pools.keys().next().filter(|_| policy.pools.len() == 1).map(|name| &**name);
    policy.slo_for(query.pool.as_deref().or(only_pool).unwrap_or_default(), query.tenant.as_deref().unwrap_or_default())
}

/// A summary for each pair of pool and tenant.
fn groups(series: &[&HistorySeries], open: &[&PendingRequest], policy: &Settings, seconds: f64) -> Vec<TenantSummary> {
    let mut groups: BTreeMap<_, (Vec<_>, Vec<_>)> = BTreeMap::new();
    for series in series {
        groups.entry((&*series.pool, &*series.tenant)).or_default().0.push(*series);
    }
    for request in open {
        groups.entry((&*request.waterfall.pool, &*request.waterfall.tenant)).or_default().1.push(*request);
    }
    let summarise = |((pool, tenant), (series, open)): ((&str, &str), (Vec<_>, Vec<_>))| TenantSummary {
        pool: pool.to_owned(),
        tenant: tenant.to_owned(),
        slo_ms: policy.slo_for(pool, tenant).targets().into(),
        summary: Traffic::of(&series, &open).summary(seconds),
    };
    groups.into_iter().map(summarise).collect()
}
