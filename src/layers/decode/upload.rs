//! Reads request bodies within the bounds on their size, their pace, and the memory of all together.

use bytes::Bytes;

use crate::{
    call::{
        RequestBody, UploadPace, buffers,
        buffers::BufferBudget,
        error::{Code, Error},
    },
    policy::ServerConfig,
};

/// The body counts against `max_buffered` until the last slice of it is dropped.
pub async fn read(upload: &mut RequestBody, budget: &BufferBudget, server: &ServerConfig) -> Result<Bytes, Error> {
    let declared = upload.remaining().map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
    // A declared length reserves nothing, or one caller could take the whole budget without sending a byte.
    check_size(server, declared.unwrap_or(0), budget.used().saturating_add(declared.unwrap_or(0)))?;
    let (mut reservation, mut body, mut pace) = (budget.reservation(), Vec::new(), UploadPace::default());
    while let Some(chunk) = pace.next(upload).await? {
        let arrived = body.len() + chunk.len();
        let room = buffers::capacity_for(arrived, declared);
        if room > reservation.bytes() {
            check_size(server, arrived, reservation.grow(room - reservation.bytes()))?;
        }
        if declared == Some(chunk.len()) {
            return Ok(reservation.attach(chunk));
        }
        buffers::append(&mut body, &chunk, declared);
    }
    Ok(reservation.attach(body.into()))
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
