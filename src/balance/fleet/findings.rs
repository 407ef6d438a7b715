//! What the fleet wants to know from the checks of its backends, and what it does with their findings.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::BackendSet;
use crate::{
    balance::{BackendHealth, BackendReport, ScrapePlan, WarmupRequest, seat::Seat},
    call::backend::{BackendId, BackendLoad},
    policy::{Concurrency, Routing},
};

/// How often the gauges of a backend that has some of our load are read.
const LOADED: Duration = Duration::from_secs(1);
/// For routing, a pool reads about one backend's in this time, so that many sidecars do not swamp a large fleet.
const ROUND: Duration = Duration::from_millis(125);
/// A pool that has sent nothing for this long reads none.
const IDLE: Duration = Duration::from_secs(10);

impl BackendSet {
    pub fn scrape_plan(&self, seat: &Seat, now: Instant) -> Option<ScrapePlan> {
        let (in_flight, policy) = (seat.in_flight(), &self.policy);
        let for_limit = match policy.concurrency {
            Concurrency::Auto if 2 * in_flight >= seat.limit.value(Concurrency::Auto) => Some(ScrapePlan::MIN_INTERVAL),
            Concurrency::Auto if in_flight > 0 => Some(LOADED),
            _ => None,
        };
        let is_choosing = self.states.len() > 1
            && policy.routing != Routing::RoundRobin
            && self.last_sent.is_some_and(|sent| now - sent < IDLE);
        let for_routing = is_choosing.then(|| ROUND.mul_f64(self.states.len() as f64).max(LOADED));
        Some(ScrapePlan { in_flight, interval: for_limit.or(for_routing).filter(|_| seat.is_up())? })
    }

    /// None for a backend that is the pool's only hope, since callers are waiting for it.
    pub fn warmup_requests(&mut self, backend: BackendId, now: Instant) -> Vec<Arc<WarmupRequest>> {
        let has_company = self.usable(now).any(|seat| seat.backend.id != backend);
        if has_company { self.affinity.warmup_requests(self.policy.warmup.prefixes.0 as usize) } else { Vec::new() }
    }

    pub fn report(&mut self, backend: BackendId, report: BackendReport, now: Instant) {
        let typical = self.typical_work();
        let Some(seat) = self.states.iter_mut().find(|seat| seat.backend.id == backend) else { return };
        match report {
            BackendReport::Health(health) => {
                // What comes back will have an empty cache, if it has restarted.
                if matches!(health, BackendHealth::Down(_)) {
                    self.affinity.forget(seat.slot);
                    seat.adapters.active.clear();
                }
                seat.set_health(health, now);
            }
            BackendReport::Slots(slots) => seat.limit.set_slots(slots),
            BackendReport::Adapters(listed) => seat.adapters.listed = listed,
            BackendReport::Metrics { gauges, loaded_adapters: active, in_flight: had } => {
                seat.adapters.active = active;
                seat.limit.gauges(gauges, had, now);
                let all = f64::from(gauges.running) + f64::from(gauges.waiting);
                let requests = (all - f64::from(seat.in_flight().max(had))).max(0.0);
                let prefill = typical * f64::from(gauges.waiting) * requests / all.max(1.0);
                seat.burden.hear(BackendLoad { requests, prefill }, now);
            }
            BackendReport::Workload(all) => {
                let requests = (all.requests - f64::from(seat.in_flight())).max(0.0);
                let prefill = (all.prefill - seat.burden.prefill(self.prefill_rate.get(), now)).max(0.0);
                seat.burden
                    .hear(if requests > 0.0 { BackendLoad { requests, prefill } } else { BackendLoad::default() }, now);
            }
            BackendReport::WarmedUp(primer) => self.affinity.primed(seat.slot, &primer),
        }
    }
}
