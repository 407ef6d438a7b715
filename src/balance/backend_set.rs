//! The backends of one pool: which they are, what each has in flight, and which may take a request.
//!
//! [`BackendSet`] has more groups of methods: [`membership`] follows the policy and discovery, [`admission`] says where a
//! conversation may go, [`placement`] takes a slot for a request, [`release`] frees it and learns from the outcome,
//! [`monitoring`] takes in health checks and metrics, [`spare`] finds room for batches, and [`handoff`] serves
//! prefill/decode disaggregation.

mod admission;
mod handoff;
mod membership;
mod monitoring;
mod placement;
mod release;
mod spare;

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;

pub use self::{
    admission::{Admission, Positions},
    handoff::TransferOutcome,
    membership::DiscoveredBackends,
    placement::Placement,
};
use super::{
    backend_state::BackendState,
    concurrency_limit::AdmissionRate,
    grant::{SlotGrant, SlotId},
    picker::{Candidate, Picker, Pickers},
    poison_detector::PoisonDetector,
    prefill_rate::PrefillRate,
    rank_state::RankState,
    sessions::SessionTable,
};
use crate::{
    call::{
        RoutingHints,
        backend::{BackendId, BackendLoad},
    },
    policy::PoolConfig,
    stats::Ewma,
};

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
    /// The ranks of each of `states`, in the same order.
    ranks: Vec<RankState>,
    /// Where each backend is in `states`.
    positions: HashMap<BackendId, usize>,
    /// The candidates for the current request. This is a field only to reuse its allocation.
    candidates: Vec<Candidate>,
    /// The tokens that recent requests were expected to prefill.
    prefill_tokens: Ewma,
    last_sent: Option<Instant>,
    last_live_request: Option<Instant>,
    spare_room: spare::SpareRoom,
    created: Instant,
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
            ranks: Vec::new(),
            positions: HashMap::default(),
            candidates: Vec::new(),
            prefill_tokens: Ewma::default(),
            last_sent: None,
            last_live_request: None,
            spare_room: spare::SpareRoom::default(),
            created: now,
        };
        set.reconfigure(policy, now);
        set.states.iter_mut().for_each(|state| state.slow_start.skip_next());
        set
    }

    /// The picker for the policy's routing strategy.
    pub fn picker(&self) -> &dyn Picker {
        self.pickers.get(self.policy.routing)
    }

    /// Every backend in the policy's order, and then those that are leaving.
    pub fn states(&self) -> &[BackendState] {
        &self.states
    }

    /// The ranks of all the backends. A *position* is an index into this.
    pub fn ranks(&self) -> &[RankState] {
        &self.ranks
    }

    pub fn ranks_of(&self, backend: &BackendState) -> &[RankState] {
        &self.ranks[backend.rank_positions.clone()]
    }

    pub fn backend_of(&self, rank: &RankState) -> &BackendState {
        &self.states[rank.backend_position]
    }

    /// The rank that a grant has its slot on.
    pub fn rank_mut(&mut self, grant: &SlotGrant) -> Option<&mut RankState> {
        self.rank_position(grant.slot()).map(|position| &mut self.ranks[position])
    }

    fn rank_position(&self, slot: SlotId) -> Option<usize> {
        self.state(slot.backend)?.rank_positions.clone().nth(slot.rank as usize)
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

    /// Whether a rank would be sent a request if it had room.
    pub fn is_usable(&self, rank: &RankState, now: Instant) -> bool {
        !rank.is_retired && self.backend_of(rank).is_usable(now)
    }

    /// The ranks of the backends that are up, and whose breakers allow a request.
    pub fn usable(&self, now: Instant) -> impl Iterator<Item = &RankState> {
        self.ranks.iter().filter(move |rank| self.is_usable(rank, now))
    }

    pub fn in_flight(&self) -> u32 {
        self.ranks.iter().map(RankState::in_flight).sum()
    }

    /// Whether there are usable backends, and none of them has room.
    pub fn is_full(&self, now: Instant) -> bool {
        are_full(self.usable(now), now)
    }

    /// Whether there are backends that could serve this request, and none of them has room.
    pub fn is_full_for(&self, hints: &RoutingHints, now: Instant) -> bool {
        are_full(self.eligible(hints, now).map(|(_, rank)| rank), now)
    }

    /// Whether the pool is in a cold start: no backend is up, and the policy says to hold requests until one is.
    pub fn is_cold(&self) -> bool {
        !self.policy.queue.cold_start_wait.0.is_zero() && !self.states.iter().any(BackendState::is_up)
    }

    /// How fast a full pool will take requests from its queue, if that is known for every usable backend.
    pub fn admission_rate(&self, now: Instant) -> Option<AdmissionRate> {
        let rates = self.usable(now).map(|rank| rank.limit.admission_rate(rank.concurrency, now));
        // The smallest excess counts: a backend that is over its limit delays nobody while another frees a slot.
        rates.reduce(|a, b| {
            Some(AdmissionRate { per_second: a?.per_second + b?.per_second, excess: a?.excess.min(b?.excess) })
        })?
    }

    /// Whether there are usable backends, and each is overloaded by this gateway and other callers together.
    pub fn has_standing_queues(&self, now: Instant) -> bool {
        let mut usable = self.usable(now).peekable();
        usable.peek().is_some() && usable.all(|rank| rank.limit.shared_queue.is_standing(now))
    }

    /// The mean of `value` over the usable ranks that have one, or 0 if none has.
    pub fn mean(&self, now: Instant, value: impl Fn(&RankState) -> Option<f64>) -> f64 {
        let (sum, count) =
            self.usable(now).filter_map(value).fold((0.0, 0.0f64), |(sum, count), value| (sum + value, count + 1.0));
        sum / count.max(1.0)
    }

    /// Lets each concurrency limit probe for more room. Call it periodically while requests are waiting.
    pub fn probe_limits(&mut self, now: Instant) {
        self.ranks.iter_mut().for_each(|rank| rank.limit.probe(now));
    }

    /// The work that this gateway has in flight, on all the backends together.
    pub fn workload(&self, now: Instant) -> BackendLoad {
        let prefill = self.ranks.iter().map(|rank| rank.load.own_prefill(self.prefill_rate.get(), now)).sum();
        BackendLoad { requests: self.in_flight().into(), prefill }
    }

    pub fn mean_prefill_tokens(&self) -> f64 {
        self.prefill_tokens.get().unwrap_or(0.0)
    }

    pub fn record_first_token(&mut self, slot: SlotId, now: Instant) {
        let Some(position) = self.rank_position(slot) else { return };
        let (rank, request) = (&mut self.ranks[position], slot.request);
        // After a handoff, it has waited for another engine and not behind the prefills here.
        if request.is_stream {
            rank.limit.record_first_token(request, rank.load.is_shared(now), now);
            rank.load.record_first_token(request, now);
        }
        rank.memory.record_first_token(request.serial);
        self.states[rank.backend_position].outlier.lost_hedges = 0;
    }
}

fn are_full<'a>(ranks: impl Iterator<Item = &'a RankState>, now: Instant) -> bool {
    let mut ranks = ranks.peekable();
    ranks.peek().is_some() && ranks.all(|rank| !rank.has_slot(now))
}
