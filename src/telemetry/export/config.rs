//! The settings for span export, from the policy and from OpenTelemetry's standard variables.
//!
//! Platforms inject those variables into every Pod, so no value of theirs stops the gateway. As the specification asks,
//! one that is invalid is logged and ignored.

use std::{fmt::Display, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;

use crate::{
    call::timeline::Sampler,
    policy::{self, ClientTls, Collector, Endpoint, OtlpProtocol},
};

const TRACES_PATH: &str = "/v1/traces";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Where and how to export spans.
#[derive(Debug)]
pub struct ExportConfig {
    pub collector: Endpoint,
    /// The path to post to over HTTP.
    pub path: String,
    pub protocol: OtlpProtocol,
    pub headers: HeaderMap,
    pub uses_gzip: bool,
    /// The time allowed for one batch, with its retries.
    pub timeout: Duration,
    pub tls: Option<ClientTls>,
    /// Used unless the policy sets `sample`.
    pub sampler: Sampler,
}

impl ExportConfig {
    /// The policy overrides the variables. `None` if neither names a usable collector.
    pub fn new(policy: &policy::TelemetryConfig, lookup: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let variables = OtelVariables(lookup);
        if variables.is("OTEL_SDK_DISABLED", "true") || variables.is("OTEL_TRACES_EXPORTER", "none") {
            return None;
        }
        let collector = policy.otlp_endpoint.clone().or_else(|| variables.otlp("ENDPOINT", str::parse::<Collector>))?;
        let is_path_final = collector.0.base().ends_with(TRACES_PATH)
            || policy.otlp_endpoint.is_none() && variables.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").is_some();
        let path = format!("{}{}", collector.0.base(), if is_path_final { "" } else { TRACES_PATH });
        let by_port = if collector.has_grpc_port() { OtlpProtocol::Grpc } else { OtlpProtocol::Http };
        Some(Self {
            path: if path.is_empty() { "/".to_owned() } else { path },
            protocol: policy.otlp_protocol.or_else(|| variables.otlp("PROTOCOL", str::parse)).unwrap_or(by_port),
            headers: variables.otlp("HEADERS", parse_headers).unwrap_or_default(),
            uses_gzip: variables.otlp("COMPRESSION", parse_compression).unwrap_or(false),
            timeout: variables.otlp("TIMEOUT", parse_timeout).unwrap_or(DEFAULT_TIMEOUT),
            tls: collector.0.is_tls().then(|| variables.tls()).flatten(),
            sampler: variables.sampler(),
            collector: collector.0,
        })
    }
}

/// Reads variables by name. One that is empty counts as unset.
struct OtelVariables<F>(F);

impl<F: Fn(&str) -> Option<String>> OtelVariables<F> {
    fn get(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn is(&self, name: &str, wanted: &str) -> bool {
        self.get(name).is_some_and(|value| value.eq_ignore_ascii_case(wanted))
    }

    fn parse<T, E: Display>(&self, name: &str, parse: impl Fn(&str) -> Result<T, E>) -> Option<T> {
        parse(&self.get(name)?).inspect_err(|problem| tracing::warn!(%problem, "{name} is ignored")).ok()
    }

    /// An exporter's setting. The variable for traces overrides the general one.
    fn otlp<T, E: Display>(&self, setting: &str, parse: impl Fn(&str) -> Result<T, E>) -> Option<T> {
        self.parse(&format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"), &parse)
            .or_else(|| self.parse(&format!("OTEL_EXPORTER_OTLP_{setting}"), &parse))
    }

    fn tls(&self) -> Option<ClientTls> {
        let [ca, cert, key] =
            ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"].map(|name| self.otlp(name, str::parse));
        let loaded = ClientTls { ca, cert, key, ..ClientTls::default() }.loaded();
        loaded
            .inspect_err(|problem| tracing::warn!(problem, "the certificates in OTEL_EXPORTER_OTLP_* are ignored"))
            .ok()
    }

    fn sampler(&self) -> Sampler {
        let ratio = |text: &str| {
            text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio)).ok_or("it is not a number from 0 to 1")
        };
        let sampler = self.parse("OTEL_TRACES_SAMPLER", |name| {
            let name = name.to_lowercase();
            let ratio = match name.trim_start_matches("parentbased_") {
                "always_on" => 1.0,
                "always_off" => 0.0,
                "traceidratio" => self.parse("OTEL_TRACES_SAMPLER_ARG", ratio).unwrap_or(1.0),
                _ => return Err(format!("the sampler `{name}` is not supported")),
            };
            Ok(Sampler { ratio, follows_parent: name.starts_with("parentbased_") })
        });
        sampler.unwrap_or(Sampler { ratio: 1.0, follows_parent: true })
    }
}

/// Parses `name=value,name=value`, in which values are percent-encoded. An error does not repeat them, since they hold keys.
fn parse_headers(text: &str) -> Result<HeaderMap, &'static str> {
    let header = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let mut value = HeaderValue::try_from(percent_decode_str(value.trim()).collect::<Vec<u8>>()).ok()?;
        value.set_sensitive(true);
        Some((name.trim().parse::<HeaderName>().ok()?, value))
    };
    let pairs = text.split(',').filter(|pair| !pair.trim().is_empty());
    pairs.map(header).collect::<Option<_>>().ok_or("it is not a list of `name=value`")
}

