//! A WebSocket, relayed as bytes. It is the source of its reply's body, so it holds its slot as a stream does.

use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, copy, split};

use crate::{
    call::{error::Error, reply::ChunkSource},
    upstream::net::Connection,
};

pub struct Tunnel(BoxFuture<'static, Option<()>>);

impl Tunnel {
    pub fn new(caller: OnUpgrade, engine: Connection) -> Self {
        Self(Box::pin(async move {
            let (early, engine) = engine.into_stream();
            let (from_engine, mut to_engine) = split(engine);
            let mut from_engine = early.as_ref().chain(from_engine);
            let (mut from_caller, mut to_caller) = split(TokioIo::new(caller.await.ok()?));
            // A WebSocket is never half open, so it ends when either side closes.
            tokio::select! {
                _ = copy(&mut from_engine, &mut to_caller) => Some(()),
                _ = copy(&mut from_caller, &mut to_engine) => Some(()),
            }
        }))
    }
}

impl ChunkSource for Tunnel {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        self.0.as_mut().poll(cx).map(|_| Ok(None))
    }

    fn remaining(&self) -> Option<u64> {
        None
    }

    fn finish(self: Box<Self>) {}
}
