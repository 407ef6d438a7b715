//! The state that all workers share, and the tasks that tend it.

use std::{
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokio::task::JoinSet;

use crate::{
    admission::RequestBucket,
    buffers::Buffers,
    dispatch::Pools,
    net::Network,
    policy::{Policy, Ready, Settings},
    recovery::Budgets,
    telemetry::Telemetry,
    upstream::health::Checker,
};

pub struct App {
    pub policy: Arc<Settings>,
    pub network: Arc<dyn Network>,
    pub telemetry: Arc<Telemetry>,
    pub requests: Option<Arc<RequestBucket>>,
    pub buffers: Arc<Buffers>,
    pub retries: Arc<Budgets>,
    pub pools: Arc<Pools>,
    stopping: AtomicBool,
}

impl App {
    pub fn new(Policy(policy): Policy, network: Arc<dyn Network>, log: Box<dyn Write + Send>) -> Result<Self, String> {
        Ok(Self {
            telemetry: Arc::new(Telemetry::new(&policy, network.clone(), log)?),
            requests: policy.limits.requests.as_deref().map(|bucket| Arc::new(RequestBucket::new(*bucket))),
            buffers: Arc::default(),
            retries: Arc::new(Budgets::new(&policy)),
            pools: Arc::new(Pools::new(&policy)),
            stopping: AtomicBool::new(false),
            network,
            policy,
        })
    }

    /// Starts the health checks, the pools' clocks and the export of spans. They end when the set is dropped.
    pub fn tend(&self) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        for (pool, policy) in self.pools.iter().zip(self.policy.pools.values()) {
            tasks.spawn(pool.clone().keep_time());
            for backend in pool.backends() {
                let (pool, id) = (pool.clone(), backend.id);
                let checker = Checker { network: self.network.clone(), backend, pool: policy.clone() };
                tasks.spawn(checker.watch(move |health| pool.set_health(id, health)));
            }
        }
        let telemetry = self.telemetry.clone();
        tasks.spawn(async move {
            if let Some(exporter) = &telemetry.exporter {
                exporter.run().await;
            }
        });
        tasks
    }

    /// `Err` says why the gateway should not be sent traffic.
    pub fn readiness(&self) -> Result<(), &'static str> {
        match self.policy.server.ready {
            _ if self.stopping.load(Relaxed) => Err("stopping"),
            _ if !self.pools.iter().all(|pool| pool.is_checked()) => Err("the first health checks are not done"),
            Ready::Backend if !self.pools.any_usable() => Err("no backend is usable"),
            Ready::Backend | Ready::Started => Ok(()),
        }
    }

    pub fn begin_stopping(&self) {
        self.stopping.store(true, Relaxed);
    }
}
