//! One multiplexed connection to one Valkey or Redis server.
//!
//! A task of its own connects and sends heartbeats, so a request that times out or is cancelled cannot abort a
//! handshake.

use std::{convert::Infallible, sync::Arc, time::Duration};

use redis::{AsyncConnectionConfig, RedisConnectionInfo, RedisError, aio::MultiplexedConnection};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    policy,
    policy::Endpoint,
    upstream::{net, net::Network},
};

/// The wait between a connection's failure and the next attempt.
pub const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// A heartbeat may take this long, or `store.timeout` if that is longer.
const MIN_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

/// The connection, or why it failed. `None` while connecting.
type StoreNodeState = Option<Result<MultiplexedConnection, String>>;

/// A handle on the connection. Dropping the last clone closes it. A failed node is replaced, not reconnected.
#[derive(Clone)]
pub struct StoreNode {
    state: watch::Receiver<StoreNodeState>,
    host: Arc<str>,
}

impl StoreNode {
    /// Starts connecting in the background.
    pub fn open(network: Arc<dyn Network>, server: Endpoint, policy: policy::StoreConfig) -> Self {
        let ((publish, state), host) = (watch::channel(None), server.host().into());
        tokio::spawn(async move {
            tokio::select! {
                Err(problem) = connect_and_monitor(&*network, &server, &policy, &publish) => drop(publish.send(Some(Err(problem)))),
                () = publish.closed() => return,
            }
            sleep(RECONNECT_INTERVAL).await;
        });
        Self { state, host }
    }

    /// The `HOST:PORT` that this node means by `address` in a redirect. It writes an IPv6 address without brackets, and
    /// leaves the host out if it is its own.
    pub fn redirect_target(&self, address: &str) -> String {
        let (host, port) = address.rsplit_once(':').unwrap_or((address, ""));
        let host = if host.is_empty() { &self.host } else { host.trim_matches(['[', ']']) };
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    /// Waits until the connection attempt has ended.
    pub async fn connection(mut self) -> Result<MultiplexedConnection, String> {
        let state = self.state.wait_for(Option::is_some).await.ok().and_then(|state| state.clone());
        state.unwrap_or_else(|| Err("the gateway is stopping".to_owned()))
    }

    /// Resolves with the cause once the connection has failed.
    pub async fn failed(mut self) -> String {
        drop(self.state.wait_for(|state| matches!(state, Some(Err(_)))).await);
        self.connection().await.err().unwrap_or_default()
    }

    /// Whether the connection failed at least [`RECONNECT_INTERVAL`] ago, which is when its task exits.
    pub fn is_due_for_reconnect(&self) -> bool {
        self.state.has_changed().is_err()
    }
}

/// Connects, publishes the connection, and sends heartbeats until one fails or the connection closes.
async fn connect_and_monitor(
    network: &dyn Network,
    server: &Endpoint,
    policy: &policy::StoreConfig,
    publish: &watch::Sender<StoreNodeState>,
) -> Result<Infallible, String> {
    let mut driver = JoinSet::new();
    let connected = timeout(CONNECT_TIMEOUT, connect(network, server, policy, &mut driver)).await;
    let mut connection = connected.map_err(|_| {
        if server.is_tls() {
            "the server did not accept a connection, or begin TLS, in time"
        } else {
            "the server did not accept a connection in time"
        }
    })??;
    // The connection is published only if the server runs a script within `store.timeout`.
    probe(&mut connection, policy, policy.timeout.0).await?;
    publish.send_replace(Some(Ok(connection.clone())));
    while timeout(HEARTBEAT_INTERVAL, driver.join_next()).await.is_err() {
        probe(&mut connection, policy, MIN_HEARTBEAT_TIMEOUT.max(policy.timeout.0)).await?;
    }
    Err("the server closed the connection".to_owned())
}

async fn connect(
    network: &dyn Network,
    server: &Endpoint,
    policy: &policy::StoreConfig,
    drivers: &mut JoinSet<()>,
) -> Result<MultiplexedConnection, String> {
    let mut login = RedisConnectionInfo::default().set_db(policy.url.database.into()).set_skip_set_lib_name();
    login = policy.url.user.iter().fold(login, RedisConnectionInfo::set_username);
    login = policy.url.password.iter().fold(login, RedisConnectionInfo::set_password);
    let stream = net::dial(network, server, policy.tls.as_ref()).await.map_err(|error| net::root_cause(&error))?;
    let config = AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
    let (connection, driver) =
        MultiplexedConnection::new_with_config(&login, stream, config).await.map_err(|error| describe_error(&error))?;
    drivers.spawn(driver);
    Ok(connection)
}

/// Runs a script that changes nothing. It checks the latency, the permission to run scripts and, since a replica refuses
/// even a write that has no effect, that the server takes writes.
async fn probe(
    connection: &mut MultiplexedConnection,
    policy: &policy::StoreConfig,
    limit: Duration,
) -> Result<(), String> {
    // The write may also fail for a key that is another node's, or that the user may not touch, which is no fault.
    const PROBE: &str = "local write = redis.pcall('PERSIST', ARGV[1])
        if type(write) == 'table' and string.find(write.err or '', 'READONLY') then return write end
        return redis.call('TIME')";
    let answer = timeout(
        limit,
        redis::cmd("EVAL").arg(PROBE).arg(0).arg(format!("{}:probe", policy.prefix.0)).exec_async(connection),
    )
    .await;
    answer.map_err(|_| timeout_message(limit))?.map_err(|error| describe_error(&error))
}

pub fn timeout_message(limit: Duration) -> String {
    format!("the server did not answer within {limit:?} (`store.timeout`)")
}

/// The cause of an error and, where it is known, the remedy, for `/status` and the log.
pub fn describe_error(error: &RedisError) -> String {
    let message = error.to_string();
    match error.code() {
        // `redis` drops the code and source of an error during login, so these arms also match on the message.
        _ if message.contains("CertificateRequired") => {
            "TLS: the server requires a client certificate; set `tls.cert` and `tls.key`".to_owned()
        }
        code if code == Some("NOAUTH") || message.contains("Authentication required") => {
            "the server requires a password, as in `redis://:PASSWORD@host`".to_owned()
        }
        _ if error.kind() == redis::ErrorKind::AuthenticationFailed => {
            "the server refused the user name or password in `store.url`".to_owned()
        }
        Some("READONLY") => "the server is a read-only replica; point `store.url` at the primary".to_owned(),
        code if code == Some("NOPERM") || message.contains("no permissions") => {
            format!("the store's user lacks a permission: {message}")
        }
        _ if error.kind() == redis::ErrorKind::Parse => {
            "the server does not answer as Valkey or Redis would".to_owned()
        }
        _ if error.is_connection_dropped() => format!("{}; if it speaks TLS, use `rediss://`", net::root_cause(error)),
        _ if error.is_io_error() => net::root_cause(error),
        _ => message,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_may_name_an_ipv6_address_or_no_host() {
        let node = |host: &str| StoreNode { state: watch::channel(None).1, host: host.into() };
        for (host, address, target) in [
            ("a", "b:1", "b:1"),
            ("a", "::1:7000", "[::1]:7000"),
            ("a", "[::1]:1", "[::1]:1"),
            ("a", ":2", "a:2"),
            ("fd00::1", ":2", "[fd00::1]:2"),
        ] {
            assert_eq!(node(host).redirect_target(address), target);
        }
    }
}
