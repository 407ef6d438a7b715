//! Wrappers of a socket and of a response body that report reads and blocked writes to the connection's watchdog.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    runtime::Handle,
    time::timeout,
};

use crate::{
    call::drain::ConnectionGuard,
    server::{
        acceptor::ConnectionSlot,
        connection::state::{ActiveRequest, DownstreamConnection},
    },
    upstream::net::Io,
};

/// Lingering close. Closing a socket with unread data resets it, which can destroy a refusal before the caller reads
/// it. So what is still being uploaded is first discarded for this long.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct WatchedStream<I: Io + 'static> {
    /// Taken only when this is dropped.
    stream: Option<(I, ConnectionSlot)>,
    downstream: Arc<DownstreamConnection>,
    /// Its first bytes, which are still to be passed on.
    peeked: Bytes,
    pub drain_guard: Option<ConnectionGuard>,
    is_flushing: bool,
    is_shut_down: bool,
}

impl<I: Io> WatchedStream<I> {
    pub fn new(stream: I, slot: ConnectionSlot) -> Self {
        Self {
            downstream: slot.connection.clone(),
            stream: Some((stream, slot)),
            peeked: Bytes::new(),
            drain_guard: None,
            is_flushing: false,
            is_shut_down: false,
        }
    }

    /// Peeks at the first bytes, which later reads still return.
    pub async fn starts_with(&mut self, start: [u8; 4]) -> bool {
        let mut first = [0; 4];
        let is_read = self.read_exact(&mut first).await.is_ok();
        self.peeked = if is_read { Bytes::copy_from_slice(&first) } else { Bytes::new() };
        first == start
    }

    fn stream(&mut self) -> io::Result<Pin<&mut I>> {
        self.stream.as_mut().map(|(stream, _)| Pin::new(stream)).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl<I: Io> Drop for WatchedStream<I> {
    fn drop(&mut self) {
        let unread = self.stream.take().filter(|_| self.is_shut_down && self.downstream.may_send_more());
        if let Some(((mut stream, slot), runtime)) = unread.zip(Handle::try_current().ok()) {
            let drain_guard = self.drain_guard.take();
            runtime.spawn(async move {
                drop(timeout(LINGER_TIMEOUT, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await);
                drop((drain_guard, slot));
            });
        }
    }
}

impl<I: Io> AsyncRead for WatchedStream<I> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if !self.peeked.is_empty() {
            let length = self.peeked.len().min(buf.remaining());
            buf.put_slice(&self.peeked.split_to(length));
            // After so short a read, hyper would double its buffer, and keep it so.
            if buf.remaining() > 0 {
                _ = self.stream()?.poll_read(cx, buf)?;
            }
            return Poll::Ready(Ok(()));
        }
        ready!(self.stream()?.poll_read(cx, buf))?;
        self.downstream.record_read();
        Poll::Ready(Ok(()))
    }
}

impl<I: Io> AsyncWrite for WatchedStream<I> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let written = self.stream()?.poll_write(cx, buf);
        self.downstream.record_write(written.is_pending());
        written
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = self.stream()?.poll_write_vectored(cx, bufs);
        self.downstream.record_write(written.is_pending());
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.as_ref().is_some_and(|(stream, _)| stream.is_write_vectored())
    }

    /// Under TLS, a write may be taken and then stall here.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = self.stream()?.poll_flush(cx);
        if flushed.is_pending() || self.is_flushing {
            self.is_flushing = flushed.is_pending();
            self.downstream.record_write(self.is_flushing);
        }
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shut_down = true;
        self.stream()?.poll_shutdown(cx)
    }
}

/// A response's body, which keeps its connection from counting as idle.
pub struct WatchedBody<B: Body> {
    body: Option<B>,
    /// An error that is held back for one poll, so that hyper first writes the frames before it. At an error, hyper
    /// drops what it has not written.
    failure: Option<B::Error>,
    _connection: ActiveRequest,
    /// Set in HTTP/2, where a caller has stopped reading if hyper takes a frame and asks for no more.
    stream: Option<ActiveRequest>,
}

impl<B: Body> WatchedBody<B> {
    pub fn new(body: Option<B>, connection: ActiveRequest, stream: Option<ActiveRequest>) -> Self {
        Self { body, failure: None, _connection: connection, stream }
    }
}

impl<B: Body<Error: Unpin> + Unpin> Body for WatchedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        if let Some(error) = self.failure.take() {
            return Poll::Ready(Some(Err(error)));
        }
        let frame = self.body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(cx));
        if let Poll::Ready(Some(Err(error))) = frame {
            self.failure = Some(error);
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        if let Some(stream) = &self.stream {
            stream.downstream().record_write(false);
            stream.downstream().record_write(frame.is_ready());
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.failure.is_none() && self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or_else(|| SizeHint::with_exact(0), Body::size_hint)
    }
}
