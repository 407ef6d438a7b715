//! The connection to the store, and whether it is worth using.
//!
//! Requests never wait for a connection to be made. While the store is down they fail at once, and one task tries again.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, RedisConnectionInfo, RedisError, RedisResult, Value,
    aio::MultiplexedConnection,
};
use serde::Serialize;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::Unavailable;
use crate::{
    net::{self, Network},
    policy::{self, Endpoint},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(500);
const HEARTBEAT: Duration = Duration::from_secs(2);
/// One late answer may be this process's own doing.
const LATE_IN_A_ROW: u32 = 3;
const MOST_REDIRECTS: usize = 3;
const MOST_NODES: usize = 256;

pub struct Link {
    network: Arc<dyn Network>,
    policy: Mutex<policy::Store>,
    state: Mutex<State>,
    broke: Notify,
    late: AtomicU32,
    failures: AtomicU64,
}

enum State {
    Untried,
    Up(Nodes),
    Down(String),
}

/// Dropping it closes the connections.
struct Nodes {
    first: MultiplexedConnection,
    /// The other nodes of a cluster, as they have been heard of, and the slots that they are known to have.
    others: HashMap<String, MultiplexedConnection>,
    slots: HashMap<u16, MultiplexedConnection>,
    drivers: JoinSet<()>,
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

impl Link {
    pub(super) fn new(policy: &policy::Store, network: Arc<dyn Network>) -> Self {
        let (policy, state) = (Mutex::new(policy.clone()), Mutex::new(State::Untried));
        Self { network, policy, state, broke: Notify::new(), late: AtomicU32::new(0), failures: AtomicU64::new(0) }
    }

    pub(super) fn reconfigure(&self, policy: &policy::Store) {
        self.policy.lock().clone_from(policy);
    }

    pub(super) fn is_checked(&self) -> bool {
        !matches!(*self.state.lock(), State::Untried)
    }

    pub fn status(&self) -> StoreStatus {
        let problem = match &*self.state.lock() {
            State::Up(_) => None,
            State::Untried => Some("it has not been tried yet".to_owned()),
            State::Down(problem) => Some(problem.clone()),
        };
        let address = self.policy.lock().url.server.authority().to_owned();
        StoreStatus { address, is_up: problem.is_none(), problem, failures: self.failures.load(Relaxed) }
    }

    /// Connects, and again whenever the connection is given up. It never returns.
    pub async fn keep_up(self: Arc<Self>) {
        loop {
            let policy = self.policy.lock().clone();
            let (mut drivers, ping) = (JoinSet::new(), redis::cmd("PING"));
            match self.connect(&policy.url.server, &mut drivers).await {
                Ok(first) => {
                    self.late.store(0, Relaxed);
                    *self.state.lock() =
                        State::Up(Nodes { first, others: HashMap::new(), slots: HashMap::new(), drivers });
                    tracing::info!(store = policy.url.server.authority(), "the store is in use");
                    while matches!(*self.state.lock(), State::Up(_)) {
                        if timeout(HEARTBEAT, self.broke.notified()).await.is_err() {
                            drop(self.query::<Value>("", &ping, || ping.clone(), CONNECT_TIMEOUT).await);
                        }
                    }
                }
                Err(problem) => self.give_up(problem),
            }
            sleep(RETRY).await;
        }
    }

    async fn connect(&self, node: &Endpoint, drivers: &mut JoinSet<()>) -> Result<MultiplexedConnection, String> {
        let policy = self.policy.lock().clone();
        let mut login = RedisConnectionInfo::default().set_db(policy.url.database.into()).set_skip_set_lib_name();
        login = policy.url.user.iter().fold(login, RedisConnectionInfo::set_username);
        login = policy.url.password.iter().fold(login, RedisConnectionInfo::set_password);
        let connecting = async {
            let stream =
                net::dial(&*self.network, node, policy.tls.as_ref()).await.map_err(|error| net::cause(&error))?;
            let config = AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
            let (mut connection, driver) = MultiplexedConnection::new_with_config(&login, stream, config)
                .await
                .map_err(|error| explain(&error))?;
            drivers.spawn(driver);
            // A store that is slow, or that will not run scripts, is not taken back.
            let probe = redis::cmd("EVAL").arg("return redis.call('TIME')").arg(0).clone();
            let answer = timeout(policy.timeout.0, probe.exec_async(&mut connection))
                .await
                .map_err(|_| late(policy.timeout.0))?;
            answer.map(|()| connection).map_err(|error| explain(&error))
        };
        timeout(CONNECT_TIMEOUT.max(policy.timeout.0), connecting)
            .await
            .unwrap_or_else(|_| Err("it did not accept a connection in time".to_owned()))
    }

    fn give_up(&self, problem: String) {
        let mut state = self.state.lock();
        if !matches!(&*state, State::Down(known) if *known == problem) {
            tracing::warn!(problem, "the store is not in use");
        }
        *state = State::Down(problem);
        self.broke.notify_one();
    }

    /// `full` is the command with its script spelled out, for a node that does not know it.
    pub(super) async fn query<T: FromRedisValue>(
        &self,
        key: &str,
        command: &Cmd,
        full: impl Fn() -> Cmd,
        limit: Duration,
    ) -> Result<T, Unavailable> {
        let node = match &*self.state.lock() {
            State::Up(nodes) => Some(nodes.slots.get(&slot(key)).unwrap_or(&nodes.first).clone()),
            State::Untried | State::Down(_) => None,
        };
        if let Some(node) = node {
            match timeout(limit, self.ask(node, command, full)).await {
                Ok(Ok(value)) => {
                    self.late.store(0, Relaxed);
                    return Ok(value);
                }
                Ok(Err(error)) if matches!(*self.state.lock(), State::Up(_)) => self.give_up(explain(&error)),
                Err(_) if self.late.fetch_add(1, Relaxed) + 1 == LATE_IN_A_ROW => self.give_up(late(limit)),
                Ok(Err(_)) | Err(_) => {}
            }
        }
        self.failures.fetch_add(1, Relaxed);
        Err(Unavailable)
    }

    async fn ask<T: FromRedisValue>(
        &self,
        mut node: MultiplexedConnection,
        command: &Cmd,
        full: impl Fn() -> Cmd,
    ) -> RedisResult<T> {
        let mut answer = command.query_async(&mut node).await;
        for _ in 0..MOST_REDIRECTS {
            let Err(error) = &answer else { break };
            answer = match (error.code(), error.redirect_node()) {
                (Some("NOSCRIPT"), _) => full().query_async(&mut node).await,
                (Some("MOVED"), Some((address, slot))) => {
                    node = self.node(address, Some(slot)).await?;
                    full().query_async(&mut node).await
                }
                (_, Some((address, _))) => {
                    let mut importing = self.node(address, None).await?;
                    redis::pipe()
                        .cmd("ASKING")
                        .ignore()
                        .add_command(full())
                        .query_async(&mut importing)
                        .await
                        .map(|(value,)| value)
                }
                _ => break,
            };
        }
        answer
    }

    /// The connection to another node of a cluster, which now has `slot`.
    async fn node(&self, address: &str, slot: Option<u16>) -> RedisResult<MultiplexedConnection> {
        let failed = |problem: String| {
            RedisError::from(std::io::Error::other(format!("the cluster's node {address}: {problem}")))
        };
        let known = if let State::Up(nodes) = &*self.state.lock() { nodes.others.get(address).cloned() } else { None };
        let mut drivers = JoinSet::new();
        let node = if let Some(known) = known {
            known
        } else {
            let scheme = if self.policy.lock().url.server.is_tls() { "https" } else { "http" };
            self.connect(&format!("{scheme}://{address}").parse().map_err(failed)?, &mut drivers)
                .await
                .map_err(failed)?
        };
        let State::Up(nodes) = &mut *self.state.lock() else { return Err(failed("given up".to_owned())) };
        if !nodes.others.contains_key(address) {
            if nodes.others.len() == MOST_NODES {
                return Err(failed("one too many".to_owned()));
            }
            nodes.drivers.spawn(async move { drop(drivers.join_all().await) });
        }
        let node = nodes.others.entry(address.to_owned()).or_insert(node).clone();
        nodes.slots.extend(slot.map(|slot| (slot, node.clone())));
        Ok(node)
    }
}

fn late(limit: Duration) -> String {
    format!("it did not answer within {limit:?} (`store.timeout`)")
}

fn explain(error: &RedisError) -> String {
    match error.code() {
        _ if error.kind() == redis::ErrorKind::AuthenticationFailed => {
            "it refused the user name or password in `store.url`".to_owned()
        }
        Some("NOAUTH") => "it requires a password, as in `redis://:PASSWORD@host`".to_owned(),
        Some("NOPERM") => format!("its user lacks a permission: {error}"),
        _ if error.is_io_error() => net::cause(error),
        _ => error.to_string(),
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
