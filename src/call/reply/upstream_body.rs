//! An engine's bytes, under the attempt's timeouts.

use std::{
    future::poll_fn,
    task::{Context, Poll},
};

use bytes::Bytes;

use super::timeouts::AttemptTimeouts;
use crate::call::{buffers::BufferReservation, error::Error};

/// Where a reply's bytes come from. Dropping it cancels the engine's work.
pub trait ChunkSource: Send {
    /// The next bytes, or `None` at the proper end of the response.
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>>;

    /// How many bytes are still to come, if the engine declared a length.
    fn remaining(&self) -> Option<u64>;

    /// Called when the answer is complete, so that the connection can be reused instead of closed.
    fn finish(self: Box<Self>);
}

/// The body of an engine's response.
pub struct UpstreamBody {
    pub source: Box<dyn ChunkSource>,
    pub timeouts: AttemptTimeouts,
    /// The memory reserved for what is buffered of it.
    pub reservation: BufferReservation,
    /// A chunk that has been looked at, and is still to be read.
    peeked: Option<Bytes>,
}

impl UpstreamBody {
    pub fn new(source: Box<dyn ChunkSource>, timeouts: AttemptTimeouts, reservation: BufferReservation) -> Self {
        Self { source, timeouts, reservation, peeked: None }
    }

    /// The first chunk, which the next read still returns.
    pub(super) async fn peek(&mut self) -> Result<&[u8], Error> {
        self.peeked = self.chunk().await?;
        Ok(self.peeked.as_deref().unwrap_or_default())
    }

    /// How many bytes are still to be read, if the engine declared a length.
    pub(super) fn remaining(&self) -> Option<u64> {
        Some(self.source.remaining()? + self.peeked.as_ref().map_or(0, |chunk| chunk.len() as u64))
    }

    pub(super) fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        if let Some(chunk) = self.peeked.take() {
            return Poll::Ready(Ok(Some(chunk)));
        }
        match self.source.poll_chunk(cx) {
            Poll::Pending => self.timeouts.poll(cx).map(Err),
            ready @ Poll::Ready(_) => ready,
        }
    }

    pub(super) async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        poll_fn(|cx| self.poll_chunk(cx)).await
    }
}
