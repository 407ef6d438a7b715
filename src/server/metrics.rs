//! `/metrics`: the request metrics of `telemetry`, and metrics of the gateway's current state.
//!
//! The latter are read from [`GatewayStatus`] at each scrape, so they cost requests nothing and cannot drift from it.

mod jobs;
mod pools;
mod slo;
mod usage;

use prometheus::{CounterVec, GaugeVec, Opts, Registry, Result, TextEncoder};

use super::status::GatewayStatus;
use crate::{app::App, call::drain::Stage, layers::cache::CacheStatus};

/// Renders all metrics in Prometheus's text format.
pub fn render(app: &App) -> Result<String> {
    let (status, sampled) = (GatewayStatus::without_tenants(app), StatusMetrics(Registry::new()));
    sampled.add_process(&status)?;
    sampled.add_pools(&status)?;
    sampled.add_sessions(&status)?;
    sampled.add_ranks(&status)?;
    sampled.add_handoffs(&status)?;
    sampled.add_overdue(app)?;
    status.usage.iter().try_for_each(|usage| sampled.add_usage(app, usage))?;
    status.batches.iter().try_for_each(|jobs| sampled.add_jobs(jobs))?;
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
        let stale = self.gauge_family(
            "sluicegate_issuer_stale",
            "Whether a JWT issuer's keys cannot be fetched, so that the last known ones are used.",
            &["issuer"],
        )?;
        for issuer in &status.issuers {
            stale.with_label_values(&[&issuer.issuer]).set(issuer.problem.is_some().into());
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
}
