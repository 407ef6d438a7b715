//! Keeping to a schedule that is finer than the timer.

use tokio::time::{Instant, sleep_until};

/// A timer would round a time that has come up to its next millisecond.
pub async fn wait_until(due: Instant) {
    if due > Instant::now() {
        sleep_until(due).await;
    }
}
