//! A WebSocket, relayed as bytes. It is the source of its reply's body, so it holds its slot as a stream does.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, split};

use super::net::Connection;
use crate::{
    call::{
        Request,
        error::{Code, Error},
        reply::ChunkSource,
    },
    protocol::websocket::{self, MessageBuffer},
};

pub struct Tunnel(BoxFuture<'static, Result<(), Error>>);

impl Tunnel {
    pub fn new(caller: OnUpgrade, engine: Connection, request: Arc<Request>) -> Self {
        Self(Box::pin(async move {
            let (early, engine) = engine.into_stream();
            let (from_engine, mut to_engine) = split(engine);
            let mut from_engine = early.as_ref().chain(from_engine);
            let Ok(caller) = caller.await else { return Ok(()) };
            let (mut from_caller, mut to_caller) = split(TokioIo::new(caller));
            // A WebSocket is never half open, so it ends when either side closes.
            let result = tokio::select! {
                _ = copy(&mut from_engine, &mut to_caller) => Ok(()),
                result = relay_messages(&mut from_caller, &mut to_engine, &request) => result,
            };
            if result.is_err() {
                drop(to_caller.write_all(websocket::POLICY_VIOLATION).now_or_never());
            }
            result
        }))
    }
}

/// Relays what the caller sends. An engine may take its model from a message, so if the tenant is confined to some
/// models, each message is checked first.
async fn relay_messages(
    caller: &mut (impl AsyncRead + Unpin),
    engine: &mut (impl AsyncWrite + Unpin),
    request: &Request,
) -> Result<(), Error> {
    if request.caller.settings.models.is_none() {
        drop(copy(caller, engine).await);
        return Ok(());
    }
    let (mut buffer, mut reservation) = (MessageBuffer::default(), request.buffers.reservation());
    while caller.read_buf(&mut buffer.frames).await.is_ok_and(|count| count > 0) {
        // A message is held twice: as frames, and unmasked.
        if !reservation.force_grow_to(2 * buffer.frames.len()) {
            return Err(Error::new(Code::Overloaded, "the gateway has no room for a message (`server.max_buffered`)"));
        }
        while let Some(message) = buffer.next_message().map_err(|problem| Error::new(Code::InvalidRequest, problem))? {
            if !message.models.iter().all(|model| request.caller.settings.may_use_model(model, model)) {
                return Err(Error::new(Code::ModelNotAllowed, "a message names a model that this tenant may not use"));
            }
            if engine.write_all(&message.frames).await.and(engine.flush().await).is_err() {
                return Ok(());
            }
        }
        reservation.try_resize(2 * buffer.frames.len());
    }
    Ok(())
}

impl ChunkSource for Tunnel {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        self.0.as_mut().poll(cx).map_ok(|()| None)
    }

    fn remaining(&self) -> Option<u64> {
        None
    }

    fn finish(self: Box<Self>) {}
}
