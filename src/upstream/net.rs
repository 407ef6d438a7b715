//! Outgoing connections over TCP and TLS, and a small HTTP client for the gateway's own requests, such as health
//! checks.

mod connection;
mod proxy;

use std::{fmt::Debug, io, net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
    time::timeout,
};
use tokio_rustls::TlsConnector;

pub use self::{connection::Connection, proxy::ThroughProxy};
use crate::{
    call::backend::Backend,
    policy::{ClientTls, Endpoint, PoolConfig, tls},
    protocol::headers,
    runtime::descriptors,
};

/// A bidirectional byte stream.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Opens connections and resolves names. Tests substitute in-memory pipes, to run the whole gateway in virtual time.
pub trait Network: Debug + Send + Sync {
    /// Connects to a host by name or address.
    fn connect<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Box<dyn Io>>>;

    /// Resolves a host to all of its addresses.
    fn resolve<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move { Ok(lookup_host((host, port)).await?.collect()) })
    }
}

/// The real network.
#[derive(Debug)]
pub struct Tcp;

impl Network for Tcp {
    fn connect<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Box<dyn Io>>> {
        Box::pin(async move {
            let stream = TcpStream::connect((host, port)).await?;
            stream.set_nodelay(true)?;
            Ok(Box::new(stream) as Box<dyn Io>)
        })
    }
}

/// Connects to `endpoint`, with a TLS handshake if it is `https://`. Without `tls`, the system's roots are trusted.
pub async fn dial(network: &dyn Network, endpoint: &Endpoint, tls: Option<&ClientTls>) -> io::Result<Box<dyn Io>> {
    dial_with_alpn(network, endpoint, tls, None).await
}

/// Like [`dial`], for a connection that will speak HTTP/2.
pub async fn dial_http2(
    network: &dyn Network,
    endpoint: &Endpoint,
    tls: Option<&ClientTls>,
) -> io::Result<Box<dyn Io>> {
    dial_with_alpn(network, endpoint, tls, Some("h2")).await
}

async fn dial_with_alpn(
    network: &dyn Network,
    endpoint: &Endpoint,
    tls: Option<&ClientTls>,
    protocol: Option<&str>,
) -> io::Result<Box<dyn Io>> {
    let stream = network.connect(endpoint.host(), endpoint.port()).await?;
    if !endpoint.is_tls() {
        return Ok(stream);
    }
    let mut config = tls
        .and_then(|tls| tls.config.0.clone())
        .map_or_else(|| tls::client_config(None, None), Ok)
        .map_err(io::Error::other)?;
    if let Some(protocol) = protocol {
        std::sync::Arc::make_mut(&mut config).alpn_protocols = vec![protocol.into()];
    }
    let name = tls.and_then(|tls| tls.server_name.as_deref()).unwrap_or(endpoint.host()).to_owned();
    Ok(Box::new(
        Box::pin(TlsConnector::from(config).connect(name.try_into().map_err(io::Error::other)?, stream)).await?,
    ))
}

/// Builds a `GET` of `path` on `endpoint`.
pub fn get(endpoint: &Endpoint, path: &str, credential: Option<&HeaderValue>) -> Request<Bytes> {
    let mut request = Request::new(Bytes::new());
    *request.uri_mut() = format!("{}{path}", endpoint.base()).parse().unwrap_or_default();
    request.headers_mut().extend(credential.map(|value| (header::AUTHORIZATION, value.clone())));
    request
}

/// Builds a `POST` with a JSON body.
pub fn post(endpoint: &Endpoint, path: &str, credential: Option<&HeaderValue>, json: Bytes) -> Request<Bytes> {
    let mut request = get(endpoint, path, credential);
    (*request.method_mut(), *request.body_mut()) = (Method::POST, json);
    request.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
    request
}

/// Sends one request on a new connection, and buffers the response. The caller must apply a timeout.
pub async fn fetch(
    network: &dyn Network,
    endpoint: &Endpoint,
    tls: Option<&ClientTls>,
    request: Request<Bytes>,
) -> io::Result<Response<Bytes>> {
    Connection::open(network, endpoint, tls).await?.fetch(endpoint, request).await
}

/// Fetches `path` from a backend, with that backend's credential and TLS identity. The caller must apply a timeout.
pub async fn get_from(network: &dyn Network, backend: &Backend, path: &str) -> io::Result<Response<Bytes>> {
    let request = get(&backend.endpoint, path, backend.credential.as_ref());
    fetch(network, &backend.endpoint, backend.tls.as_ref(), request).await
}

/// The innermost cause of an error, which is the one that tells an operator what happened.
pub fn root_cause(mut error: &(dyn std::error::Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let inner = error.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
    inner.map_or_else(|| error.to_string(), tls::explain)
}

/// Probes an engine that has just failed a request, to tell a crash from a failure of that request alone.
pub async fn is_dead(network: &dyn Network, backend: &Backend, pool: &PoolConfig) -> bool {
    /// A dead process's port refuses connections at once, so a slower probe is inconclusive.
    const PROBE_TIMEOUT: Duration = Duration::from_millis(250);
    if backend.provider.is_some() {
        return false;
    }
    match timeout(PROBE_TIMEOUT, get_from(network, backend, pool.health.path.0.as_str())).await {
        // A 503 means that the engine has restarted and is loading, or that it is a sidecar whose own engine is down.
        Ok(Ok(response)) => response.status() == StatusCode::SERVICE_UNAVAILABLE,
        Ok(Err(error)) => !descriptors::are_exhausted(&error),
        Err(_) => false,
    }
}
