//! Which backends and ranks a pool has, as the policy, discovery and the engines themselves say.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::BackendSet;
use crate::{
    balance::{backend_state::BackendState, rank_state::RankState, report::BackendHealth, sessions::WorkingSet},
    call::backend::Backend,
    policy::{BackendConfig, Concurrency, Endpoint, PoolConfig, Ranks},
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

impl BackendSet {
    /// Applies a policy. A backend that stays keeps its counts, its breaker and all that has been learned about it.
    pub fn reconfigure(&mut self, policy: Arc<PoolConfig>, now: Instant) {
        let mut previous = std::mem::take(&mut self.states);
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
            let mut state = match previous.iter().position(|state| state.backend.endpoint == member.url) {
                Some(known) => previous.swap_remove(known),
                None => BackendState::new(Arc::new(Backend::new(member.url.clone(), &policy)), now),
            };
            if let Some(backend) = state.backend.reconfigured(&policy).filter(|_| position < current_members) {
                state.backend = Arc::new(backend);
            }
            let is_cordoned = policy.is_cordoned(&member.url);
            self.states.push(BackendState { weight: member.weight.0, is_leaving: false, is_cordoned, ..state });
        }
        // A backend is used before its first health check only if no other is known to be up.
        if self.states.iter().any(|state| state.health == BackendHealth::Up) {
            let unchecked = self.states.iter_mut().filter(|state| state.health == BackendHealth::Unknown);
            unchecked.for_each(|state| state.health = BackendHealth::Down("it has not been checked yet".to_owned()));
        }
        self.states.extend(previous.into_iter().map(|state| BackendState { is_leaving: true, ..state }));
        self.policy = policy;
        self.rebuild_ranks(now);
        self.states.iter().for_each(BackendState::wake_monitor);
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

    /// Applies a change in what is known of the size of the backend at `position`.
    pub(super) fn resize(&mut self, position: usize, now: Instant) {
        let state = &self.states[position];
        if rank_count(state, &self.policy) == state.rank_count {
            state.rank_positions.clone().for_each(|rank| share_capacity(state, &mut self.ranks[rank], &self.policy));
        } else {
            self.rebuild_ranks(now);
        }
    }

    /// Treats the caches of the backend at `position` as empty, because it may have restarted.
    pub(super) fn forget_caches(&mut self, position: usize) {
        for rank in &mut self.ranks[self.states[position].rank_positions.clone()] {
            self.pickers.prefix_affinity.reset_backend(rank.index);
            rank.loaded_adapters.clear();
            rank.memory = WorkingSet::default();
        }
    }

    /// Gives each backend as many ranks as it should have, and drops the idle ranks and backends that are not wanted.
    pub(super) fn rebuild_ranks(&mut self, now: Instant) {
        let is_busy = |rank: &RankState| rank.in_flight() > 0;
        self.states.retain(|state| !state.is_leaving || self.ranks[state.rank_positions.clone()].iter().any(is_busy));
        let used_indexes: HashSet<_> = self.ranks.iter().map(|rank| rank.index).collect();
        let mut free_indexes = (0..).filter(|index| !used_indexes.contains(index));
        let mut previous: HashMap<_, _> =
            self.ranks.drain(..).map(|rank| ((rank.backend, rank.number), rank)).collect();
        for (position, state) in self.states.iter_mut().enumerate() {
            let (id, count, start) = (state.backend.id, rank_count(state, &self.policy), self.ranks.len());
            let is_resized = std::mem::replace(&mut state.rank_count, count) != count;
            let known = (0..).map_while(|number| previous.get(&(id, number)));
            let busy_ranks = known.filter(|rank| is_busy(rank)).last().map_or(0, |last| last.number + 1);
            for number in 0..count.max(busy_ranks) {
                let known = previous.remove(&(id, number));
                let is_empty = is_resized || known.is_none();
                let mut rank =
                    known.unwrap_or_else(|| RankState::new(id, number, free_indexes.next().unwrap_or(0), now));
                if is_empty {
                    self.pickers.prefix_affinity.reset_backend(rank.index);
                    rank.memory = WorkingSet::default();
                }
                (rank.backend_position, rank.is_retired) = (position, number >= count);
                share_capacity(state, &mut rank, &self.policy);
                self.ranks.push(rank);
            }
            state.rank_positions = start..self.ranks.len();
        }
        self.positions = self.states.iter().enumerate().map(|(position, state)| (state.backend.id, position)).collect();
        let caches = self.states.iter().filter(|state| !state.is_leaving).map(|state| state.rank_count as usize).sum();
        self.pickers.prefix_affinity.reconfigure(caches, self.policy.warmup.prefixes.0 as usize);
    }
}

/// How many ranks to route to. If a fixed limit would leave some without a slot, the engine chooses among them itself.
fn rank_count(state: &BackendState, policy: &PoolConfig) -> u32 {
    let wanted = match policy.ranks {
        Ranks::Auto => state.size.ranks.unwrap_or(1),
        // A gateway chooses among its engine's ranks itself.
        Ranks::Fixed(count) if !state.backend.is_gateway() => count,
        Ranks::Fixed(_) | Ranks::Off => 1,
    };
    let count = wanted.min(state.missing_rank.unwrap_or(u32::MAX)).max(1);
    if matches!(policy.concurrency, Concurrency::Fixed(limit) if limit < count) { 1 } else { count }
}

/// Gives a rank its share of its backend's limit, slots and KV memory.
fn share_capacity(state: &BackendState, rank: &mut RankState, policy: &PoolConfig) {
    let count = state.rank_count;
    let share = |total: u32| (total / count + u32::from(rank.number < total % count)).max(1);
    rank.concurrency = match policy.concurrency {
        Concurrency::Auto => Concurrency::Auto,
        Concurrency::Fixed(limit) => Concurrency::Fixed(share(limit)),
    };
    rank.limit.set_reported_slots(state.size.slots.map(share));
    rank.memory.capacity.set_reported(state.size.kv_tokens.map(|tokens| tokens / f64::from(count)));
}
