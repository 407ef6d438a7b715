//! One outgoing connection in HTTP/1.1.
//!
//! It has no task and no buffer of its own: whoever waits for its reply drives it. So an event crosses from engine to
//! caller within one task, and dropping a reply closes its socket at once.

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

const MAX_READ: usize = 64 << 10;

thread_local! {
    /// All of a thread's connections read into this, and keep a copy of just what came.
    static READ: RefCell<Box<[u8]>> = RefCell::new(vec![0; MAX_READ].into());
}

pub struct Connection {
    stream: Box<dyn Io>,
    sending: Sending,
    decoder: ResponseDecoder,
}

enum Sending {
    Under(EditedBody),
    Done,
    /// A peer may answer and close without reading it all, so only the reading says whether the exchange has failed.
    Failed,
}

impl Connection {
    pub async fn open(network: &dyn Network, endpoint: &Endpoint, tls: Option<&ClientTls>) -> io::Result<Self> {
        Ok(Self { stream: dial(network, endpoint, tls).await?, sending: Sending::Done, decoder: ResponseDecoder::IDLE })
    }

    /// Whether the last exchange is over, and the peer has neither closed nor sent anything since.
    pub fn is_ready(&mut self) -> bool {
        let (cx, mut byte) = (&mut Context::from_waker(Waker::noop()), [0]);
        if !matches!(self.sending, Sending::Done)
            || Pin::new(&mut self.stream).poll_read(cx, &mut ReadBuf::new(&mut byte)).is_ready()
        {
            self.sending = Sending::Failed;
        }
        matches!(self.sending, Sending::Done) && self.decoder.is_idle()
    }

    /// Resolves at the response's head. The connection must be new or [ready](Self::is_ready).
    pub fn send(
        &mut self,
        EncodedRequest { bytes, decoder }: EncodedRequest,
    ) -> impl Future<Output = io::Result<Parts>> {
        (self.sending, self.decoder) = (Sending::Under(bytes), decoder);
        poll_fn(|cx| self.poll_for(cx, ResponseDecoder::head))
    }

    /// The next of the response's body, or `None` at its end.
    pub fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        self.poll_for(cx, ResponseDecoder::next_part).map_ok(|piece| match piece {
            BodyPart::Data(data) => Some(data),
            BodyPart::End => None,
        })
    }

    pub async fn data(&mut self) -> io::Result<Option<Bytes>> {
        poll_fn(|cx| self.poll_data(cx)).await
    }

    /// How much of the body is still to come, if the peer said.
    pub fn remaining(&self) -> Option<u64> {
        self.decoder.remaining()
    }

    /// One small exchange, read whole.
    pub async fn fetch(&mut self, endpoint: &Endpoint, request: Request<Bytes>) -> io::Result<Response<Bytes>> {
        const MAX_REPLY: usize = 8 << 20;
        let (head, mut body) = (self.send(EncodedRequest::to(endpoint.authority(), &request)).await?, BytesMut::new());
        while let Some(data) = self.data().await? {
            if body.len() + data.len() > MAX_REPLY {
                return Err(io::Error::other("the reply is larger than 8 MiB"));
            }
            body.extend_from_slice(&data);
        }
        Ok(Response::from_parts(head, body.freeze()))
    }

    /// After a switch of protocols: what has been read of the new one, and the stream.
    pub fn into_stream(self) -> (Bytes, Box<dyn Io>) {
        (self.decoder.into_unread(), self.stream)
    }

    /// Reads until `decode` has something. The request is sent meanwhile, since a peer may answer before it has it all.
    fn poll_for<T>(
        &mut self,
        cx: &mut Context<'_>,
        decode: impl Fn(&mut ResponseDecoder) -> io::Result<Option<T>>,
    ) -> Poll<io::Result<T>> {
        if let Sending::Under(bytes) = &mut self.sending
            && let Poll::Ready(result) = poll_send(Pin::new(&mut *self.stream), bytes, cx)
        {
            self.sending = if result.is_ok() { Sending::Done } else { Sending::Failed };
        }
        loop {
            if let Some(found) = decode(&mut self.decoder)? {
                return Poll::Ready(Ok(found));
            }
            ready!(READ.with_borrow_mut(|buffer| {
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
        match ready!(stream.as_mut().poll_write_vectored(cx, &slices[..count]))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            written => bytes.advance(written),
        }
    }
    stream.poll_flush(cx)
}
