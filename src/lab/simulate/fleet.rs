//! The simulation's event loop: gateways and engines in virtual time. The caller supplies the traffic.
//!
//! In a split fleet, each gateway has a second scheduler for the prefill engines, and hands off as with vLLM's NIXL connector.

mod handoff;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use self::handoff::HandoffState;
use super::{Simulation, pick_request, scheduler};
use crate::{
    balance::{
        Arrival, BackendReport, Decision, EngineSize, LeaseOutcome, PickRequest, Scheduler, ScrapePlan, SlotGrant,
    },
    call::{RoutingHints, backend::BackendId, tenant::SpentTokens},
    lab::{
        engine::{BatchProgress, BatchRequest, Batcher, StepPhase},
        workload::WorkloadRequest,
    },
    policy,
    protocol::reply::Usage,
};

/// A sidecar with nothing in flight stops asking for its scrape plan this long after its last request, so that the event
/// loop ends. It must outlast the time for which an idle pool is still scraped.
const STOP_POLLING_AFTER: Duration = Duration::from_secs(15);

/// The result of one request. Times are in seconds from its arrival, and `None` if it was refused.
#[derive(Debug, Clone, Copy, Default)]
pub struct RequestResult {
    pub first_token: Option<f64>,
    pub total: Option<f64>,
    pub cached_tokens: f64,
    pub is_handed_off: bool,
}

/// A scheduled event, with the index of its engine or scheduler, or the id of its request.
enum FleetEvent {
    EndPhase(usize),
    Tick(usize),
    ReadGauges(usize),
    EndTransfer(usize),
}

/// One gateway's scheduler for one pool, and the timers that a real pool would run for it.
struct SimulatedPool {
    scheduler: Scheduler<usize>,
    /// The key of the scheduler's next tick in the event queue.
    tick: Option<(Instant, u64)>,
    /// When the last request arrived. `None` while the sidecar is idle and not scraping.
    last_arrival: Option<Instant>,
    /// The index of each of its engines, and when that one's metrics were last scraped.
    last_scrapes: Vec<(usize, Option<Instant>)>,
}

struct FleetEngine {
    id: BackendId,
    batcher: Batcher,
    /// The phase that it is running, with the key of its end in the event queue.
    phase: Option<(StepPhase, (Instant, u64))>,
}

/// A request that has arrived and not yet ended.
struct OpenRequest {
    sidecar: usize,
    arrived: Instant,
    prompt_tokens: usize,
    /// Taken when it is sent to an engine.
    work: Option<BatchRequest>,
    grant: Option<SlotGrant>,
    first_token: Option<Instant>,
    /// `None` in a unified fleet.
    handoff: Option<HandoffState>,
}

/// The state of a running simulation.
pub struct SimulatedFleet {
    pool: Arc<policy::PoolConfig>,
    block_tokens: u32,
    transfer_rate: f64,
    sidecars: usize,
    start: Instant,
    now: Instant,
    /// The event queue, ordered by time and then by insertion.
    events: BTreeMap<(Instant, u64), FleetEvent>,
    serial: u64,
    /// Each sidecar's pool, and then in a split fleet each one's pool of prefill engines.
    pools: Vec<SimulatedPool>,
    engines: Vec<FleetEngine>,
    requests: HashMap<usize, OpenRequest>,
    /// The results that [`next_result`](Self::next_result) has yet to return.
    results: VecDeque<(usize, RequestResult)>,
}

impl SimulatedFleet {
    /// The fleet of `simulation`, with `pool` in place of its own.
    pub fn new(simulation: &Simulation, pool: policy::PoolConfig, block_tokens: u32) -> Self {
        let (pool, now, mut pools, mut engines) =
            (Arc::new(pool), Instant::now(), Vec::new(), Vec::<FleetEngine>::new());
        let kv_tokens = Some(f64::from(simulation.capacity.cache_tokens.0)).filter(|tokens| *tokens > 0.0);
        for config in [pool.clone()].into_iter().chain(pool.prefill_pool().map(Arc::new)) {
            let (first, mut ids) = (engines.len(), Vec::new());
            for _ in 0..simulation.sidecars {
                let mut scheduler = scheduler(config.clone(), simulation.slo, now);
                ids = scheduler.backends.states().iter().map(|state| state.backend.id).collect();
                for id in &ids {
                    scheduler.backends.report(
                        *id,
                        BackendReport::Size(EngineSize { kv_tokens, ..EngineSize::default() }),
                        now,
                    );
                }
                let last_scrapes = (first..first + ids.len()).map(|engine| (engine, None)).collect();
                pools.push(SimulatedPool { scheduler, tick: None, last_arrival: None, last_scrapes });
            }
            let engine = |id| FleetEngine { id, batcher: Batcher::new(simulation.capacity, block_tokens), phase: None };
            engines.extend(ids.into_iter().map(engine));
        }
        Self {
            pools,
            engines,
            sidecars: simulation.sidecars,
            transfer_rate: simulation.capacity.transfer_rate,
            events: BTreeMap::new(),
            requests: HashMap::new(),
            results: VecDeque::new(),
            serial: 0,
            start: now,
            now,
            pool,
            block_tokens,
        }
    }

