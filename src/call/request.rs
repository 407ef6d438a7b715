//! A request as its caller sent it.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method, Uri};
use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;

use super::{buffers::BufferBudget, tenant::Caller};
use crate::protocol::{headers, request::ScannedRequest, route::Route};

/// A body up to this size may be a slice of the connection's read buffer.
const MAX_BORROWED_BODY_BYTES: usize = 4 << 10;

/// What the caller sent. It is the same for every attempt and every [`Target`](super::Target).
#[derive(Clone)]
pub struct Request {
    pub caller: Caller,
    pub route: Route,
    pub method: Method,
    pub uri: Uri,
    /// The request's headers, with hop-by-hop headers removed.
    pub headers: HeaderMap,
    pub body: Bytes,
    /// What one pass over the body found.
    pub scan: ScannedRequest,
    /// The caller's end of a WebSocket, which resolves once the upgrade is accepted.
    pub upgrade: Option<OnUpgrade>,
    /// When its first byte arrived.
    pub started: Instant,
    /// From `x-sluicegate-timeout`.
    pub timeout: Option<Duration>,
    /// From `x-sluicegate-attempts`.
    pub max_attempts: Option<u32>,
    /// The memory that its reply may be buffered in.
    pub buffers: BufferBudget,
}

impl Request {
    /// Whether the caller is another gateway, which does its own retrying and resuming.
    pub fn is_from_gateway(&self) -> bool {
        self.max_attempts.is_some()
    }

    /// Prepares it to be kept for the length of a stream. The head, and a small body, are slices of the connection's
    /// read buffer and would keep all of that alive, so they are copied.
    pub fn detach(&mut self) {
        self.headers = headers::deep_copy(&self.headers);
        self.uri = self.uri.to_string().parse().unwrap_or_else(|_| self.uri.clone());
        if self.body.len() <= MAX_BORROWED_BODY_BYTES {
            let mut reservation = self.buffers.reservation();
            reservation.grow(self.body.len());
            self.body = reservation.attach(Bytes::copy_from_slice(&self.body));
        }
    }
}
