//! `/status`: a snapshot of the whole gateway. Field names are its JSON members.

use std::sync::Arc;

use indexmap::IndexMap;
use serde::Serialize;
use tokio::time::Instant;

use crate::{
    app::{App, ReloadStatus, UsageStatus},
    balance::PoolStatus,
    call::{
        drain::Stage,
        tenant::{Account, BucketLevel},
    },
    layers::{cache::CacheStatus, idempotency::IdempotencyStatus, jobs::JobsStatus},
    policy::{Money, PrefillConfig},
    store::StoreStatus,
    telemetry::SpanExporter,
    upstream::issuer::IssuerStatus,
};

#[derive(Debug, Serialize)]
pub struct GatewayStatus {
    pub version: &'static str,
    pub ready: bool,
    pub stage: Stage,
    pub warnings: Vec<String>,
    pub store: Option<StoreStatus>,
    pub issuers: Vec<IssuerStatus>,
    pub usage: Option<UsageStatus>,
    pub batches: Option<JobsStatus>,
    pub in_flight: usize,
    pub buffered_bytes: usize,
    pub reloads: ReloadStatus,
    pub pools: IndexMap<Arc<str>, PoolStatus>,
    /// The limits that all callers share.
    pub limits: AccountStatus,
    pub tenants: IndexMap<Arc<str>, AccountStatus>,
    /// How many tenants are being tracked under `tenants.default`.
    pub unlisted_tenants: usize,
    pub cache: Option<CacheStatus>,
    pub idempotency: IdempotencyStatus,
    /// By pool: attempts divided by requests, over the last 10 s.
    pub retry_amplification: IndexMap<Arc<str>, f64>,
    pub telemetry: TelemetryStatus,
}

/// What is left of a tenant's limits, or of the shared ones.
#[derive(Debug, Serialize)]
pub struct AccountStatus {
    pub in_flight: u32,
    /// The least that is left of any such budget. `None` where there is none.
    pub requests_remaining: Option<f64>,
    /// Negative if more tokens were used than the budget had.
    pub tokens_remaining: Option<f64>,
    /// By the kind of period.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub cost: IndexMap<&'static str, CostStatus>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub models: IndexMap<String, AccountStatus>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub pools: IndexMap<String, AccountStatus>,
}

/// One limit on cost, in its current period.
#[derive(Debug, Serialize)]
pub struct CostStatus {
    pub limit: Money,
    pub spent: Money,
    pub resets: jiff::Timestamp,
}

impl AccountStatus {
    fn of(account: &Account, now: Instant) -> Self {
        let (balance, (limits, scopes)) = (account.balance(now), account.scopes());
        let remaining = |levels| BucketLevel::lowest(levels).map(|level| level.remaining.floor());
        let cost = limits.cost.iter().zip(balance.cost).map(|(limit, it)| {
            (limit.per.name(), CostStatus { limit: limit.amount, spent: it.spent, resets: it.until })
        });
        let mut scopes =
            limits.scopes().zip(scopes).map(|((_, name, _), scope)| (name.to_owned(), Self::of(&scope, now)));
        Self {
            in_flight: account.in_flight(),
            requests_remaining: remaining(balance.requests),
            tokens_remaining: remaining(balance.tokens),
            cost: cost.collect(),
            models: scopes.by_ref().take(limits.models.len()).collect(),
            pools: scopes.collect(),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct TelemetryStatus {
    pub tracing: bool,
    pub collector_problem: Option<String>,
    pub dropped_traces: u64,
    pub rejected_spans: u64,
    pub dropped_log_lines: u64,
    pub dropped_recording_rows: u64,
    /// Why `telemetry.record` cannot be written, if it cannot.
    pub recording_problem: Option<String>,
}

impl GatewayStatus {
    pub fn of(app: &App) -> Self {
        let (current, now) = (app.current(), Instant::now());
        let tenants = current.tenants.listed().map(|(name, account)| (name.clone(), AccountStatus::of(account, now)));
        Self { tenants: tenants.collect(), ..Self::without_tenants(app) }
    }

    /// Each pool and each pool's prefill engines, under the names that they have in the metrics.
    pub fn pools_with_prefill(&self) -> impl Iterator<Item = (String, &PoolStatus)> {
        self.pools.iter().flat_map(|(name, pool)| {
            let prefill = pool.prefill.as_ref().map(|prefill| (PrefillConfig::pool_name(name), &prefill.pool));
            [(name.to_string(), pool)].into_iter().chain(prefill)
        })
    }

    /// Leaves `tenants` empty. There may be thousands, each behind a lock that its requests take.
    pub fn without_tenants(app: &App) -> Self {
        let (exporter, current, now) = (app.telemetry.exporter.as_ref(), app.current(), Instant::now());
        let (dropped_recording_rows, recording_problem) = app.telemetry.recording_status();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            ready: app.readiness().is_ok(),
            stage: app.drain.stage(),
            warnings: current.policy.warnings.clone(),
            store: current.store.as_ref().map(|store| store.client.status()),
            issuers: current.tenants.issuers().map(|issuer| issuer.status()).collect(),
            usage: app.accounting.status(&current),
            batches: app.jobs_under(&current.policy).map(|jobs| jobs.status()),
            in_flight: app.drain.in_flight(),
            buffered_bytes: app.buffers.used(),
            reloads: app.reloads.lock().clone(),
            pools: current
                .pools
                .iter()
                .map(|pool| {
                    (
                        pool.name.clone(),
                        PoolStatus {
                            prefill: current
                                .pools
                                .prefill_of(&pool.name)
                                .map(|prefill| prefill.prefill_status().into()),
                            ..pool.status()
                        },
                    )
                })
                .collect(),
            limits: AccountStatus::of(&current.tenants.overall, now),
            tenants: IndexMap::new(),
            unlisted_tenants: current.tenants.unlisted(),
            cache: current.caches.as_ref().map(|caches| caches.status()),
            idempotency: app.idempotency.status(now),
            retry_amplification: current
                .policy
                .pools
                .keys()
                .map(|pool| (pool.clone(), current.retries.amplification(pool, now)))
                .collect(),
            telemetry: TelemetryStatus {
                tracing: exporter.is_some(),
                collector_problem: exporter.and_then(SpanExporter::problem),
                dropped_traces: exporter.map_or(0, SpanExporter::dropped),
                rejected_spans: exporter.map_or(0, SpanExporter::rejected_spans),
                dropped_log_lines: app.telemetry.access_log.dropped(),
                dropped_recording_rows,
                recording_problem,
            },
        }
    }
}