    /// The time since the start.
    pub fn seconds(&self) -> f64 {
        (self.now - self.start).as_secs_f64()
    }

    /// Whether a request has had its first token, and has not ended.
    pub fn is_answering(&self, id: usize) -> bool {
        self.requests.get(&id).is_some_and(|request| request.first_token.is_some())
    }

    /// Runs until a request ends, and returns its id and result. Returns `None` once the time is `until`, in seconds from
    /// the start, or without one, once every request has ended.
    pub fn next_result(&mut self, until: Option<f64>) -> Option<(usize, RequestResult)> {
        let until = until.map(|seconds| self.start + Duration::from_secs_f64(seconds));
        while self.results.is_empty() {
            let Some(next) = self.events.first_entry().filter(|next| until.is_none_or(|until| next.key().0 <= until))
            else {
                self.now = self.now.max(until?);
                return None;
            };
            self.now = next.key().0;
            match next.remove() {
                FleetEvent::EndPhase(engine) => self.end_phase(engine),
                FleetEvent::Tick(pool) => self.tick(pool),
                FleetEvent::ReadGauges(pool) => self.read_gauges(pool),
                FleetEvent::EndTransfer(id) => self.start_on_decoder(id),
            }
        }
        self.results.pop_front()
    }

    /// Sends a request to its sidecar, now. No other open request may have the same `id`.
    pub fn send(&mut self, id: usize, request: &WorkloadRequest, hints: Arc<RoutingHints>) {
        let (sidecar, now) = (request.sidecar % self.sidecars, self.now);
        let (prompt_tokens, output_tokens) = (request.blocks.len() * self.block_tokens as usize, request.output_tokens);
        let work = Some(BatchRequest {
            id,
            blocks: request.block_keys(),
            prompt_tokens,
            output_tokens,
            stalls_after: None,
            is_prefilled: false,
        });
        let handoff = self.pool.prefill.is_some().then(|| HandoffState::Undecided(hints.clone()));
        self.requests.insert(
            id,
            OpenRequest { sidecar, arrived: now, prompt_tokens, work, grant: None, first_token: None, handoff },
        );
        let tokens = SpentTokens::uncached(prompt_tokens as f64, output_tokens.into());
        self.arrive(sidecar, id, pick_request(hints, tokens, &self.pool, now));
    }

    fn arrive(&mut self, pool: usize, id: usize, request: PickRequest) {
        let now = self.now;
        if self.pools[pool].last_arrival.replace(now).is_none() {
            self.schedule(now + ScrapePlan::MIN_INTERVAL, FleetEvent::ReadGauges(pool));
        }
        self.update(pool, |scheduler, decided| {
            scheduler.dispatch_waiters(now, decided);
            if let Arrival::Decided(decision) = scheduler.arrive(request, || id, now, decided) {
                decided.push((id, decision));
            }
        });
    }

    /// Submits a request to the engine that it has its slot on.
    fn start_on_decoder(&mut self, id: usize) {
        let Some(OpenRequest { work, grant: Some(grant), .. }) = self.requests.get_mut(&id) else { return };
        let (backend, work) = (grant.backend.id, work.take());
        if let Some(work) = work {
            self.submit(backend, work);
        }
    }

    fn submit(&mut self, backend: BackendId, work: BatchRequest) {
        let engine = self.engines.iter().position(|engine| engine.id == backend).unwrap_or_default();
        self.engines[engine].batcher.submit(work);
        self.begin_phase(engine);
    }

    /// Begins an engine's next phase, pausing a decode phase if one is running.
    fn begin_phase(&mut self, index: usize) {
        let engine = &mut self.engines[index];
        if let Some((phase, end)) = engine.phase.take_if(|(phase, (end, _))| phase.is_decode && *end > self.now) {
            self.events.remove(&end);
            engine.batcher.end_phase(phase, phase.duration.saturating_sub(end.0 - self.now), |_, _| {});
        }
        if engine.phase.is_none()
            && let Some(phase) = engine.batcher.begin_phase()
        {
            let end = self.schedule(self.now + phase.duration, FleetEvent::EndPhase(index));
            self.engines[index].phase = Some((phase, end));
        }
    }

    fn end_phase(&mut self, engine: usize) {
        let Some((phase, _)) = self.engines[engine].phase.take() else { return };
        let mut news = Vec::new();
        self.engines[engine].batcher.end_phase(phase, phase.duration, |id, progress| {
            news.extend((progress.produced == 1 || progress.is_done).then_some((id, progress)));
        });
        // The next phase begins before any gateway hears of this one.
        self.begin_phase(engine);
        for (id, progress) in news {
            if engine >= self.pool.backends.len() {
                self.finish_prefill(id, progress);
                continue;
            }
            if progress.produced == 1 {
                self.first_token(id);
            }
            if progress.is_done {
                self.finish(id, progress);
            }
        }
    }

