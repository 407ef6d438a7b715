//! Sleeping to a schedule that is finer than tokio's millisecond timer.

use tokio::time::{Instant, sleep_until};

/// Sleeps until `due`. Returns at once if that has passed, where the timer would round up to its next millisecond.
pub async fn wait_until(due: Instant) {
    if due > Instant::now() {
        sleep_until(due).await;
    }
}
