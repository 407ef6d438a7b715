//! Health checks. They use connections of their own, so they prove that a new one can be made.

use std::{pin::pin, time::Duration};

use http::StatusCode;
use tokio::time::{Instant, sleep, timeout};

use super::{checker::Checker, detect, load, prime::prime};
use crate::{
    call::backend::{Finding, Health},
    policy::Engine,
    protocol::headers,
    runtime::descriptors,
    upstream::net,
};

/// A backend that is down is checked at least this often, so that it is used soon after it starts.
const RECHECK: Duration = Duration::from_millis(500);
/// A busy engine can be slow to answer, so one late check is forgiven.
const LATE_CHECKS: u32 = 2;
/// How long a backend that has come up is kept waiting while it is asked what it is.
const BRIEFLY: Duration = Duration::from_millis(50);
/// An engine may gain adapters, or be restarted with other flags between two checks, so it is asked again this often.
const REDETECT: Duration = Duration::from_secs(20);

/// It never returns.
pub async fn watch(checker: Checker) {
    tokio::join!(watch_health(&checker), load::watch(&checker));
}

async fn watch_health(checker: &Checker) {
    // A reload that replaces a backend's credential starts its checks afresh.
    let (mut known, mut late) = (if checker.pool.is_up(checker.backend.id) { Health::Up } else { Health::Unknown }, 0);
    let (mut detected, mut has_route) = (None::<(Engine, Instant)>, true);
    loop {
        let pool = checker.pool.policy();
        let policy = &pool.health;
        let mut path = if has_route { policy.path.0.as_str() } else { detect::MODELS };
        let outcome = timeout(policy.timeout.0, check(checker, &mut path)).await;
        late = if outcome.is_ok() { 0 } else { late + 1 };
        let health = match outcome {
            Ok(Some(health)) => health,
            Err(_) if known != Health::Up || late >= LATE_CHECKS => {
                Health::Down(format!("{path} did not answer within {}", policy.timeout))
            }
            Ok(None) | Err(_) => known.clone(),
        };
        match &health {
            _ if health == known => {}
            Health::Down(problem) => tracing::warn!(backend = checker.backend.url, problem, "backend is down"),
            _ => tracing::info!(backend = checker.backend.url, "backend is up"),
        }
        if health == Health::Up && known != Health::Up {
            prime(checker).await;
        }
        known = health;
        has_route = path != detect::MODELS;
        if known != Health::Up {
            // What comes back at this address may be another program.
            (detected, has_route) = (None, true);
        } else if detected.is_none_or(|(asked, at)| asked != pool.engine || at.elapsed() >= REDETECT) {
            // First, so that the requests which were held for it find its limit in place.
            let mut detecting = pin!(timeout(policy.timeout.0, detect::all(checker, pool.engine)));
            let found = if let Ok(found) = timeout(BRIEFLY, &mut detecting).await {
                found
            } else {
                checker.tell(Finding::Health(Health::Up));
                detecting.await
            };
            detected = found.ok().flatten().map(|()| (pool.engine, Instant::now()));
        }
        checker.tell(Finding::Health(known.clone()));
        sleep(if known == Health::Up { policy.interval.0 } else { policy.interval.0.min(RECHECK) }).await;
    }
}

/// `None` if the gateway itself was unable to ask.
async fn check(checker: &Checker, path: &mut &str) -> Option<Health> {
    let mut response = checker.get(path).await;
    let is_absent = |status| matches!(status, StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED);
    if response.as_ref().is_ok_and(|response| is_absent(response.status())) {
        *path = detect::MODELS;
        response = checker.get(path).await;
    }
    if let Some(load) = response.as_ref().ok().and_then(|response| headers::load(response.headers())) {
        checker.tell(Finding::Workload(load));
    }
    let asks_for_tls =
        response.as_ref().is_ok_and(|it| String::from_utf8_lossy(it.body()).to_lowercase().contains("https"));
    Some(match response.map(|response| response.status()) {
        // An engine that wants a key is alive, and callers may hold one.
        Ok(status) if status.is_success() || matches!(status.as_u16(), 401 | 403 | 429) => Health::Up,
        Ok(StatusCode::BAD_REQUEST) if asks_for_tls => Health::Down("it speaks TLS; use `https://`".to_owned()),
        Ok(status) => Health::Down(format!("{path} answered {status}")),
        Err(error) if descriptors::ran_out(&error) => return None,
        Err(error) => Health::Down(net::cause(&error)),
    })
}
