//! One pass of a workload through the sidecars and the engines.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{Simulation, engine::Engine, scheduler, want};
use crate::{
    balance::{Arrival, BackendReport, Decision, Grant, LeaseOutcome, Scheduler, ScrapePlan},
    call::{RoutingHints, backend::BackendId, tenant::SpentTokens},
    lab::workload::Workload,
    policy,
    policy::{Routing, units::round_to_u64},
    protocol::reply::Usage,
};

/// A decode is played in this many steps, each at the speed that the batch then allows.
const STEPS: u32 = 8;
/// A sidecar that has had no request for this long, and has none in flight, reads no gauges.
const QUIET: Duration = Duration::from_secs(15);

/// What became of a request. Times are in seconds from its arrival, and `None` if it was refused.
#[derive(Debug, Clone, Copy, Default)]
pub struct Fate {
    pub first_token: Option<f64>,
    pub total: Option<f64>,
    pub cached_tokens: f64,
}

enum Event {
    Arrive(usize),
    FirstToken(usize),
    /// With the tokens that are left.
    Decode(usize, u32),
    Tick(usize),
    ReadGauges(usize),
}

struct Sidecar {
    scheduler: Scheduler<usize>,
    /// Its next tick's place among the events.
    tick: Option<(Instant, u64)>,
    /// When its last request came, while it is reading gauges.
    active: Option<Instant>,
    gauged: Vec<Option<Instant>>,
}

pub struct Run<'a> {
    simulation: &'a Simulation,
    workload: &'a Workload,
    hints: &'a [Arc<RoutingHints>],
    start: Instant,
    now: Instant,
    events: BTreeMap<(Instant, u64), Event>,
    serial: u64,
    sidecars: Vec<Sidecar>,
    engines: Vec<Engine>,
    ids: Vec<BackendId>,
    /// With its engine.
    grants: HashMap<usize, (Grant, usize)>,
    fates: Vec<Fate>,
}

