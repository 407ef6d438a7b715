//! An HTTP/1.1 client connection.
//!
//! A connection has no task and no read buffer of its own: the future that awaits its response drives it. So an event
//! passes from engine to caller within one task, and dropping a response closes its socket at once.

use std::{
    cell::RefCell,
    future::poll_fn,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use http::{Request, Response, response::Parts};
use tokio::io::{AsyncRead, ReadBuf};

use super::{Io, Network, dial};
use crate::{
    policy::{ClientTls, Endpoint},
    protocol::{
        edit::EditedBody,
        http1::{BodyPart, EncodedRequest, ResponseDecoder},
    },
};

const READ_BUFFER_BYTES: usize = 64 << 10;

thread_local! {
    /// Shared by all of a thread's connections. Each copies out only the bytes that it received.
    static READ_BUFFER: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_BUFFER_BYTES].into());
}

pub struct Connection {
    stream: Box<dyn Io>,
    send_state: SendState,
    decoder: ResponseDecoder,
}

/// How far the current request has been written.
enum SendState {
    InProgress(EditedBody),
    Done,
    /// The connection cannot be reused. A peer may respond and close without reading the whole request, so a write
    /// error is not reported: only a read error fails the exchange.
    Failed,
}

impl Connection {
    pub async fn open(network: &dyn Network, endpoint: &Endpoint, tls: Option<&ClientTls>) -> io::Result<Self> {
        Ok(Self {
            stream: dial(network, endpoint, tls).await?,
            send_state: SendState::Done,
            decoder: ResponseDecoder::IDLE,
        })
    }

    /// Whether the last exchange is over, and the peer has neither closed nor sent anything since.
    pub fn is_ready(&mut self) -> bool {
        let (cx, mut byte) = (&mut Context::from_waker(Waker::noop()), [0]);
        if !matches!(self.send_state, SendState::Done)
            || Pin::new(&mut self.stream).poll_read(cx, &mut ReadBuf::new(&mut byte)).is_ready()
        {
            self.send_state = SendState::Failed;
        }
        matches!(self.send_state, SendState::Done) && self.decoder.is_idle()
    }

    /// Sends a request, and resolves to the response head. The connection must be new or [ready](Self::is_ready).
    pub fn send(
        &mut self,
        EncodedRequest { bytes, decoder }: EncodedRequest,
    ) -> impl Future<Output = io::Result<Parts>> {
        (self.send_state, self.decoder) = (SendState::InProgress(bytes), decoder);
        poll_fn(|cx| self.poll_for(cx, ResponseDecoder::head))
    }

    /// The next chunk of the response body, or `None` at its end.
    pub fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        self.poll_for(cx, ResponseDecoder::next_part).map_ok(|piece| match piece {
            BodyPart::Data(data) => Some(data),
            BodyPart::End => None,
        })
    }

    pub async fn data(&mut self) -> io::Result<Option<Bytes>> {
        poll_fn(|cx| self.poll_data(cx)).await
    }

    /// The bytes of the body that are still to come, if it has a `Content-Length`.
    pub fn remaining(&self) -> Option<u64> {
        self.decoder.remaining()
    }

    /// Sends a request, and buffers its response of up to 8 MiB.
    pub async fn fetch(&mut self, endpoint: &Endpoint, request: Request<Bytes>) -> io::Result<Response<Bytes>> {
        self.fetch_up_to(8, endpoint, request).await
    }

    pub async fn fetch_up_to(
        &mut self,
        mebibytes: usize,
        endpoint: &Endpoint,
        request: Request<Bytes>,
    ) -> io::Result<Response<Bytes>> {
        let (head, mut body) = (self.send(EncodedRequest::to(endpoint.authority(), &request)).await?, BytesMut::new());
        while let Some(data) = self.data().await? {
            if body.len() + data.len() > mebibytes << 20 {
                return Err(io::Error::other(format!("the reply is larger than {mebibytes} MiB")));
            }
            body.extend_from_slice(&data);
        }
        Ok(Response::from_parts(head, body.freeze()))
    }

    /// After a protocol upgrade: the bytes of the new protocol that were already read, and the stream.
    pub fn into_stream(self) -> (Bytes, Box<dyn Io>) {
        (self.decoder.into_unread(), self.stream)
    }

    /// Reads until `decode` yields a value. The request is written concurrently, since a peer may respond before it has
    /// read all of it.
    fn poll_for<T>(
        &mut self,
        cx: &mut Context<'_>,
        decode: impl Fn(&mut ResponseDecoder) -> io::Result<Option<T>>,
    ) -> Poll<io::Result<T>> {
        if let SendState::InProgress(bytes) = &mut self.send_state
            && let Poll::Ready(result) = poll_send(Pin::new(&mut *self.stream), bytes, cx)
        {
            self.send_state = if result.is_ok() { SendState::Done } else { SendState::Failed };
        }
        loop {
            if let Some(found) = decode(&mut self.decoder)? {
                return Poll::Ready(Ok(found));
            }
            ready!(READ_BUFFER.with_borrow_mut(|buffer| {
                let mut buffer = ReadBuf::new(buffer);
                ready!(Pin::new(&mut self.stream).poll_read(cx, &mut buffer))?;
                Poll::Ready(self.decoder.feed(buffer.filled()))
            }))?;
        }
    }
}

fn poll_send(mut stream: Pin<&mut dyn Io>, bytes: &mut EditedBody, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
    while bytes.has_remaining() {
        let mut slices = [IoSlice::new(&[]); 8];
        let count = bytes.chunks_vectored(&mut slices);
        let written = match &slices[..count] {
            [only] => stream.as_mut().poll_write(cx, only),
            several => stream.as_mut().poll_write_vectored(cx, several),
        };
        match ready!(written)? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            written => bytes.advance(written),
        }
    }
    stream.poll_flush(cx)
}
