//! The metrics of pools, backends and ranks.

use prometheus::Result;

use super::StatusMetrics;
use crate::server::status::GatewayStatus;

impl StatusMetrics {
    pub(super) fn add_sessions(&self, status: &GatewayStatus) -> Result<()> {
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
                resident.with_label_values(labels).set(backend.load.resident_sessions as f64);
                working_set.with_label_values(labels).set(backend.load.working_set_tokens as f64);
                if let Some(tokens) = backend.load.kv_capacity_tokens {
                    capacity.with_label_values(labels).set(tokens as f64);
                }
            }
        }
        Ok(())
    }

    pub(super) fn add_ranks(&self, status: &GatewayStatus) -> Result<()> {
        let by_rank = &["pool", "backend", "rank"];
        let limit = self.gauge_family(
            "sluicegate_rank_concurrency_limit",
            "How many requests a data-parallel rank may have in flight.",
            by_rank,
        )?;
        let in_flight =
            self.gauge_family("sluicegate_rank_in_flight", "How many requests it has in flight.", by_rank)?;
        let resident = self.gauge_family(
            "sluicegate_rank_resident_sessions",
            "Conversations that are kept in its KV memory.",
            by_rank,
        )?;
        let attempts = self.counter_family("sluicegate_rank_attempts_total", "Attempts sent to it.", by_rank)?;
        let delivered = self.counter_family(
            "sluicegate_rank_delivered_tokens_total",
            "Prompt tokens that it had cached.",
            by_rank,
        )?;
        for (name, pool) in status.pools_with_prefill() {
            for (backend, rank) in
                pool.backends.iter().flat_map(|backend| backend.ranks.iter().map(move |rank| (backend, rank)))
            {
                let labels = &[&name, &backend.url, &rank.rank.to_string()];
                limit.with_label_values(labels).set(rank.load.limit.into());
                in_flight.with_label_values(labels).set(rank.load.in_flight.into());
                resident.with_label_values(labels).set(rank.load.resident_sessions as f64);
                attempts.with_label_values(labels).inc_by(rank.attempts as f64);
                delivered.with_label_values(labels).inc_by(rank.cache_usage.delivered_cached_tokens as f64);
            }
        }
        Ok(())
    }

    pub(super) fn add_handoffs(&self, status: &GatewayStatus) -> Result<()> {
        let handoffs = self.counter_family(
            "sluicegate_handoffs_total",
            "Attempts in a pool with prefill engines, by whether they were handed off, or why not.",
            &["pool", "result"],
        )?;
        for (name, pool) in &status.pools {
            for (result, count) in pool.prefill.iter().flat_map(|prefill| &prefill.handoffs) {
                handoffs.with_label_values(&[&**name, (*result).into()]).inc_by(*count as f64);
            }
        }
        Ok(())
    }

    pub(super) fn add_pools(&self, status: &GatewayStatus) -> Result<()> {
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
        for (name, pool) in status.pools_with_prefill() {
            let name = &name;
            queued.with_label_values(&[name]).set(pool.queued as f64);
            demand.with_label_values(&[name]).set(pool.demand);
            pool.discovery
                .iter()
                .for_each(|discovery| stale.with_label_values(&[name]).set(discovery.problem.is_some().into()));
            for backend in &pool.backends {
                let labels = &[&**name, &backend.url];
                up.with_label_values(labels).set((backend.health == "up").into());
                open.with_label_values(labels).set((backend.breaker != "closed").into());
                limit.with_label_values(labels).set(backend.load.limit.into());
                in_flight.with_label_values(labels).set(backend.load.in_flight.into());
                attempts.with_label_values(labels).inc_by(backend.attempts as f64);
                failures.with_label_values(labels).inc_by(backend.failures as f64);
                predicted.with_label_values(labels).inc_by(backend.cache_usage.predicted_cached_tokens as f64);
                delivered.with_label_values(labels).inc_by(backend.cache_usage.delivered_cached_tokens as f64);
                for (reason, count) in &backend.chosen_for {
                    chosen.with_label_values(&[&**name, &backend.url, (*reason).into()]).inc_by(*count as f64);
                }
            }
        }
        Ok(())
    }
}
