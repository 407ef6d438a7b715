//! The wall clock, which calendar periods and expiry dates go by.

use jiff::Timestamp;

/// The current time. As with tokio's `Instant::now`, a test can take it over.
pub fn now() -> Timestamp {
    #[cfg(feature = "testing")]
    if let Some((time, at)) = SET_TO.get() {
        return time + at.elapsed();
    }
    Timestamp::now()
}

#[cfg(feature = "testing")]
thread_local! {
    static SET_TO: std::cell::Cell<Option<(Timestamp, tokio::time::Instant)>> = const { std::cell::Cell::new(None) };
}

/// Sets this thread's wall clock. It runs on with tokio's clock, which may be paused.
#[cfg(feature = "testing")]
pub fn set_wall_clock(time: Timestamp) {
    SET_TO.set(Some((time, tokio::time::Instant::now())));
}

/// Wraps `work` for another thread, where it is to see the same wall clock as here.
pub fn carry<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    #[cfg(feature = "testing")]
    let set_to = SET_TO.get();
    move || {
        #[cfg(feature = "testing")]
        SET_TO.set(set_to);
        work()
    }
}
