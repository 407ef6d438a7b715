//! Metrics, the access log, spans and the live page's history, all made from one record of each request.
//!
//! A request only ever appends to a bounded buffer. If a log or a collector cannot keep up, records
//! are dropped and counted.

mod access;
mod export;
pub mod finished;
mod history;
mod log_writer;
mod metrics;
mod spans;

use std::{
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokio::time::Instant;

pub use self::{export::Exporter, history::View, log_writer::LogWriter, metrics::Metrics};
use self::{export::Tracing, finished::Finished, history::History};
use crate::{
    policy,
    policy::{Settings, Slo},
    upstream::net::Network,
};

pub struct Telemetry {
    pub metrics: Metrics,
    pub history: History,
    pub access_log: LogWriter,
    logs_access: AtomicBool,
    pub exporter: Option<Exporter>,
}

impl Telemetry {
    pub fn new(policy: &Settings, network: Arc<dyn Network>, log: Box<dyn Write + Send>) -> Result<Self, String> {
        let tracing = Tracing::configure(&policy.telemetry, |name| std::env::var(name).ok())?;
        let telemetry = Self {
            metrics: Metrics::new().map_err(|error| error.to_string())?,
            history: History::new(Instant::now()),
            access_log: LogWriter::start(log).map_err(|error| error.to_string())?,
            logs_access: AtomicBool::default(),
            exporter: tracing.map(|tracing| Exporter::new(tracing, network)).transpose()?,
        };
        telemetry.reconfigure(&policy.telemetry);
        Ok(telemetry)
    }

    pub fn reconfigure(&self, policy: &policy::TelemetryConfig) {
        self.logs_access.store(policy.access_log, Relaxed);
        self.exporter.iter().for_each(|exporter| exporter.reconfigure(policy));
    }

    /// The share of new traces to sample, if tracing is on.
    pub fn sample_ratio(&self, policy: &policy::TelemetryConfig) -> Option<f64> {
        self.exporter.as_ref().map(|exporter| policy.sample.map_or(exporter.sample, |share| share.0))
    }

    pub fn emit(&self, finished: &Finished<'_>, slo: Slo) {
        self.metrics.record(finished, slo);
        self.history.record(finished);
        if self.logs_access.load(Relaxed) {
            self.access_log.push(&access::line(finished));
        }
        if let Some(exporter) = self.exporter.as_ref().filter(|_| finished.record.trace.sampled == Some(true)) {
            exporter.push(finished);
        }
    }
}
