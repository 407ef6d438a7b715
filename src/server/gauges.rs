//! `/metrics`. What describes the present is read from the status at each scrape, so it costs requests
//! nothing and cannot drift.

use prometheus::{CounterVec, GaugeVec, Opts, Registry, Result, TextEncoder};

use super::status::Status;
use crate::app::App;

pub fn render(app: &App) -> Result<String> {
    let (status, registry) = (Status::of(app), Registry::new());
    let gauge = |name, help, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let counter = |name, help, labels: &[&str]| {
        let counter = CounterVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(counter.clone())).map(|()| counter)
    };

    let single =
        |name, help, value: f64| gauge(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value));

    single("sluicegate_buffered_bytes", "Request bodies held in memory.", status.buffered_bytes as f64)?;
    single(
        "sluicegate_policy_stale",
        "Whether the policy's file has a mistake, so that an older policy is in force.",
        status.reloads.problem.is_some().into(),
    )?;
    single("sluicegate_idempotency_bytes", "Answers that are kept for their keys.", status.idempotency.bytes as f64)?;
    let amplification =
        gauge("sluicegate_retry_amplification", "Attempts for each request, over the last 10 s.", &["pool"])?;
    for (pool, ratio) in &status.retry_amplification {
        amplification.with_label_values(&[pool]).set(*ratio);
    }
    let reloads = counter("sluicegate_policy_reloads_total", "Readings of a changed policy.", &["result"])?;
    reloads.with_label_values(&["ok"]).inc_by(status.reloads.applied as f64);
    reloads.with_label_values(&["failed"]).inc_by(status.reloads.failed as f64);
    let dropped = counter(
        "sluicegate_telemetry_dropped_total",
        "Traces and log lines that could not be delivered.",
        &["signal"],
    )?;
    dropped.with_label_values(&["traces"]).inc_by(status.telemetry.dropped_traces as f64);
    dropped.with_label_values(&["access_log"]).inc_by(status.telemetry.dropped_log_lines as f64);

    let by_backend = &["pool", "backend"];
    let queued = gauge("sluicegate_queue_depth", "Requests waiting for a backend.", &["pool"])?;
    let demand = gauge(
        "sluicegate_demand",
        "Requests in flight and waiting, and those lately refused for lack of room.",
        &["pool"],
    )?;
    let up = gauge("sluicegate_backend_up", "Whether the backend passes its health check.", by_backend)?;
    let open =
        gauge("sluicegate_backend_breaker_open", "Whether its circuit breaker is open or half open.", by_backend)?;
    let limit = gauge("sluicegate_backend_concurrency_limit", "How many requests it may have in flight.", by_backend)?;
    let in_flight = gauge("sluicegate_backend_in_flight", "How many requests it has in flight.", by_backend)?;
    let attempts = counter("sluicegate_backend_attempts_total", "Attempts sent to it, retries included.", by_backend)?;
    let failures = counter("sluicegate_backend_failures_total", "Attempts that failed by its fault.", by_backend)?;
    let chosen = counter("sluicegate_backend_chosen_total", "Why it was chosen.", &["pool", "backend", "reason"])?;
    let predicted = counter(
        "sluicegate_prefix_predicted_tokens_total",
        "Prompt tokens that it was expected to have cached.",
        by_backend,
    )?;
    let delivered =
        counter("sluicegate_prefix_delivered_tokens_total", "Prompt tokens that it did have cached.", by_backend)?;
    for (name, pool) in &status.pools {
        queued.with_label_values(&[name]).set(pool.queued as f64);
        demand.with_label_values(&[name]).set(pool.demand);
        for backend in &pool.backends {
            let labels = &[&**name, &backend.url];
            up.with_label_values(labels).set((backend.health == "up").into());
            open.with_label_values(labels).set((backend.breaker != "closed").into());
            limit.with_label_values(labels).set(backend.limit.into());
            in_flight.with_label_values(labels).set(backend.in_flight.into());
            attempts.with_label_values(labels).inc_by(backend.attempts as f64);
            failures.with_label_values(labels).inc_by(backend.failures as f64);
            predicted.with_label_values(labels).inc_by(backend.predicted_cached_tokens as f64);
            delivered.with_label_values(labels).inc_by(backend.delivered_cached_tokens as f64);
            for (reason, count) in &backend.chosen_for {
                chosen.with_label_values(&[&**name, &backend.url, (*reason).into()]).inc_by(*count as f64);
            }
        }
    }
    TextEncoder::new().encode_to_string(&[app.telemetry.metrics.gather(), registry.gather()].concat())
}
