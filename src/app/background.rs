//! The tasks that tend the gateway's state, kept in step with its policy.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::{
    sync::Notify,
    task::{AbortHandle, JoinSet},
    time::sleep,
};

use super::{App, Snapshot};
use crate::{
    balance::Pool,
    upstream::{discovery, monitor::BackendMonitor},
};

impl App {
    /// Starts the checks of backends, discovery, the pools' clocks, reloading, draining and the export of spans. They
    /// end when the set is dropped.
    pub fn spawn_background(self: &Arc<Self>) -> JoinSet<()> {
        let (mut tasks, app, telemetry) = (JoinSet::new(), self.clone(), self.telemetry.clone());
        tasks.spawn(self.clone().tend_generations());
        tasks.spawn(self.clone().follow_file());
        tasks.spawn(self.clone().tidy_caches());
        tasks.spawn(async move { app.run_drain().await });
        tasks.spawn(async move {
            if let Some(exporter) = &telemetry.exporter {
                exporter.run().await;
            }
        });
        tasks
    }

    async fn tidy_caches(self: Arc<Self>) {
        loop {
            sleep(Duration::from_secs(10)).await;
            self.current().caches.iter().for_each(|caches| caches.evict_expired());
        }
    }

    async fn tend_generations(self: Arc<Self>) {
        let (mut generations, fleet_changed) = (self.current.subscribe(), Arc::new(Notify::new()));
        let (mut roster, mut pools) = (Roster::default(), Vec::<Arc<Pool>>::new());
        loop {
            let current = generations.borrow_and_update().clone();
            let before = std::mem::replace(&mut pools, current.pools.iter().cloned().collect());
            // A clock outlives its place in the policy, for the requests that still wait on it.
            for pool in pools.iter().filter(|pool| !before.iter().any(|known| Arc::ptr_eq(known, pool))) {
                roster.tasks.spawn(pool.run_timer());
            }
            self.assign(&mut roster, &current, &fleet_changed);
            drop((before, current));
            tokio::select! {
                changed = generations.changed() => if changed.is_err() { return },
                () = fleet_changed.notified() => {}
            }
        }
    }

    fn assign(&self, roster: &mut Roster, current: &Snapshot, fleet_changed: &Arc<Notify>) {
        let mut unwanted = std::mem::take(&mut roster.duties);
        let mut want = |duty: Duty, start: &dyn Fn() -> BoxFuture<'static, ()>| {
            let task = unwanted.remove(&duty).unwrap_or_else(|| roster.tasks.spawn(start()));
            roster.duties.insert(duty, task);
        };
        for pool in current.pools.iter() {
            for backend in pool.backends() {
                let monitor =
                    || BackendMonitor { network: self.network.clone(), backend: backend.clone(), pool: pool.clone() };
                want((Arc::as_ptr(&backend).addr(), String::new()), &|| Box::pin(monitor().run()));
            }
            let policy = pool.policy();
            if let Some(source) = &policy.discover {
                let is_tls = policy.tls.is_some();
                want((Arc::as_ptr(pool).addr(), format!("{source:?} {is_tls}")), &|| {
                    let (pool, changed) = (pool.clone(), fleet_changed.clone());
                    Box::pin(discovery::watch_backends(source.clone(), is_tls, self.network.clone(), move |found| {
                        pool.set_discovered(found);
                        changed.notify_one();
                    }))
                });
            }
        }
        if let Some(client) = current.store.as_ref().map(|store| &store.client) {
            want((Arc::as_ptr(client).addr(), String::new()), &|| Box::pin(client.clone().maintain_connection()));
        }
        unwanted.values().for_each(AbortHandle::abort);
        while roster.tasks.try_join_next().is_some() {}
    }
}

/// The address of what a task tends, which the task keeps alive, and the settings that it was started with.
type Duty = (usize, String);

#[derive(Default)]
struct Roster {
    tasks: JoinSet<()>,
    duties: HashMap<Duty, AbortHandle>,
}
