//! Per-worker recording of finished requests.
//!
//! Counters that all workers write would bounce cache lines between cores on every request. So each worker counts in
//! its own shard, which is merged into the shared totals whenever they are read, and when the recorder is dropped.
//!
//! Locks are taken in this order: the list of shards or a request's timeline, a shard, and then the history or the access log.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use foldhash::fast::RandomState;
use indexmap::{Equivalent, IndexMap};
use parking_lot::Mutex;
use slab::Slab;

use super::{
    Telemetry, access_log,
    finished::Finished,
    history::{History, SeriesCursor},
    metrics::{PoolMetrics, TenantMetrics},
};
use crate::call::timeline::{PhaseKind, Timeline};

/// Records one worker's finished requests. Any thread may use it, but it is fast only while one does.
///
/// It is aligned to whole cache lines, so that two workers' `Arc<Recorder>` counts never share one.
#[repr(align(128))]
pub struct Recorder {
    pub telemetry: Arc<Telemetry>,
    shard: Arc<RecorderShard>,
}

/// One recorder's state. Its locks are contended only while the metrics or the live page are read.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct RecorderShard {
    /// What has been counted and not yet merged.
    state: Mutex<ShardState>,
    /// The requests whose callers are waiting. No other lock is taken while this one is held.
    open: Mutex<Slab<Timeline>>,
}

/// A request's entry among its recorder's open requests.
pub struct OpenRequestKey(usize);

/// Pool and tenant names come from the policy and never from a caller, so both maps grow only with the names
/// that reloads bring.
#[derive(Default)]
struct ShardState {
    /// By pool and tenant.
    tenants: IndexMap<(Box<str>, Box<str>), TenantShard, RandomState>,
    pools: IndexMap<Box<str>, PoolMetrics, RandomState>,
    /// Reused for each line of the access log.
    log_line: Vec<u8>,
}

/// One worker's counts of one tenant's requests to one pool.
struct TenantShard {
    /// An index into [`ShardState::pools`].
    pool_index: usize,
    metrics: TenantMetrics,
    history: SeriesCursor,
}

/// A borrowed pool and tenant, which looks up an owned pair without allocating.
#[derive(Hash)]
struct PoolAndTenant<'a>(&'a str, &'a str);

impl Equivalent<(Box<str>, Box<str>)> for PoolAndTenant<'_> {
    fn equivalent(&self, (pool, tenant): &(Box<str>, Box<str>)) -> bool {
        *self.0 == **pool && *self.1 == **tenant
    }
}

impl Recorder {
    pub(super) fn new(telemetry: Arc<Telemetry>) -> Self {
        let shard = Arc::<RecorderShard>::default();
        telemetry.shards.lock().push(shard.clone());
        Self { telemetry, shard }
    }

    /// Makes a request visible to the live page and the metrics before it has finished.
    pub fn open(&self, timeline: Timeline) -> OpenRequestKey {
        OpenRequestKey(self.shard.open.lock().insert(timeline))
    }

    #[expect(clippy::needless_pass_by_value, reason = "a key must not be used twice")]
    pub fn close(&self, key: OpenRequestKey) {
        self.shard.open.lock().remove(key.0);
    }

