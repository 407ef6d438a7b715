//! The shell around a scheduler: its lock, its clock, and the leases that free their own slots.

use std::{sync::Arc, time::Duration};

use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout_at},
};

use super::{
    breaker::Verdict,
    scheduler::{Arrival, Decision, Grant, Refusal, Scheduler, Ticket, Want},
    status::PoolStatus,
};
use crate::{
    backend::{Backend, BackendId, Health},
    call::Tried,
    error::{Code, Error},
    policy::Settings,
};

type Waiter = oneshot::Sender<Result<Lease, Refusal>>;

/// Every pool, by name.
pub struct Pools(IndexMap<Arc<str>, Arc<Pool>>);

impl Pools {
    pub fn new(policy: &Settings) -> Self {
        let pools = policy.pools.iter().map(|(name, pool)| {
            let scheduler = Mutex::new(Scheduler::new(pool.clone(), Instant::now()));
            (name.clone(), Arc::new(Pool { name: name.clone(), scheduler, changed: Notify::new() }))
        });
        Self(pools.collect())
    }

    pub fn get(&self, name: &str) -> Result<Arc<Pool>, Error> {
        self.0.get(name).cloned().ok_or_else(|| Error::new(Code::NoBackend, format!("there is no pool `{name}`")))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.0.values()
    }

    pub fn any_usable(&self) -> bool {
        self.iter().any(|pool| !pool.usable().is_empty())
    }
}

pub struct Pool {
    pub name: Arc<str>,
    scheduler: Mutex<Scheduler<Waiter>>,
    /// Tells the clock that its next wake may have moved.
    changed: Notify,
}

impl Pool {
    pub fn backends(&self) -> Vec<Arc<Backend>> {
        self.scheduler.lock().seats().iter().map(|seat| seat.backend.clone()).collect()
    }

    pub fn usable(&self) -> Vec<Arc<Backend>> {
        let now = Instant::now();
        self.scheduler
            .lock()
            .seats()
            .iter()
            .filter(|seat| seat.is_usable(now))
            .map(|seat| seat.backend.clone())
            .collect()
    }

    /// Whether every backend has had its first health check.
    pub fn is_checked(&self) -> bool {
        self.scheduler.lock().seats().iter().all(|seat| seat.health != Health::Unknown)
    }

    pub fn status(&self) -> PoolStatus {
        PoolStatus::of(&self.scheduler.lock(), Instant::now())
    }

    pub fn set_health(self: &Arc<Self>, backend: BackendId, health: Health) {
        self.update(|scheduler, _, _| scheduler.set_health(backend, health));
    }

    /// Ends waits that have run out, and notices breakers that have cooled down. It never returns.
    pub async fn keep_time(self: Arc<Self>) {
        loop {
            let wake = self.update(|scheduler, now, decisions| {
                scheduler.expire(now, decisions);
                scheduler.next_wake(now)
            });
            match wake {
                Some(wake) => drop(timeout_at(wake, self.changed.notified()).await),
                None => self.changed.notified().await,
            }
        }
    }

    pub(super) async fn acquire(self: &Arc<Self>, want: Want) -> Result<Lease, Error> {
        let mut receiver = None;
        let arrival = self.update(|scheduler, now, decisions| {
            // A breaker may have cooled down since the clock last looked, and waiters come first.
            scheduler.settle(now, decisions);
            let enlist = || {
                let (sender, granted) = oneshot::channel();
                receiver = Some(granted);
                sender
            };
            scheduler.arrive(want, enlist, now)
        });
        let decision = match (arrival, &mut receiver) {
            (Arrival::Decided(decision), _) => self.lease(decision),
            (Arrival::Queued(ticket), receiver) => {
                let _place = Place { pool: self, ticket };
                self.changed.notify_one();
                futures_util::future::OptionFuture::from(receiver.as_mut())
                    .await
                    .and_then(Result::ok)
                    .unwrap_or(Err(Refusal::AllDown))
            }
        };
        decision.map_err(|refusal| self.explain(refusal))
    }

    pub(super) fn has_alternative(&self, failed: BackendId, tried: &[Tried]) -> bool {
        self.usable()
            .iter()
            .any(|backend| backend.id != failed && tried.iter().all(|tried| tried.backend != backend.id))
    }

    /// Changes the scheduler, and delivers what follows once the lock is free. The message is the
    /// lease itself, so one whose waiter has just left frees its own slot.
    fn update<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Scheduler<Waiter>, Instant, &mut Vec<(Waiter, Decision)>) -> T,
    ) -> T {
        let mut decisions = Vec::new();
        let mut scheduler = self.scheduler.lock();
        let now = Instant::now();
        let result = change(&mut scheduler, now, &mut decisions);
        scheduler.settle(now, &mut decisions);
        drop(scheduler);
        for (waiter, decision) in decisions {
            drop(waiter.send(self.lease(decision)));
        }
        result
    }

    fn lease(self: &Arc<Self>, decision: Decision) -> Result<Lease, Refusal> {
        decision.map(|grant| Lease { pool: self.clone(), grant, verdict: Verdict::Neutral })
    }

    fn explain(&self, refusal: Refusal) -> Error {
        const SOON: Duration = Duration::from_secs(1);
        let name = &self.name;
        let (code, message, wait) = match refusal {
            Refusal::QueueFull => (
                Code::Overloaded,
                format!("every backend of pool `{name}` is busy and its queue is full; try again shortly"),
                SOON,
            ),
            Refusal::WaitedTooLong => {
                (Code::QueueTimeout, format!("no backend of pool `{name}` had room in time; try again shortly"), SOON)
            }
            Refusal::AllDown => (
                Code::NoBackend,
                format!("no backend of pool `{name}` is passing its health check; the admin port's /status says why"),
                SOON,
            ),
            Refusal::AllOpen(wait) => (
                Code::CircuitOpen,
                format!("every backend of pool `{name}` has been failing and is resting; try again shortly"),
                wait.max(SOON),
            ),
        };
        // Callers that were refused together should not return together.
        Error::new(code, message).retry_in(wait + SOON.mul_f64(fastrand::f64() / 2.0))
    }
}

/// A place in the queue, given up when dropped.
struct Place<'a> {
    pool: &'a Pool,
    ticket: Ticket,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.pool.scheduler.lock().cancel(self.ticket);
    }
}

/// A slot on a backend. Dropping it frees the slot, and says nothing for or against the backend.
pub struct Lease {
    pool: Arc<Pool>,
    grant: Grant,
    verdict: Verdict,
}

impl Lease {
    pub fn backend(&self) -> &Arc<Backend> {
        &self.grant.backend
    }

    pub fn reason(&self) -> &'static str {
        self.grant.reason
    }

    /// The engine has begun to answer.
    pub fn answered(&mut self) {
        if self.grant.permit.is_probe {
            self.pool.update(|scheduler, now, _| scheduler.answered(&mut self.grant, now));
            tracing::info!(pool = &*self.pool.name, backend = self.grant.backend.url, "circuit breaker closed");
        }
    }

    pub fn release(mut self, verdict: Verdict) {
        self.verdict = verdict;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.pool.update(|scheduler, now, _| scheduler.release(&self.grant, self.verdict, now)) {
            self.pool.changed.notify_one();
            tracing::warn!(pool = &*self.pool.name, backend = self.grant.backend.url, "circuit breaker opened");
        }
    }
}
