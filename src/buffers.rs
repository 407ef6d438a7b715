//! Reads request bodies within the bounds on their size, their pace, and the memory of all together.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use crate::{
    client::Upload,
    error::{Code, Error},
    policy::Server,
};

/// An upload may fall silent for this long. Each byte earns time at `MIN_RATE`, up to this much ahead.
const PATIENCE: Duration = Duration::from_secs(10);
const MIN_BYTES_PER_SECOND: f64 = 16.0 * 1024.0;

/// The bytes of all request bodies now held.
#[derive(Debug, Default)]
pub struct Buffers(AtomicUsize);

impl Buffers {
    pub fn held(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// The body counts against `max_buffered` until the last slice of it is dropped.
    pub async fn read(self: Arc<Self>, upload: &mut Upload, server: &Server) -> Result<Bytes, Error> {
        let declared = upload.remaining().map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        // Only bytes that have arrived are charged, or a mere promise could take the whole budget.
        check(server, declared.unwrap_or(0), self.held().saturating_add(declared.unwrap_or(0)))?;
        let mut charge = Charge { buffers: self, bytes: 0 };
        let (mut body, mut due) = (BytesMut::new(), Instant::now() + PATIENCE);
        while let Some(chunk) = next(upload, due).await? {
            charge.bytes += chunk.len();
            check(server, charge.bytes, charge.buffers.0.fetch_add(chunk.len(), Relaxed) + chunk.len())?;
            if declared == Some(chunk.len()) {
                return Ok(Bytes::from_owner(Charged { body: chunk, _charge: charge }));
            }
            body.extend_from_slice(&chunk);
            due = (due + Duration::from_secs_f64(chunk.len() as f64 / MIN_BYTES_PER_SECOND))
                .min(Instant::now() + PATIENCE);
        }
        Ok(Bytes::from_owner(Charged { body: body.freeze(), _charge: charge }))
    }
}

async fn next(upload: &mut Upload, due: Instant) -> Result<Option<Bytes>, Error> {
    let chunk = match upload.next().now_or_never() {
        Some(chunk) => chunk,
        None => timeout_at(due, upload.next()).await.map_err(|_| {
            upload.abandon();
            Error::new(
                Code::UploadTimeout,
                "the request body stalled, or came slower than 16 KiB/s; check its Content-Length",
            )
        })?,
    };
    chunk.map_err(|error| {
        Error::new(Code::InvalidRequest, format!("the request body was cut short: {}", crate::net::cause(&error)))
    })
}

fn check(server: &Server, this_body: usize, all_bodies: usize) -> Result<(), Error> {
    let (max_body, max_buffered) = (server.max_body.0, server.max_buffered.0);
    if this_body > max_body.min(max_buffered) {
        let (limit, key) = (max_body, "max_body").min((max_buffered, "max_buffered"));
        return Err(Error::new(
            Code::BodyTooLarge,
            format!("the request body is larger than {limit} bytes (`server.{key}`)"),
        ));
    }
    if all_bodies > max_buffered {
        let message = "the gateway holds as many request bodies as it may (`server.max_buffered`); try again shortly";
        return Err(Error::new(Code::Overloaded, message).retry_in(Duration::from_secs_f64(1.0 + fastrand::f64())));
    }
    Ok(())
}

struct Charge {
    buffers: Arc<Buffers>,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.buffers.0.fetch_sub(self.bytes, Relaxed);
    }
}

struct Charged {
    body: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}
