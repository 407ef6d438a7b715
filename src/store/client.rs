//! Whether the store is worth using, and which of its nodes has a key.
//!
//! While the store is down, requests fail at once, and one task tries again.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue, RedisResult, aio::MultiplexedConnection};
use serde::Serialize;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    StoreUnavailable, node,
    node::{Node, RETRY},
};
use crate::{policy, upstream::net::Network};

/// A pause makes many answers late at once, so it takes this long with none on time to give the store up.
const SILENCE: Duration = Duration::from_millis(500);
/// How long the status shows why an operation failed.
const MEMORY: Duration = Duration::from_secs(10);
const MOST_REDIRECTS: usize = 3;
const MOST_NODES: usize = 256;

pub struct StoreClient {
    network: Arc<dyn Network>,
    state: Mutex<State>,
    given_up: Notify,
}

struct State {
    policy: policy::StoreConfig,
    /// `None` until it has been tried.
    nodes: Option<Result<Nodes, String>>,
    last_failure: Option<(Instant, String)>,
    failures: u64,
}

struct Nodes {
    first: Node,
    /// The other nodes of a cluster, as they have been heard of, and the slots that they are known to have.
    others: HashMap<String, Node>,
    slots: HashMap<u16, Node>,
    late_since: Option<Instant>,
}

#[derive(Debug, Serialize)]
pub struct StoreStatus {
    pub address: String,
    #[serde(rename = "up")]
    pub is_up: bool,
    pub problem: Option<String>,
    /// Operations that it did not answer.
    pub failures: u64,
}

impl StoreClient {
    pub(super) fn new(policy: &policy::StoreConfig, network: Arc<dyn Network>) -> Self {
        let state = State { policy: policy.clone(), nodes: None, last_failure: None, failures: 0 };
        Self { network, state: Mutex::new(state), given_up: Notify::new() }
    }

    pub(super) fn reconfigure(&self, policy: &policy::StoreConfig) {
        self.state.lock().policy.clone_from(policy);
    }

    pub(super) fn has_been_probed(&self) -> bool {
        self.state.lock().nodes.is_some()
    }

    pub(super) fn is_up(&self) -> bool {
        self.state.lock().up().is_some()
    }

    pub fn status(&self) -> StoreStatus {
        let state = &mut *self.state.lock();
        let problem = match &state.nodes {
            Some(Ok(_)) => state.last_failure.clone().filter(|(at, _)| at.elapsed() < MEMORY).map(|(_, why)| why),
            Some(Err(problem)) => Some(problem.clone()),
            None => Some("it has not been tried yet".to_owned()),
        };
        let address = state.policy.url.server.authority().to_owned();
        StoreStatus { address, is_up: state.up().is_some(), problem, failures: state.failures }
    }

    /// Connects, and again whenever the connection is given up. It never returns.
    pub async fn maintain_connection(self: Arc<Self>) {
        loop {
            let policy = self.state.lock().policy.clone();
            let (server, given_up) = (policy.url.server.clone(), self.given_up.notified());
            let first = Node::open(self.network.clone(), server.clone(), policy);
            if first.clone().connection().await.is_ok() {
                let nodes =
                    Nodes { first: first.clone(), others: HashMap::new(), slots: HashMap::new(), late_since: None };
                let mut state = self.state.lock();
                (state.nodes, state.last_failure) = (Some(Ok(nodes)), None);
                tracing::info!(store = server.authority(), "the store is in use");
            }
            tokio::select! {
                problem = first.lost() => self.give_up(&mut self.state.lock(), problem),
                () = given_up => {}
            }
            sleep(RETRY).await;
        }
    }

    fn give_up(&self, state: &mut State, problem: String) {
        if !matches!(&state.nodes, Some(Err(known)) if *known == problem) {
            tracing::warn!(problem, "the store is not in use");
        }
        state.nodes = Some(Err(problem));
        self.given_up.notify_waiters();
    }

    /// Waits for `query` no longer than a request may.
    pub(super) async fn within<T>(
        &self,
        limit: Duration,
        query: impl Future<Output = Result<T, StoreUnavailable>>,
    ) -> Result<T, StoreUnavailable> {
        let (answer, state) = (timeout(limit, query).await, &mut *self.state.lock());
        let is_news = state.last_failure.as_ref().is_none_or(|(at, _)| at.elapsed() > SILENCE + limit);
        let late_since = state.up().and_then(|nodes| {
            nodes.late_since =
                answer.is_err().then(|| nodes.late_since.filter(|_| !is_news).unwrap_or_else(Instant::now));
            nodes.late_since
        });
        match late_since {
            Some(since) if since.elapsed() >= SILENCE => self.give_up(state, node::late(limit)),
            Some(_) => state.note(node::late(limit)),
            None => {}
        }
        answer.map_err(|_| StoreUnavailable).flatten().inspect_err(|_| state.failures += 1)
    }

