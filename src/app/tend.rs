//! The tasks that tend the gateway's state, kept in step with its policy.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    task::{AbortHandle, JoinSet},
    time::sleep,
};

use super::App;
use crate::{backend::Backend, dispatch::Pool, upstream::health::Checker};

impl App {
    /// Starts the checks of backends, the pools' clocks, reloading and the export of spans. They end when
    /// the set is dropped.
    pub fn tend(self: &Arc<Self>) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        tasks.spawn(self.clone().tend_pools());
        tasks.spawn(self.clone().follow_file());
        tasks.spawn(self.clone().tidy_caches());
        let telemetry = self.telemetry.clone();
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
            self.current().caches.iter().for_each(|caches| caches.tidy());
        }
    }

    async fn tend_pools(self: Arc<Self>) {
        let (mut generations, mut tasks) = (self.current.subscribe(), JoinSet::new());
        let mut pools: Vec<Arc<Pool>> = Vec::new();
        // By the backend's identity, since one that left and came back is another.
        let mut checks: HashMap<usize, AbortHandle> = HashMap::new();
        loop {
            let before = std::mem::replace(&mut pools, generations.borrow_and_update().pools.iter().cloned().collect());
            let mut unwanted = std::mem::take(&mut checks);
            for pool in &pools {
                if !before.iter().any(|known| Arc::ptr_eq(known, pool)) {
                    tasks.spawn(pool.keep_time());
                }
                for backend in pool.backends() {
                    let key = Arc::<Backend>::as_ptr(&backend).addr();
                    let checker = Checker { network: self.network.clone(), backend, pool: Box::new(pool.clone()) };
                    checks.insert(key, unwanted.remove(&key).unwrap_or_else(|| tasks.spawn(checker.watch())));
                }
            }
            unwanted.values().for_each(AbortHandle::abort);
            drop(before);
            while tasks.try_join_next().is_some() {}
            if generations.changed().await.is_err() {
                return;
            }
        }
    }
}
