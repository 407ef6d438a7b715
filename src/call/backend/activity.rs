//! A backend's signs of life, which requests and the backend's monitor tell each other of.
//!
//! Only an engine that shows no progress is timed out or marked down. Progress is a token or a complete reply that this
//! gateway received, or a rise in the engine's own counter.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, SetOnce},
    time::Instant,
};

use super::Backend;
use crate::{policy::TimeoutsConfig, protocol::route::Route};

/// Progress is recorded no more often than this, so that workers seldom write to the same memory.
const RESOLUTION: Duration = Duration::from_millis(20);
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(200);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct BackendActivity {
    epoch: Instant,
    /// The last progress, in units of [`RESOLUTION`] since `epoch`, plus one. Zero if there has been none.
    last_progress: AtomicU64,
    /// When the engine's progress counter was last read.
    pub last_counter_reading: Mutex<Option<Instant>>,
    /// How many [`SilenceWatch`]es there are.
    silent_attempts: AtomicU32,
    /// Whether an attempt has failed since the last health check.
    pub has_failed: AtomicBool,
    /// Asks for a health check at once.
    pub check_now: Notify,
    /// Tells the monitor that it may have to scrape sooner than it planned.
    pub scrape_plan_changed: Notify,
    /// Set once the engine has first been detected.
    pub detected: SetOnce<()>,
    watch_began: Notify,
}

impl BackendActivity {
    pub fn new(now: Instant) -> Self {
        Self {
            epoch: now,
            last_progress: 0.into(),
            last_counter_reading: Mutex::default(),
            silent_attempts: 0.into(),
            has_failed: false.into(),
            check_now: Notify::new(),
            scrape_plan_changed: Notify::new(),
            detected: SetOnce::new(),
            watch_began: Notify::new(),
        }
    }

    pub fn record_progress(&self, now: Instant) {
        let ticks = u64::try_from((now - self.epoch).as_millis() / RESOLUTION.as_millis()).unwrap_or(0) + 1;
        if self.last_progress.load(Relaxed) < ticks {
            self.last_progress.store(ticks, Relaxed);
        }
    }

    pub fn last_progress(&self) -> Option<Instant> {
        let ticks = self.last_progress.load(Relaxed).checked_sub(1)?;
        Some(self.epoch + RESOLUTION.mul_f64(ticks as f64))
    }

    /// The later of `earliest` and the last progress.
    pub fn silent_since(&self, earliest: Instant) -> Instant {
        self.last_progress().map_or(earliest, |at| at.max(earliest))
    }

    pub fn has_progress_since(&self, since: Instant) -> bool {
        self.last_progress().is_some_and(|at| at + RESOLUTION > since)
    }

    /// Whether an attempt depends on the monitor to see the engine's progress.
    pub fn is_watched(&self) -> bool {
        self.silent_attempts.load(Relaxed) > 0
    }

    pub async fn until_watched(&self) {
        while !self.is_watched() {
            self.watch_began.notified().await;
        }
    }
}

/// Held by an attempt that may rightly be silent for long. Meanwhile the backend's monitor probes the engine's progress.
pub struct SilenceWatch(Arc<Backend>);

impl SilenceWatch {
    pub fn new(backend: Arc<Backend>) -> Self {
        if backend.activity.silent_attempts.fetch_add(1, Relaxed) == 0 {
            backend.activity.watch_began.notify_one();
            backend.activity.scrape_plan_changed.notify_one();
        }
        Self(backend)
    }
}

impl Drop for SilenceWatch {
    fn drop(&mut self) {
        self.0.activity.silent_attempts.fetch_sub(1, Relaxed);
    }
}

impl Backend {
    /// Whether a stream's first event shows that its prefill is over, even if the tokens that follow are hidden. vLLM and
    /// SGLang open a Responses stream before prefill starts.
    pub fn opens_stream_after_prefill(&self, route: Route) -> bool {
        matches!(route, Route::Chat | Route::Completions) && self.profile().opens_stream_after_prefill
    }

    /// For how long the engine is known to have made no progress, counting from `since` at the earliest. `None` if progress
    /// on a request that is not a stream would not be seen.
    pub fn silence(&self, since: Instant, is_stream: bool, now: Instant) -> Option<Duration> {
        let activity = &self.activity;
        let reading = activity.last_counter_reading.lock().filter(|at| now - *at < 2 * MAX_PROBE_INTERVAL);
        let seen_until = match reading {
            _ if is_stream && !activity.is_watched() => now,
            Some(at) => at,
            None if !is_stream => return None,
            // Its progress is seen only by health checks.
            None if self.is_gateway() || self.profile().health_generates => now.checked_sub(MAX_PROBE_INTERVAL)?,
            None => now,
        };
        Some(seen_until.saturating_duration_since(activity.silent_since(since)))
    }

    /// How often to probe the engine's progress, so that several probes fit in each of the `timeouts`.
    pub fn probe_interval(&self, timeouts: TimeoutsConfig) -> Duration {
        let interval = (timeouts.idle.0.min(timeouts.first_token.0) / 4).clamp(MIN_PROBE_INTERVAL, MAX_PROBE_INTERVAL);
        self.profile().metrics.as_ref().map_or(interval, |metrics| interval.max(metrics.min_scrape_interval))
    }
}
