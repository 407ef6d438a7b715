//! Exports spans to an OpenTelemetry collector, as OTLP over HTTP.
//!
//! Workers queue records, and the spans are built here, off their threads. That is why the SDK's
//! batch processor is not used: it would need the spans built first.

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, Uri};
use opentelemetry::{Key, KeyValue};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, RetryPolicy, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{Resource, trace::SpanExporter as _};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{finished::Finished, spans::SpanBuilder};
use crate::{
    policy,
    policy::{ClientTls, Collector, units::Fraction},
    upstream::{net, net::Network},
};

/// Each trace is one request, which makes about eight spans.
const MAX_QUEUED_TRACES: usize = 8192;
const MAX_BATCH_TRACES: usize = 256;
const EXPORT_INTERVAL: Duration = Duration::from_millis(200);

/// Where and how to export spans.
#[derive(Debug, PartialEq)]
pub struct ExportConfig {
    collector: Collector,
    /// The fraction of new traces to sample, unless the policy sets one.
    sample: f64,
    timeout: Duration,
    /// The files of the CA, the client certificate and its key.
    certificates: [Option<PathBuf>; 3],
}

impl ExportConfig {
    /// The policy overrides the `OTEL_*` variables. `None` if neither names a collector.
    pub fn from_policy_and_env(
        policy: &policy::TelemetryConfig,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, String> {
        let variable =
            |name: &str| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let is = |name: &str, wanted: &str| variable(name).is_some_and(|value| value.eq_ignore_ascii_case(wanted));
        // A variable for traces overrides the general one.
        let otlp = |setting: &str| {
            let names = [format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"), format!("OTEL_EXPORTER_OTLP_{setting}")];
            names.into_iter().find_map(|name| Some((variable(&name)?, name)))
        };
        if is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") {
            return Ok(None);
        }
        let collector = match (&policy.otlp_endpoint, otlp("ENDPOINT")) {
            (Some(collector), _) => collector.clone(),
            (None, Some((url, name))) => {
                let collector = if name.contains("TRACES") { Collector::exactly(&url) } else { url.parse() };
                collector.map_err(|problem| format!("{name}: {problem}"))?
            }
            (None, None) => return Ok(None),
        };
        if let Some((protocol, name)) =
            otlp("PROTOCOL").filter(|(protocol, _)| !protocol.eq_ignore_ascii_case("http/protobuf"))
        {
            return Err(format!(
                "{name} is `{protocol}`, but spans are sent as `http/protobuf`, not gRPC or JSON; set that, with the collector's HTTP port (normally 4318)"
            ));
        }
        let sampler = variable("OTEL_TRACES_SAMPLER").unwrap_or_default();
        let sample = match variable("OTEL_TRACES_SAMPLER_ARG") {
            _ if sampler.ends_with("always_off") => Fraction(0.0),
            Some(share) if sampler.ends_with("traceidratio") => {
                share.parse().map_err(|problem| format!("OTEL_TRACES_SAMPLER_ARG: {problem}"))?
            }
            _ => Fraction(1.0),
        };
        let timeout =
            Duration::from_millis(otlp("TIMEOUT").and_then(|(millis, _)| millis.parse().ok()).unwrap_or(10_000));
        let certificates = ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"].map(|name| Some(otlp(name)?.0.into()));
        Ok(Some(Self { collector, sample: sample.0, timeout, certificates }))
    }
}

/// A bounded queue of finished requests, which are turned into spans and sent in batches.
pub struct SpanExporter {
    /// Used if the policy sets no ratio.
    pub(super) default_sample_ratio: f64,
    otlp: opentelemetry_otlp::SpanExporter,
    client: Arc<CollectorClient>,
    queue: Mutex<VecDeque<Finished<'static>>>,
    /// Held while sending, so that the flush at shutdown waits for a batch in flight.
    sending: tokio::sync::Mutex<()>,
    dropped: AtomicU64,
}

impl SpanExporter {
    pub fn new(config: ExportConfig, network: Arc<dyn Network>) -> Result<Self, String> {
        let ExportConfig { collector, sample, timeout, certificates: [ca, cert, key] } = config;
        let env_tls = collector.0.is_tls().then(|| ClientTls { ca, cert, key, ..ClientTls::default() }.loaded());
        let env_tls = env_tls.transpose().map_err(|problem| format!("OTEL_EXPORTER_OTLP_*: {problem}"))?;
        let client = Arc::new(CollectorClient {
            network,
            collector,
            timeout,
            env_tls,
            policy_tls: Mutex::default(),
            problem: Mutex::default(),
        });
        let mut otlp = opentelemetry_otlp::SpanExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .with_endpoint(client.collector.0.to_string())
            .with_shared_http_client(client.clone())
            // The library's backoff would block the thread.
            .with_retry_policy(RetryPolicy::disabled())
            .build()
            .map_err(|error| format!("cannot export spans: {error}"))?;
        otlp.set_resource(&resource());
        Ok(Self {
            default_sample_ratio: sample,
            otlp,
            client,
            queue: Mutex::default(),
            sending: tokio::sync::Mutex::default(),
            dropped: AtomicU64::new(0),
        })
    }

