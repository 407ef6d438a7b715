//! Metrics, the access log, spans and the live page's history, all derived from one record of each finished request.
//!
//! Each worker records into its own [`Recorder`], and a reader merges the recorders before it reads. Log lines and
//! traces go into bounded queues: if the log or the collector cannot keep up, they are dropped and counted.

mod access_log;
mod export;
pub mod finished;
mod history;
mod log_writer;
mod metrics;
mod recorder;
mod recording;
mod spans;

use std::{
    io::Write,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use prometheus::proto::MetricFamily;
use tokio::time::Instant;

use self::{
    export::ExportConfig,
    finished::Finished,
    history::{History, HistoryReport, PendingRequest},
    metrics::Metrics,
    recorder::RecorderShard,
    recording::Recording,
};
pub use self::{
    export::SpanExporter,
    history::HistoryQuery,
    log_writer::LogWriter,
    recorder::{OpenRequestKey, Recorder},
    recording::RecordedRequest,
};
use crate::{call::timeline::Sampler, policy, policy::Settings, upstream::net::Network};

/// The telemetry that all workers share.
pub struct Telemetry {
    pub metrics: Metrics,
    history: History,
    /// The state of every live [`Recorder`].
    shards: Mutex<Vec<Arc<RecorderShard>>>,
    pub access_log: LogWriter,
    access_log_enabled: AtomicBool,
    /// Started when a policy first asks for it.
    recording: OnceLock<Option<Recording>>,
    is_recording: AtomicBool,
    /// `None` if tracing is off.
    pub exporter: Option<SpanExporter>,
}

impl Telemetry {
    pub fn new(policy: &Settings, network: Arc<dyn Network>, log: Box<dyn Write + Send>) -> Result<Self, String> {
        let export = ExportConfig::new(&policy.telemetry, |name| std::env::var(name).ok());
        let telemetry = Self {
            metrics: Metrics::new().map_err(|error| error.to_string())?,
            history: History::new(Instant::now()),
            access_log: LogWriter::start(log).map_err(|error| error.to_string())?,
            shards: Mutex::default(),
            access_log_enabled: AtomicBool::default(),
            recording: OnceLock::new(),
            is_recording: AtomicBool::default(),
            exporter: export.map(|config| SpanExporter::new(config, network)),
        };
        telemetry.reconfigure(&policy.telemetry);

        Ok(telemetry)
    }

    /// Applies the settings that a reload may change.
    pub fn reconfigure(&self, policy: &policy::TelemetryConfig) {
        self.access_log_enabled.store(policy.access_log, Relaxed);
        self.exporter.iter().for_each(|exporter| exporter.reconfigure(policy));
        if let Some(config) = &policy.record {
            let start = || {
                Recording::start(config)
                    .inspect_err(|error| tracing::error!(%error, "`telemetry.record` could not be started"))
                    .ok()
            };
            self.recording.get_or_init(start).iter().for_each(|recording| recording.set_file(config));
        }
        self.is_recording.store(policy.record.is_some(), Relaxed);
    }

    fn recording(&self) -> Option<&Recording> {
        self.recording.get()?.as_ref()
    }

    /// How many requests are missing from the recording, and why it cannot be written, if it cannot.
    pub fn recording_status(&self) -> (u64, Option<String>) {
        let problem = self.recording().filter(|_| self.is_recording.load(Relaxed)).and_then(Recording::problem);
        (self.recording().map_or(0, |recording| recording.writer.dropped()), problem)
    }

    /// Blocks until the access log and the recording are written, or their outputs are stuck.
    pub fn wait_until_written(&self) {
        self.access_log.wait_until_written();
        if let Some(recording) = self.recording() {
            recording.writer.wait_until_written();
        }
    }

    /// Which traces to sample, if tracing is on.
    pub fn sampler(&self, policy: &policy::TelemetryConfig) -> Option<Sampler> {
        self.exporter.as_ref().map(|exporter| exporter.sampler(policy))
    }

    /// Creates a recorder. Call this once for each worker thread.
    pub fn recorder(self: &Arc<Self>) -> Recorder {
        Recorder::new(self.clone())
    }

    /// The request metrics, including every request that has been recorded so far. `in_flight` is the value for the
    /// gauge of requests in flight.
    pub fn gather_metrics(&self, in_flight: usize) -> Vec<MetricFamily> {
        self.shards.lock().iter().for_each(|shard| shard.flush_metrics());
        self.metrics.gather(in_flight)
    }

    /// Summarises the recent requests that match `query`. This is slow, so run it on a blocking thread.
    pub fn history_report(&self, query: &HistoryQuery, policy: &Settings, now: Instant) -> HistoryReport {
        self.shards.lock().iter().for_each(|shard| shard.flush_history(&self.history));
        let mut open = Vec::new();
        self.visit_open_requests(now, |request| open.push(PendingRequest::of(request)));
        self.history.report(query, policy, &open, now)
    }

    /// Visits each request whose caller is waiting, as it would be recorded if that caller left `now`.
    pub fn visit_open_requests(&self, now: Instant, mut visit: impl FnMut(&Finished<'_>)) {
        let timelines: Vec<_> = self.shards.lock().iter().flat_map(|shard| shard.open_requests()).collect();
        for timeline in timelines {
            let record = timeline.for_telemetry();
            let request = Finished::so_far(&record, now);
            if request.is_awaited() && record.job_id.is_none() {
                visit(&request);
            }
        }
    }
}
