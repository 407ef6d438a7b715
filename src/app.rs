//! The state that all workers share: the current policy snapshot, what outlives a reload, and the background tasks.

mod accounting;
mod background;
mod drain;
mod per_snapshot;
mod reload;
mod supervisor;

use std::{
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::HeaderValue;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

pub use self::{
    accounting::{Accounting, UsageStatus},
    per_snapshot::PerSnapshot,
    reload::ReloadStatus,
    supervisor::{SupervisedTasks, Supervisor},
};
use crate::{
    balance::{Pools, retry_budget::RetryBudgets},
    call::{
        buffers::Buffers,
        drain::{Drain, Stage},
        response_owners::ResponseOwners,
    },
    layers::{
        auth::registry::TenantRegistry, budget::BackgroundReservations, cache::Caches, idempotency::IdempotencyTable,
        jobs::Jobs,
    },
    policy::{Policy, ReadyCondition, Settings, SharedFeature},
    protocol::headers,
    runtime::random,
    store::SharedStore,
    telemetry::Telemetry,
    upstream::net::Network,
};

/// One gateway's shared state. Whatever depends on the policy is in its [`Snapshot`].
pub struct App {
    pub network: Arc<dyn Network>,
    pub telemetry: Arc<Telemetry>,
    pub buffers: Arc<Buffers>,
    pub response_owners: Arc<ResponseOwners>,
    pub background_reservations: Arc<BackgroundReservations>,
    pub idempotency: Arc<IdempotencyTable>,
    pub accounting: Accounting,
    /// `None` without a data folder.
    pub jobs: Option<Arc<Jobs>>,
    pub drain: Arc<Drain>,
    pub supervisor: Supervisor,
    /// This gateway's entry in `Via`, under a random name.
    pub via: HeaderValue,
    pub reloads: Mutex<ReloadStatus>,
    /// Notify this to reload the policy's file, whether or not it has changed.
    pub reload_now: Arc<Notify>,
    /// The policy at startup, whose listeners and worker count stay in effect.
    initial_policy: Policy,
    current: watch::Sender<Arc<Snapshot>>,
    /// Set once the first health checks are done and the embedding model is loaded.
    has_started: AtomicBool,
}

/// One version of the policy, with the state of the tenants, pools, caches and store that it names.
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

    /// Carries state over from `previous`. This cannot fail, so a rejected policy never changes any state.
    fn new(
        policy: Arc<Settings>,
        previous: Option<&Self>,
        network: &Arc<dyn Network>,
        accounting: &Accounting,
    ) -> Arc<Self> {
        policy.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let store = policy
            .store
            .as_ref()
            .map(|store| SharedStore::new(store, previous.and_then(|previous| previous.store.as_deref()), network));
        Arc::new(Self {
            tenants: Arc::new(TenantRegistry::new(
                policy.clone(),
                previous.map(|previous| &*previous.tenants),
                &accounting.balances,
                Instant::now(),
            )),
            retries: Arc::new(RetryBudgets::new(&policy, previous.map(|previous| &*previous.retries))),
            pools: Arc::new(Pools::new(&policy, previous.map(|previous| &*previous.pools))),
            caches: Caches::new(
                &policy,
                previous.and_then(|previous| previous.caches.as_deref()),
                network,
                store.as_ref(),
            ),
            store,
            policy,
        })
    }
}

impl App {
    /// `log` receives the access log.
    pub fn new(policy: Policy, network: Arc<dyn Network>, log: Box<dyn Write + Send>) -> Result<Self, String> {
        let (accounting, drain) = (Accounting::open(&policy.settings)?, Arc::<Drain>::default());
        let jobs = accounting
            .folder
            .clone()
            .map(|folder| Jobs::open(folder, policy.settings.clone(), drain.clone()))
            .transpose()?;
        Ok(Self {
            telemetry: Arc::new(Telemetry::new(&policy.settings, network.clone(), log)?),
            buffers: Arc::default(),
            response_owners: Arc::default(),
            idempotency: Arc::default(),
            background_reservations: Arc::default(),
            reloads: Mutex::default(),
            reload_now: Arc::default(),
            current: watch::Sender::new(Snapshot::new(policy.settings.clone(), None, &network, &accounting)),
            accounting,
            initial_policy: policy,
            has_started: AtomicBool::new(false),
            jobs,
            drain,
            supervisor: Supervisor::default(),
            via: headers::value(format!("1.1 sluicegate-{:016x}", random::u64())),
            network,
        })
    }

    /// The snapshot of the policy that is now in effect.
    pub fn current(&self) -> Arc<Snapshot> {
        self.current.borrow().clone()
    }

    /// The jobs, if `policy` serves them.
    pub fn jobs_under(&self, policy: &Settings) -> Option<Arc<Jobs>> {
        self.jobs.clone().filter(|_| policy.batches.is_some())
    }

    /// `Err` says why the gateway should not be sent traffic.
    pub fn readiness(&self) -> Result<(), &'static str> {
        let current = self.current();
        // `has_started` is never cleared, so a backend or model that a reload adds does not make the gateway unready.
        let is_loading = current.caches.as_ref().is_some_and(|caches| caches.is_loading());
        let is_checked = current.pools.iter_with_prefill().all(|pool| pool.is_checked())
            && current.tenants.issuers().all(|issuer| issuer.has_been_tried())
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
