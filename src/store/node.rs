//! One connection to one server. A task of its own makes it and watches it, so that no request's haste can spoil that.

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

pub const RETRY: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(2);
const HEARTBEAT: Duration = Duration::from_secs(2);

/// `None` while it connects.
type State = Option<Result<MultiplexedConnection, String>>;

/// Dropping the last copy closes the connection.
#[derive(Clone)]
pub struct Node(watch::Receiver<State>);

impl Node {
    pub fn open(network: Arc<dyn Network>, server: Endpoint, policy: policy::StoreConfig) -> Self {
        let (tell, state) = watch::channel(None);
        tokio::spawn(async move {
            tokio::select! {
                Err(problem) = hold(&*network, &server, &policy, &tell) => drop(tell.send(Some(Err(problem)))),
                () = tell.closed() => return,
            }
            sleep(RETRY).await;
        });
        Self(state)
    }

    pub async fn connection(mut self) -> Result<MultiplexedConnection, String> {
        let state = self.0.wait_for(Option::is_some).await.ok().and_then(|state| state.clone());
        state.unwrap_or_else(|| Err("the gateway is stopping".to_owned()))
    }

    /// Resolves once the connection has failed.
    pub async fn lost(mut self) -> String {
        drop(self.0.wait_for(|state| matches!(state, Some(Err(_)))).await);
        self.connection().await.err().unwrap_or_default()
    }

    /// Whether it failed long enough ago to be tried again.
    pub fn is_spent(&self) -> bool {
        self.0.has_changed().is_err()
    }
}

async fn hold(
    network: &dyn Network,
    server: &Endpoint,
    policy: &policy::StoreConfig,
    tell: &watch::Sender<State>,
) -> Result<Infallible, String> {
    let mut driver = JoinSet::new();
    let connected = timeout(PATIENCE, connect(network, server, policy, &mut driver)).await;
    let mut connection = connected.map_err(|_| {
        if server.is_tls() {
            "it did not accept a connection, or begin TLS, in time"
        } else {
            "it did not accept a connection in time"
        }
    })??;
    // A store that is slow, or that will not run scripts, is not taken into use.
    probe(&mut connection, policy.timeout.0).await?;
    tell.send_replace(Some(Ok(connection.clone())));
    while timeout(HEARTBEAT, driver.join_next()).await.is_err() {
        probe(&mut connection, PATIENCE.max(policy.timeout.0)).await?;
    }
    Err("it closed the connection".to_owned())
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
        MultiplexedConnection::new_with_config(&login, stream, config).await.map_err(|error| explain(&error))?;
    drivers.spawn(driver);
    Ok(connection)
}

async fn probe(connection: &mut MultiplexedConnection, limit: Duration) -> Result<(), String> {
    let answer =
        timeout(limit, redis::cmd("EVAL").arg("return redis.call('TIME')").arg(0).exec_async(connection)).await;
    answer.map_err(|_| late(limit))?.map_err(|error| explain(&error))
}

pub fn late(limit: Duration) -> String {
    format!("it did not answer within {limit:?} (`store.timeout`)")
}

pub fn explain(error: &RedisError) -> String {
    let said = error.to_string();
    match error.code() {
        // Errors in logging in lose their code and their cause.
        _ if said.contains("CertificateRequired") => {
            "TLS: it requires a client certificate; set `tls.cert` and `tls.key`".to_owned()
        }
        code if code == Some("NOAUTH") || said.contains("Authentication required") => {
            "it requires a password, as in `redis://:PASSWORD@host`".to_owned()
        }
        _ if error.kind() == redis::ErrorKind::AuthenticationFailed => {
            "it refused the user name or password in `store.url`".to_owned()
        }
        code if code == Some("NOPERM") || said.contains("no permissions") => {
            format!("its user lacks a permission: {said}")
        }
        _ if error.kind() == redis::ErrorKind::Parse => "it does not answer as Valkey or Redis would".to_owned(),
        _ if error.is_connection_dropped() => format!("{}; if it speaks TLS, use `rediss://`", net::root_cause(error)),
        _ if error.is_io_error() => net::root_cause(error),
        _ => said,
    }
}
