//! Exports spans to an OpenTelemetry collector.
//!
//! Workers queue records, and the spans are built here, off their threads. That is why the SDK's
//! batch processor is not used: it would need the spans built first.

mod config;
mod transport;

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use opentelemetry::{Key, KeyValue};
use opentelemetry_proto::{
    tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse},
    transform::{common::tonic::ResourceAttributesWithSchema, trace::tonic::group_spans_by_resource_and_scope},
};
use opentelemetry_sdk::Resource;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

pub use self::config::ExportConfig;
use self::transport::{CollectorClient, ExportFailure};
use super::{finished::Finished, spans::SpanBuilder};
use crate::{
    call::timeline::Sampler,
    policy::{self, ClientTls, OtlpProtocol},
    upstream::net::Network,
};

/// Each trace is one request, which makes about eight spans.
const MAX_QUEUED_TRACES: usize = 8192;
const MAX_BATCH_TRACES: usize = 256;
const EXPORT_INTERVAL: Duration = Duration::from_millis(200);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// A bounded queue of finished requests, which are turned into spans and sent in batches.
pub struct SpanExporter {
    client: CollectorClient,
    resource: ResourceAttributesWithSchema,
    /// Overrides the variables' certificates, and may change at a reload.
    policy_tls: Mutex<Option<ClientTls>>,
    queue: Mutex<VecDeque<Finished<'static>>>,
    /// Held while sending, so that the flush at shutdown waits for a batch in flight.
    sending: tokio::sync::Mutex<()>,
    problem: Mutex<Option<String>>,
    dropped: AtomicU64,
    rejected: AtomicU64,
}

impl SpanExporter {
    pub fn new(config: ExportConfig, network: Arc<dyn Network>) -> Self {
        Self {
            client: CollectorClient { network, config },
            resource: (&resource()).into(),
            policy_tls: Mutex::default(),
            queue: Mutex::default(),
            sending: tokio::sync::Mutex::default(),
            problem: Mutex::default(),
            dropped: AtomicU64::new(0),
            rejected: AtomicU64::new(0),
        }
    }

    pub(super) fn reconfigure(&self, policy: &policy::TelemetryConfig) {
        self.policy_tls.lock().clone_from(&policy.tls);
    }

    pub(super) fn sampler(&self, policy: &policy::TelemetryConfig) -> Sampler {
        policy.sample.map_or(self.client.config.sampler, |ratio| Sampler { ratio: ratio.0, follows_parent: true })
    }

    pub(super) fn push(&self, finished: &Finished<'_>) {
        let finished = finished.to_owned();
        let mut queue = self.queue.lock();
        if queue.len() < MAX_QUEUED_TRACES {
            queue.push_back(finished);
        } else {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// How many traces were lost, in whole or in part: to a full queue, a failed export or a rejection.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// How many spans the collector has rejected, from batches that it otherwise accepted.
    pub fn rejected_spans(&self) -> u64 {
        self.rejected.load(Relaxed)
    }

    /// What went wrong with the last export, if anything did.
    pub fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    /// Exports at a fixed interval, and never returns.
    pub async fn run(&self) {
        loop {
            sleep(EXPORT_INTERVAL).await;
            self.flush().await;
        }
    }

    /// Exports everything that is queued.
    pub async fn flush(&self) {
        let _sending = self.sending.lock().await;
        while let Some(batch) = self.next_batch() {
            let (builder, mut spans) = (SpanBuilder::new(), Vec::new());
            for finished in &batch {
                builder.build(finished, &mut spans);
            }
            let (trace_count, span_count) = (batch.len() as u64, spans.len() as u64);
            let resource_spans = group_spans_by_resource_and_scope(spans, &self.resource);
            let Some(response) = self.send_with_retries(&ExportTraceServiceRequest { resource_spans }).await else {
                self.dropped.fetch_add(trace_count, Relaxed);
                continue;
            };
            let partial = response.partial_success.unwrap_or_default();
            let rejected = u64::try_from(partial.rejected_spans).unwrap_or(0).min(span_count);
            self.rejected.fetch_add(rejected, Relaxed);
            // A collector does not say which spans it rejected, so the traces are counted in proportion.
            self.dropped.fetch_add((rejected * trace_count).div_ceil(span_count), Relaxed);
            self.set_problem(
                (rejected > 0).then(|| format!("the collector rejects spans: {:.200}", partial.error_message)),
            );
        }
    }

    fn next_batch(&self) -> Option<Vec<Finished<'static>>> {
        let mut queue = self.queue.lock();
        let count = queue.len().min(MAX_BATCH_TRACES);
        (count > 0).then(|| queue.drain(..count).collect())
    }

    /// Retries with exponential backoff and jitter, until the export's timeout.
    async fn send_with_retries(&self, spans: &ExportTraceServiceRequest) -> Option<ExportTraceServiceResponse> {
        let (body, config) = (self.client.encode(spans).ok()?, &self.client.config);
        let (deadline, mut backoff) = (Instant::now() + config.timeout, FIRST_BACKOFF);
        loop {
            let tls = self.policy_tls.lock().clone().or_else(|| config.tls.clone());
            let ExportFailure { problem, retry_after } =
                match timeout_at(deadline, self.client.send(body.clone(), tls.as_ref())).await {
                    Ok(Ok(response)) => return Some(response),
                    Ok(Err(failure)) => failure,
                    Err(_) => {
                        ExportFailure { problem: "the collector did not answer in time".to_owned(), retry_after: None }
                    }
                };
            self.set_problem(Some(if config.protocol == OtlpProtocol::Grpc {
                format!("{problem} (over gRPC; see `telemetry.otlp_protocol`)")
            } else {
                problem
            }));
            let pause = retry_after?.max(backoff.mul_f64(0.5 + fastrand::f64()));
            (Instant::now() + pause < deadline).then(|| sleep(pause))?.await;
            backoff = MAX_BACKOFF.min(2 * backoff);
        }
    }

    fn set_problem(&self, problem: Option<String>) {
        let before = std::mem::replace(&mut *self.problem.lock(), problem.clone());
        if let (None, Some(problem)) = (before, problem) {
            tracing::warn!(collector = %self.client.config.collector, problem, "exporting spans is failing");
        }
    }
}

/// The resource that the `OTEL_*` variables describe, with our own name in place of `unknown_service`.
fn resource() -> Resource {
    let name = Resource::builder().build().get(&Key::from_static_str("service.name"));
    let builder = Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    if name.is_none_or(|name| name.as_str().starts_with("unknown_service")) {
        builder.with_service_name("sluicegate")
    } else {
        builder
    }
    .build()
}
