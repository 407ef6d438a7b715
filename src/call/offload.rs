//! Moves long computations to a blocking thread, so that they do not delay the streams on a worker.

use crate::call::error::{Code, Error};

/// Parsing more JSON than this can take milliseconds.
pub const MAX_INLINE: usize = 128 << 10;

/// Runs `work` on a blocking thread if the `bytes` that it reads are many, and otherwise in place. It fails only if
/// `work` panicked on that thread.
pub async fn if_large<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    if_over(MAX_INLINE, bytes, work).await
}

/// Like [`if_large`], for work that may read up to `limit` bytes in place.
pub async fn if_over<T: Send + 'static>(
    limit: usize,
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    if bytes <= limit {
        return Ok(work());
    }
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::new(Code::Internal, "a large body could not be read"))
}
