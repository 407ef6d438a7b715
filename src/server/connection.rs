//! Serves one caller's connection, under a watchdog that no state of it can outlast.

use std::{
    convert::Infallible,
    future::poll_fn,
    io::{self, IoSlice},
    net::IpAddr,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{HeaderValue, Request, header};
use http_body::{Body, Frame, SizeHint};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, sleep, timeout},
};
use tower::ServiceExt;

use crate::{
    client::{Client, Serving, Upload},
    net::Io,
    stack::Stack,
    timer::poll_until,
};

const MAX_HEAD_BYTES: usize = 64 << 10;
/// Closing a socket with unread data resets it, which can destroy a refusal before the caller reads
/// it. So what is still being uploaded is discarded for this long first.
const LINGER: Duration = Duration::from_secs(5);

pub async fn serve(mut stream: impl Io, peer: IpAddr, stack: impl Stack) {
    let client = Client::new(Instant::now());
    let service = service_fn(|request: Request<Incoming>| {
        let (client, serving) = (client.clone(), client.begin());
        let awaits_continue = request.headers().contains_key(header::EXPECT);
        let response =
            stack.clone().oneshot(request.map(|body| Upload::new(body, serving.clone(), awaits_continue, peer)));
        async move {
            let Ok(mut response) = response.await;
            if client.has_unread() {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response.map(|body| Served { body, _serving: serving }))
        }
    });

    let ended_well = {
        let watched = TokioIo::new(Watched { stream: &mut stream, client: client.clone() });
        let mut connection = pin!(
            http1::Builder::new()
                .header_read_timeout(None)
                .max_header_size(MAX_HEAD_BYTES)
                .serve_connection(watched, service)
        );
        let mut timer = pin!(sleep(LINGER));
        poll_fn(|cx| match connection.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(result.is_ok()),
            Poll::Pending => {
                client.expiry().map_or(Poll::Pending, |due| poll_until(timer.as_mut(), due, cx)).map(|()| false)
            }
        })
        .await
    };
    if ended_well && client.has_unread() {
        drop(timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await);
    }
}

/// A stream that tells its client's state when bytes arrive and when writing blocks.
struct Watched<I> {
    stream: I,
    client: Arc<Client>,
}

impl<I: Io> AsyncRead for Watched<I> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        self.client.read_some();
        Poll::Ready(Ok(()))
    }
}

impl<I: Io> AsyncWrite for Watched<I> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs);
        self.client.wrote(written.is_pending());
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// A response's body, which keeps its connection from counting as idle.
struct Served<B> {
    body: B,
    _serving: Serving,
}

impl<B: Body + Unpin> Body for Served<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
