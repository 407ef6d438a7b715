//! A request's body, as it arrives from hyper.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{Instant, timeout};
use tower::BoxError;

use super::state::{ActiveRequest, HEAD_TIMEOUT};
use crate::call::{Peer, Upload, reply::ReadTimeout};

/// An unwanted body up to this size is read and discarded, to keep the connection.
const MAX_DISCARD_BYTES: u64 = 256 << 10;

/// If it is dropped unread, the caller can still read the refusal.
pub struct IncomingBody {
    body: Option<Incoming>,
    serving: ActiveRequest,
    /// The caller sent `Expect: 100-continue`, and sends no body until it is asked to.
    awaits_continue: bool,
    peer: Peer,
}

impl IncomingBody {
    pub fn new(body: Incoming, serving: ActiveRequest, awaits_continue: bool, peer: Peer) -> Self {
        Self { body: Some(body), serving, awaits_continue, peer }
    }
}

impl Upload for IncomingBody {
    fn peer(&self) -> &Peer {
        &self.peer
    }

    fn started(&self) -> Instant {
        self.serving.started()
    }

    fn remaining(&self) -> Option<u64> {
        self.body.as_ref().map_or(Some(0), |body| body.size_hint().exact())
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, BoxError>> {
        while let Some(body) = self.body.as_mut().filter(|body| !body.is_end_stream()) {
            match ready!(Pin::new(body).poll_frame(cx)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => return Poll::Ready(Ok(Some(data))),
                Some(Err(_trailers)) => {}
                None => self.body = None,
            }
        }
        Poll::Ready(Ok(None))
    }

    fn abandon(&mut self) {
        self.body = None;
        self.serving.downstream().abandon_body();
    }

    fn set_read_timeout(&self, timeout: ReadTimeout) {
        self.serving.downstream().set_read_timeout(timeout);
    }
}

impl Drop for IncomingBody {
    fn drop(&mut self) {
        let remaining = self.remaining();
        let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream()) else { return };
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) if !self.awaits_continue && remaining.is_some_and(|bytes| bytes <= MAX_DISCARD_BYTES) => {
                let serving = self.serving.clone();
                runtime.spawn(timeout(HEAD_TIMEOUT, async move {
                    while let Some(Ok(_)) = body.frame().await {}
                    drop(serving);
                }));
            }
            _ => self.abandon(),
        }
    }
}
