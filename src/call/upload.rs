//! A request's body while it is still arriving from the caller.

use std::{
    future::poll_fn,
    net::IpAddr,
    ops::{Deref, DerefMut},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::Instant;
use tower::BoxError;

use super::{
    error::{Code, Error},
    job::JobTicket,
    reply::ReadTimeout,
};
use crate::runtime::timer::timeout_unless_arrived;

/// How long an upload may be silent. Each byte that arrives extends its deadline at the minimum rate, up to this far
/// ahead.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_BYTES_PER_SECOND: f64 = 16.0 * 1024.0;

/// What the server hands to the stack.
pub type HttpRequest = http::Request<RequestBody>;

/// The other end of a caller's connection.
#[derive(Debug, Clone)]
pub struct Peer {
    pub address: IpAddr,
    /// The names in its client certificate, which the handshake has verified.
    pub certificate: Option<Arc<[String]>>,
    /// Set if there is no connection, and the request is one of a job's.
    pub job: Option<Arc<JobTicket>>,
}

impl Peer {
    pub fn certificate_names(&self) -> &[String] {
        self.certificate.as_deref().unwrap_or_default()
    }
}

impl From<IpAddr> for Peer {
    fn from(address: IpAddr) -> Self {
        Self { address, certificate: None, job: None }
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

/// Reads a body, and gives up on one that stalls or trickles. Only the time spent waiting for it counts.
pub struct UploadPace {
    allowance: Duration,
}

impl Default for UploadPace {
    fn default() -> Self {
        Self { allowance: IDLE_TIMEOUT }
    }
}

impl UploadPace {
    pub async fn next(&mut self, upload: &mut RequestBody) -> Result<Option<Bytes>, Error> {
        let chunk = if let Some(chunk) = upload.chunk().now_or_never() {
            chunk
        } else {
            let due = Instant::now() + self.allowance;
            let chunk = timeout_unless_arrived(due, upload.chunk()).await;
            self.allowance = due - Instant::now();
            chunk.ok_or_else(|| {
                upload.abandon();
                Error::new(
                    Code::UploadTimeout,
                    "the request body stalled, or came slower than 16 KiB/s; check its Content-Length",
                )
            })?
        };
        let chunk = chunk.map_err(|error| {
            let cause = std::iter::successors(Some::<&dyn std::error::Error>(&*error), |error| error.source()).last();
            Error::new(Code::InvalidRequest, format!("the request body was cut short: {}", cause.unwrap_or(&*error)))
        })?;
        let earned = Duration::from_secs_f64(chunk.as_ref().map_or(0, Bytes::len) as f64 / MIN_BYTES_PER_SECOND);
        self.allowance = IDLE_TIMEOUT.min(self.allowance + earned);
        Ok(chunk)
    }
}
