//! Puts a changed policy in force. A request keeps the policy that it began with.

use std::{sync::Arc, time::Duration};

use serde::Serialize;
use tokio::{task::spawn_blocking, time::timeout};

use super::{App, Snapshot};
use crate::policy::{OnMissing, PolicyError, Settings};

/// A change is read once it has stood for one interval. Half a file can be a valid policy with no tenants.
const INTERVAL: Duration = Duration::from_millis(400);

/// How reloading has gone.
#[derive(Debug, Clone, Default, Serialize)]
pub struct ReloadStatus {
    pub applied: u64,
    pub failed: u64,
    /// Why the file, as it now is, is not in force.
    pub problem: Option<String>,
    /// The keys that differ from those in use, and that only a restart can change.
    pub needs_restart: Vec<&'static str>,
}

impl App {
    /// Only one may run at a time.
    pub fn reload(&self, policy: Result<Arc<Settings>, PolicyError>) {
        let policy = match policy {
            Ok(policy) => policy,
            Err(error) => {
                tracing::error!(%error, "the policy was not reloaded, and the old one stays in force");
                let mut reloads = self.reloads.lock();
                reloads.failed += 1;
                reloads.problem = Some(error.to_string());
                return;
            }
        };
        let needs_restart = needs_restart(&self.first.settings, &policy);
        if policy.tenants.is_none() && self.current().policy.tenants.is_some() {
            tracing::warn!("the policy no longer has `tenants`, so anyone may call");
        }
        self.telemetry.reconfigure(&policy.telemetry);
        self.current.send_replace(Snapshot::new(policy, Some(&self.current()), &self.network));
        tracing::info!("the policy was reloaded");
        for key in &needs_restart {
            tracing::warn!(key, "this change needs a restart");
        }
        let mut reloads = self.reloads.lock();
        *reloads = ReloadStatus { applied: reloads.applied + 1, problem: None, needs_restart, ..*reloads };
    }

    pub(super) async fn follow_file(self: Arc<Self>) {
        let Some(mut source) = self.first.source.clone().filter(|source| source.files.are_regular()) else {
            loop {
                self.reload_now.notified().await;
                tracing::warn!("there is no policy file to reload");
            }
        };
        let mut seen = source.files.clone();
        loop {
            let is_asked = timeout(INTERVAL, self.reload_now.notified()).await.is_ok();
            if !is_asked {
                let files = source.files.clone();
                let Ok(Some(now)) = spawn_blocking(move || files.reread()).await else { continue };
                let is_steady = std::mem::replace(&mut seen, now) == seen;
                if !is_steady || seen == source.files {
                    continue;
                }
            }
            let mut reading = source.clone();
            let read = spawn_blocking(move || (reading.read(OnMissing::Reject), reading));
            if let Ok((policy, reading)) = read.await
                && (is_asked || reading.files.is_consistent_with(&seen))
            {
                source = reading;
                self.reload(policy);
            }
        }
    }
}

fn needs_restart(running: &Settings, new: &Settings) -> Vec<&'static str> {
    let keys = [
        ("server.listen", running.server.listen != new.server.listen),
        ("server.admin", running.server.admin != new.server.admin),
        ("server.workers", running.server.workers != new.server.workers),
        ("telemetry.otlp_endpoint", running.telemetry.otlp_endpoint != new.telemetry.otlp_endpoint),
    ];
    keys.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect()
}
