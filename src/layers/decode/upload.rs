//! Reads request bodies within the bounds on their size, their pace, and the memory of all together.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::Instant;

use crate::{
    call::{
        RequestBody, buffers,
        buffers::BufferBudget,
        error::{Code, Error},
    },
    policy::ServerConfig,
    runtime::timer::timeout_unless_arrived,
};

/// How long an upload may be silent. Each byte that arrives extends its deadline at the minimum rate, up to this far
/// ahead.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_BYTES_PER_SECOND: f64 = 16.0 * 1024.0;

/// The body counts against `max_buffered` until the last slice of it is dropped.
pub async fn read(upload: &mut RequestBody, budget: &BufferBudget, server: &ServerConfig) -> Result<Bytes, Error> {
    let declared = upload.remaining().map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
    // A declared length reserves nothing, or one caller could take the whole budget without sending a byte.
    check_size(server, declared.unwrap_or(0), budget.used().saturating_add(declared.unwrap_or(0)))?;
    let (mut reservation, mut body, mut due) = (budget.reservation(), Vec::new(), Instant::now() + IDLE_TIMEOUT);
    while let Some(chunk) = next(upload, due).await? {
        let arrived = body.len() + chunk.len();
        let room = buffers::capacity_for(arrived, declared);
        if room > reservation.bytes() {
            check_size(server, arrived, reservation.grow(room - reservation.bytes()))?;
        }
        if declared == Some(chunk.len()) {
            return Ok(reservation.attach(chunk));
        }
        buffers::append(&mut body, &chunk, declared);
        due = (due + Duration::from_secs_f64(chunk.len() as f64 / MIN_BYTES_PER_SECOND))
            .min(Instant::now() + IDLE_TIMEOUT);
    }
    Ok(reservation.attach(body.into()))
}

async fn next(upload: &mut RequestBody, due: Instant) -> Result<Option<Bytes>, Error> {
    let chunk = match upload.chunk().now_or_never() {
        Some(chunk) => chunk,
        None => timeout_unless_arrived(due, upload.chunk()).await.ok_or_else(|| {
            upload.abandon();
            Error::new(
                Code::UploadTimeout,
                "the request body stalled, or came slower than 16 KiB/s; check its Content-Length",
            )
        })?,
    };
    chunk.map_err(|error| {
        Error::new(
            Code::InvalidRequest,
            format!("the request body was cut short: {}", crate::upstream::net::root_cause(&*error)),
        )
    })
}

pub fn check_size(server: &ServerConfig, this_body: usize, all_bodies: usize) -> Result<(), Error> {
    let (max_body, max_buffered) = (server.max_body.0, server.max_buffered.0);
    if this_body > max_body.min(max_buffered) {
        let (limit, key) = (max_body, "max_body").min((max_buffered, "max_buffered"));
        return Err(Error::new(
            Code::BodyTooLarge,
            format!("the request body is larger than {limit} bytes (`server.{key}`)"),
        ));
    }
    if all_bodies > max_buffered {
        let message = "the gateway holds as much in bodies as it may (`server.max_buffered`); try again shortly";
        return Err(Error::new(Code::Overloaded, message).retry_soon());
    }
    Ok(())
}