    /// `full` is the command with its script spelled out, for a node that does not know it.
    pub(super) async fn query<T: FromRedisValue>(
        &self,
        key: &str,
        command: Cmd,
        full: impl Fn() -> Cmd,
    ) -> Result<T, StoreUnavailable> {
        let node =
            self.state.lock().up().map(|nodes| {
                nodes.slots.get(&slot(key)).filter(|node| !node.is_spent()).unwrap_or(&nodes.first).clone()
            });
        let (answer, state) = (self.ask(node.ok_or(StoreUnavailable)?, command, full).await, &mut *self.state.lock());
        match answer {
            Ok(Ok(value)) => return Ok(value),
            // After a failover, a new connection may reach the new primary.
            Ok(Err(error)) if error.code() == Some("READONLY") => self.give_up(state, node::explain(&error)),
            Ok(Err(error)) => state.note(node::explain(&error)),
            Err(problem) => state.note(problem),
        }
        Err(StoreUnavailable)
    }

    /// The outer error is why there was no connection.
    async fn ask<T: FromRedisValue>(
        &self,
        node: Node,
        command: Cmd,
        full: impl Fn() -> Cmd,
    ) -> Result<RedisResult<T>, String> {
        let mut connection = node.connection().await?;
        let mut answer = command.query_async(&mut connection).await;
        for _ in 0..MOST_REDIRECTS {
            let Err(error) = &answer else { break };
            answer = match (error.code(), error.redirect_node()) {
                (Some("NOSCRIPT"), _) => full().query_async(&mut connection).await,
                (Some("MOVED"), Some((address, slot))) => {
                    connection = self.other(address, Some(slot)).await?;
                    full().query_async(&mut connection).await
                }
                (_, Some((address, _))) => {
                    let (mut importing, mut asking) = (self.other(address, None).await?, redis::pipe());
                    asking.cmd("ASKING").ignore().add_command(full());
                    asking.query_async(&mut importing).await.map(|(value,)| value)
                }
                _ => break,
            };
        }
        Ok(answer)
    }

    /// The connection to another node of a cluster, which now has `slot`.
    async fn other(&self, address: &str, slot: Option<u16>) -> Result<MultiplexedConnection, String> {
        let failed = |problem| format!("the cluster's node {address}: {problem}");
        let node = self.state.lock().other(&self.network, address, slot).map_err(failed)?;
        node.connection().await.map_err(failed)
    }
}

impl State {
    fn up(&mut self) -> Option<&mut Nodes> {
        self.nodes.as_mut()?.as_mut().ok()
    }

    fn note(&mut self, problem: String) {
        if self.last_failure.as_ref().is_none_or(|(at, _)| at.elapsed() >= MEMORY) {
            tracing::warn!(problem, "the store has failed an operation");
        }
        self.last_failure = Some((Instant::now(), problem));
    }

    fn other(&mut self, network: &Arc<dyn Network>, address: &str, slot: Option<u16>) -> Result<Node, String> {
        let Self { policy, nodes: Some(Ok(nodes)), .. } = self else { return Err("the store is given up".to_owned()) };
        nodes.others.retain(|_, node| !node.is_spent());
        if !nodes.others.contains_key(address) && nodes.others.len() == MOST_NODES {
            return Err("it is one too many".to_owned());
        }
        let server = format!("{}://{address}", if policy.url.server.is_tls() { "https" } else { "http" }).parse()?;
        let node = nodes
            .others
            .entry(address.to_owned())
            .or_insert_with(|| Node::open(network.clone(), server, policy.clone()));
        nodes.slots.extend(slot.map(|slot| (slot, node.clone())));
        Ok(node.clone())
    }
}

/// A cluster's CRC-16 of the part of a key in braces.
fn slot(key: &str) -> u16 {
    let tag = key.split(['{', '}']).nth(1).unwrap_or(key);
    let shift = |crc: u16, _| if crc & 0x8000 == 0 { crc << 1 } else { (crc << 1) ^ 0x1021 };
    tag.bytes().fold(0, |crc, byte| (0..8).fold(crc ^ (u16::from(byte) << 8), shift)) % 16_384
}

#[cfg(test)]
mod tests {
    #[test]
    fn slots_follow_the_clusters_checksum() {
        assert_eq!(super::slot("p:v1:kind:{123456789}"), 0x31c3);
    }
}
