//! The whole gateway at one instant.

use std::sync::Arc;

use indexmap::IndexMap;
use serde::Serialize;

use crate::{
    app::App,
    dispatch::PoolStatus,
    telemetry::{Exporter, Sink},
};

#[derive(Debug, Serialize)]
pub struct Status {
    pub version: &'static str,
    pub ready: bool,
    pub in_flight: i64,
    pub buffered_bytes: usize,
    pub pools: IndexMap<Arc<str>, PoolStatus>,
    pub telemetry: TelemetryStatus,
}

#[derive(Debug, Serialize)]
pub struct TelemetryStatus {
    pub tracing: bool,
    pub collector_problem: Option<String>,
    pub dropped_traces: u64,
    pub dropped_log_lines: u64,
}

impl Status {
    pub fn of(app: &App) -> Self {
        let exporter = app.telemetry.exporter.as_ref();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            ready: app.readiness().is_ok(),
            in_flight: app.telemetry.metrics.in_flight.get(),
            buffered_bytes: app.buffers.held(),
            pools: app.pools.iter().map(|pool| (pool.name.clone(), pool.status())).collect(),
            telemetry: TelemetryStatus {
                tracing: exporter.is_some(),
                collector_problem: exporter.and_then(Exporter::problem),
                dropped_traces: exporter.map_or(0, Exporter::dropped),
                dropped_log_lines: app.telemetry.access_log.as_ref().map_or(0, Sink::dropped),
            },
        }
    }
}
