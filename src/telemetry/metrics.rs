//! Prometheus counters and histograms of finished requests.
//!
//! [`Metrics`] is the shared registry. Workers count in [`TenantMetrics`] and [`PoolMetrics`], which are flushed into
//! it at each scrape. No label takes its value from a caller, so the number of series is bounded.

mod local;

use std::{sync::Arc, time::Duration};

use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result, proto::MetricFamily,
};

use self::local::{LazyHistogram, LocalCounters};
use super::finished::Finished;

const LATENCY_BUCKETS: &[f64] = &[
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0,
    600.0,
];
const PER_TOKEN_BUCKETS: &[f64] =
    &[0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0];

/// Fewer, since there is a histogram for each tenant and model.
const MODEL_LATENCY_BUCKETS: &[f64] = &[0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

/// The metric families that all workers share.
pub struct Metrics {
    registry: Registry,
    in_flight: IntGauge,
    pub refused_connections: IntCounter,
    requests: IntCounterVec,
    tokens: IntCounterVec,
    attempts: IntCounterVec,
    replays: IntCounterVec,
    slo_results: IntCounterVec,
    queue_wait: HistogramVec,
    time_to_first_token: HistogramVec,
    time_per_token: HistogramVec,
    duration: HistogramVec,
    model_time_to_first_token: HistogramVec,
    model_duration: HistogramVec,
}

impl Metrics {
    pub(super) fn new() -> Result<Self> {
        let registry = Registry::new();
        let counter = |name, help, labels: &[&str]| {
            let counter = IntCounterVec::new(Opts::new(name, help), labels)?;
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let labelled_histogram = |name, help, buckets: &[f64], labels: &[&str]| {
            let histogram = HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.to_vec()), labels)?;
            registry.register(Box::new(histogram.clone())).map(|()| histogram)
        };
        let histogram = |name, help, buckets| labelled_histogram(name, help, buckets, &["pool"]);
        let model_histogram = |name, help| labelled_histogram(name, help, MODEL_LATENCY_BUCKETS, &["tenant", "model"]);
        let in_flight = IntGauge::new(
            "sluicegate_requests_in_flight",
            "Requests between their head's arrival and their reply's end.",
        )?;
        registry.register(Box::new(in_flight.clone()))?;
        let refused_connections =
            IntCounter::new("sluicegate_connections_refused_total", "Connections refused at the connection limit.")?;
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
            slo_results: counter(
                "sluicegate_slo_requests_total",
                "Requests, by whether they met each target.",
                &["pool", "target", "result"],
            )?,
            queue_wait: histogram(
                "sluicegate_queue_wait_seconds",
                "Time spent waiting for a backend.",
                LATENCY_BUCKETS,
            )?,
            time_to_first_token: histogram(
                "sluicegate_time_to_first_token_seconds",
                "From a streamed request's first byte to its first token.",
                LATENCY_BUCKETS,
            )?,
            time_per_token: histogram(
                "sluicegate_time_per_output_token_seconds",
                "Each reply's mean time from one token to the next.",
                PER_TOKEN_BUCKETS,
            )?,
            duration: histogram(
                "sluicegate_request_duration_seconds",
                "From a dispatched request's first byte to its reply's last.",
                LATENCY_BUCKETS,
            )?,
            model_time_to_first_token: model_histogram(
                "sluicegate_model_time_to_first_token_seconds",
                "The time to first token, by tenant and by the model that answered.",
            )?,
            model_duration: model_histogram(
                "sluicegate_model_request_duration_seconds",
                "The duration of requests that completed, by tenant and by the model that answered.",
            )?,
            registry,
        })
    }

    pub(super) fn gather(&self, in_flight: usize) -> Vec<MetricFamily> {
        self.in_flight.set(in_flight.try_into().unwrap_or(i64::MAX));
        self.registry.gather()
    }
}

