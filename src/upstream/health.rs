//! Active health checks. Each opens its own connection, which proves that the backend still accepts new ones.

use std::{pin::pin, sync::atomic::Ordering::Relaxed, time::Duration};

use http::StatusCode;
use tokio::time::{Instant, sleep, timeout};

use super::{detect, monitor::BackendMonitor, scrape::SleepCheck, warmup::warm_up};
use crate::{
    balance::{BackendHealth, BackendReport},
    policy::{Engine, Ranks},
    protocol::headers,
    runtime::{descriptors, timer::timeout_unless_arrived},
    upstream::net,
};

/// A backend that is down is checked at least this often, so that it is used soon after it starts.
const MAX_INTERVAL_WHILE_DOWN: Duration = Duration::from_millis(500);
/// A backend is down after this many checks in a row time out. One is tolerated, since a busy engine can be slow.
const MAX_CONSECUTIVE_TIMEOUTS: u32 = 2;
/// No more checks in a row than this are skipped, however well the engine is doing.
const MAX_SKIPPED_CHECKS: u32 = 15;
/// How long engine detection may delay the report that a backend is up.
const MAX_DETECTION_DELAY: Duration = Duration::from_millis(50);
/// How often detection is repeated: an engine may gain adapters, or restart with other flags between two checks.
const DETECTION_INTERVAL: Duration = Duration::from_secs(20);

/// Checks the backend's health for ever. One that comes up is warmed up, and its engine is detected.
pub async fn run(monitor: &BackendMonitor) {
    // A reload that replaces a backend's credential starts its checks afresh.
    let (mut current, mut timeouts) =
        (if monitor.pool.is_up(monitor.backend.id) { BackendHealth::Up } else { BackendHealth::Unknown }, 0);
    let mut sleep_check = SleepCheck::default();
    let (mut detected, mut has_health_route) = (None::<((Engine, Ranks), Instant)>, true);
    loop {
        let pool = monitor.pool.policy();
        let policy = &pool.health;
        let mut path = if has_health_route { policy.path.0.as_str() } else { detect::MODELS_PATH };
        if current == BackendHealth::Up && !monitor.pool.is_up(monitor.backend.id) {
            // A request has found it dead.
            (current, detected) = (BackendHealth::Down(String::new()), None);
        }
        let began = Instant::now();
        let outcome = timeout_unless_arrived(began + policy.timeout.0, check(monitor, &mut path)).await;
        // Progress outranks a late check, and a check that took far too long shows that the gateway itself was paused.
        let is_excused = monitor.backend.activity.has_progress_since(began) || began.elapsed() > 2 * policy.timeout.0;
        timeouts = if outcome.is_some() || is_excused { 0 } else { timeouts + 1 };
        let health = match outcome {
            Some(Some(BackendHealth::Up)) if sleep_check.is_asleep(monitor, policy.interval.0).await => {
                BackendHealth::Down("it is asleep or paused".to_owned())
            }
            Some(Some(health)) => health,
            None if !is_excused && (current != BackendHealth::Up || timeouts >= MAX_CONSECUTIVE_TIMEOUTS) => {
                BackendHealth::Down(format!("{path} did not answer within {}", policy.timeout))
            }
            Some(None) | None => current.clone(),
        };
        match &health {
            _ if health == current => {}
            BackendHealth::Down(problem) => {
                tracing::warn!(pool = &*monitor.pool.name, backend = monitor.backend.url, problem, "backend is down");
            }
            _ => tracing::info!(pool = &*monitor.pool.name, backend = monitor.backend.url, "backend is up"),
        }
        if health == BackendHealth::Up && current != BackendHealth::Up {
            warm_up(monitor).await;
        }
        current = health;
        has_health_route = path != detect::MODELS_PATH;
        if current != BackendHealth::Up {
            // What comes back at this address may be another program.
            (detected, has_health_route) = (None, true);
        } else if detected.is_none_or(|(configured, at)| {
            configured != (pool.engine, pool.ranks) || at.elapsed() >= DETECTION_INTERVAL
        }) {
            // Detection comes before the report, so that requests held in a cold start find the engine's limit set.
            let mut detecting = pin!(timeout(policy.timeout.0, detect::probe(monitor, pool.engine)));
            let found = if let Ok(found) = timeout(MAX_DETECTION_DELAY, &mut detecting).await {
                found
            } else {
                monitor.report(BackendReport::Health(BackendHealth::Up));
                detecting.await
            };
            detected = found.ok().flatten().map(|()| ((pool.engine, pool.ranks), Instant::now()));
        }
        monitor.report(BackendReport::Health(current.clone()));
        if current == BackendHealth::Up {
            until_check_is_due(monitor, policy.interval.0).await;
        } else {
            sleep(policy.interval.0.min(MAX_INTERVAL_WHILE_DOWN)).await;
        }
    }
}

/// Waits for one `interval`, or until a request has found the backend dead. A check that costs the engine a prefill is
/// skipped while its traffic shows that it works.
async fn until_check_is_due(monitor: &BackendMonitor, interval: Duration) {
    let activity = &monitor.backend.activity;
    for _ in 0..=MAX_SKIPPED_CHECKS {
        let began = Instant::now();
        let is_asked_for = timeout(interval, activity.check_now.notified()).await.is_ok();
        let is_needless = !activity.has_failed.swap(false, Relaxed)
            && activity.has_progress_since(began)
            && monitor.backend.profile().health_generates
            // A gateway's health route also says when it begins to drain.
            && !monitor.backend.is_gateway();
        if is_asked_for || !is_needless {
            break;
        }
    }
}

/// Makes one check. If the engine has no such route, `path` is changed to its list of models.
///
/// Returns `None` if the gateway ran out of file descriptors, which says nothing about the backend.
async fn check(monitor: &BackendMonitor, path: &mut &str) -> Option<BackendHealth> {
    let mut response = monitor.get(path).await;
    let is_absent = |status| matches!(status, StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED);
    if response.as_ref().is_ok_and(|response| is_absent(response.status())) {
        *path = detect::MODELS_PATH;
        response = monitor.get(path).await;
    }
    if let Some(load) = response.as_ref().ok().and_then(|response| headers::parse_load(response.headers())) {
        monitor.backend.mark_as_gateway();
        monitor.report(BackendReport::Workload(load));
    }
    let asks_for_tls =
        response.as_ref().is_ok_and(|it| String::from_utf8_lossy(it.body()).to_lowercase().contains("https"));
    Some(match response.map(|response| response.status()) {
        // An engine that wants a key is alive, and callers may hold one.
        Ok(status) if status.is_success() || matches!(status.as_u16(), 401 | 403 | 429) => BackendHealth::Up,
        Ok(StatusCode::BAD_REQUEST) if asks_for_tls => BackendHealth::Down("it speaks TLS; use `https://`".to_owned()),
        Ok(status) => BackendHealth::Down(format!("{path} answered {status}")),
        Err(error) if descriptors::are_exhausted(&error) => return None,
        Err(error) => BackendHealth::Down(net::root_cause(&error)),
    })
}
