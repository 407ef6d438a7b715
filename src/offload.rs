//! Keeps long computations off the threads that relay streams.

/// Reading this many bytes takes about a millisecond.
pub const MAX_INLINE: usize = 1 << 20;

/// Runs `work`, which reads `bytes`, on another thread if they are many. `None` if it panicked there.
pub async fn if_large<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    if bytes <= MAX_INLINE { Some(work()) } else { tokio::task::spawn_blocking(work).await.ok() }
}
