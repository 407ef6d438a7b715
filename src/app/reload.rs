//! Hot reloading: polls the policy's files, and swaps in a new [`Snapshot`]. A request keeps the one that it began with.

use std::{sync::Arc, time::Duration};

use serde::Serialize;
use tokio::{task::spawn_blocking, time::timeout};

use super::{App, Snapshot};
use crate::policy::{OnMissing, PolicyError, Settings};

/// A change is applied only after the files have been stable for one interval: a half-written file can be a valid
/// policy with no tenants.
const POLL_INTERVAL: Duration = Duration::from_millis(400);

/// The results of reloads, as shown in `/status`.
#[derive(Debug, Clone, Default, Serialize)]
pub struct ReloadStatus {
    pub applied: u64,
    pub failed: u64,
    /// Why the latest reload failed, if it did.
    pub problem: Option<String>,
    /// The keys that differ from those in use, and that only a restart can change.
    pub needs_restart: Vec<&'static str>,
}

impl App {
    /// Applies a policy, or records why it could not be read. Calls must not overlap.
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
        let needs_restart = needs_restart(&self.initial_policy.settings, &policy);
        if policy.tenants.is_none() && self.current().policy.tenants.is_some() {
            tracing::warn!("the policy no longer has `tenants`, so anyone may call");
        }
        self.telemetry.reconfigure(&policy.telemetry);
        self.jobs.iter().for_each(|jobs| jobs.reconfigure(&policy));
        self.current.send_replace(Snapshot::new(policy, Some(&self.current()), &self.network, &self.accounting));
        tracing::info!("the policy was reloaded");
        for key in &needs_restart {
            tracing::warn!(key, "this change needs a restart");
        }
        let mut reloads = self.reloads.lock();
        *reloads = ReloadStatus { applied: reloads.applied + 1, problem: None, needs_restart, ..*reloads };
    }

    /// Reloads when the files change, and whenever [`App::reload_now`] is notified.
    pub(super) async fn watch_policy_file(self: Arc<Self>) {
        let Some(mut source) = self.initial_policy.source.clone().filter(|source| source.files.are_regular()) else {
            loop {
                self.reload_now.notified().await;
                tracing::warn!("there is no policy file to reload");
            }
        };
        let mut seen = source.files.clone();
        loop {
            let is_requested = timeout(POLL_INTERVAL, self.reload_now.notified()).await.is_ok();
            if !is_requested {
                let files = source.files.clone();
                let Ok(Some(now)) = spawn_blocking(move || files.reread()).await else { continue };
                let is_stable = std::mem::replace(&mut seen, now) == seen;
                if !is_stable || seen == source.files {
                    continue;
                }
            }
            let mut reread_source = source.clone();
            let read = spawn_blocking(move || (reread_source.read(OnMissing::Reject), reread_source));
            if let Ok((policy, reread_source)) = read.await
                && (is_requested || reread_source.files.is_consistent_with(&seen))
            {
                source = reread_source;
                self.reload(policy);
            }
        }
    }
}

/// The keys that differ between the two policies and take effect only at startup.
fn needs_restart(running: &Settings, new: &Settings) -> Vec<&'static str> {
    let keys = [
        ("server.listen", running.server.listen != new.server.listen),
        ("server.admin", running.server.admin != new.server.admin),
        ("server.workers", running.server.workers != new.server.workers),
        ("server.data_dir", running.server.data_dir != new.server.data_dir),
        ("telemetry.otlp_endpoint", running.telemetry.otlp_endpoint != new.telemetry.otlp_endpoint),
        ("telemetry.otlp_protocol", running.telemetry.otlp_protocol != new.telemetry.otlp_protocol),
    ];
    keys.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect()
}
