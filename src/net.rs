//! Outgoing HTTP connections.
//!
//! A connection has no task of its own: whoever waits for its reply drives it. So an event crosses
//! from engine to caller within one task, and dropping a reply closes its socket at once.

mod bell;

use std::{
    fmt::Debug,
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body::Body;
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
    time::timeout,
};

use tokio_rustls::TlsConnector;

use self::bell::Bell;
use crate::{
    descriptors,
    policy::{ClientTls, Endpoint, Pool},
    tls,
    wire::{edit::Spliced, headers},
};

/// What hyper may buffer for one connection, each way. A caller that stops reading makes it keep that much.
pub const MAX_BUFFER: usize = 80 << 10;
/// A connection that is still busy after this many turns lets other tasks run.
const MAX_TURNS: usize = 16;

/// A byte stream in both directions.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Opens streams. Tests put in-memory pipes here, to run the whole gateway in virtual time.
pub trait Network: Debug + Send + Sync {
    /// Connects to a host by name or address.
    fn connect<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Box<dyn Io>>>;

    /// Every address of a name.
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

/// A stream to `endpoint`, under TLS if it asks for that. Without `tls`, the system's roots are trusted.
pub async fn dial(network: &dyn Network, endpoint: &Endpoint, tls: Option<&ClientTls>) -> io::Result<Box<dyn Io>> {
    let stream = network.connect(endpoint.host(), endpoint.port()).await?;
    if !endpoint.is_tls() {
        return Ok(stream);
    }
    let config = tls
        .and_then(|tls| tls.config.0.clone())
        .map_or_else(|| tls::client(None, None), Ok)
        .map_err(io::Error::other)?;
    let name = tls.and_then(|tls| tls.server_name.as_deref()).unwrap_or(endpoint.host()).to_owned();
    Ok(Box::new(
        Box::pin(TlsConnector::from(config).connect(name.try_into().map_err(io::Error::other)?, stream)).await?,
    ))
}

/// One HTTP/1.1 connection.
pub struct Connection {
    sender: http1::SendRequest<Spliced>,
    driver: Option<BoxFuture<'static, hyper::Result<()>>>,
    /// Says when the driver has work. `waker` rings it.
    bell: Arc<Bell>,
    waker: Waker,
}

impl Connection {
    pub async fn open(network: &dyn Network, endpoint: &Endpoint, tls: Option<&ClientTls>) -> io::Result<Self> {
        let stream = dial(network, endpoint, tls).await?;
        let handshake = http1::Builder::new().max_buf_size(MAX_BUFFER).handshake(TokioIo::new(stream));
        let ((sender, driver), bell) = (handshake.await.map_err(io::Error::other)?, Bell::new());
        Ok(Self { sender, driver: Some(Box::pin(driver.with_upgrades())), waker: bell.clone().into(), bell })
    }

    /// Whether the last exchange is over and the peer has not closed.
    pub fn is_ready(&mut self) -> bool {
        let _idle = self.poll_beside(&Context::from_waker(Waker::noop()), |_| Poll::<()>::Pending);
        self.driver.is_some() && self.sender.is_ready()
    }

    /// The request is on its way at once, so that the future need not hold it.
    pub fn send(&mut self, request: Request<Spliced>) -> impl Future<Output = hyper::Result<Response<Incoming>>> {
        let response = self.sender.send_request(request);
        self.drive_for(response)
    }

