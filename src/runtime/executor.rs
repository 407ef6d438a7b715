//! The settings of the tokio runtime that each of the gateway's threads runs.

use std::time::Duration;

use tokio::runtime::Builder;

/// Idle blocking threads take work in turn. With tokio's default of 10 s, a trickle of work keeps alive every thread that
/// a burst started, and each holds megabytes in its allocator's cache.
const BLOCKING_KEEP_ALIVE: Duration = Duration::from_millis(250);

pub fn single_threaded() -> Builder {
    let mut builder = Builder::new_current_thread();
    builder.enable_all().thread_keep_alive(BLOCKING_KEEP_ALIVE);
    builder
}
