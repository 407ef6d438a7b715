//! An engine's bytes, under the attempt's timeouts.

use std::{
    future::poll_fn,
    task::{Context, Poll},
};

use bytes::Bytes;

use super::timeouts::AttemptTimeouts;
use crate::call::{buffers::BufferReservation, error::Error};

/// Where a reply's bytes come from. Dropping it cancels the engine's work.
pub trait Source: Send {
    /// `None` when the engine has ended its reply in good order.
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>>;

    /// How much is still to come, if the engine said.
    fn remaining(&self) -> Option<u64>;

    /// The answer is complete, so there is nothing to cancel and the connection may serve again.
    fn finish(self: Box<Self>);
}

pub struct UpstreamBody {
    pub source: Box<dyn Source>,
    pub alarm: AttemptTimeouts,
    /// For what is kept of the reply, beyond what any reply may keep.
    pub charge: BufferReservation,
}

impl UpstreamBody {
    pub(super) fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        match self.source.poll_chunk(cx) {
            Poll::Pending => self.alarm.poll(cx).map(Err),
            ready @ Poll::Ready(_) => ready,
        }
    }

    pub(super) async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        poll_fn(|cx| self.poll_chunk(cx)).await
    }
}