    /// Runs the connection until `future`, which waits on it, is done.
    pub async fn drive_for<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|cx| self.poll_beside(cx, |cx| future.as_mut().poll(cx))).await
    }

    /// One small exchange, read whole.
    pub async fn fetch(&mut self, endpoint: &Endpoint, mut request: Request<Bytes>) -> io::Result<Response<Bytes>> {
        const MAX_REPLY: usize = 8 << 20;
        request.headers_mut().insert(header::HOST, headers::value(endpoint.authority().to_owned()));
        let response = self.send(request.map(|body| Spliced::new(&body, []))).await.map_err(io::Error::other)?;
        let (head, mut body) = response.into_parts();
        let mut bytes = BytesMut::new();
        while let Some(data) = poll_fn(|cx| self.poll_data(&mut body, cx)).await.map_err(io::Error::other)? {
            if bytes.len() + data.len() > MAX_REPLY {
                return Err(io::Error::other("the reply is larger than 8 MiB"));
            }
            bytes.extend_from_slice(&data);
        }
        Ok(Response::from_parts(head, bytes.freeze()))
    }

    /// The next data of `body`, which must be this connection's.
    pub fn poll_data(&mut self, body: &mut Incoming, cx: &Context<'_>) -> Poll<hyper::Result<Option<Bytes>>> {
        // Only the driver feeds the body, and it has just run, so the body need wake nobody.
        let mut next = || Pin::new(&mut *body).poll_frame(&mut Context::from_waker(Waker::noop()));
        // Trailers come last, and are of no use.
        self.poll_beside(cx, |_| next()).map(|frame| Ok(frame.transpose()?.and_then(|frame| frame.into_data().ok())))
    }

    /// Runs the driver whenever it has work, until `poll` is ready.
    fn poll_beside<T>(&mut self, cx: &Context<'_>, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
        let mut own = Context::from_waker(&self.waker);
        for _ in 0..MAX_TURNS {
            if self.bell.attend() {
                // Its errors reach the response or its body, so its own result says nothing more.
                self.driver.take_if(|driver| driver.as_mut().poll(&mut own).is_ready());
            }
            let result = poll(&mut own);
            if result.is_ready() || self.bell.leave(cx.waker()) {
                return result;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

/// A `GET` of `path` on `endpoint`.
pub fn get(endpoint: &Endpoint, path: &str, credential: Option<&HeaderValue>) -> Request<Bytes> {
    let mut request = Request::new(Bytes::new());
    *request.uri_mut() = format!("{}{path}", endpoint.base()).parse().unwrap_or_default();
    request.headers_mut().extend(credential.map(|value| (header::AUTHORIZATION, value.clone())));
    request
}

/// A `POST` of `json`.
pub fn post(endpoint: &Endpoint, path: &str, credential: Option<&HeaderValue>, json: Bytes) -> Request<Bytes> {
    let mut request = get(endpoint, path, credential);
    (*request.method_mut(), *request.body_mut()) = (Method::POST, json);
    request.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
    request
}

/// One exchange on a connection of its own, for the gateway's own small requests. The caller bounds the time.
pub async fn fetch(
    network: &dyn Network,
    endpoint: &Endpoint,
    tls: Option<&ClientTls>,
    request: Request<Bytes>,
) -> io::Result<Response<Bytes>> {
    Connection::open(network, endpoint, tls).await?.fetch(endpoint, request).await
}

/// Whether an engine that has just failed a request is no longer there at all.
pub async fn is_dead(network: &dyn Network, endpoint: &Endpoint, pool: &Pool) -> bool {
    /// A dead process's port refuses at once. Anything slower is not known to be dead.
    const POST_MORTEM: Duration = Duration::from_millis(250);
    let request = get(endpoint, pool.health.path.0.as_str(), pool.api_key.as_ref().map(|key| &key.0));
    match timeout(POST_MORTEM, fetch(network, endpoint, pool.tls.as_ref(), request)).await {
        // It has restarted and is loading, or it is a gateway that has lost its own engine.
        Ok(Ok(response)) => response.status() == StatusCode::SERVICE_UNAVAILABLE,
        Ok(Err(error)) => !descriptors::ran_out(&error),
        Err(_) => false,
    }
}

/// The innermost cause of an error, which is the one that tells an operator what happened.
pub fn cause(mut error: &(dyn std::error::Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let inner = error.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
    inner.map_or_else(|| error.to_string(), tls::explain)
}
