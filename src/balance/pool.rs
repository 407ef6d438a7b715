//! A pool as the rest of the gateway uses it: a [`Scheduler`] behind a lock, with a timer, and leases that free their
//! own slots.
//!
//! A request that finds room takes the lock twice, to acquire its slot and to release it. A stream takes it once more,
//! at its first token.

mod lease;
mod registry;

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout_at},
};

pub use self::{lease::Lease, registry::Pools};
use super::{
    backend_set::TransferOutcome,
    backend_state::BackendState,
    grant::{Decision, SlotGrant},
    refusal::Refusal,
    report::{BackendHealth, BackendReport, ScrapePlan, WarmupRequest},
    request::PickRequest,
    scheduler::{Arrival, QueueTicket, Scheduler},
    status::{PoolStatus, PrefillStatus},
};
use crate::{
    call::{
        FailedAttempt, RoutingHints,
        backend::{Backend, BackendId, LoadReport},
        error::{Code, Error},
        timeline::HandoffResult,
    },
    policy,
    policy::{Endpoint, MinTokens, Slo},
};

/// Delivers the scheduler's decision to a request that is waiting in [`Pool::acquire`].
type DecisionSender = oneshot::Sender<Result<Lease, Refusal>>;

/// A group of interchangeable backends, with the queue of requests that are waiting for them.
pub struct Pool {
    pub name: Arc<str>,
    scheduler: Mutex<Scheduler<DecisionSender>>,
    /// Wakes [`run_timer`](Self::run_timer) when a tick is needed sooner than planned, or when the pool is dropped.
    timer: Arc<Notify>,
    /// In a pool of prefill engines, what became of the attempts that might have used it.
    handoffs: Mutex<BTreeMap<HandoffResult, u64>>,
}

impl Pool {
    fn new(name: Arc<str>, settings: Arc<policy::PoolConfig>, slo: Slo) -> Self {
        let scheduler = Mutex::new(Scheduler::new(settings, slo, Instant::now()));
        Self { name, scheduler, timer: Arc::default(), handoffs: Mutex::default() }
    }

    /// The backends that the policy lists or discovery has found, whatever their health.
    pub fn backends(&self) -> Vec<Arc<Backend>> {
        let scheduler = self.scheduler.lock();
        scheduler
            .backends
            .states()
            .iter()
            .filter(|state| !state.is_leaving)
            .map(|state| state.backend.clone())
            .collect()
    }

    /// The backends that are up and could serve a request with these `hints`. Those whose breakers are open come last.
    pub fn up_for(&self, hints: &RoutingHints) -> Vec<Arc<Backend>> {
        let (scheduler, now) = (self.scheduler.lock(), Instant::now());
        let mut states: Vec<_> =
            scheduler.backends.capable(hints).map(|(_, rank)| scheduler.backends.backend_of(rank)).collect();
        states.dedup_by_key(|state| state.backend.id);
        states.sort_by_key(|state| !state.is_usable(now));
        states.iter().map(|state| state.backend.clone()).collect()
    }

    /// Whether discovery has been tried, and every backend has had its first health check.
    pub fn is_checked(&self) -> bool {
        let backends = &self.scheduler.lock().backends;
        backends.policy.discover.is_some() == backends.discovered.is_some()
            && backends.states().iter().all(|state| state.health != BackendHealth::Unknown)
    }

    /// Whether the pool is holding requests until a backend comes up.
    pub fn is_cold(&self) -> bool {
        self.scheduler.lock().backends.is_cold()
    }

    /// Applies the result of a lookup by service discovery.
    pub fn set_discovered(self: &Arc<Self>, found: Result<Vec<Endpoint>, String>) {
        self.update(|scheduler, now, _| scheduler.backends.set_discovered(found, now));
    }

    pub fn status(&self) -> PoolStatus {
        PoolStatus::of(&mut self.scheduler.lock(), Instant::now())
    }

    /// The task that ticks the scheduler. Waiters time out only while it runs. It ends once the pool has been dropped.
    pub fn run_timer(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let (pool, timer) = (Arc::downgrade(self), self.timer.clone());
        async move {
            while let Some(next_tick) = pool.upgrade().map(|pool| pool.update(Scheduler::tick)) {
                match next_tick {
                    Some(next_tick) => drop(timeout_at(next_tick, timer.notified()).await),
                    None => timer.notified().await,
                }
            }
        }
    }

    /// Waits for a slot on a backend. Dropping the future gives up the request's place in the queue.
    ///
    /// `on_held` is called, perhaps more than once, if the request is held for room in KV memory.
    pub async fn acquire(self: &Arc<Self>, request: PickRequest, on_held: impl Fn()) -> Result<Lease, Error> {
        let mut receiver = None;
        let arrival = self.update(|scheduler, now, decided| {
            // A breaker's cooldown may have ended since the last tick, and waiters come before a new request.
            scheduler.dispatch_queue(now, decided);
            let open_channel = || {
                let channel = oneshot::channel();
                receiver = Some(channel.1);
                channel.0
            };
            scheduler.arrive(request, open_channel, now, decided)
        });
        let decision = match arrival {
            Arrival::Decided(decision) => self.lease(decision),
            Arrival::Queued(ticket) => {
                let lost = || Error::new(Code::Internal, "the queue dropped a request without a decision");
                let guard = QueueGuard { pool: self, ticket };
                if matches!(ticket, QueueTicket::Held(_)) {
                    on_held();
                }
                let decision = receiver.ok_or_else(lost)?.await.map_err(|_| lost())?;
                // The waiter has left the queue, so there is no need to take the lock to cancel it.
                std::mem::forget(guard);
                if decision
                    .as_ref()
                    .map_or_else(|refusal| matches!(refusal, Refusal::Held(_)), |lease| lease.grant.was_held)
                {
                    on_held();
                }
                decision
            }
        };
        decision.map_err(|refusal| refusal.into_error(&self.name, fastrand::f64()))
    }

