//! The shell around a scheduler: its lock, its clock, and the leases that free their own slots.

use std::sync::Arc;

use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout_at},
};

use super::{
    grant::{Decision, Grant, LeaseOutcome},
    refusal::Refusal,
    request::PickRequest,
    scheduler::{Arrival, Scheduler, Ticket},
    status::PoolStatus,
};
use crate::{
    balance::{BackendHealth, BackendReport, ScrapePlan, WarmupRequest},
    call::{
        FailedAttempt, RoutingHints,
        backend::{Backend, BackendId, BackendLoad},
        error::{Code, Error},
    },
    policy,
    policy::{Endpoint, Settings},
};

type Waiter = oneshot::Sender<Result<Lease, Refusal>>;

/// The pools of one policy, by name.
pub struct Pools(IndexMap<Arc<str>, Arc<Pool>>);

impl Pools {
    /// A pool that `before` has too is the same pool, with its waiters and its counts.
    pub fn new(policy: &Settings, before: Option<&Self>) -> Self {
        let pools = policy.pools.iter().map(|(name, settings)| {
            let pool = if let Some(pool) = before.and_then(|pools| pools.0.get(name)) {
                pool.update(|scheduler, now, _| scheduler.reconfigure(settings.clone(), policy.slo, now));
                pool.clone()
            } else {
                let scheduler = Mutex::new(Scheduler::new(settings.clone(), policy.slo, Instant::now()));
                Arc::new(Pool { name: name.clone(), scheduler, clock: Arc::default() })
            };
            (name.clone(), pool)
        });
        Self(pools.collect())
    }

    pub fn get(&self, name: &str) -> Result<&Arc<Pool>, Error> {
        self.0.get(name).ok_or_else(|| Error::new(Code::NoBackend, format!("there is no pool `{name}`")))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.0.values()
    }

    pub fn workload(&self) -> BackendLoad {
        self.iter().map(|pool| pool.workload()).fold(BackendLoad::default(), |sum, load| BackendLoad {
            requests: sum.requests + load.requests,
            prefill: sum.prefill + load.prefill,
        })
    }

    pub fn any_usable(&self) -> bool {
        self.iter().any(|pool| !pool.usable().is_empty())
    }
}

pub struct Pool {
    pub name: Arc<str>,
    scheduler: Mutex<Scheduler<Waiter>>,
    /// Tells the clock that it is needed sooner than it thought, or no longer.
    clock: Arc<Notify>,
}

impl Pool {
    pub fn backends(&self) -> Vec<Arc<Backend>> {
        let scheduler = self.scheduler.lock();
        scheduler.backends.states().iter().filter(|seat| !seat.is_leaving).map(|seat| seat.backend.clone()).collect()
    }

    pub fn usable(&self) -> Vec<Arc<Backend>> {
        self.scheduler.lock().backends.usable(Instant::now()).map(|seat| seat.backend.clone()).collect()
    }

    /// Whether discovery has been tried, and every backend has had its first health check.
    pub fn is_checked(&self) -> bool {
        let backends = &self.scheduler.lock().backends;
        backends.policy.discover.is_some() == backends.discovered.is_some()
            && backends.states().iter().all(|seat| seat.health != BackendHealth::Unknown)
    }

    pub fn is_cold(&self) -> bool {
        self.scheduler.lock().backends.is_cold()
    }

    pub fn set_discovered(self: &Arc<Self>, found: Result<Vec<Endpoint>, String>) {
        self.update(|scheduler, now, _| scheduler.backends.discover(found, now));
    }

    pub fn status(&self) -> PoolStatus {
        PoolStatus::of(&mut self.scheduler.lock(), Instant::now())
    }

    /// The pool's clock, which must run for waits to end. It stops once the pool is no longer used.
    pub fn run_timer(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let (pool, clock) = (Arc::downgrade(self), self.clock.clone());
        async move {
            while let Some(wake) = pool.upgrade().map(|pool| pool.update(Scheduler::tick)) {
                match wake {
                    Some(wake) => drop(timeout_at(wake, clock.notified()).await),
                    None => clock.notified().await,
                }
            }
        }
    }

    pub async fn acquire(self: &Arc<Self>, request: PickRequest) -> Result<Lease, Error> {
        let (sender, granted) = oneshot::channel();
        let arrival = self.update(|scheduler, now, decided| {
            // A breaker may have cooled down since the clock last looked, and waiters come first.
            scheduler.settle(now, decided);
            scheduler.arrive(request, sender, now, decided)
        });
        let decision = match arrival {
            Arrival::Decided(decision) => self.lease(decision),
            Arrival::Queued(ticket) => {
                let _place = Place { pool: self, ticket };
                granted.await.map_err(|_| Error::new(Code::Internal, "a place in the queue was lost"))?
            }
        };
        decision.map_err(|refusal| refusal.explain(&self.name, fastrand::f64()))
    }

