//! Health checks. They use connections of their own, so they prove that a new one can be made.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Response, StatusCode};
use tokio::time::{sleep, timeout};

use super::detect;
use crate::{
    backend::{Backend, Health},
    call::Attempt,
    net::{self, Network},
    policy::{self, Engine},
};

/// A backend that is down is checked at least this often, so that it is used soon after it starts.
const RECHECK: Duration = Duration::from_millis(500);
/// A busy engine can be slow to answer, so one late check is forgiven.
const LATE_CHECKS: u32 = 2;
/// A dead process's port refuses at once. Anything slower is not known to be dead.
const POST_MORTEM: Duration = Duration::from_millis(250);

/// Checks one backend.
pub struct Checker {
    pub network: Arc<dyn Network>,
    pub backend: Arc<Backend>,
    pub pool: Arc<policy::Pool>,
}

impl Checker {
    /// Calls `report` with the first result and with each change. It never returns.
    pub async fn watch(self, report: impl Fn(Health)) {
        let policy = &self.pool.health;
        let (mut known, mut late, mut detected) = (Health::Unknown, 0, self.pool.engine != Engine::Auto);
        let mut path = policy.path.0.as_str();
        loop {
            let checked = timeout(policy.timeout.0, self.check(&mut path)).await;
            late = if checked.is_ok() { 0 } else { late + 1 };
            let health = match checked {
                Ok(Some(health)) => health,
                Err(_) if known != Health::Up || late >= LATE_CHECKS => {
                    Health::Down(format!("{path} did not answer within {}", policy.timeout))
                }
                Ok(None) | Err(_) => known.clone(),
            };
            if health != known {
                if let Health::Down(problem) = &health {
                    tracing::warn!(backend = self.backend.url, problem, "backend is down");
                } else {
                    tracing::info!(backend = self.backend.url, "backend is up");
                }
                known = health.clone();
                report(health);
            }
            if known != Health::Up {
                // What comes back at this address may be another program.
                detected = self.pool.engine != Engine::Auto;
                path = policy.path.0.as_str();
            } else if !detected && let Ok(Some(engine)) = timeout(policy.timeout.0, detect::engine(&self)).await {
                self.backend.set_engine(engine);
                detected = true;
            }
            sleep(if known == Health::Up { policy.interval.0 } else { policy.interval.0.min(RECHECK) }).await;
        }
    }

    pub(super) async fn get(&self, path: &str) -> io::Result<Response<Bytes>> {
        get(&*self.network, &self.backend, &self.pool, path).await
    }

    /// `None` if the gateway itself was unable to ask.
    async fn check(&self, path: &mut &str) -> Option<Health> {
        let mut response = self.get(path).await;
        let is_absent = |status| matches!(status, StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED);
        if response.as_ref().is_ok_and(|response| is_absent(response.status())) {
            *path = detect::MODELS;
            response = self.get(path).await;
        }
        Some(match response.map(|response| response.status()) {
            // An engine that wants a key is alive, and callers may hold one.
            Ok(status) if status.is_success() || matches!(status.as_u16(), 401 | 403 | 429) => Health::Up,
            Ok(status) => Health::Down(format!("{path} answered {status}")),
            Err(error) if net::is_out_of_sockets(&error) => return None,
            Err(error) => Health::Down(net::cause(&error)),
        })
    }
}

/// Whether the engine that has just dropped a connection is no longer there at all.
pub(super) async fn is_dead(network: &dyn Network, Attempt { call, backend }: &Attempt) -> bool {
    let asked = timeout(POST_MORTEM, get(network, backend, &call.pool, call.pool.health.path.0.as_str())).await;
    matches!(asked, Ok(Err(error)) if !net::is_out_of_sockets(&error))
}

async fn get(network: &dyn Network, backend: &Backend, pool: &policy::Pool, path: &str) -> io::Result<Response<Bytes>> {
    let request = net::get(&backend.endpoint, path, pool.api_key.as_ref().map(|key| &key.0));
    net::fetch(network, &backend.endpoint, request).await
}
