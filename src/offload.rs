//! Keeps long computations off the threads that relay streams.

/// Taking this many bytes of JSON apart may take a few milliseconds.
pub const MAX_INLINE: usize = 128 << 10;

/// Runs `work`, which parses `bytes`, on another thread if they are many. `None` if it panicked there.
pub async fn if_large<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    if bytes <= MAX_INLINE { Some(work()) } else { tokio::task::spawn_blocking(work).await.ok() }
}
