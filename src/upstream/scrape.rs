//! Scrapes an engine's `/metrics`, only as often as a reading could change a decision of its pool.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::monitor::BackendMonitor;
use crate::{
    balance::{BackendReport, ScrapePlan},
    protocol::{engine::EngineProfile, metrics},
};

/// The interval after a scrape that failed or found no gauges.
const NO_METRICS_INTERVAL: Duration = Duration::from_secs(5);
/// A reading that takes longer would be stale.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(2);

/// Scrapes the backend for ever, as its pool's [`ScrapePlan`] asks.
pub async fn run(monitor: &BackendMonitor) {
    // When the last scrape ended, and whether it found gauges.
    let mut last_scrape: Option<(Instant, bool)> = None;
    // Up to 25% is added to each backend's interval, so that they are not all scraped at once.
    let jitter = 1.0 + f64::from(monitor.backend.id.0.to_le_bytes()[0]) / 1024.0;
    loop {
        sleep(ScrapePlan::MIN_INTERVAL).await;
        let Some(plan) = monitor.pool.scrape_plan(monitor.backend.id) else { continue };
        let Some(profile) = &EngineProfile::of(monitor.backend.engine()).metrics else { continue };
        let interval = plan.interval.max(profile.min_scrape_interval);
        let interval =
            if last_scrape.is_some_and(|(_, found)| !found) { interval.max(NO_METRICS_INTERVAL) } else { interval };
        if last_scrape.is_some_and(|(at, _)| {
            at.elapsed() < ScrapePlan::MIN_INTERVAL + interval.saturating_sub(ScrapePlan::MIN_INTERVAL).mul_f64(jitter)
        }) {
            continue;
        }
        let report = scrape(monitor, plan).await;
        last_scrape = Some((Instant::now(), report.is_some()));
        if let Some(report) = report {
            monitor.report(report);
        }
    }
}

async fn scrape(monitor: &BackendMonitor, plan: ScrapePlan) -> Option<BackendReport> {
    let response = timeout(SCRAPE_TIMEOUT, monitor.get("/metrics")).await.ok()?.ok()?;
    let text = str::from_utf8(response.body()).ok().filter(|_| response.status().is_success())?;
    Some(BackendReport::Metrics {
        gauges: metrics::parse_gauges(text)?,
        loaded_adapters: metrics::parse_adapters(text),
        in_flight: plan.in_flight,
    })
}