    /// Whether a retry could go to a backend that is neither `failed` nor among those `tried` before.
    pub fn has_alternative(&self, hints: &RoutingHints, failed: BackendId, tried: &[FailedAttempt]) -> bool {
        let is_untried = |id| id != failed && tried.iter().all(|tried| tried.backend != id);
        self.scheduler.lock().backends.eligible(hints, Instant::now()).any(|(_, rank)| is_untried(rank.backend))
    }

    /// This gateway's work on the pool, in flight and queued.
    pub fn workload(&self) -> LoadReport {
        self.scheduler.lock().workload(Instant::now())
    }

    /// Stores the request that a grant's `prediction.warmup_chunks` asked for.
    pub fn store_warmup_request(&self, request: WarmupRequest) {
        self.scheduler.lock().backends.pickers.prefix_affinity.store_warmup_request(request);
    }

    /// Changes the scheduler under its lock, and then delivers the resulting decisions outside the lock.
    ///
    /// A waiter is sent the lease itself, so if it has just left, the lease is dropped and frees its own slot.
    fn update<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Scheduler<DecisionSender>, Instant, &mut Vec<(DecisionSender, Decision)>) -> T,
    ) -> T {
        let mut decided = Vec::new();
        let mut scheduler = self.scheduler.lock();
        let now = Instant::now();
        let result = change(&mut scheduler, now, &mut decided);
        scheduler.dispatch_waiters(now, &mut decided);
        let needs_earlier_tick = scheduler.needs_earlier_tick();
        drop(scheduler);
        if needs_earlier_tick {
            self.timer.notify_one();
        }
        for (waiter, decision) in decided {
            drop(waiter.send(self.lease(decision)));
        }
        result
    }

    fn lease(self: &Arc<Self>, decision: Decision) -> Result<Lease, Refusal> {
        decision.map(|grant| Lease::new(self.clone(), grant))
    }
}

/// For a pool of prefill engines.
impl Pool {
    /// See [`Scheduler::weigh_handoff`].
    pub fn weigh_handoff(
        &self,
        request: &PickRequest,
        decoder: &SlotGrant,
        min_tokens: MinTokens,
    ) -> Result<Instant, HandoffResult> {
        self.scheduler.lock().weigh_handoff(request, decoder, min_tokens, Instant::now())
    }

    pub fn record_transfer(self: &Arc<Self>, engine: BackendId, outcome: TransferOutcome) {
        self.update(|scheduler, now, _| scheduler.backends.record_transfer(engine, outcome, now));
    }

    pub fn count_handoff(&self, result: HandoffResult) {
        *self.handoffs.lock().entry(result).or_default() += 1;
    }

    pub fn prefill_status(&self) -> PrefillStatus {
        let counts = self.handoffs.lock().clone();
        let handoffs = HandoffResult::ALL.map(|result| (result, counts.get(&result).copied().unwrap_or(0))).into();
        PrefillStatus { pool: self.status(), handoffs }
    }
}

/// What the monitor of each backend calls.
impl Pool {
    pub fn policy(&self) -> Arc<policy::PoolConfig> {
        self.scheduler.lock().backends.policy.clone()
    }

    /// Whether the backend passed its last health check.
    pub fn is_up(&self, backend: BackendId) -> bool {
        self.scheduler.lock().backends.state(backend).is_some_and(|state| state.health == BackendHealth::Up)
    }

    /// How often to scrape the backend's metrics, or `None` while they are of no use.
    pub fn scrape_plan(&self, backend: BackendId) -> Option<ScrapePlan> {
        let backends = &self.scheduler.lock().backends;
        backends.scrape_plan(backends.state(backend)?, Instant::now())
    }

    /// What to send to a backend that has come up, before any caller's request, hottest first.
    pub fn warmup_requests(&self, backend: BackendId) -> Vec<Arc<WarmupRequest>> {
        self.scheduler.lock().backends.warmup_requests(backend, Instant::now())
    }

    /// How each of the backend's ranks is named to the engine.
    pub fn rank_names(&self, backend: BackendId) -> Vec<Option<u32>> {
        self.scheduler.lock().backends.state(backend).into_iter().flat_map(BackendState::rank_names).collect()
    }

    pub fn report(self: &Arc<Self>, backend: BackendId, report: BackendReport) {
        self.update(|scheduler, now, _| scheduler.backends.report(backend, report, now));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.timer.notify_one();
    }
}

/// Removes a request from the queue if its future is dropped while it waits.
struct QueueGuard<'a> {
    pool: &'a Pool,
    ticket: QueueTicket,
}

impl Drop for QueueGuard<'_> {
    fn drop(&mut self) {
        self.pool.scheduler.lock().cancel(self.ticket, Instant::now());
    }
}
