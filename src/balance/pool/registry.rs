//! The pools of one policy.

use std::sync::Arc;

use indexmap::IndexMap;
use tokio::time::Instant;

use super::Pool;
use crate::{
    call::{
        backend::{Backend, BackendLoad, LoadReport},
        error::{Code, Error},
    },
    policy::{HandoffProtocol, PoolConfig, PrefillConfig, Settings},
};

/// The pools of one policy, by name.
pub struct Pools {
    by_name: IndexMap<Arc<str>, Arc<Pool>>,
    /// The prefill engines of each pool that has any. They are a pool of their own, which no request is routed to.
    prefill: IndexMap<Arc<str>, Arc<Pool>>,
}

impl Pools {
    /// A pool whose name is in `previous` too is reconfigured in place, and keeps its waiters and its state.
    pub fn new(policy: &Settings, previous: Option<&Self>) -> Self {
        let pool = |name: Arc<str>, settings: Arc<PoolConfig>, slo, known: Option<&Arc<Pool>>| match known {
            Some(pool) => {
                pool.update(|scheduler, now, _| scheduler.reconfigure(settings, slo, now));
                pool.clone()
            }
            None => Arc::new(Pool::new(name, settings, slo)),
        };
        let mut pools = Self { by_name: IndexMap::new(), prefill: IndexMap::new() };
        for (name, settings) in &policy.pools {
            let known = previous.and_then(|pools| pools.by_name.get(name));
            let slo = settings.slo;
            pools.by_name.insert(name.clone(), pool(name.clone(), settings.clone(), slo, known));
            if let Some(settings) = settings.prefill_pool() {
                let known = previous.and_then(|pools| pools.prefill_of(name));
                pools
                    .prefill
                    .insert(name.clone(), pool(PrefillConfig::pool_name(name).into(), settings.into(), slo, known));
            }
        }
        pools
    }

    pub fn get(&self, name: &str) -> Result<&Arc<Pool>, Error> {
        self.by_name.get(name).ok_or_else(|| Error::new(Code::NoBackend, format!("there is no pool `{name}`")))
    }

    pub fn prefill_of(&self, name: &str) -> Option<&Arc<Pool>> {
        self.prefill.get(name)
    }

    /// The pools that the policy names.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.by_name.values()
    }

    /// Those, and the pools of their prefill engines.
    pub fn iter_with_prefill(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.iter().chain(self.prefill.values())
    }

    /// The work on all the pools, with the least room of any that is holding sessions.
    pub fn workload(&self) -> LoadReport {
        self.iter().map(|pool| pool.workload()).fold(LoadReport::default(), |sum, LoadReport { load, kv_room }| {
            LoadReport {
                load: BackendLoad {
                    requests: sum.load.requests + load.requests,
                    prefill: sum.load.prefill + load.prefill,
                },
                kv_room: sum.kv_room.into_iter().chain(kv_room).reduce(f64::min),
            }
        })
    }

    /// Whether some backend would be sent a request. A decoder that serves no plain request needs a prefill engine too.
    pub fn any_usable(&self) -> bool {
        let now = Instant::now();
        let has_usable = |pool: &Pool, can_prefill: bool| {
            let backends = &pool.scheduler.lock().backends;
            let needs_prefill = |backend: &Backend| {
                backends.policy.prefill.as_ref().and_then(|config| backend.handoff_protocol(config))
                    == Some(HandoffProtocol::Sglang)
            };
            backends
                .states()
                .iter()
                .any(|state| state.serves_anyone(now) && (can_prefill || !needs_prefill(&state.backend)))
        };
        self.iter()
            .any(|pool| has_usable(pool, self.prefill_of(&pool.name).is_none_or(|engines| has_usable(engines, true))))
    }
}
