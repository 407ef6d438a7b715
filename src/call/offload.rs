//! Keeps long computations off the threads that relay streams.

use crate::call::error::{Code, Error};

/// Taking this many bytes of JSON apart may take a few milliseconds.
pub const MAX_INLINE: usize = 128 << 10;

/// Runs `work`, which reads `bytes`, on another thread if they are many. It fails only if `work` panicked there.
pub async fn if_large<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    if bytes <= MAX_INLINE {
        return Ok(work());
    }
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::new(Code::Internal, "a large body could not be read"))
}
