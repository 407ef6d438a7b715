//! The `telemetry` section, with its defaults.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    address::{Collector, Endpoint},
    certificates::ClientTls,
    decode::present,
    units::{ByteSize, Fraction},
    values::OtlpProtocol,
};

/// Tracing and the access log.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Telemetry")]
pub struct TelemetryConfig {
    /// The OTLP collector to export spans to. The standard `OTEL_*` variables work too.
    pub otlp_endpoint: Option<Collector>,
    /// How spans are sent. By default as `OTEL_EXPORTER_OTLP_PROTOCOL` says, and otherwise over HTTP.
    pub otlp_protocol: Option<OtlpProtocol>,
    /// TLS settings for an `https://` collector.
    #[serde(deserialize_with = "present")]
    pub tls: Option<ClientTls>,
    /// Where a browser finds Jaeger, for the live page's links.
    pub jaeger_url: Option<Endpoint>,
    /// The fraction of requests that are traced. A caller's `traceparent` overrides it.
    pub sample: Option<Fraction>,
    /// Write a line of JSON to standard output for each request.
    pub access_log: bool,
    /// Write the times, lengths and keyed hashes of the traffic to a file, for `simulate`. It holds no text.
    #[serde(deserialize_with = "present")]
    pub record: Option<RecordConfig>,
}

/// A recording of the traffic.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Record")]
pub struct RecordConfig {
    /// The file. A relative path starts at the policy's folder.
    pub path: PathBuf,
    /// Recording stops when the file has reached this size.
    #[serde(default = "RecordConfig::default_max_size")]
    pub max_size: ByteSize,
}

impl RecordConfig {
    fn default_max_size() -> ByteSize {
        ByteSize(1 << 30)
    }
}

impl Default for TelemetryConfig {
    fn default() -> Self {
        Self {
            otlp_endpoint: None,
            otlp_protocol: None,
            tls: None,
            jaeger_url: None,
            sample: None,
            access_log: true,
            record: None,
        }
    }
}
