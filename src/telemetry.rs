//! Metrics, the access log and spans, all made from one record of each request.
//!
//! A request only ever appends to a bounded buffer. If a log or a collector cannot keep up, records
//! are dropped and counted.

mod access;
mod export;
mod finished;
mod metrics;
mod observe;
mod sink;
mod spans;

use std::{io::Write, sync::Arc};

pub use self::{export::Exporter, metrics::Metrics, observe::Observe, sink::Sink};
use self::{export::Tracing, finished::Finished};
use crate::{net::Network, policy::Settings};

pub struct Telemetry {
    pub metrics: Metrics,
    pub access_log: Option<Sink>,
    pub exporter: Option<Exporter>,
}

impl Telemetry {
    pub fn new(policy: &Settings, network: Arc<dyn Network>, log: Box<dyn Write + Send>) -> Result<Self, String> {
        let tracing = Tracing::configure(&policy.telemetry, |name| std::env::var(name).ok())?;
        Ok(Self {
            metrics: Metrics::new().map_err(|error| error.to_string())?,
            access_log: policy
                .telemetry
                .access_log
                .then(|| Sink::start(log))
                .transpose()
                .map_err(|error| error.to_string())?,
            exporter: tracing.map(|tracing| Exporter::new(tracing, network)).transpose()?,
        })
    }

    fn emit(&self, finished: &Finished<'_>) {
        self.metrics.record(finished);
        if let Some(log) = &self.access_log {
            log.push(&access::line(finished));
        }
        if let Some(exporter) = self.exporter.as_ref().filter(|_| finished.record.trace.sampled == Some(true)) {
            exporter.push(finished);
        }
    }
}
