//! The simulation's event loop: one run of a workload, under one routing strategy.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{Simulation, engine::EngineModel, pick_request, scheduler};
use crate::{
    balance::{Arrival, BackendReport, Decision, LeaseOutcome, Scheduler, ScrapePlan, SlotGrant},
    call::{RoutingHints, backend::BackendId, tenant::SpentTokens},
    lab::workload::SimulationWorkload,
    policy,
    policy::{Routing, units::round_to_u64},
    protocol::reply::Usage,
};

/// Decoding is simulated in this many steps, each at the speed for the batch size when it starts.
const DECODE_STEPS: u32 = 8;
/// A sidecar stops scraping engine metrics once it has nothing in flight, and no request has arrived for this long.
const SCRAPE_IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// The result of one request. Times are in seconds from its arrival, and `None` if it was refused.
#[derive(Debug, Clone, Copy, Default)]
pub struct RequestResult {
    pub first_token: Option<f64>,
    pub total: Option<f64>,
    pub cached_tokens: f64,
}

/// A scheduled event. `Tick` and `ReadGauges` hold a sidecar's index, and the others a request's.
enum SimulationEvent {
    Arrive(usize),
    FirstToken(usize),
    /// A decode step ends, with this many tokens remaining.
    Decode(usize, u32),
    Tick(usize),
    ReadGauges(usize),
}

/// One gateway: its scheduler, and the timers that a real pool would run for it.
struct SimulatedSidecar {
    scheduler: Scheduler<usize>,
    /// The key of the scheduler's next tick in the event queue.
    tick: Option<(Instant, u64)>,
    /// When the last request arrived. `None` while the sidecar is idle and not scraping.
    last_arrival: Option<Instant>,
    /// When each engine's metrics were last scraped.
    last_scrapes: Vec<Option<Instant>>,
}

/// The state of a running simulation.
pub struct SimulationRun<'a> {
    simulation: &'a Simulation,
    workload: &'a SimulationWorkload,
    hints: &'a [Arc<RoutingHints>],
    start: Instant,
    now: Instant,
    /// The event queue, ordered by time and then by insertion.
    events: BTreeMap<(Instant, u64), SimulationEvent>,
    serial: u64,
    sidecars: Vec<SimulatedSidecar>,
    engines: Vec<EngineModel>,
    /// Each engine's backend id.
    ids: Vec<BackendId>,
    /// The grant and engine index of each dispatched request.
    grants: HashMap<usize, (SlotGrant, usize)>,
    results: Vec<RequestResult>,
}

impl<'a> SimulationRun<'a> {
    pub fn new(
        simulation: &'a Simulation,
        routing: Routing,
        workload: &'a SimulationWorkload,
        hints: &'a [Arc<RoutingHints>],
    ) -> Self {
        let (pool, now) = (Arc::new(policy::PoolConfig { routing, ..simulation.pool.clone() }), Instant::now());
        let first = now + Duration::from_secs_f64(workload.requests[0].at);
        let (capacity, mut ids) = (&simulation.capacity, Vec::new());
        let sidecar = |_| {
            let scheduler = scheduler(pool.clone(), simulation.slo, now);
            ids = scheduler.backends.states().iter().map(|state| state.backend.id).collect();
            SimulatedSidecar { scheduler, tick: None, last_arrival: None, last_scrapes: vec![None; ids.len()] }
        };
        Self {
            sidecars: (0..simulation.sidecars).map(sidecar).collect(),
            engines: ids.iter().map(|_| EngineModel::new(workload.cache(1, capacity), capacity.seats.0)).collect(),
            results: vec![RequestResult::default(); workload.requests.len()],
            events: BTreeMap::from([((first, 0), SimulationEvent::Arrive(0))]),
            grants: HashMap::new(),
            serial: 0,
            start: now,
            simulation,
            workload,
            hints,
            now,
            ids,
        }
    }

    /// Processes every event, and returns the requests' results in workload order.
    pub fn run_to_end(mut self, on_arrival: &mut impl FnMut()) -> Vec<RequestResult> {
        while let Some(((now, _), event)) = self.events.pop_first() {
            self.now = now;
            match event {
                SimulationEvent::Arrive(request) => {
                    on_arrival();
                    self.arrive(request);
                }
                SimulationEvent::FirstToken(request) => self.first_token(request),
                SimulationEvent::Decode(request, 0) => self.finish(request),
                SimulationEvent::Decode(request, left) => self.decode(request, left),
                SimulationEvent::Tick(sidecar) => self.tick(sidecar),
                SimulationEvent::ReadGauges(sidecar) => self.read_gauges(sidecar),
            }
        }
        self.results
    }

    fn arrive(&mut self, request: usize) {
        let (row, sidecar, now) = (&self.workload.requests[request], self.sidecar_of(request), self.now);
        if let Some(next) = self.workload.requests.get(request + 1) {
            self.schedule(self.start + Duration::from_secs_f64(next.at), SimulationEvent::Arrive(request + 1));
        }
        if self.sidecars[sidecar].last_arrival.replace(now).is_none() {
            self.schedule(now + ScrapePlan::MIN_INTERVAL, SimulationEvent::ReadGauges(sidecar));
        }
        let tokens = SpentTokens { input: self.workload.input_tokens(row), output: row.output_tokens.into() };
        let pick_request = pick_request(self.hints[request].clone(), tokens, &self.simulation.pool, now);
        self.update(sidecar, |scheduler, decided| {
            scheduler.dispatch_waiters(now, decided);
            if let Arrival::Decided(decision) = scheduler.arrive(pick_request, || request, now, decided) {
                decided.push((request, decision));
            }
        });
    }

