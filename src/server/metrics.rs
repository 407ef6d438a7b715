//! `/metrics`: the request metrics of `telemetry`, and metrics of the gateway's current state.
//!
//! The latter are read from [`GatewayStatus`] at each scrape, so they cost requests nothing and cannot drift from it.

use prometheus::{CounterVec, GaugeVec, Opts, Registry, Result, TextEncoder};

use super::status::GatewayStatus;
use crate::{app::App, call::drain::Stage, layers::cache::CacheStatus};

/// Renders all metrics in Prometheus's text format.
pub fn render(app: &App) -> Result<String> {
    let (status, sampled) = (GatewayStatus::without_tenants(app), StatusMetrics(Registry::new()));
    sampled.add_process(&status)?;
    sampled.add_pools(&status)?;
    sampled.add_sessions(&status)?;
    status.cache.iter().try_for_each(|cache| sampled.add_cache(cache))?;
    TextEncoder::new()
        .encode_to_string(&[app.telemetry.gather_metrics(app.drain.in_flight()), sampled.0.gather()].concat())
}

/// A registry that is filled from the status for one scrape, and then dropped.
struct StatusMetrics(Registry);

impl StatusMetrics {
    fn gauge_family(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(gauge.clone())).map(|()| gauge)
    }

    fn counter_family(&self, name: &str, help: &str, labels: &[&str]) -> Result<CounterVec> {
        let counter = CounterVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(counter.clone())).map(|()| counter)
    }

    fn gauge(&self, name: &str, help: &str, value: f64) -> Result<()> {
        self.gauge_family(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value))
    }

    fn counter(&self, name: &str, help: &str, count: u64) -> Result<()> {
        self.counter_family(name, help, &[]).map(|counter| counter.with_label_values::<&str>(&[]).inc_by(count as f64))
    }

    fn counters_by_label(
        &self,
        name: &str,
        help: &str,
        label: &str,
        counts: impl IntoIterator<Item = (&'static str, u64)>,
    ) -> Result<()> {
        let counter = self.counter_family(name, help, &[label])?;
        counts.into_iter().for_each(|(value, count)| counter.with_label_values(&[value]).inc_by(count as f64));
        Ok(())
    }

    fn add_process(&self, status: &GatewayStatus) -> Result<()> {
        let GatewayStatus { reloads, telemetry, .. } = status;
        self.gauge(
            "sluicegate_buffered_bytes",
            "Bodies that count against server.max_buffered.",
            status.buffered_bytes as f64,
        )?;
        self.gauge(
            "sluicegate_policy_stale",
            "Whether the policy's file has a mistake, so that an older policy is in force.",
            reloads.problem.is_some().into(),
        )?;
        self.gauge(
            "sluicegate_idempotency_bytes",
            "Answers that are kept for their keys.",
            status.idempotency.bytes as f64,
        )?;
        self.gauge("sluicegate_draining", "Whether draining has begun.", (status.stage > Stage::Serving).into())?;
        if let Some(store) = &status.store {
            self.gauge("sluicegate_store_up", "Whether the shared store is in use.", store.is_up.into())?;
            self.counter(
                "sluicegate_store_failures_total",
                "Operations that the store did not answer.",
                store.failures,
            )?;
        }
        let results = [("ok", reloads.applied), ("failed", reloads.failed)];
        self.counters_by_label("sluicegate_policy_reloads_total", "Readings of a changed policy.", "result", results)?;
        let dropped = [
            ("traces", telemetry.dropped_traces),
            ("rejected_spans", telemetry.rejected_spans),
            ("access_log", telemetry.dropped_log_lines),
            ("recording", telemetry.dropped_recording_rows),
        ];
        self.counters_by_label(
            "sluicegate_telemetry_dropped_total",
            "Traces, log lines and recorded rows that could not be delivered, and spans that the collector rejected.",
            "signal",
            dropped,
        )
    }

    fn add_cache(&self, cache: &CacheStatus) -> Result<()> {
        self.gauge("sluicegate_cache_entries", "Answers in the cache.", cache.entries as f64)?;
        self.gauge("sluicegate_cache_bytes", "The memory that they take.", cache.bytes as f64)?;
        let (requests, saved) = (cache.counts.requests.clone(), cache.counts.saved_tokens.clone());
        self.counters_by_label(
            "sluicegate_cache_requests_total",
            "Requests, by what the caches did.",
            "result",
            requests,
        )?;
        self.counters_by_label(
            "sluicegate_cache_saved_tokens_total",
            "Tokens that no engine had to work on.",
            "result",
            saved,
        )?;
        let Some(semantic) = &cache.semantic else { return Ok(()) };
        let audits = &semantic.audits;
        self.gauge(
            "sluicegate_semantic_ready",
            "Whether the embedding model is working.",
            semantic.problem.is_none().into(),
        )?;
        self.counter(
            "sluicegate_semantic_skipped_total",
            "Embeddings that a lookup wanted and did not get.",
            semantic.skipped,
        )?;
        self.counter("sluicegate_semantic_shadow_hits_total", "Requests that would have hit.", audits.shadow_hits)?;
        let results = [("agreed", audits.agreed), ("disagreed", audits.disagreed)];
        self.counters_by_label(
            "sluicegate_semantic_audits_total",
            "Hits that were compared with a fresh answer.",
            "result",
            results,
        )?;
        audits.disagreement_rate.map_or(Ok(()), |rate| {
            self.gauge(
                "sluicegate_semantic_disagreement_ratio",
                "The share of those that disagreed, since the start.",
                rate,
            )
        })
    }

    fn add_sessions(&self, status: &GatewayStatus) -> Result<()> {
        let by_backend = &["pool", "backend"];
        let held =
            self.gauge_family("sluicegate_held_sessions", "Conversations waiting for room in KV memory.", &["pool"])?;
        let resident = self.gauge_family(
            "sluicegate_backend_resident_sessions",
            "Conversations that are kept in its KV memory.",
            by_backend,
        )?;
        let working_set = self.gauge_family(
            "sluicegate_backend_working_set_tokens",
            "Tokens that must stay cached for none of those to be evicted.",
            by_backend,
        )?;
        let capacity = self.gauge_family(
            "sluicegate_backend_kv_capacity_tokens",
            "Tokens that its KV memory holds, as reported or inferred.",
            by_backend,
        )?;
        for (name, pool) in &status.pools {
            held.with_label_values(&[name]).set(pool.held_sessions as f64);
            for backend in &pool.backends {
                let labels = &[&**name, &backend.url];
                resident.with_label_values(labels).set(backend.resident_sessions as f64);
                working_set.with_label_values(labels).set(backend.working_set_tokens as f64);
                if let Some(tokens) = backend.kv_capacity_tokens {
                    capacity.with_label_values(labels).set(tokens as f64);
                }
            }
        }
        Ok(())
    }

    fn add_pools(&self, status: &GatewayStatus) -> Result<()> {
        let amplification = self.gauge_family(
            "sluicegate_retry_amplification",
            "Attempts for each request, over the last 10 s.",
            &["pool"],
        )?;
        for (pool, ratio) in &status.retry_amplification {
            amplification.with_label_values(&[pool]).set(*ratio);
        }
        let by_backend = &["pool", "backend"];
        let queued = self.gauge_family("sluicegate_queue_depth", "Requests waiting for a backend.", &["pool"])?;
        let demand = self.gauge_family(
            "sluicegate_demand",
            "Requests in flight, waiting and held, and those lately refused for lack of room.",
            &["pool"],
        )?;
        let stale = self.gauge_family(
            "sluicegate_discovery_stale",
            "Whether discovery is failing, so that the last known backends are used.",
            &["pool"],
        )?;
        let up =
            self.gauge_family("sluicegate_backend_up", "Whether the backend passes its health check.", by_backend)?;
        let open = self.gauge_family(
            "sluicegate_backend_breaker_open",
            "Whether its circuit breaker is open or half open.",
            by_backend,
        )?;
        let limit = self.gauge_family(
            "sluicegate_backend_concurrency_limit",
            "How many requests it may have in flight.",
            by_backend,
        )?;
        let in_flight =
            self.gauge_family("sluicegate_backend_in_flight", "How many requests it has in flight.", by_backend)?;
        let attempts = self.counter_family(
            "sluicegate_backend_attempts_total",
            "Attempts sent to it, retries included.",
            by_backend,
        )?;
        let failures =
            self.counter_family("sluicegate_backend_failures_total", "Attempts that failed by its fault.", by_backend)?;
        let chosen = self.counter_family(
            "sluicegate_backend_chosen_total",
            "Why it was chosen.",
            &["pool", "backend", "reason"],
        )?;
        let predicted = self.counter_family(
            "sluicegate_prefix_predicted_tokens_total",
            "Prompt tokens that it was expected to have cached.",
            by_backend,
        )?;
        let delivered = self.counter_family(
            "sluicegate_prefix_delivered_tokens_total",
            "Prompt tokens that it did have cached.",
            by_backend,
        )?;
        for (name, pool) in &status.pools {
            queued.with_label_values(&[name]).set(pool.queued as f64);
            demand.with_label_values(&[name]).set(pool.demand);
            pool.discovery
                .iter()
                .for_each(|discovery| stale.with_label_values(&[name]).set(discovery.problem.is_some().into()));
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
        Ok(())
    }
}
