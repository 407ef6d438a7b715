//! One OTLP export request, over HTTP or gRPC, on the gateway's own network and TLS code.
//!
//! A unary gRPC call is an HTTP/2 `POST` with a five-byte prefix, and its status in the trailers. So hyper makes it.

use std::{
    io::{self, Write},
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use prost::Message;
use tokio::task::JoinSet;

use super::config::ExportConfig;
use crate::{
    policy::{ClientTls, OtlpProtocol},
    protocol::headers,
    upstream::net::{self, Network},
};

const GRPC_METHOD: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
/// A flag for compression, and the message's length.
const GRPC_PREFIX_BYTES: usize = 5;
/// `CANCELLED`, `DEADLINE_EXCEEDED`, `RESOURCE_EXHAUSTED`, `ABORTED`, `OUT_OF_RANGE`, `UNAVAILABLE` and `DATA_LOSS`.
const RETRYABLE_GRPC_CODES: [&str; 7] = ["1", "4", "8", "10", "11", "14", "15"];
const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// Why a collector did not take a batch.
pub struct ExportFailure {
    pub problem: String,
    /// The least time to wait before sending the batch again. `None` if it must not be sent again.
    pub retry_after: Option<Duration>,
}

impl ExportFailure {
    fn of_connection(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self { problem: net::root_cause(&*error.into()), retry_after: Some(Duration::ZERO) }
    }

    fn of_status(status: StatusCode, sent: &http::HeaderMap) -> Self {
        let wait = headers::retry_after(sent, SystemTime::now()).unwrap_or_default();
        let is_retryable = matches!(status.as_u16(), 429 | 502..=504);
        Self { problem: format!("the collector answered {status}"), retry_after: is_retryable.then_some(wait) }
    }
}

pub struct CollectorClient {
    pub network: Arc<dyn Network>,
    pub config: ExportConfig,
}

impl CollectorClient {
    /// The body of the request that exports `spans`.
    pub fn encode(&self, spans: &ExportTraceServiceRequest) -> io::Result<Bytes> {
        let mut message = spans.encode_to_vec();
        if self.config.uses_gzip {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(&message)?;
            message = encoder.finish()?;
        }
        if self.config.protocol == OtlpProtocol::Grpc {
            let length = u32::try_from(message.len()).map_err(io::Error::other)?.to_be_bytes();
            message = [&[u8::from(self.config.uses_gzip)][..], &length, &message].concat();
        }
        Ok(message.into())
    }

    pub async fn send(
        &self,
        body: Bytes,
        tls: Option<&ClientTls>,
    ) -> Result<ExportTraceServiceResponse, ExportFailure> {
        let message = match self.config.protocol {
            OtlpProtocol::Http => self.send_http(body, tls).await?,
            OtlpProtocol::Grpc => self.send_grpc(body, tls).await?,
        };
        // Some collectors answer a success with no body, or with one in JSON.
        Ok(ExportTraceServiceResponse::decode(message).unwrap_or_default())
    }

    async fn send_http(&self, body: Bytes, tls: Option<&ClientTls>) -> Result<Bytes, ExportFailure> {
        let request = self.post(&self.config.path, "application/x-protobuf", "content-encoding");
        let request = request.body(body).map_err(ExportFailure::of_connection)?;
        let response = net::fetch(&*self.network, &self.config.collector, tls, request).await;
        let (head, body) = response.map_err(ExportFailure::of_connection)?.into_parts();
        if head.status.is_success() { Ok(body) } else { Err(ExportFailure::of_status(head.status, &head.headers)) }
    }

    async fn send_grpc(&self, body: Bytes, tls: Option<&ClientTls>) -> Result<Bytes, ExportFailure> {
        let collector = &self.config.collector;
        let scheme = if collector.is_tls() { "https" } else { "http" };
        let uri = format!("{scheme}://{}{GRPC_METHOD}", collector.authority());
        let request = self.post(&uri, "application/grpc", "grpc-encoding").header(header::TE, "trailers");
        let request = request.body(Full::new(body)).map_err(ExportFailure::of_connection)?;

        let stream = net::dial_http2(&*self.network, collector, tls).await.map_err(ExportFailure::of_connection)?;
        let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await;
        let (mut sender, connection) = handshake.map_err(ExportFailure::of_connection)?;
        let mut driver = JoinSet::new();
        driver.spawn(connection);
        let (head, body) = sender.send_request(request).await.map_err(ExportFailure::of_connection)?.into_parts();
        if head.status != StatusCode::OK {
            return Err(ExportFailure::of_status(head.status, &head.headers));
        }
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(ExportFailure::of_connection)?;

        // A reply without a message has its status in the headers.
        let trailers = body.trailers().unwrap_or(&head.headers);
        let text = |name| trailers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let (code, message) = (text("grpc-status"), percent_encoding::percent_decode_str(text("grpc-message")));
        if code != "0" {
            return Err(ExportFailure {
                problem: format!("the collector answered gRPC status {code}: {:.200}", message.decode_utf8_lossy()),
                retry_after: RETRYABLE_GRPC_CODES.contains(&code).then_some(Duration::ZERO),
            });
        }
        let mut message = body.to_bytes();
        Ok(message.split_off(GRPC_PREFIX_BYTES.min(message.len())))
    }

    fn post(&self, uri: &str, content_type: &str, encoding_header: &str) -> http::request::Builder {
        let mut request = Request::post(uri)
            .header(header::CONTENT_TYPE, content_type)
            .header(header::USER_AGENT, concat!("sluicegate/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().into_iter().for_each(|sent| sent.extend(self.config.headers.clone()));
        if self.config.uses_gzip { request.header(encoding_header, "gzip") } else { request }
    }
}
