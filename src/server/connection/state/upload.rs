//! A request's body, as it arrives.

use std::{net::IpAddr, time::Duration};

use bytes::Bytes;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{Instant, timeout};

use super::{HEAD_TIMEOUT, Serving};

/// An unwanted body up to this size is read and discarded, to keep the connection.
const MAX_DISCARD: u64 = 256 << 10;

/// If it is dropped unread, the caller can still read the refusal.
#[derive(Debug)]
pub struct RequestBody {
    body: Option<Incoming>,
    serving: Serving,
    awaits_continue: bool,
    peer: IpAddr,
}

impl RequestBody {
    pub fn new(body: Incoming, serving: Serving, awaits_continue: bool, peer: IpAddr) -> Self {
        Self { body: Some(body), serving, awaits_continue, peer }
    }

    /// The address that the connection came from.
    pub fn peer(&self) -> IpAddr {
        self.peer
    }

    /// When the request's first byte arrived.
    pub fn started(&self) -> Instant {
        self.serving.started
    }

    /// How much is still to come, if the caller said.
    pub fn remaining(&self) -> Option<u64> {
        self.body.as_ref().map_or(Some(0), |body| body.size_hint().exact())
    }

    pub async fn next(&mut self) -> hyper::Result<Option<Bytes>> {
        while let Some(body) = self.body.as_mut().filter(|body| !body.is_end_stream()) {
            match body.frame().await.transpose()?.map(hyper::body::Frame::into_data) {
                Some(Ok(data)) => return Ok(Some(data)),
                Some(Err(_trailers)) => {}
                None => self.body = None,
            }
        }
        Ok(None)
    }

    /// Gives up on the rest of the body, and with it the connection.
    pub fn abandon(&mut self) {
        self.body = None;
        self.serving.client.state.lock().unread = true;
    }

    /// Bounds how long the caller may leave this request's reply unread.
    pub fn expect_reading(&self, patience: Duration, deadline: Instant) {
        let mut state = self.serving.client.state.lock();
        (state.patience, state.deadline) = (patience, Some(deadline));
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        let remaining = self.remaining();
        let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream()) else { return };
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) if !self.awaits_continue && remaining.is_some_and(|bytes| bytes <= MAX_DISCARD) => {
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