    fn first_token(&mut self, request: usize) {
        let (grant, engine) = &self.grants[&request];
        let (backend, in_flight, engine, now) = (grant.backend.id, grant.sent_request, *engine, self.now);
        self.results[request].first_token = Some(self.age(request));
        self.engines[engine].end_prefill();
        self.start_prefill(engine);
        self.update(self.sidecar_of(request), |scheduler, _| {
            scheduler.backends.record_first_token(backend, in_flight, now);
        });
        self.decode(request, self.workload.requests[request].output_tokens - 1);
    }

    fn decode(&mut self, request: usize, left: u32) {
        let tokens = self.workload.requests[request].output_tokens.div_ceil(DECODE_STEPS).min(left);
        let each = self.simulation.capacity.token_seconds(self.engines[self.grants[&request].1].gauges().running);
        self.schedule(
            self.now + Duration::from_secs_f64(each * f64::from(tokens)),
            SimulationEvent::Decode(request, left - tokens),
        );
    }

    fn finish(&mut self, request: usize) {
        let Some((grant, engine)) = self.grants.remove(&request) else { return };
        self.engines[engine].end_request();
        self.start_prefill(engine);
        let (row, now, total) = (&self.workload.requests[request], self.now, self.age(request));
        let result = &mut self.results[request];
        result.total = Some(total);
        let spent = SpentTokens { input: self.workload.input_tokens(row), output: row.output_tokens.into() };
        let [input, output, cached] =
            [spent.input, spent.output, result.cached_tokens].map(|count| Some(round_to_u64(count)));
        let first_token = result.first_token.map(|seconds| now - Duration::from_secs_f64(total - seconds));
        let ending = LeaseOutcome { first_token, ..LeaseOutcome::complete(spent, Usage { input, output, cached }) };
        self.update(self.sidecar_of(request), |scheduler, _| _ = scheduler.release(&grant, ending, now));
    }

    fn tick(&mut self, sidecar: usize) {
        let (now, mut wake) = (self.now, None);
        self.update(sidecar, |scheduler, decided| wake = scheduler.tick(now, decided));
        self.reschedule_tick(sidecar, wake);
    }

    /// Scrapes the engines that are due, and schedules the next scrape unless the sidecar has gone idle.
    fn read_gauges(&mut self, index: usize) {
        let (sidecar, now) = (&mut self.sidecars[index], self.now);
        let backends = &mut sidecar.scheduler.backends;
        for (backend, (engine, last_scrape)) in self.engines.iter().zip(&mut sidecar.last_scrapes).enumerate() {
            if let Some(plan) = backends.scrape_plan(&backends.states()[backend], now)
                && last_scrape.is_none_or(|at| now - at >= plan.interval)
            {
                *last_scrape = Some(now);
                backends.report(
                    self.ids[backend],
                    BackendReport::Metrics {
                        gauges: engine.gauges(),
                        loaded_adapters: Vec::new(),
                        in_flight: plan.in_flight,
                    },
                    now,
                );
            }
        }
        if sidecar.last_arrival.take_if(|at| now - *at > SCRAPE_IDLE_TIMEOUT && backends.in_flight() == 0).is_none() {
            self.schedule(now + ScrapePlan::MIN_INTERVAL, SimulationEvent::ReadGauges(index));
        }
        self.update(index, |_, _| {});
    }

    /// Applies a change to a sidecar's scheduler, then dispatches the requests that it granted, as a real pool does.
    fn update(&mut self, sidecar: usize, change: impl FnOnce(&mut Scheduler<usize>, &mut Vec<(usize, Decision)>)) {
        let (scheduler, mut decided) = (&mut self.sidecars[sidecar].scheduler, Vec::new());
        change(scheduler, &mut decided);
        scheduler.dispatch_waiters(self.now, &mut decided);
        if scheduler.needs_earlier_tick() {
            self.reschedule_tick(sidecar, Some(self.now));
        }
        for (request, grant) in decided.into_iter().filter_map(|(request, decision)| Some((request, decision.ok()?))) {
            let engine = self.ids.iter().position(|id| *id == grant.backend.id).unwrap_or_default();
            self.grants.insert(request, (grant, engine));
            self.engines[engine].accept(request);
            self.start_prefill(engine);
        }
    }

    fn start_prefill(&mut self, engine: usize) {
        let Some(request) = self.engines[engine].start_prefill() else { return };
        let row = &self.workload.requests[request];
        let cached = row.touch(&mut self.engines[engine].cache) as f64 * f64::from(self.workload.block_tokens);
        self.results[request].cached_tokens = cached;
        let seconds = (self.workload.input_tokens(row) - cached) / self.simulation.capacity.prefill_rate;
        self.schedule(self.now + Duration::from_secs_f64(seconds), SimulationEvent::FirstToken(request));
    }

    /// Replaces the sidecar's pending tick. `None` cancels it.
    fn reschedule_tick(&mut self, sidecar: usize, at: Option<Instant>) {
        let planned = at.map(|at| self.schedule(at, SimulationEvent::Tick(sidecar)));
        if let Some(replaced) = std::mem::replace(&mut self.sidecars[sidecar].tick, planned) {
            self.events.remove(&replaced);
        }
    }

    fn schedule(&mut self, at: Instant, event: SimulationEvent) -> (Instant, u64) {
        self.serial += 1;
        let key = (at.max(self.now), self.serial);
        self.events.insert(key, event);
        key
    }

    fn sidecar_of(&self, request: usize) -> usize {
        self.workload.requests[request].sidecar % self.sidecars.len()
    }

    /// The seconds since the request arrived.
    fn age(&self, request: usize) -> f64 {
        ((self.now - self.start).as_secs_f64() - self.workload.requests[request].at).max(0.0)
    }
}