    pub fn has_alternative(&self, hints: &RoutingHints, failed: BackendId, tried: &[FailedAttempt]) -> bool {
        let is_fresh = |id| id != failed && tried.iter().all(|tried| tried.backend != id);
        self.scheduler.lock().backends.able(hints, Instant::now()).any(|(_, seat)| is_fresh(seat.backend.id))
    }

    pub fn workload(&self) -> BackendLoad {
        self.scheduler.lock().workload(Instant::now())
    }

    pub fn store_warmup_request(&self, primer: WarmupRequest) {
        self.scheduler.lock().backends.affinity.keep(primer);
    }

    /// Changes the scheduler, and delivers what follows once the lock is free. The message is the
    /// lease itself, so one whose waiter has just left frees its own slot.
    fn update<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Scheduler<Waiter>, Instant, &mut Vec<(Waiter, Decision)>) -> T,
    ) -> T {
        let mut decided = Vec::new();
        let mut scheduler = self.scheduler.lock();
        let now = Instant::now();
        let result = change(&mut scheduler, now, &mut decided);
        scheduler.settle(now, &mut decided);
        let wants_tick = scheduler.wants_tick();
        drop(scheduler);
        if wants_tick {
            self.clock.notify_one();
        }
        for (waiter, decision) in decided {
            drop(waiter.send(self.lease(decision)));
        }
        result
    }

    fn lease(self: &Arc<Self>, decision: Decision) -> Result<Lease, Refusal> {
        decision.map(|grant| Lease { pool: self.clone(), grant, ending: LeaseOutcome::ABANDONED })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.clock.notify_one();
    }
}

impl Pool {
    pub fn policy(&self) -> Arc<policy::PoolConfig> {
        self.scheduler.lock().backends.policy.clone()
    }

    pub fn is_up(&self, backend: BackendId) -> bool {
        self.scheduler.lock().backends.seat(backend).is_some_and(|seat| seat.health == BackendHealth::Up)
    }

    pub fn scrape_plan(&self, backend: BackendId) -> Option<ScrapePlan> {
        let backends = &self.scheduler.lock().backends;
        backends.scrape_plan(backends.states().iter().find(|seat| seat.backend.id == backend)?, Instant::now())
    }

    pub fn warmup_requests(&self, backend: BackendId) -> Vec<Arc<WarmupRequest>> {
        self.scheduler.lock().backends.warmup_requests(backend, Instant::now())
    }

    pub fn report(self: &Arc<Self>, backend: BackendId, report: BackendReport) {
        self.update(|scheduler, now, _| scheduler.backends.report(backend, report, now));
    }
}

/// A place in the queue, given up when dropped.
struct Place<'a> {
    pool: &'a Pool,
    ticket: Ticket,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.pool.scheduler.lock().cancel(self.ticket, Instant::now());
    }
}

/// A slot on a backend. Dropping it frees the slot, and says nothing for or against the backend.
pub struct Lease {
    pool: Arc<Pool>,
    pub grant: Grant,
    ending: LeaseOutcome,
}

impl Lease {
    /// The engine has begun to answer.
    pub fn record_response(&mut self) {
        if self.grant.permit.is_probe {
            let Grant { backend, permit, .. } = &mut self.grant;
            self.pool.update(|scheduler, now, _| {
                scheduler.backends.seat(backend.id).map(|seat| seat.breaker.answered(permit, now))
            });
            tracing::info!(pool = &*self.pool.name, backend = backend.url, "circuit breaker closed");
        }
    }

    /// What to call at a stream's first token.
    pub fn first_token_hook(&self) -> impl FnOnce() + use<> {
        let (pool, backend, in_flight) = (self.pool.clone(), self.grant.backend.id, self.grant.sent_request);
        move || pool.update(|scheduler, now, _| scheduler.backends.first_token(backend, in_flight, now))
    }

    pub fn release(mut self, ending: LeaseOutcome) {
        self.ending = ending;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.pool.update(|scheduler, now, _| scheduler.release(&self.grant, self.ending, now)) {
            tracing::warn!(pool = &*self.pool.name, backend = self.grant.backend.url, "circuit breaker opened");
        }
    }
}
