//! A request's body while it is still arriving from the caller.

use std::{
    future::poll_fn,
    net::IpAddr,
    ops::{Deref, DerefMut},
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use tokio::time::Instant;
use tower::BoxError;

use super::reply::ReadTimeout;

/// What the server hands to the stack.
pub type HttpRequest = http::Request<RequestBody>;

/// The other end of a caller's connection.
#[derive(Debug, Clone)]
pub struct Peer {
    pub address: IpAddr,
    /// The names in its client certificate, which the handshake has verified.
    pub certificate: Option<Arc<[String]>>,
}

impl Peer {
    pub fn certificate_names(&self) -> &[String] {
        self.certificate.as_deref().unwrap_or_default()
    }
}

impl From<IpAddr> for Peer {
    fn from(address: IpAddr) -> Self {
        Self { address, certificate: None }
    }
}

/// An [`Upload`] of any type, to which it dereferences.
pub struct RequestBody(Box<dyn Upload>);

/// A request's body, and all else that the stack needs of the caller's connection.
pub trait Upload: Send + Sync {
    fn peer(&self) -> &Peer;

    /// When the request's first byte arrived.
    fn started(&self) -> Instant;

    /// How many bytes are still to come, if the caller declared a length.
    fn remaining(&self) -> Option<u64>;

    /// The next part of the body, or `None` at its end.
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, BoxError>>;

    /// Gives up on the rest of the body, and so on the connection.
    fn abandon(&mut self);

    /// Bounds how long the caller may leave this request's reply unread.
    fn set_read_timeout(&self, timeout: ReadTimeout);
}

impl Deref for RequestBody {
    type Target = dyn Upload;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl DerefMut for RequestBody {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.0
    }
}

impl RequestBody {
    pub fn new(upload: impl Upload + 'static) -> Self {
        Self(Box::new(upload))
    }

    pub fn chunk(&mut self) -> impl Future<Output = Result<Option<Bytes>, BoxError>> {
        poll_fn(|cx| self.poll_chunk(cx))
    }
}
