//! The backends of one pool: which they are, what each has in flight, and which may take a request.
//!
//! [`BackendSet`] has four more groups of methods: [`admission`] says where a conversation may go, [`placement`] takes a
//! slot for a request, [`release`] frees it and learns from the outcome, and [`monitoring`] takes in health checks and metrics.

mod admission;
mod monitoring;
mod placement;
mod release;

use std::{collections::HashSet, sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;

pub use self::{
    admission::{Admission, Positions},
    placement::Placement,
};
use super::{
    backend_state::BackendState,
    concurrency_limit::{AdmissionRate, SentRequest},
    picker::{Candidate, Picker, Pickers},
    poison_detector::PoisonDetector,
    prefill_rate::PrefillRate,
    report::BackendHealth,
    sessions::SessionTable,
};
use crate::{
    call::{
        RoutingHints,
        backend::{Backend, BackendId, BackendLoad},
    },
    policy::{BackendConfig, Endpoint, PoolConfig},
    stats::Ewma,
};

/// The latest result of service discovery.
#[derive(Debug, Default)]
pub struct DiscoveredBackends {
    /// The last endpoints that were found, which are kept while discovery fails.
    pub endpoints: Vec<Endpoint>,
    /// Why the last lookup failed, if it did.
    pub problem: Option<String>,
    /// Whether a reload has changed the source. The old source's endpoints serve only until the new one answers.
    is_outdated: bool,
}

pub struct BackendSet {
    pub policy: Arc<PoolConfig>,
    /// `None` until discovery has first answered.
    pub discovered: Option<DiscoveredBackends>,
    pub pickers: Pickers,
    pub poison: PoisonDetector,
    pub prefill_rate: PrefillRate,
    pub sessions: SessionTable,
    /// `slo.ttft`.
    pub ttft_target: Option<Duration>,
    states: Vec<BackendState>,
    /// Where each backend is in `states`.
    positions: HashMap<BackendId, usize>,
    /// The candidates for the current request. This is a field only to reuse its allocation.
    candidates: Vec<Candidate>,
    /// The tokens that recent requests were expected to prefill.
    prefill_tokens: Ewma,
    last_sent: Option<Instant>,
}

impl BackendSet {
    pub fn new(policy: Arc<PoolConfig>, now: Instant) -> Self {
        let mut set = Self {
            policy: policy.clone(),
            discovered: None,
            pickers: Pickers::default(),
            poison: PoisonDetector::new(),
            prefill_rate: PrefillRate::default(),
            sessions: SessionTable::default(),
            ttft_target: None,
            states: Vec::new(),
            positions: HashMap::default(),
            candidates: Vec::new(),
            prefill_tokens: Ewma::default(),
            last_sent: None,
        };
        set.reconfigure(policy, now);
        set.states.iter_mut().for_each(|state| state.slow_start.skip_next());
        set
    }

    /// Applies a policy. A backend that stays keeps its counts, its breaker and all that has been learned about it.
    pub fn reconfigure(&mut self, policy: Arc<PoolConfig>, now: Instant) {
        let mut previous = std::mem::take(&mut self.states);
        let used_indexes: HashSet<_> = previous.iter().map(|state| state.index).collect();
        let mut free_indexes = (0..).filter(|index| !used_indexes.contains(index));
        self.discovered.take_if(|_| policy.discover.is_none());
        if let Some(discovered) = &mut self.discovered {
            discovered.is_outdated |=
                policy.discover != self.policy.discover || policy.tls.is_some() != self.policy.tls.is_some();
        }
        let mut members: Vec<_> = policy.backends.iter().map(|member| BackendConfig::clone(member)).collect();
        let discovered = self.discovered.iter().flat_map(|discovered| &discovered.endpoints);
        let unlisted = discovered.filter(|url| policy.backends.iter().all(|listed| listed.url != **url));
        members.extend(unlisted.cloned().map(BackendConfig::from));
        // Backends from an outdated source of discovery keep their old credential: the new one is not meant for them.
        let is_outdated = self.discovered.as_ref().is_some_and(|discovered| discovered.is_outdated);
        let current_members = if is_outdated { policy.backends.len() } else { members.len() };
        for (position, member) in members.iter().enumerate() {
            let mut state = if let Some(known) = previous.iter().position(|state| state.backend.endpoint == member.url)
            {
                previous.swap_remove(known)
            } else {
                let index = free_indexes.next().unwrap_or_default();
                self.pickers.prefix_affinity.reset_backend(index);
                BackendState::new(Arc::new(Backend::new(member.url.clone(), &policy)), index, now)
            };
            if let Some(backend) = state.backend.reconfigured(&policy).filter(|_| position < current_members) {
                state.backend = Arc::new(backend);
            }
            self.states.push(BackendState { weight: member.weight.0, is_leaving: false, ..state });
        }
        // A backend is used before its first health check only if no other is known to be up.
        if self.states.iter().any(|state| state.health == BackendHealth::Up) {
            let unchecked = self.states.iter_mut().filter(|state| state.health == BackendHealth::Unknown);
            unchecked.for_each(|state| state.health = BackendHealth::Down("it has not been checked yet".to_owned()));
        }
        let leaving = previous.into_iter().filter(|state| state.in_flight() > 0);
        self.states.extend(leaving.map(|state| BackendState { is_leaving: true, ..state }));
        self.pickers.prefix_affinity.reconfigure(members.len(), policy.warmup.prefixes.0 as usize);
        self.policy = policy;
        self.index_positions();
        self.states.iter().for_each(BackendState::wake_monitor);
    }

    fn index_positions(&mut self) {
        self.positions =
            self.states.iter().enumerate().rev().map(|(position, state)| (state.backend.id, position)).collect();
    }

    /// Applies a result of discovery. After a failure the last known backends stay, unless their source is outdated.
    pub fn set_discovered(&mut self, result: Result<Vec<Endpoint>, String>, now: Instant) {
        let is_first_result = self.discovered.is_none();
        let discovered = self.discovered.get_or_insert_default();
        match result {
            Ok(endpoints) => *discovered = DiscoveredBackends { endpoints, ..DiscoveredBackends::default() },
            Err(problem) if discovered.is_outdated => {
                *discovered = DiscoveredBackends { problem: Some(problem), ..DiscoveredBackends::default() }
            }
            Err(problem) => discovered.problem = Some(problem),
        }
        self.reconfigure(self.policy.clone(), now);
        if is_first_result {
            let not_up = self.states.iter_mut().filter(|state| state.health != BackendHealth::Up);
            not_up.for_each(|state| state.slow_start.skip_next());
        }
    }

    /// The picker for the policy's routing strategy.
    pub fn picker(&self) -> &dyn Picker {
        self.pickers.get(self.policy.routing)
    }

    /// Every backend in the policy's order, and then those that are leaving.
    pub fn states(&self) -> &[BackendState] {
        &self.states
    }

    pub fn state(&self, backend: BackendId) -> Option<&BackendState> {
        self.states.get(self.position(backend)?)
    }

    pub fn state_mut(&mut self, backend: BackendId) -> Option<&mut BackendState> {
        self.position(backend).map(|position| &mut self.states[position])
    }

    fn position(&self, backend: BackendId) -> Option<usize> {
        self.positions.get(&backend).copied()
    }

    /// The backends that are up, and whose breakers allow a request.
    pub fn usable(&self, now: Instant) -> impl Iterator<Item = &BackendState> {
        self.states.iter().filter(move |state| state.is_usable(now))
    }

    pub fn in_flight(&self) -> u32 {
        self.states.iter().map(BackendState::in_flight).sum()
    }

    /// Whether there are usable backends, and none of them has room.
    pub fn is_full(&self, now: Instant) -> bool {
        self.are_full(self.usable(now), now)
    }

    /// Whether there are backends that could serve this request, and none of them has room.
    pub fn is_full_for(&self, hints: &RoutingHints, now: Instant) -> bool {
        self.are_full(self.eligible(hints, now).map(|(_, state)| state), now)
    }

    fn are_full<'a>(&self, states: impl Iterator<Item = &'a BackendState>, now: Instant) -> bool {
        let mut states = states.peekable();
        states.peek().is_some() && states.all(|state| !state.limit.has_room(self.policy.concurrency, now))
    }

    /// Whether the pool is in a cold start: no backend is up, and the policy says to hold requests until one is.
    pub fn is_cold(&self) -> bool {
        !self.policy.queue.cold_start_wait.0.is_zero() && !self.states.iter().any(BackendState::is_up)
    }

    /// How fast a full pool will take requests from its queue, if that is known for every usable backend.
    pub fn admission_rate(&self, now: Instant) -> Option<AdmissionRate> {
        let rates = self.usable(now).map(|state| state.limit.admission_rate(self.policy.concurrency, now));
        // The smallest excess counts: a backend that is over its limit delays nobody while another frees a slot.
        rates.reduce(|a, b| {
            Some(AdmissionRate { per_second: a?.per_second + b?.per_second, excess: a?.excess.min(b?.excess) })
        })?
    }

    /// Whether there are usable backends, and each is overloaded by this gateway and other callers together.
    pub fn has_standing_queues(&self, now: Instant) -> bool {
        let mut usable = self.usable(now).peekable();
        usable.peek().is_some() && usable.all(|state| state.limit.shared_queue.is_standing(now))
    }

    /// The mean of `value` over the usable backends that have one, or 0 if none has.
    pub fn mean(&self, now: Instant, value: impl Fn(&BackendState) -> Option<f64>) -> f64 {
        let (sum, count) =
            self.usable(now).filter_map(value).fold((0.0, 0.0f64), |(sum, count), value| (sum + value, count + 1.0));
        sum / count.max(1.0)
    }

    /// Lets each concurrency limit probe for more room. Call it periodically while requests are waiting.
    pub fn probe_limits(&mut self, now: Instant) {
        self.states.iter_mut().for_each(|state| state.limit.probe(now));
    }

    /// The work that this gateway has in flight, on all the backends together.
    pub fn workload(&self, now: Instant) -> BackendLoad {
        let prefill = self.states.iter().map(|state| state.load.own_prefill(self.prefill_rate.get(), now)).sum();
        BackendLoad { requests: self.in_flight().into(), prefill }
    }

    pub fn mean_prefill_tokens(&self) -> f64 {
        self.prefill_tokens.get().unwrap_or(0.0)
    }

    pub fn record_first_token(&mut self, backend: BackendId, request: SentRequest, now: Instant) {
        if let Some(state) = self.state_mut(backend) {
            state.limit.record_first_token(request, state.load.is_shared(now), now);
            state.outlier.lost_hedges = 0;
            state.load.record_first_token(request, now);
            state.memory.record_first_token(request.serial);
        }
    }
}