fn parse_compression(text: &str) -> Result<bool, &'static str> {
    match text.to_lowercase().as_str() {
        "gzip" => Ok(true),
        "none" => Ok(false),
        _ => Err("only `gzip` and `none` are supported"),
    }
}

/// Zero means no limit.
fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let millis: u32 = text.parse().map_err(|_| "it is not a whole number of milliseconds")?;
    Ok(Duration::from_millis(if millis == 0 { u32::MAX } else { millis }.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GENERAL: (&str, &str) = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://jaeger:4318/");

    fn configure(variables: &[(&str, &str)]) -> Option<ExportConfig> {
        let variable =
            |name: &str| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| (*value).to_owned());
        ExportConfig::new(&policy::TelemetryConfig::default(), variable)
    }

    #[test]
    fn the_standard_variables_work() {
        let url = |variables: &[_]| configure(variables).map(|it| format!("{}{}", it.collector.authority(), it.path));
        assert_eq!(url(&[]), None);
        assert_eq!(url(&[GENERAL]).unwrap(), "jaeger:4318/v1/traces");
        assert_eq!(url(&[GENERAL, ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://c:1/spans")]).unwrap(), "c:1/spans");
        assert_eq!(url(&[GENERAL, ("OTEL_SDK_DISABLED", "TRUE")]), None);

        let config = configure(&[GENERAL, ("OTEL_EXPORTER_OTLP_HEADERS", "x-key = a%20b,x-team=c=d")]).unwrap();
        assert_eq!([&config.headers["x-key"], &config.headers["x-team"]], ["a b", "c=d"]);
        assert!(configure(&[GENERAL, ("OTEL_EXPORTER_OTLP_TIMEOUT", "0")]).unwrap().timeout > Duration::from_hours(24));
    }

    #[test]
    fn samplers_follow_the_specification() {
        for (name, argument, ratio, follows_parent) in [
            ("parentbased_traceidratio", "0.25", 0.25, true),
            ("TraceIdRatio", "0.5", 0.5, false),
            ("traceidratio", "half", 1.0, false),
            ("traceidratio", "2", 1.0, false),
            ("always_off", "", 0.0, false),
            ("parentbased_always_off", "", 0.0, true),
            ("always_on", "0.1", 1.0, false),
            ("jaeger_remote", "endpoint=x", 1.0, true),
        ] {
            let config = configure(&[GENERAL, ("OTEL_TRACES_SAMPLER", name), ("OTEL_TRACES_SAMPLER_ARG", argument)]);
            assert_eq!(config.unwrap().sampler, Sampler { ratio, follows_parent }, "{name}");
        }
    }

    #[test]
    fn grpc_is_chosen_by_the_protocol_or_else_by_its_port() {
        let protocol = |variables: &[_]| configure(variables).unwrap().protocol;
        let grpc_port = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://jaeger:4317");
        assert_eq!(protocol(&[GENERAL, ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")]), OtlpProtocol::Grpc);
        assert_eq!(protocol(&[grpc_port]), OtlpProtocol::Grpc);
        assert_eq!(protocol(&[grpc_port, ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")]), OtlpProtocol::Http);
    }

    #[test]
    fn an_invalid_value_is_ignored() {
        for setting in ["PROTOCOL", "HEADERS", "COMPRESSION", "TIMEOUT", "CERTIFICATE", "CLIENT_KEY"] {
            let name = format!("OTEL_EXPORTER_OTLP_{setting}");
            let config = configure(&[("OTEL_EXPORTER_OTLP_ENDPOINT", "https://c:1"), (&name, "-1 ?")]).unwrap();
            assert_eq!((config.protocol, config.timeout), (OtlpProtocol::Http, DEFAULT_TIMEOUT));
        }
        assert!(configure(&[("OTEL_EXPORTER_OTLP_ENDPOINT", "unix:///run/otel.sock")]).is_none());
    }
}
