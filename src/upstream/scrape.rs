//! Reads an engine's `/metrics`, only as often as a reading could change a decision: for its load, for its progress while
//! an attempt is silent, and to see whether it is asleep.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::monitor::BackendMonitor;
use crate::{
    balance::{BackendReport, ScrapePlan},
    policy::Engine,
    protocol::metrics,
};

/// The interval after a scrape that failed or found nothing.
const NO_METRICS_INTERVAL: Duration = Duration::from_secs(5);
/// A reading that takes longer would be stale.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(2);
/// While other gateways keep an engine busy, it is checked for sleep at only one health check in this many.
const BUSY_SLEEP_CHECK_PERIOD: u32 = 5;

/// Watches the backend's load and progress for ever.
pub async fn run(monitor: &BackendMonitor) {
    let has_counter = AtomicBool::new(false);
    tokio::join!(scrape(monitor, &has_counter), probe_progress(monitor, &has_counter));
}

/// Scrapes the backend as its pool's [`ScrapePlan`] asks, and records whether it `has_counter` of its progress. While there
/// is no plan, it sleeps until it is told of a change.
async fn scrape(monitor: &BackendMonitor, has_counter: &AtomicBool) {
    // When the last scrape ended, and whether it found anything.
    let (mut last_scrape, mut counter): (Option<(Instant, bool)>, _) = (None, ProgressCounter::default());
    // Up to 25% is added to each backend's interval, so that they are not all scraped at once.
    let jitter = 1.0 + f64::from(monitor.backend.id.0.to_le_bytes()[0]) / 1024.0;
    let activity = &monitor.backend.activity;
    loop {
        // However often the plan changes, it is read no more often than this.
        sleep(ScrapePlan::MIN_INTERVAL).await;
        let (Some(plan), Some(profile)) =
            (monitor.pool.scrape_plan(monitor.backend.id), &monitor.backend.profile().metrics)
        else {
            activity.scrape_plan_changed.notified().await;
            continue;
        };
        let interval = plan.interval.max(profile.min_scrape_interval);
        let backs_off = last_scrape.is_some_and(|(_, found)| !found) && (counter.0.is_none() || !activity.is_watched());
        let interval = if backs_off { interval.max(NO_METRICS_INTERVAL) } else { interval };
        let pause = interval.saturating_sub(ScrapePlan::MIN_INTERVAL).mul_f64(jitter);
        if let Some((at, _)) = last_scrape.filter(|(at, _)| at.elapsed() < ScrapePlan::MIN_INTERVAL + pause) {
            // With requests in flight, time alone can change the plan.
            if plan.in_flight.iter().all(|requests| *requests == 0) {
                drop(timeout_at(at + pause, activity.scrape_plan_changed.notified()).await);
            }
            continue;
        }
        let text = fetch(monitor).await.unwrap_or_default();
        if counter.has_risen(&text) {
            activity.record_progress(Instant::now());
        }
        has_counter.store(counter.0.is_some(), Relaxed);
        if counter.0.is_some() && !text.is_empty() {
            *activity.last_counter_reading.lock() = Some(Instant::now());
        }
        let gauges = metrics::parse_rank_gauges(&text, plan.in_flight.len());
        let is_found = gauges.iter().any(Option::is_some);
        last_scrape = Some((Instant::now(), is_found));
        if is_found {
            let loaded_adapters = metrics::parse_adapters(&text);
            monitor.report(BackendReport::Metrics { gauges, loaded_adapters, in_flight: plan.in_flight });
        }
    }
}

/// While an attempt is silent, asks a backend that has no progress counter for its health instead, if passing proves enough:
/// SGLang's check generates a token, and a gateway would itself end an attempt that had stalled.
async fn probe_progress(monitor: &BackendMonitor, has_counter: &AtomicBool) {
    let backend = &monitor.backend;
    loop {
        backend.activity.until_watched().await;
        let policy = monitor.pool.policy();
        sleep(backend.probe_interval(policy.timeouts)).await;
        let is_proof = backend.is_gateway() || backend.profile().health_generates;
        if backend.activity.is_watched() && is_proof && !has_counter.load(Relaxed) {
            let response = timeout(policy.health.timeout.0, monitor.get(policy.health.path.0.as_str())).await;
            // A gateway that is draining answers 503, and still finishes its streams.
            if response.is_ok_and(|it| it.is_ok_and(|it| it.status().is_success() || backend.is_gateway())) {
                backend.activity.record_progress(Instant::now());
            }
        }
    }
}

/// Finds an engine that is asleep or paused, which its health check does not show.
#[derive(Default)]
pub struct SleepCheck {
    counter: ProgressCounter,
    checks_to_skip: u32,
    /// What the last reading said.
    was_asleep: bool,
}

impl SleepCheck {
    /// Call it at each health check, which comes every `interval`.
    pub async fn is_asleep(&mut self, monitor: &BackendMonitor, interval: Duration) -> bool {
        let backend = &monitor.backend;
        let can_sleep = backend.engine() == Engine::Auto
            || backend.profile().metrics.as_ref().is_some_and(|metrics| metrics.awake.is_some());
        if !can_sleep || backend.is_gateway() {
            return false;
        }
        if backend.activity.last_progress().is_some_and(|at| at.elapsed() < interval) {
            *self = Self::default();
            return false;
        }
        if self.checks_to_skip > 0 {
            self.checks_to_skip -= 1;
            return false;
        }
        if let Some(text) = fetch(monitor).await {
            self.was_asleep = metrics::is_asleep(&text);
            if self.counter.has_risen(&text) && !self.was_asleep {
                self.checks_to_skip = BUSY_SLEEP_CHECK_PERIOD - 1;
            }
        }
        self.was_asleep
    }
}

/// The last reading of an engine's progress counter.
#[derive(Default)]
struct ProgressCounter(Option<f64>);

impl ProgressCounter {
    fn has_risen(&mut self, text: &str) -> bool {
        metrics::parse_progress(text).is_some_and(|count| self.0.replace(count).is_some_and(|before| count > before))
    }
}

/// `None` if the engine did not answer, and empty if it has no metrics.
async fn fetch(monitor: &BackendMonitor) -> Option<String> {
    let response = timeout(SCRAPE_TIMEOUT, monitor.get("/metrics")).await.ok()?.ok()?;
    let text = if response.status().is_success() {
        String::from_utf8(response.into_body().into()).ok()?
    } else {
        String::new()
    };
    Some(text)
}
