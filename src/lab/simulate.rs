//! A discrete-event simulation that runs the real scheduler, in virtual time, against a model of the engines.

mod closed_loop;
mod fleet;
mod report;

use std::sync::Arc;

use tokio::time::Instant;

use self::fleet::{RequestResult, SimulatedFleet};
pub use self::{closed_loop::ClosedLoop, report::SimulationReport};
use super::{engine::EngineCapacity, workload::SimulationWorkload};
use crate::{
    balance::{BackendHealth, BackendReport, PickRequest, QueueClaim, RequestFingerprint, Scheduler},
    call::{
        RoutingHints,
        tenant::{SpentTokens, TenantId},
        timeline::Purpose,
    },
    policy,
    policy::{Priority, Routing, Slo},
    protocol::{request, route::Route},
};

/// The simulated deployment: a pool of identical engines, and the sidecar gateways in front of it.
pub struct Simulation {
    /// With every engine among its `backends`, and no `prefill`.
    pub pool: policy::PoolConfig,
    /// The same engines in other roles, with some under `prefill`. Each is compared with the unified pool.
    pub splits: Vec<policy::PoolConfig>,
    pub slo: Slo,
    pub sidecars: usize,
    pub capacity: EngineCapacity,
}

impl Simulation {
    /// Runs each routing strategy, and then each split, on the same workload. `progress` is called with the fraction completed.
    pub fn compare(
        &self,
        workload: &SimulationWorkload,
        mut progress: impl FnMut(f64),
    ) -> Result<SimulationReport, String> {
        const STRATEGIES: [Routing; 3] = [Routing::PrefixAffinity, Routing::LeastLoaded, Routing::RoundRobin];
        let mut steps = 0;
        let mut step = || {
            steps += 1;
            if steps % 1000 == 0 {
                progress(
                    f64::from(steps) / ((1 + STRATEGIES.len() + self.splits.len()) * workload.requests.len()) as f64,
                );
            }
        };
        let hints = workload.requests.iter().map(|row| {
            step();
            let (path, body) = row.render(workload.block_tokens);
            hints(path, &body)
        });
        let hints = hints.collect::<Result<Vec<_>, String>>()?;
        let unified = STRATEGIES.map(|routing| policy::PoolConfig { routing, ..self.pool.clone() });
        let runs = unified
            .iter()
            .chain(&self.splits)
            .map(|pool| (pool, self.replay(pool.clone(), workload, &hints, &mut step)));
        Ok(SimulationReport::new(self, workload, &runs.collect::<Vec<_>>()))
    }

    /// Sends each request at its own time, in an open loop. Returns the results in the workload's order.
    fn replay(
        &self,
        pool: policy::PoolConfig,
        workload: &SimulationWorkload,
        hints: &[Arc<RoutingHints>],
        on_arrival: &mut impl FnMut(),
    ) -> Vec<RequestResult> {
        let mut fleet = SimulatedFleet::new(self, pool, workload.block_tokens);
        let mut results = vec![RequestResult::default(); workload.requests.len()];
        let mut run = |fleet: &mut SimulatedFleet, until| {
            while let Some((id, result)) = fleet.next_result(until) {
                results[id] = result;
            }
        };
        for (id, request) in workload.requests.iter().enumerate() {
            run(&mut fleet, Some(request.at));
            on_arrival();
            fleet.send(id, request, hints[id].clone());
        }
        run(&mut fleet, None);
        results
    }
}

/// Scans a request as the gateway would, and returns its routing hints.
pub fn hints(path: &str, body: &str) -> Result<Arc<RoutingHints>, String> {
    let scan = request::scan(Route::of(&http::Method::POST, path), "", body.as_bytes())?;
    Ok(Arc::new(RoutingHints { prefix: scan.prefix.chained(0), ..RoutingHints::default() }))
}

/// Creates a scheduler whose backends are all healthy.
pub fn scheduler(pool: Arc<policy::PoolConfig>, slo: Slo, now: Instant) -> Scheduler<usize> {
    let mut scheduler = Scheduler::new(pool, slo, now);
    for id in scheduler.backends.states().iter().map(|state| state.backend.id).collect::<Vec<_>>() {
        scheduler.backends.report(id, BackendReport::Health(BackendHealth::Up), now);
    }
    scheduler
}

/// The scheduler's input for one streamed request. Every simulated request has the same tenant.
pub fn pick_request(
    hints: Arc<RoutingHints>,
    tokens: SpentTokens,
    pool: &policy::PoolConfig,
    now: Instant,
) -> PickRequest {
    let bytes = hints.prefix.bytes();
    PickRequest {
        ttft_target: None,
        is_batch_line: false,
        claim: QueueClaim {
            tenant: TenantId(0),
            class: Priority::Standard,
            weight: 1.0,
            tokens: tokens.total(),
            bytes,
        },
        route: Route::Chat,
        hints,
        prompt_tokens: tokens.input,
        output_tokens: tokens.output,
        is_stream: true,
        tried: Vec::new(),
        purpose: Purpose::First,
        fingerprint: RequestFingerprint::default(),
        started: now,
        deadline: now + pool.timeouts.total.0,
    }
}