    /// Adds a request to the metrics, the history, the access log, the recording and, if it is sampled, the traces.
    pub fn record(&self, finished: &Finished<'_>) {
        let telemetry = &*self.telemetry;
        let totals = finished.record.totals(&finished.progress, finished.at);
        let (pool, tenant) = (finished.pool_label(), finished.tenant_label());

        let mut state = self.shard.state.lock();
        let ShardState { tenants, pools, log_line } = &mut *state;
        let index = tenants.get_index_of(&PoolAndTenant(pool, tenant)).unwrap_or_else(|| {
            let pool_entry = pools.entry(pool.into());
            let pool_index = pool_entry.index();
            pool_entry.or_default();
            let shard = TenantShard { pool_index, metrics: TenantMetrics::default(), history: SeriesCursor::default() };
            tenants.insert_full((pool.into(), tenant.into()), shard).0
        });
        let shard = &mut tenants[index];
        shard.metrics.record(&telemetry.metrics, finished);
        pools[shard.pool_index].record(&telemetry.metrics, finished, totals.get(PhaseKind::Queue));
        telemetry.history.record(&mut shard.history, finished);
        if telemetry.access_log_enabled.load(Relaxed) {
            access_log::write_line(log_line, finished, &totals);
            telemetry.access_log.push(log_line);
        }
        drop(state);
        if telemetry.is_recording.load(Relaxed)
            && let Some(recording) = telemetry.recording()
        {
            recording.record(finished);
        }

        if let Some(exporter) = telemetry.exporter.as_ref().filter(|_| finished.record.trace.sampled == Some(true)) {
            exporter.push(finished);
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.shard.flush_metrics();
        self.shard.flush_history(&self.telemetry.history);
        self.telemetry.shards.lock().retain(|shard| !Arc::ptr_eq(shard, &self.shard));
    }
}

impl RecorderShard {
    pub(super) fn open_requests(&self) -> Vec<Timeline> {
        self.open.lock().iter().map(|(_, timeline)| timeline.clone()).collect()
    }

    pub(super) fn flush_metrics(&self) {
        let mut state = self.state.lock();
        state.tenants.values_mut().for_each(|tenant| tenant.metrics.flush());
        state.pools.values_mut().for_each(PoolMetrics::flush);
    }

    pub(super) fn flush_history(&self, history: &History) {
        self.state.lock().tenants.values_mut().for_each(|tenant| history.flush(&mut tenant.history));
    }
}

#[cfg(test)]
mod tests {
    use std::{borrow::Cow, io, time::Duration};

    use http::Method;
    use serde_json::json;
    use tokio::time::Instant;

    use super::*;
    use crate::{
        Policy,
        call::timeline::{Timeline, TraceContext},
        protocol::route::Route,
        telemetry::{
            HistoryQuery,
            finished::{RequestEnd, RequestInfo},
        },
        upstream::net::Tcp,
    };

    fn record_one(recorder: &Recorder, at: Instant) {
        let timeline = Timeline::new(Route::of(&Method::GET, "/"), TraceContext::new(None, None), at);
        let finished = Finished {
            head: Cow::Owned(RequestInfo {
                scheme: "http",
                id: String::new(),
                method: Method::GET,
                path: String::new(),
            }),
            record: Cow::Borrowed(&timeline.for_telemetry()),
            progress: Cow::default(),
            status: None,
            ending: RequestEnd::Complete,
            at,
        };
        recorder.record(&finished);
    }

    #[test]
    fn counts_are_exact_across_live_and_dropped_recorders() {
        let policy: Policy = "pools: {p: {backends: a}}".parse().unwrap();
        let telemetry = Arc::new(Telemetry::new(&policy.settings, Arc::new(Tcp), Box::new(io::sink())).unwrap());
        let (live, dropped, start) = (telemetry.recorder(), telemetry.recorder(), Instant::now());
        for second in 0..30 {
            record_one(&live, start + Duration::from_secs(second));
            record_one(&dropped, start + Duration::from_secs(second));
        }
        drop(dropped);
        assert_eq!(telemetry.shards.lock().len(), 1);

        let query = HistoryQuery { window: Duration::from_mins(1), ..HistoryQuery::default() };
        // Reading twice must not count anything twice.
        for _ in 0..2 {
            let metrics = prometheus::TextEncoder::new().encode_to_string(&telemetry.gather_metrics(0)).unwrap();
            assert!(metrics.lines().any(|line| line.starts_with("sluicegate_requests_total") && line.ends_with(" 60")));
            assert!(!metrics.contains("sluicegate_tokens_total") && !metrics.contains("_bucket"), "{metrics}");
            let report = telemetry.history_report(
                &query,
                &"pools: {p: {backends: a}}".parse::<crate::Policy>().unwrap().settings,
                start + Duration::from_secs(30),
            );
            assert_eq!(json!(report)["requests"], 60);
        }
    }
}
