//! The store's client, with a fail-fast gate in front of its connections.
//!
//! A lost connection or a streak of timeouts marks the store as down. Operations then fail at once, so no request waits
//! for it, while one background task reconnects.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue, cluster_routing::Slot};
use serde::Serialize;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    StoreUnavailable, cluster,
    cluster::Topology,
    node,
    node::{RECONNECT_INTERVAL, StoreNode},
    settlements::Settlements,
};
use crate::{policy, runtime::timer::timeout_unless_arrived, upstream::net::Network};

/// The store is marked down once every operation has timed out for this long. The limit is a duration and not a count,
/// because one short pause times out many operations at once.
const MAX_TIMEOUT_STREAK: Duration = Duration::from_millis(500);
/// How long `/status` shows a failed operation's cause. No further failure is logged within this time of another.
const FAILURE_TTL: Duration = Duration::from_secs(10);

/// The connections to one store, and whether it is up. It outlives reloads that keep the URL.
pub struct StoreClient {
    network: Arc<dyn Network>,
    state: Mutex<StoreClientState>,
    /// Wakes [`Self::maintain_connection`].
    marked_down: Notify,
    pub(super) settlements: Settlements,
}

struct StoreClientState {
    policy: policy::StoreConfig,
    /// The connections while the store is up, or why it is down. `None` until the first attempt has ended.
    topology: Option<Result<Topology, String>>,
    /// When the current streak of timeouts began.
    timing_out_since: Option<Instant>,
    last_failure: Option<(Instant, String)>,
    failures: u64,
}

/// The `store` member of `/status`.
#[derive(Debug, Serialize)]
pub struct StoreStatus {
    pub address: String,
    #[serde(rename = "up")]
    pub is_up: bool,
    pub problem: Option<String>,
    /// The number of operations that failed or timed out.
    pub failures: u64,
}

impl StoreClient {
    pub(super) fn new(policy: &policy::StoreConfig, network: Arc<dyn Network>) -> Self {
        let state = StoreClientState {
            policy: policy.clone(),
            topology: None,
            timing_out_since: None,
            last_failure: None,
            failures: 0,
        };
        Self { network, state: Mutex::new(state), marked_down: Notify::new(), settlements: Settlements::default() }
    }

    pub(super) fn reconfigure(&self, policy: &policy::StoreConfig) {
        self.state.lock().policy.clone_from(policy);
    }

    pub(super) fn has_been_probed(&self) -> bool {
        self.state.lock().topology.is_some()
    }

    pub(super) fn is_up(&self) -> bool {
        self.state.lock().connected().is_some()
    }

    pub fn status(&self) -> StoreStatus {
        let state = &mut *self.state.lock();
        let problem = match &state.topology {
            Some(Ok(_)) => state.last_failure.clone().filter(|(at, _)| at.elapsed() < FAILURE_TTL).map(|(_, why)| why),
            Some(Err(problem)) => Some(problem.clone()),
            None => Some("the first connection attempt has not ended yet".to_owned()),
        };
        let address = state.policy.url.server.authority().to_owned();
        StoreStatus { address, is_up: state.connected().is_some(), problem, failures: state.failures }
    }

    /// Connects, and reconnects whenever the store is marked down. Never returns.
    pub async fn maintain_connection(self: Arc<Self>) {
        loop {
            let policy = self.state.lock().policy.clone();
            let (server, marked_down) = (policy.url.server.clone(), self.marked_down.notified());
            let seed = StoreNode::open(self.network.clone(), server.clone(), policy);
            if seed.clone().connection().await.is_ok() {
                let mut state = self.state.lock();
                (state.topology, state.last_failure) = (Some(Ok(Topology::new(seed.clone()))), None);
                state.timing_out_since = None;
                tracing::info!(store = server.authority(), "the store is up");
            }
            tokio::select! {
                problem = seed.failed() => self.mark_down(&mut self.state.lock(), problem),
                () = marked_down => {}
            }
            sleep(RECONNECT_INTERVAL).await;
        }
    }

    /// Closes the gate and drops the connections. A cause is logged only when it changes.
    fn mark_down(&self, state: &mut StoreClientState, problem: String) {
        if !matches!(&state.topology, Some(Err(known)) if *known == problem) {
            tracing::warn!(problem, "the store is down");
        }
        state.topology = Some(Err(problem));
        self.marked_down.notify_waiters();
    }

    /// Waits for `query` for up to `limit`, and marks the store down after a streak of timeouts.
    pub(super) async fn with_timeout<T>(
        &self,
        limit: Duration,
        query: impl Future<Output = Result<T, StoreUnavailable>>,
    ) -> Result<T, StoreUnavailable> {
        let (answer, state) = (timeout_unless_arrived(Instant::now() + limit, query).await, &mut *self.state.lock());
        let is_new_streak = state.last_failure.as_ref().is_none_or(|(at, _)| at.elapsed() > MAX_TIMEOUT_STREAK + limit);
        state.timing_out_since = (answer.is_none() && state.connected().is_some())
            .then(|| state.timing_out_since.filter(|_| !is_new_streak).unwrap_or_else(Instant::now));
        match state.timing_out_since {
            Some(since) if since.elapsed() >= MAX_TIMEOUT_STREAK => self.mark_down(state, node::timeout_message(limit)),
            Some(_) => state.record_failure(node::timeout_message(limit)),
            None => {}
        }
        answer.ok_or(StoreUnavailable).flatten().inspect_err(|_| state.failures += 1)
    }

    /// Sends `command`, an `EVALSHA`, to the node that has `key`, or fails at once if the store is down. `with_source`
    /// builds the equivalent `EVAL`, for a node that has not cached the script.
    pub(super) async fn query<T: FromRedisValue>(
        &self,
        key: &str,
        command: Cmd,
        with_source: impl Fn() -> Cmd,
    ) -> Result<T, StoreUnavailable> {
        let node = self.state.lock().connected().map(|topology| topology.node_for(key)).ok_or(StoreUnavailable)?;
        let peer = |address: &str, slot| self.peer(address, slot);
        let (answer, state) = (cluster::send(node, command, with_source, peer).await, &mut *self.state.lock());
        match answer {
            Ok(Ok(value)) => return Ok(value),
            // The node has become a replica in a failover. A new connection may reach the new primary.
            Ok(Err(error)) if error.code() == Some("READONLY") => self.mark_down(state, node::describe_error(&error)),
            Ok(Err(error)) => state.record_failure(node::describe_error(&error)),
            Err(problem) => state.record_failure(problem),
        }
        Err(StoreUnavailable)
    }

    /// The cluster node that a redirect names. See [`Topology::peer`].
    fn peer(&self, address: &str, slot: Option<Slot>) -> Result<StoreNode, String> {
        let StoreClientState { policy, topology: Some(Ok(topology)), .. } = &mut *self.state.lock() else {
            return Err("the store is down".to_owned());
        };
        topology.peer(&self.network, policy, address, slot)
    }
}

impl StoreClientState {
    fn connected(&mut self) -> Option<&mut Topology> {
        self.topology.as_mut()?.as_mut().ok()
    }

    fn record_failure(&mut self, problem: String) {
        if self.last_failure.as_ref().is_none_or(|(at, _)| at.elapsed() >= FAILURE_TTL) {
            tracing::warn!(problem, "a store operation failed");
        }
        self.last_failure = Some((Instant::now(), problem));
    }
}
