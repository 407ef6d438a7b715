//! Everything that talks to engines: the bottom of the stack, connections, health checks, metrics scraping and
//! discovery.

mod detect;
pub mod discovery;
mod health;
mod idle;
pub mod monitor;
pub mod net;
mod outgoing;
mod scrape;
mod tunnel;
mod warmup;

use std::{io, sync::Arc, time::Duration};

use http::{StatusCode, response::Parts};
use tokio::time::Instant;

use self::{
    idle::ConnectionPool,
    net::{Connection, Network},
    tunnel::Tunnel,
};
use crate::{
    call::{
        Attempt, Handler,
        error::{Code, Error, Fault},
        reply,
        reply::{AnswerFormat, AttemptPhase, AttemptTimeouts, Reply, UpstreamBody},
    },
    protocol::{http1, route::Dialect},
    runtime::descriptors,
};

/// If a reused connection breaks this soon, the engine was closing it as the request arrived, and the request is sent
/// again on a new one. After that, the engine may have begun the work.
const STALE_CONNECTION_WINDOW: Duration = Duration::from_secs(1);

/// Makes one attempt. It resolves at the reply's first event and not at its headers, so a failure
/// during prefill is an ordinary error, which can be retried.
#[derive(Clone)]
pub struct Upstream(Arc<ConnectionPool>);

impl Upstream {
    /// Its connections belong to the runtime that this is called on.
    pub fn new(network: Arc<dyn Network>) -> Self {
        Self(ConnectionPool::start(network))
    }
}

impl Handler<Attempt> for Upstream {
    async fn handle(&self, attempt: Attempt) -> Result<Reply, Error> {
        let is_dead = || Box::pin(net::is_dead(self.0.network(), &attempt.backend, &attempt.call.target.pool));
        match exchange(&self.0, &attempt).await {
            // A broken connection alone does not show that an engine has died. One that drops every request would
            // have them all retried outside the retry budget.
            Err(error) if error.is_disconnect && is_dead().await => Err(error.blaming(Fault::Gone)),
            result => result,
        }
    }
}

async fn exchange(connections: &Arc<ConnectionPool>, attempt: &Attempt) -> Result<Reply, Error> {
    let Attempt { call, backend, .. } = attempt;
    let started = Instant::now();
    let mut timeouts = AttemptTimeouts::new(call.target.pool.timeouts, call.deadline, started);
    let mut reused = connections.take(backend.connection_key, started);
    let (connection, head) = loop {
        let is_reused = reused.is_some();
        let mut connection = match reused.take() {
            Some(connection) => connection,
            None => Box::pin(dial(connections.network(), attempt, &mut timeouts)).await?,
        };
        let now = if is_reused { started } else { Instant::now() };
        match send(&mut connection, attempt, &mut timeouts, now).await? {
            Ok(head) => break (connection, head),
            Err(error) if is_reused && !http1::is_malformed(&error) && started.elapsed() < STALE_CONNECTION_WINDOW => {}
            Err(error) => return Err(disconnect_error(&error)),
        }
    };
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        let unexpected = || Error::new(Code::BackendFailed, "the engine switched protocols unasked");
        let caller = call.upgrade.clone().ok_or_else(unexpected)?;
        let source = Box::new(Tunnel::new(caller, connection));
        return Ok(reply::switch_protocols(
            head,
            UpstreamBody { source, timeouts, reservation: call.buffers.reservation() },
        ));
    }
    let upstream = UpstreamBody {
        source: connections.response_body(backend.connection_key, connection),
        timeouts,
        reservation: call.buffers.reservation(),
    };
    let expected = call.route.is_parsed().then(|| AnswerFormat {
        dialect: Dialect::of(call.uri.path()),
        hide_usage: call.scan.include_usage.is_some(),
        choices: call.scan.choices,
        keep_text: call.keeps_text,
    });
    reply::open(head, upstream, expected).await
}

async fn dial(network: &dyn Network, attempt: &Attempt, timeouts: &mut AttemptTimeouts) -> Result<Connection, Error> {
    let timeline = &attempt.call.timeline;
    timeline.attempt(|attempt| attempt.dialed = true);
    timeouts.wait_for(AttemptPhase::Connection, Instant::now());
    let connection = timeouts
        .bound(Connection::open(network, &attempt.backend.endpoint, attempt.backend.tls.as_ref()))
        .await?
        .map_err(|error| connect_error(&error))?;
    timeline.attempt(|attempt| attempt.connected = Some(Instant::now()));
    Ok(connection)
}

async fn send(
    connection: &mut Connection,
    attempt: &Attempt,
    timeouts: &mut AttemptTimeouts,
    now: Instant,
) -> Result<io::Result<Parts>, Error> {
    timeouts.wait_for(if attempt.call.scan.stream { AttemptPhase::FirstToken } else { AttemptPhase::WholeReply }, now);
    timeouts.bound(connection.send(outgoing::request(attempt, now))).await
}

fn connect_error(error: &io::Error) -> Error {
    if descriptors::are_exhausted(error) {
        return Error::new(Code::Overloaded, format!("the gateway cannot open another connection: {error}"))
            .retry_in(Duration::from_secs(1));
    }
    Error::new(Code::BackendFailed, format!("could not connect to the engine: {}", net::root_cause(error)))
        .blaming(Fault::Gone)
}

fn disconnect_error(cause: &io::Error) -> Error {
    let mut error =
        Error::new(Code::BackendFailed, format!("the connection to the engine broke: {}", net::root_cause(cause)));
    error.is_disconnect = true;
    error
}
