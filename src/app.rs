//! The state that all workers share.

mod background;
mod drain;
mod per_snapshot;
mod reload;

use std::{
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

pub use self::{per_snapshot::PerSnapshot, reload::ReloadStatus};
use crate::{
    balance::{Pools, retry_budget::RetryBudgets},
    call::{
        buffers::Buffers,
        drain::{Drain, Stage},
        response_owners::ResponseOwners,
    },
    layers::{auth::registry::TenantRegistry, cache::Caches, idempotency::IdempotencyTable},
    policy::{Policy, ReadyCondition, Settings, SharedFeature},
    store::SharedStore,
    telemetry::Telemetry,
    upstream::net::Network,
};

pub struct App {
    pub network: Arc<dyn Network>,
    pub telemetry: Arc<Telemetry>,
    pub buffers: Arc<Buffers>,
    pub response_owners: Arc<ResponseOwners>,
    pub idempotency: Arc<IdempotencyTable>,
    pub drain: Arc<Drain>,
    pub reloads: Mutex<ReloadStatus>,
    /// Has the policy's file read again, whether or not it has changed.
    pub reload_now: Arc<Notify>,
    /// The policy that it started with.
    first: Policy,
    current: watch::Sender<Arc<Snapshot>>,
    has_started: AtomicBool,
}

/// One policy, with the state that goes with each of its names.
pub struct Snapshot {
    pub policy: Arc<Settings>,
    pub tenants: Arc<TenantRegistry>,
    pub retries: Arc<RetryBudgets>,
    pub pools: Arc<Pools>,
    pub caches: Option<Arc<Caches>>,
    pub store: Option<Arc<SharedStore>>,
}

impl Snapshot {
    /// The store, if the policy shares this kind of state through it.
    pub fn store_for(&self, what: SharedFeature) -> Option<Arc<SharedStore>> {
        self.store.clone().filter(|store| store.shares(what))
    }

    /// Nothing here can fail, so state is touched only for a policy that will be in force.
    fn new(policy: Arc<Settings>, before: Option<&Self>, network: &Arc<dyn Network>) -> Arc<Self> {
        policy.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let store = policy
            .store
            .as_ref()
            .map(|store| SharedStore::new(store, before.and_then(|before| before.store.as_deref()), network));
        Arc::new(Self {
            tenants: Arc::new(TenantRegistry::new(
                policy.clone(),
                before.map(|before| &*before.tenants),
                Instant::now(),
            )),
            retries: Arc::new(RetryBudgets::new(&policy, before.map(|before| &*before.retries))),
            pools: Arc::new(Pools::new(&policy, before.map(|before| &*before.pools))),
            caches: Caches::new(&policy, before.and_then(|before| before.caches.as_deref()), network, store.as_ref()),
            store,
            policy,
        })
    }
}

impl App {
    pub fn new(policy: Policy, network: Arc<dyn Network>, log: Box<dyn Write + Send>) -> Result<Self, String> {
        Ok(Self {
            telemetry: Arc::new(Telemetry::new(&policy.settings, network.clone(), log)?),
            buffers: Arc::default(),
            response_owners: Arc::default(),
            idempotency: Arc::default(),
            reloads: Mutex::default(),
            reload_now: Arc::default(),
            current: watch::Sender::new(Snapshot::new(policy.settings.clone(), None, &network)),
            first: policy,
            has_started: AtomicBool::new(false),
            drain: Arc::default(),
            network,
        })
    }

    pub fn current(&self) -> Arc<Snapshot> {
        self.current.borrow().clone()
    }

    /// `Err` says why the gateway should not be sent traffic.
    pub fn readiness(&self) -> Result<(), &'static str> {
        let current = self.current();
        // A backend or a model that a reload adds does not take the gateway out of service.
        let is_loading = current.caches.as_ref().is_some_and(|caches| caches.is_loading());
        let is_checked = current.pools.iter().all(|pool| pool.is_checked())
            && current.store.iter().all(|store| store.has_been_probed());
        self.has_started.fetch_or(!is_loading && is_checked, Relaxed);
        match current.policy.server.ready {
            _ if self.drain.stage() > Stage::Serving => Err("draining"),
            _ if !self.has_started.load(Relaxed) && is_loading => Err("the embedding model is being loaded"),
            _ if !self.has_started.load(Relaxed) => Err("the first health checks are not done"),
            ReadyCondition::Backend if !current.pools.any_usable() => Err("no backend is usable"),
            ReadyCondition::Backend | ReadyCondition::Started => Ok(()),
        }
    }
}
