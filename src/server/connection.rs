//! Serves one downstream connection, in HTTP/1.1 or HTTP/2, under a watchdog that bounds the time in each of its
//! states.

pub mod state;
mod upload;
mod watched;

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, StatusCode, Version, header};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    rt::Executor,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower::{BoxError, Service, ServiceExt};

use self::{
    state::DownstreamConnection,
    upload::IncomingBody,
    watched::{WatchedBody, WatchedStream},
};
use super::acceptor::ConnectionSlot;
use crate::{
    call::{HttpRequest, Peer, RequestBody, drain::Drain},
    protocol::headers,
    runtime::{cancellation::CancellationToken, timer::poll_until},
    upstream::net::Io,
};

/// What hyper may buffer for one connection, each way. A caller that stops reading makes it keep that much.
const MAX_BUFFER_BYTES: usize = 80 << 10;
const MAX_HEAD_BYTES: u32 = 64 << 10;
const MAX_STREAMS: u32 = 1024;

/// What a port serves: the gateway's stack, or the admin routes.
pub trait HttpService:
    Service<HttpRequest, Response = Response<Self::Body>, Error: Into<BoxError> + Send, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
    type Body: Body<Data = Bytes, Error: Into<BoxError> + Send + Unpin> + Send + Unpin + 'static;
}

impl<S, B> HttpService for S
where
    S: Service<HttpRequest, Response = Response<B>, Error: Into<BoxError> + Send, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError> + Send + Unpin> + Send + Unpin + 'static,
{
    type Body = B;
}

/// Serves the connection to its end. With a `drain`, it closes gracefully once that stops taking requests.
pub async fn serve<S: HttpService>(
    stream: impl Io + 'static,
    peer: Peer,
    slot: ConnectionSlot,
    stack: S,
    drain: Option<Arc<Drain>>,
) {
    let (downstream, streams) = (slot.connection.clone(), StreamExecutor::default());
    let service = service_fn(|request| exchange(request, peer.clone(), &downstream, &streams, stack.clone()));
    let mut stream = WatchedStream::new(stream, slot);
    let serving = async {
        let is_http2 = stream.starts_with(*b"PRI ").await;
        let (drain_guard, shutdown) = drain.and_then(|drain| drain.register_connection()).unzip();
        stream.drain_guard = drain_guard;
        if is_http2 {
            downstream.set_multiplexed();
            let mut builder = http2::Builder::new(streams.clone());
            builder
                .max_concurrent_streams(MAX_STREAMS)
                // A caller may cancel every stream that it may open. At the default, 20, the whole connection is closed.
                .max_pending_accept_reset_streams(MAX_STREAMS as usize)
                .max_header_list_size(MAX_HEAD_BYTES)
                .max_send_buf_size(MAX_BUFFER_BYTES);
            // Boxed, so that connections in HTTP/1.1 do not pay for its size.
            let mut connection = Box::pin(builder.serve_connection(TokioIo::new(stream), service));
            drive(connection.as_mut(), http2::Connection::graceful_shutdown, shutdown, &downstream).await;
        } else {
            let mut builder = http1::Builder::new();
            builder.header_read_timeout(None).max_header_size(MAX_HEAD_BYTES as usize);
            // Events are small, so each is copied behind its chunk's size, and the two leave in one plain write.
            builder.max_buf_size(MAX_BUFFER_BYTES).writev(false);
            let connection = pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
            drive(connection, http1::UpgradeableConnection::graceful_shutdown, shutdown, &downstream).await;
        }
    };
    guard(pin!(serving), &downstream).await;
}

/// Polls hyper's connection, and starts its graceful shutdown when a drain or an eviction asks for that.
async fn drive<C: Future>(
    mut connection: Pin<&mut C>,
    close: fn(Pin<&mut C>),
    mut shutdown: Option<CancellationToken>,
    downstream: &DownstreamConnection,
) {
    let mut close = Some(close);
    poll_fn(|cx| {
        if shutdown.take_if(|shutdown| Pin::new(shutdown).poll(cx).is_ready()).is_some() {
            downstream.close_when_idle();
        }
        if let Some(close) = close.take_if(|_| downstream.is_leaving()) {
            close(connection.as_mut());
        }
        connection.as_mut().poll(cx).map(drop)
    })
    .await;
}

/// Serves one request.
fn exchange<S: HttpService>(
    request: Request<Incoming>,
    peer: Peer,
    connection: &Arc<DownstreamConnection>,
    streams: &StreamExecutor,
    stack: S,
) -> impl Future<Output = Result<Response<WatchedBody<S::Body>>, S::Error>> + use<S> {
    let (connection, request_guard) = (connection.clone(), connection.begin());
    // An HTTP/2 stream can stall by itself, so it has a watchdog of its own.
    let own = (request.version() == Version::HTTP_2).then(|| streams.open().begin());

    let serving = own.as_ref().unwrap_or(&request_guard).clone();
    let awaits_continue = request.headers().contains_key(header::EXPECT);
    let response =
        stack.oneshot(request.map(|body| RequestBody::new(IncomingBody::new(body, serving, awaits_continue, peer))));
    async move {
        let mut response = response.await?;
        if own.is_some() && response.headers_mut().remove(header::CONNECTION).is_some() {
            connection.close_when_idle();
        } else if connection.has_unread_body() {
            response.headers_mut().insert(header::CONNECTION, headers::CLOSE);
        }
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response.map(|body| WatchedBody::new(Some(body), request_guard, own)));
        }
        // hyper would drop this body, which is the tunnel and holds its slot.
        Ok(response.map(|mut body| {
            let tunnel = request_guard.clone();
            tokio::spawn(async move {
                while let Some(Ok(_)) = body.frame().await {}
                drop(tunnel);
            });
            WatchedBody::new(None, request_guard, None)
        }))
    }
}

/// The watchdog: runs `serving` until it ends, or until `client` has been in one state for too long.
pub async fn guard<T>(mut serving: Pin<&mut impl Future<Output = T>>, downstream: &DownstreamConnection) -> Option<T> {
    let mut timer = pin!(sleep(Duration::from_secs(5)));
    poll_fn(|cx| match serving.as_mut().poll(cx) {
        Poll::Pending => downstream
            .expiry(cx.waker())
            .map_or(Poll::Pending, |due| poll_until(timer.as_mut(), due, cx).map(|()| None)),
        Poll::Ready(output) => Poll::Ready(Some(output)),
    })
    .await
}

/// The executor of HTTP/2 streams, which gives each its watchdog. hyper calls the service for a stream and straight
/// after that spawns its task, so the stream's state is handed over through this slot.
#[derive(Clone, Default)]
struct StreamExecutor(Arc<Mutex<Option<Arc<DownstreamConnection>>>>);

impl StreamExecutor {
    fn open(&self) -> Arc<DownstreamConnection> {
        self.0.lock().insert(DownstreamConnection::new(Instant::now())).clone()
    }
}

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        let downstream = self.0.lock().take().unwrap_or_else(|| DownstreamConnection::new(Instant::now()));
        tokio::spawn(async move { guard(pin!(stream), &downstream).await });
    }
}
