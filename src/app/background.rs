//! Starts the background tasks, and reconciles them with the policy and the discovered backends.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::{runtime::Handle, sync::Notify, task::AbortHandle, time::sleep};
use tower::Service;

use super::{App, Snapshot, SupervisedTasks};
use crate::{
    balance::Pool,
    call::{HttpRequest, ReplyFuture},
    layers::jobs::JobClient,
    upstream::{discovery, monitor::BackendMonitor},
};

const CACHE_MAINTENANCE_INTERVAL: Duration = Duration::from_secs(10);

impl App {
    /// Starts every background task, under supervision. Dropping the returned set aborts them.
    ///
    /// The tasks that requests wait on run on `critical_path`: the pools' timers and the store's connection. The rest
    /// run on the current runtime: health checks, discovery, reloading, cache maintenance, saving usage,
    /// draining and span export.
    pub fn spawn_background(self: &Arc<Self>, critical_path: &Handle) -> SupervisedTasks {
        let (mut tasks, app, telemetry) = (self.supervisor.task_set(), self.clone(), self.telemetry.clone());
        tasks.spawn("task reconciler", self.clone().reconcile_tasks(critical_path.clone()));
        tasks.spawn("policy reloader", self.clone().watch_policy_file());
        tasks.spawn("cache maintenance", self.clone().maintain_caches());
        tasks.spawn("saving budgets and usage", self.clone().run_accounting());
        tasks.spawn("drain", async move { app.run_drain().await });
        tasks.spawn("span exporter", async move {
            if let Some(exporter) = &telemetry.exporter {
                exporter.run().await;
            }
        });
        tasks
    }

    /// Runs the jobs from when a policy first has `batches`. Only then is `build_stack` called.
    pub async fn run_jobs<S>(self: Arc<Self>, build_stack: impl FnOnce(&Arc<Self>) -> S)
    where
        S: Service<HttpRequest, Future = ReplyFuture> + Clone + Send + Sync + 'static,
    {
        let Some(jobs) = self.jobs.clone() else { return };
        let mut snapshots = self.current.subscribe();
        tokio::select! {
        _ = snapshots.wait_for(|current| current.policy.batches.is_some()) => {}
        () = jobs.expire_leftovers() => {}
        }
        let stack = build_stack(&self);
        let client =
            JobClient::new(move |request| stack.clone().call(request), self.current().policy.server.max_buffered.0);
        jobs.run(client, self.network.clone()).await;
    }

    async fn maintain_caches(self: Arc<Self>) {
        loop {
            sleep(CACHE_MAINTENANCE_INTERVAL).await;
            self.current().caches.iter().for_each(|caches| caches.evict_expired());
            self.background_reservations.charge_expired();
        }
    }

    /// Starts and stops the tasks of pools, backends and the store, after each reload and each change in discovery.
    async fn reconcile_tasks(self: Arc<Self>, critical_path: Handle) {
        let (mut snapshots, backends_changed) = (self.current.subscribe(), Arc::new(Notify::new()));
        let mut tasks = ReconciledTasks { set: self.supervisor.task_set(), by_key: HashMap::new(), critical_path };
        let mut pools = Vec::<Arc<Pool>>::new();
        loop {
            let current = snapshots.borrow_and_update().clone();
            let previous = std::mem::replace(&mut pools, current.pools.iter_with_prefill().cloned().collect());
            // A timer is never aborted, since requests may still wait in a removed pool's queue. It ends with the pool.
            for pool in pools.iter().filter(|pool| !previous.iter().any(|known| Arc::ptr_eq(known, pool))) {
                tasks.set.spawn_on(&tasks.critical_path, &format!("timer of pool {}", pool.name), pool.run_timer());
            }
            self.reconcile(&mut tasks, &current, &backends_changed);
            drop((previous, current));
            tokio::select! {
                changed = snapshots.changed() => if changed.is_err() { return },
                () = backends_changed.notified() => {}
            }
        }
    }

    /// Starts each task that `current` needs and that is not running, and aborts those that it does not need.
    fn reconcile(&self, tasks: &mut ReconciledTasks, current: &Snapshot, backends_changed: &Arc<Notify>) {
        let ReconciledTasks { set, by_key, critical_path } = tasks;
        let (mut obsolete, here) = (std::mem::take(by_key), Handle::current());
        let mut ensure = |key: TaskKey, runtime: &Handle, name: &str, start: &dyn Fn() -> BoxFuture<'static, ()>| {
            let task = obsolete.remove(&key).unwrap_or_else(|| set.spawn_on(runtime, name, start()));
            by_key.insert(key, task);
        };
        for pool in current.pools.iter_with_prefill() {
            for backend in pool.backends() {
                let monitor =
                    || BackendMonitor { network: self.network.clone(), backend: backend.clone(), pool: pool.clone() };
                let name = format!("monitor of backend {}", backend.url);
                ensure(TaskKey::of(&backend), &here, &name, &|| Box::pin(monitor().run()));
            }
            let policy = pool.policy();
            if let Some(source) = &policy.discover {
                let is_tls = policy.tls.is_some();
                let key = TaskKey { settings: format!("{source:?} {is_tls}"), ..TaskKey::of(pool) };
                ensure(key, &here, &format!("discovery of pool {}", pool.name), &|| {
                    let (pool, changed) = (pool.clone(), backends_changed.clone());
                    Box::pin(discovery::watch_backends(source.clone(), is_tls, self.network.clone(), move |found| {
                        pool.set_discovered(found);
                        changed.notify_one();
                    }))
                });
            }
        }
        for issuer in current.tenants.issuers() {
            ensure(TaskKey::of(issuer), &here, "fetching an issuer's keys", &|| {
                Box::pin(issuer.clone().keep_fresh(self.network.clone()))
            });
        }
        if let Some(client) = current.store.as_ref().map(|store| &store.client) {
            ensure(TaskKey::of(client), critical_path, "store connection", &|| {
                Box::pin(client.clone().maintain_connection())
            });
        }
        obsolete.values().for_each(AbortHandle::abort);
    }
}

/// The tasks that come and go with the policy and with discovery.
struct ReconciledTasks {
    set: SupervisedTasks,
    by_key: HashMap<TaskKey, AbortHandle>,
    critical_path: Handle,
}

/// Identifies a task, which keeps running for as long as its key is needed.
#[derive(PartialEq, Eq, Hash)]
struct TaskKey {
    /// The address of the backend, pool, issuer or store client that it serves. The task keeps that alive, so the address is
    /// not reused. A task ends by itself only in a panic, after which the process is restarted.
    subject: usize,
    /// The settings that it was started with, if a change in them must restart it.
    settings: String,
}

impl TaskKey {
    fn of<T>(subject: &Arc<T>) -> Self {
        Self { subject: Arc::as_ptr(subject).addr(), settings: String::new() }
    }
}