/// One worker's share of the metrics that are labelled by pool and tenant.
#[derive(Default)]
pub struct TenantMetrics {
    requests: LocalCounters<2>,
    tokens: LocalCounters<1>,
    /// By model: the time to first token, and the duration.
    latencies: Vec<(Arc<str>, [LazyHistogram; 2])>,
}

impl TenantMetrics {
    /// Every request given to one `TenantMetrics` must have the same pool and tenant.
    pub fn record(&mut self, shared: &Metrics, finished: &Finished<'_>) {
        let Finished { record, progress, .. } = finished;
        let labels = [finished.pool_label(), finished.tenant_label()];
        self.requests.add(&shared.requests, &labels, [record.route.operation(), finished.outcome()], 1);

        let usage = progress.summary.usage;
        for (kind, count) in [("input", usage.input), ("cached", usage.cached), ("output", progress.output_tokens())] {
            if let Some(count) = count {
                self.tokens.add(&shared.tokens, &labels, [kind], count);
            }
        }
        if let Some(charge) = &record.charge {
            self.record_latencies(shared, finished, &charge.model_label);
        }
    }

    fn record_latencies(&mut self, shared: &Metrics, finished: &Finished<'_>, model: &Arc<str>) {
        let index = self.latencies.iter().position(|(known, _)| known == model).unwrap_or_else(|| {
            self.latencies.push((model.clone(), Default::default()));
            self.latencies.len() - 1
        });
        let ([first_token, duration], labels) = (&mut self.latencies[index].1, [finished.tenant_label(), model]);
        first_token.observe(&shared.model_time_to_first_token, &labels, finished.time_to_first_token());
        duration.observe(&shared.model_duration, &labels, finished.has_latency().then(|| finished.total()));
    }

    pub fn flush(&mut self) {
        self.requests.flush();
        self.tokens.flush();
        self.latencies.iter().flat_map(|(_, histograms)| histograms).for_each(LazyHistogram::flush);
    }
}

/// One worker's share of the metrics that are labelled by pool but not by tenant.
#[derive(Default)]
pub struct PoolMetrics {
    attempts: LocalCounters<1>,
    replays: LocalCounters<0>,
    slo_results: LocalCounters<2>,
    queue_wait: LazyHistogram,
    time_to_first_token: LazyHistogram,
    time_per_token: LazyHistogram,
    duration: LazyHistogram,
}

impl PoolMetrics {
    /// Every request given to one `PoolMetrics` must have the same pool.
    pub fn record(&mut self, shared: &Metrics, finished: &Finished<'_>, queue_wait: Option<Duration>) {
        let (record, labels) = (&finished.record, [finished.pool_label()]);
        record.calls().for_each(|purpose| self.attempts.add(&shared.attempts, &labels, [purpose.name()], 1));
        if record.is_replay {
            self.replays.add(&shared.replays, &labels, [], 1);
        }

        // Nobody is waiting for it.
        if record.is_batch_line {
            return;
        }
        let [first_token, per_token, total] = finished.latencies();
        self.queue_wait.observe(&shared.queue_wait, &labels, queue_wait);
        self.time_to_first_token.observe(&shared.time_to_first_token, &labels, first_token);
        self.time_per_token.observe(&shared.time_per_token, &labels, per_token);
        // Only requests that reached a backend: a flood of instant refusals would make an overloaded pool look fast.
        self.duration.observe(&shared.duration, &labels, record.dispatches().next().and(total));

        for (target, result) in finished.slo_results() {
            if let Some(result) = result {
                self.slo_results.add(&shared.slo_results, &labels, [target, result.name()], 1);
            }
        }
    }

    pub fn flush(&mut self) {
        self.attempts.flush();
        self.replays.flush();
        self.slo_results.flush();
        for histogram in [&self.queue_wait, &self.time_to_first_token, &self.time_per_token, &self.duration] {
            histogram.flush();
        }
    }
}