    pub(super) fn reconfigure(&self, policy: &policy::TelemetryConfig) {
        self.client.policy_tls.lock().clone_from(&policy.tls);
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

    /// How many traces were lost, to a full queue or a failed export.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// Why the last export failed, if it did.
    pub fn problem(&self) -> Option<String> {
        self.client.problem.lock().clone()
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
            if self.otlp.export(spans).await.is_err() {
                self.dropped.fetch_add(batch.len() as u64, Relaxed);
            }
        }
    }

    fn next_batch(&self) -> Option<Vec<Finished<'static>>> {
        let mut queue = self.queue.lock();
        let count = queue.len().min(MAX_BATCH_TRACES);
        (count > 0).then(|| queue.drain(..count).collect())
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

/// The exporter's HTTP client, which uses the gateway's own network and TLS code.
#[derive(Debug)]
struct CollectorClient {
    network: Arc<dyn Network>,
    collector: Collector,
    timeout: Duration,
    env_tls: Option<ClientTls>,
    /// Overrides `env_tls`, and may change at a reload.
    policy_tls: Mutex<Option<ClientTls>>,
    problem: Mutex<Option<String>>,
}

#[async_trait::async_trait]
impl HttpClient for CollectorClient {
    async fn send_bytes(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let tls = self.policy_tls.lock().clone().or_else(|| self.env_tls.clone());
        let result =
            match timeout(self.timeout, net::fetch(&*self.network, &self.collector.0, tls.as_ref(), request)).await {
                Ok(Ok(response)) if response.status().is_success() => Ok(response),
                Ok(Ok(response)) => Err(format!("the collector answered {}", response.status())),
                Ok(Err(error)) => Err(net::root_cause(&error)),
                Err(_) => Err("the collector did not answer in time".to_owned()),
            };
        let problem = result.as_ref().err().cloned();
        let before = std::mem::replace(&mut *self.problem.lock(), problem.clone());
        if let (None, Some(problem)) = (before, problem) {
            tracing::warn!(collector = %self.collector.0, problem, "spans are being dropped");
        }
        Ok(result?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn configure(variables: &[(&str, &str)]) -> Result<Option<ExportConfig>, String> {
        let variable =
            |name: &str| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| (*value).to_owned());
        ExportConfig::from_policy_and_env(&policy::TelemetryConfig::default(), variable)
    }

    #[test]
    fn the_standard_variables_work() {
        let general = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://jaeger:4318/");
        let url = |variables: &[_]| configure(variables).unwrap().map(|tracing| tracing.collector.0.to_string());
        assert_eq!(url(&[]), None);
        assert_eq!(url(&[general]).unwrap(), "http://jaeger:4318/v1/traces");
        assert_eq!(
            url(&[general, ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://c:1/spans")]).unwrap(),
            "http://c:1/spans"
        );
        assert_eq!(url(&[general, ("OTEL_SDK_DISABLED", "TRUE")]), None);

        let ratio = [general, ("OTEL_TRACES_SAMPLER", "parentbased_traceidratio"), ("OTEL_TRACES_SAMPLER_ARG", "0.25")];
        assert_eq!(configure(&ratio).unwrap().map(|tracing| tracing.sample), Some(0.25));
    }

    #[test]
    fn asking_for_grpc_is_an_error() {
        let by_protocol =
            configure(&[("OTEL_EXPORTER_OTLP_ENDPOINT", "jaeger:1"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")]);
        let by_port = configure(&[("OTEL_EXPORTER_OTLP_ENDPOINT", "http://jaeger:4317")]);
        for error in [by_protocol.unwrap_err(), by_port.unwrap_err()] {
            assert!(
                error.starts_with("OTEL_EXPORTER_OTLP_") && error.contains("gRPC") && error.contains("4318"),
                "{error}"
            );
        }
    }
}