impl<'a> Run<'a> {
    pub fn new(
        simulation: &'a Simulation,
        routing: Routing,
        workload: &'a Workload,
        hints: &'a [Arc<RoutingHints>],
    ) -> Self {
        let (pool, now) = (Arc::new(policy::PoolConfig { routing, ..simulation.pool.clone() }), Instant::now());
        let first = now + Duration::from_secs_f64(workload.rows[0].at);
        let (capacity, mut ids) = (&simulation.capacity, Vec::new());
        let sidecar = |_| {
            let scheduler = scheduler(pool.clone(), simulation.slo, now);
            ids = scheduler.backends.states().iter().map(|seat| seat.backend.id).collect();
            Sidecar { scheduler, tick: None, active: None, gauged: vec![None; ids.len()] }
        };
        Self {
            sidecars: (0..simulation.sidecars).map(sidecar).collect(),
            engines: ids.iter().map(|_| Engine::new(workload.cache(1, capacity), capacity.seats.0)).collect(),
            fates: vec![Fate::default(); workload.rows.len()],
            events: BTreeMap::from([((first, 0), Event::Arrive(0))]),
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

    pub fn play(mut self, on_arrival: &mut impl FnMut()) -> Vec<Fate> {
        while let Some(((now, _), event)) = self.events.pop_first() {
            self.now = now;
            match event {
                Event::Arrive(request) => {
                    on_arrival();
                    self.arrive(request);
                }
                Event::FirstToken(request) => self.first_token(request),
                Event::Decode(request, 0) => self.finish(request),
                Event::Decode(request, left) => self.decode(request, left),
                Event::Tick(sidecar) => self.tick(sidecar),
                Event::ReadGauges(sidecar) => self.read_gauges(sidecar),
            }
        }
        self.fates
    }

    fn arrive(&mut self, request: usize) {
        let (row, sidecar, now) = (&self.workload.rows[request], self.sidecar_of(request), self.now);
        if let Some(next) = self.workload.rows.get(request + 1) {
            self.schedule(self.start + Duration::from_secs_f64(next.at), Event::Arrive(request + 1));
        }
        if self.sidecars[sidecar].active.replace(now).is_none() {
            self.schedule(now + ScrapePlan::MIN_INTERVAL, Event::ReadGauges(sidecar));
        }
        let tokens = SpentTokens { input: self.workload.input_tokens(row), output: row.output_tokens.into() };
        let want = want(self.hints[request].clone(), tokens, &self.simulation.pool, now);
        self.update(sidecar, |scheduler, decided| {
            scheduler.settle(now, decided);
            if let Arrival::Decided(decision) = scheduler.arrive(want, request, now, decided) {
                decided.push((request, decision));
            }
        });
    }

    fn first_token(&mut self, request: usize) {
        let (grant, engine) = &self.grants[&request];
        let (backend, in_flight, engine, now) = (grant.backend.id, grant.sent_request, *engine, self.now);
        self.fates[request].first_token = Some(self.age(request));
        self.engines[engine].prefilled();
        self.begin(engine);
        self.update(self.sidecar_of(request), |scheduler, _| scheduler.backends.first_token(backend, in_flight, now));
        self.decode(request, self.workload.rows[request].output_tokens - 1);
    }

    fn decode(&mut self, request: usize, left: u32) {
        let tokens = self.workload.rows[request].output_tokens.div_ceil(STEPS).min(left);
        let each = self.simulation.capacity.token_seconds(self.engines[self.grants[&request].1].gauges().running);
        self.schedule(
            self.now + Duration::from_secs_f64(each * f64::from(tokens)),
            Event::Decode(request, left - tokens),
        );
    }

    fn finish(&mut self, request: usize) {
        let Some((grant, engine)) = self.grants.remove(&request) else { return };
        self.engines[engine].finished();
        self.begin(engine);
        let (row, now, total) = (&self.workload.rows[request], self.now, self.age(request));
        let fate = &mut self.fates[request];
        fate.total = Some(total);
        let spent = SpentTokens { input: self.workload.input_tokens(row), output: row.output_tokens.into() };
        let [input, output, cached] =
            [spent.input, spent.output, fate.cached_tokens].map(|count| Some(round_to_u64(count)));
        let first_token = fate.first_token.map(|seconds| now - Duration::from_secs_f64(total - seconds));
        let ending = LeaseOutcome { first_token, ..LeaseOutcome::complete(spent, Usage { input, output, cached }) };
        self.update(self.sidecar_of(request), |scheduler, _| _ = scheduler.release(&grant, ending, now));
    }

    fn tick(&mut self, sidecar: usize) {
        let (now, mut wake) = (self.now, None);
        self.update(sidecar, |scheduler, decided| wake = scheduler.tick(now, decided));
        self.plan_tick(sidecar, wake);
    }

    fn read_gauges(&mut self, index: usize) {
        let (sidecar, now) = (&mut self.sidecars[index], self.now);
        let fleet = &mut sidecar.scheduler.backends;
        for (seat, (engine, gauged)) in self.engines.iter().zip(&mut sidecar.gauged).enumerate() {
            if let Some(interest) = fleet.scrape_plan(&fleet.states()[seat], now)
                && gauged.is_none_or(|at| now - at >= interest.interval)
            {
                *gauged = Some(now);
                fleet.report(
                    self.ids[seat],
                    BackendReport::Metrics {
                        gauges: engine.gauges(),
                        loaded_adapters: Vec::new(),
                        in_flight: interest.in_flight,
                    },
                    now,
                );
            }
        }
        if sidecar.active.take_if(|at| now - *at > QUIET && fleet.in_flight() == 0).is_none() {
            self.schedule(now + ScrapePlan::MIN_INTERVAL, Event::ReadGauges(index));
        }
        self.update(index, |_, _| {});
    }

    /// Changes a scheduler and carries out what follows, as a pool does.
    fn update(&mut self, sidecar: usize, change: impl FnOnce(&mut Scheduler<usize>, &mut Vec<(usize, Decision)>)) {
        let (scheduler, mut decided) = (&mut self.sidecars[sidecar].scheduler, Vec::new());
        change(scheduler, &mut decided);
        scheduler.settle(self.now, &mut decided);
        if scheduler.wants_tick() {
            self.plan_tick(sidecar, Some(self.now));
        }
        for (request, grant) in decided.into_iter().filter_map(|(request, decision)| Some((request, decision.ok()?))) {
            let engine = self.ids.iter().position(|id| *id == grant.backend.id).unwrap_or_default();
            self.grants.insert(request, (grant, engine));
            self.engines[engine].accept(request);
            self.begin(engine);
        }
    }

    fn begin(&mut self, engine: usize) {
        let Some(request) = self.engines[engine].begin() else { return };
        let row = &self.workload.rows[request];
        let cached = row.touch(&mut self.engines[engine].cache) as f64 * f64::from(self.workload.block_tokens);
        self.fates[request].cached_tokens = cached;
        let seconds = (self.workload.input_tokens(row) - cached) / self.simulation.capacity.prefill_rate;
        self.schedule(self.now + Duration::from_secs_f64(seconds), Event::FirstToken(request));
    }

    fn plan_tick(&mut self, sidecar: usize, at: Option<Instant>) {
        let planned = at.map(|at| self.schedule(at, Event::Tick(sidecar)));
        if let Some(replaced) = std::mem::replace(&mut self.sidecars[sidecar].tick, planned) {
            self.events.remove(&replaced);
        }
    }

    fn schedule(&mut self, at: Instant, event: Event) -> (Instant, u64) {
        self.serial += 1;
        let key = (at.max(self.now), self.serial);
        self.events.insert(key, event);
        key
    }

    fn sidecar_of(&self, request: usize) -> usize {
        self.workload.rows[request].sidecar % self.sidecars.len()
    }

    fn age(&self, request: usize) -> f64 {
        ((self.now - self.start).as_secs_f64() - self.workload.rows[request].at).max(0.0)
    }
}
