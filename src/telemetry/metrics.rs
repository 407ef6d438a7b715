//! Counters and histograms of finished requests. No label takes its value from a caller.

use std::time::Duration;

use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result, proto::MetricFamily,
};

use super::finished::Finished;
use crate::{call::timeline::Kind, policy::Slo, stats::millis};

const SECONDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0,
    600.0,
];
const TOKEN_SECONDS: &[f64] =
    &[0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0];

pub struct Metrics {
    registry: Registry,
    in_flight: IntGauge,
    pub refused_connections: IntCounter,
    requests: IntCounterVec,
    tokens: IntCounterVec,
    attempts: IntCounterVec,
    replays: IntCounterVec,
    targets: IntCounterVec,
    queue: HistogramVec,
    first_token: HistogramVec,
    per_token: HistogramVec,
    total: HistogramVec,
}

impl Metrics {
    pub(super) fn new() -> Result<Self> {
        let registry = Registry::new();
        let counter = |name, help, labels: &[&str]| {
            let counter = IntCounterVec::new(Opts::new(name, help), labels)?;
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let histogram = |name, help, buckets: &[f64]| {
            let histogram = HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.to_vec()), &["pool"])?;
            registry.register(Box::new(histogram.clone())).map(|()| histogram)
        };
        let in_flight = IntGauge::new(
            "sluicegate_requests_in_flight",
            "Requests between their head's arrival and their reply's end.",
        )?;
        registry.register(Box::new(in_flight.clone()))?;
        let refused_connections =
            IntCounter::new("sluicegate_connections_refused_total", "Connections for which there was no place.")?;
        registry.register(Box::new(refused_connections.clone()))?;
        Ok(Self {
            in_flight,
            refused_connections,
            requests: counter(
                "sluicegate_requests_total",
                "Requests, by how they ended.",
                &["pool", "tenant", "operation", "outcome"],
            )?,
            tokens: counter(
                "sluicegate_tokens_total",
                "Tokens: input, the cached part of the input, and output.",
                &["pool", "tenant", "kind"],
            )?,
            attempts: counter(
                "sluicegate_attempts_total",
                "Calls to engines, by why they were made.",
                &["pool", "purpose"],
            )?,
            replays: counter(
                "sluicegate_idempotent_replays_total",
                "Requests that joined or replayed another's generation.",
                &["pool"],
            )?,
            targets: counter(
                "sluicegate_slo_requests_total",
                "Requests, by whether they met each target.",
                &["pool", "target", "result"],
            )?,
            queue: histogram("sluicegate_queue_wait_seconds", "Time spent waiting for a backend.", SECONDS)?,
            first_token: histogram(
                "sluicegate_time_to_first_token_seconds",
                "From a streamed request's first byte to its first token.",
                SECONDS,
            )?,
            per_token: histogram(
                "sluicegate_time_per_output_token_seconds",
                "Each reply's mean time from one token to the next.",
                TOKEN_SECONDS,
            )?,
            total: histogram(
                "sluicegate_request_duration_seconds",
                "From a dispatched request's first byte to its reply's last.",
                SECONDS,
            )?,
            registry,
        })
    }

    pub fn gather(&self, in_flight: usize) -> Vec<MetricFamily> {
        self.in_flight.set(in_flight.try_into().unwrap_or(i64::MAX));
        self.registry.gather()
    }

    pub(super) fn record(&self, finished: &Finished<'_>, slo: Slo) {
        let Finished { record, progress, .. } = finished;
        let pool = record.asked.as_ref().map_or("", |asked| &asked.pool);
        let tenant = record.tenant.as_ref().map_or("", |name| &name.listed);
        self.requests.with_label_values(&[pool, tenant, record.route.operation(), finished.outcome()]).inc();

        record.calls().for_each(|purpose| self.attempts.with_label_values(&[pool, purpose.name()]).inc());
        if record.is_replay {
            self.replays.with_label_values(&[pool]).inc();
        }

        let observe = |histogram: &HistogramVec, duration: Option<Duration>| {
            if let Some(duration) = duration {
                histogram.with_label_values(&[pool]).observe(duration.as_secs_f64());
            }
        };
        observe(&self.queue, record.totals(progress, finished.at).get(Kind::Queue));
        let times @ [first_token, per_token, total] = finished.times();
        observe(&self.first_token, first_token);
        observe(&self.per_token, per_token);
        // A flood of instant refusals would make an overloaded pool look fast.
        observe(&self.total, record.grants().next().and(total));

        // Whether a caller who left was waiting for each of those times.
        let awaited = [record.asked.as_ref().is_some_and(|asked| asked.stream), false, true];
        for (((name, target), time), is_awaited) in slo.targets().into_iter().zip(times).zip(awaited) {
            let Some(target) = target else { continue };
            let result = match time.filter(|_| finished.is_timed()) {
                Some(time) if millis(time) <= target => "met",
                Some(_) => "missed",
                None if is_awaited && finished.is_given_up() && millis(finished.total()) > target => "missed",
                None => continue,
            };
            self.targets.with_label_values(&[pool, name, result]).inc();
        }

        let usage = progress.summary.usage;
        for (kind, count) in [("input", usage.input), ("cached", usage.cached), ("output", progress.output_tokens())] {
            if let Some(count) = count {
                self.tokens.with_label_values(&[pool, tenant, kind]).inc_by(count);
            }
        }
    }
}