    fn first_token(&mut self, id: usize) {
        let Some(OpenRequest { sidecar, grant: Some(grant), first_token, .. }) = self.requests.get_mut(&id) else {
            return;
        };
        let (sidecar, slot, now) = (*sidecar, grant.slot(), self.now);
        *first_token = Some(now);
        if let Some(state) = self.pools[sidecar].scheduler.backends.state_mut(slot.backend) {
            state.breaker.record_response(&mut grant.permit, now);
        }
        self.update(sidecar, |scheduler, _| scheduler.backends.record_first_token(slot, now));
    }

    fn finish(&mut self, id: usize, progress: BatchProgress) {
        let Some(OpenRequest { sidecar, arrived, prompt_tokens, grant: Some(grant), first_token, handoff, .. }) =
            self.requests.remove(&id)
        else {
            return;
        };
        let (now, age) = (self.now, |at: Instant| (at - arrived).as_secs_f64());
        let remote_cached = handoff.and_then(|handoff| handoff.cached_tokens());
        let (cached_tokens, is_handed_off) =
            (remote_cached.unwrap_or(progress.cached_tokens) as f64, remote_cached.is_some());
        self.results.push_back((
            id,
            RequestResult { first_token: first_token.map(age), total: Some(age(now)), cached_tokens, is_handed_off },
        ));
        let spent = SpentTokens::uncached(prompt_tokens as f64, progress.produced.into());
        let [input, output, cached] =
            [prompt_tokens, progress.produced as usize, progress.cached_tokens].map(|count| Some(count as u64));
        let ending = LeaseOutcome { first_token, ..LeaseOutcome::complete(spent, Usage { input, output, cached }) };
        self.update(sidecar, |scheduler, _| _ = scheduler.release(&grant, ending, now));
    }

    fn tick(&mut self, pool: usize) {
        let (now, mut wake) = (self.now, None);
        self.update(pool, |scheduler, decided| wake = scheduler.tick(now, decided));
        self.reschedule_tick(pool, wake);
    }

    /// Scrapes the engines that are due, and schedules the next scrape unless the sidecar has gone idle.
    fn read_gauges(&mut self, index: usize) {
        let (pool, now) = (&mut self.pools[index], self.now);
        let backends = &mut pool.scheduler.backends;
        for (backend, (engine, last_scrape)) in pool.last_scrapes.iter_mut().enumerate() {
            let engine = &self.engines[*engine];
            if let Some(plan) = backends.scrape_plan(&backends.states()[backend], now)
                && last_scrape.is_none_or(|at| now - at >= plan.interval)
            {
                *last_scrape = Some(now);
                backends.report(
                    engine.id,
                    BackendReport::Metrics {
                        gauges: vec![Some(engine.batcher.gauges())],
                        loaded_adapters: Vec::new(),
                        in_flight: plan.in_flight,
                    },
                    now,
                );
            }
        }
        if pool.last_arrival.take_if(|at| now - *at > STOP_POLLING_AFTER && backends.in_flight() == 0).is_none() {
            self.schedule(now + ScrapePlan::MIN_INTERVAL, FleetEvent::ReadGauges(index));
        }
        self.update(index, |_, _| {});
    }

    /// Applies a change to a pool's scheduler, then carries out its decisions, as a real pool does.
    fn update(&mut self, pool: usize, change: impl FnOnce(&mut Scheduler<usize>, &mut Vec<(usize, Decision)>)) {
        let (scheduler, mut decided) = (&mut self.pools[pool].scheduler, Vec::new());
        change(scheduler, &mut decided);
        scheduler.dispatch_waiters(self.now, &mut decided);
        if scheduler.needs_earlier_tick() {
            self.reschedule_tick(pool, Some(self.now));
        }
        for (id, decision) in decided {
            if pool >= self.sidecars {
                self.start_prefill(id, decision);
                continue;
            }
            let (Ok(grant), Some(request)) = (decision, self.requests.get_mut(&id)) else {
                self.requests.remove(&id);
                self.results.push_back((id, RequestResult::default()));
                continue;
            };
            request.grant = Some(grant);
            if !self.try_handoff(id) {
                self.start_on_decoder(id);
            }
        }
    }

    /// Replaces the pool's pending tick. `None` cancels it.
    fn reschedule_tick(&mut self, pool: usize, at: Option<Instant>) {
        let planned = at.map(|at| self.schedule(at, FleetEvent::Tick(pool)));
        if let Some(replaced) = std::mem::replace(&mut self.pools[pool].tick, planned) {
            self.events.remove(&replaced);
        }
    }

    fn schedule(&mut self, at: Instant, event: FleetEvent) -> (Instant, u64) {
        self.serial += 1;
        let key = (at.max(self.now), self.serial);
        self.events.insert(key, event);
        key
    }
}
