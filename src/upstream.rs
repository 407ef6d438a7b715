//! Talking to engines.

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
    idle::Connections,
    net::{Connection, Network},
    tunnel::Tunnel,
};
use crate::{
    call::{
        Attempt, Handler,
        error::{Code, Error, Fault},
        reply,
        reply::{AttemptTimeouts, Expected, Reply, UpstreamBody, Waiting},
    },
    protocol::{http1, route::Dialect},
    runtime::descriptors,
};

/// A kept connection that breaks this soon was closing as the request arrived. One that breaks later
/// may have been at work.
const STALE_WITHIN: Duration = Duration::from_secs(1);

/// Makes one attempt. It resolves at the reply's first event and not at its headers, so a failure
/// during prefill is an ordinary error, which can be retried.
#[derive(Clone)]
pub struct Upstream(Arc<Connections>);

impl Upstream {
    /// Its connections belong to the runtime that this is called on.
    pub fn new(network: Arc<dyn Network>) -> Self {
        Self(Connections::start(network))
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

async fn exchange(connections: &Arc<Connections>, attempt: &Attempt) -> Result<Reply, Error> {
    let Attempt { call, backend, .. } = attempt;
    let started = Instant::now();
    let mut alarm = AttemptTimeouts::new(call.target.pool.timeouts, call.deadline, started);
    let mut kept = connections.take(backend.connection_key, started);
    let (connection, head) = loop {
        let is_kept = kept.is_some();
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => Box::pin(dial(connections.network(), attempt, &mut alarm)).await?,
        };
        match send(&mut connection, attempt, &mut alarm).await? {
            Ok(head) => break (connection, head),
            Err(error) if is_kept && !http1::is_malformed(&error) && started.elapsed() < STALE_WITHIN => {}
            Err(error) => return Err(disconnected(&error)),
        }
    };
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        let unasked = || Error::new(Code::BackendFailed, "the engine switched protocols unasked");
        let caller = call.upgrade.clone().ok_or_else(unasked)?;
        let source = Box::new(Tunnel::new(caller, connection));
        return Ok(reply::switch(head, UpstreamBody { source, alarm, charge: call.buffers.reservation() }));
    }
    let feed = UpstreamBody {
        source: connections.reading(backend.connection_key, connection),
        alarm,
        charge: call.buffers.reservation(),
    };
    let expected = call.route.is_parsed().then(|| Expected {
        dialect: Dialect::of(call.uri.path()),
        hide_usage: call.scan.include_usage.is_some(),
        choices: call.scan.choices,
        keep_draft: call.keeps_text,
    });
    reply::open(head, feed, expected).await
}

async fn dial(network: &dyn Network, attempt: &Attempt, alarm: &mut AttemptTimeouts) -> Result<Connection, Error> {
    let timeline = &attempt.call.timeline;
    timeline.attempt(|attempt| attempt.dialed = true);
    alarm.wait_for(Waiting::Connection, Instant::now());
    let connection = alarm
        .bound(Connection::open(network, &attempt.backend.endpoint, attempt.backend.tls.as_ref()))
        .await?
        .map_err(|error| unreachable(&error))?;
    timeline.attempt(|attempt| attempt.connected = Some(Instant::now()));
    Ok(connection)
}

async fn send(
    connection: &mut Connection,
    attempt: &Attempt,
    alarm: &mut AttemptTimeouts,
) -> Result<io::Result<Parts>, Error> {
    let now = Instant::now();
    alarm.wait_for(if attempt.call.scan.stream { Waiting::FirstToken } else { Waiting::WholeReply }, now);
    alarm.bound(connection.send(outgoing::request(attempt, now))).await
}

fn unreachable(error: &io::Error) -> Error {
    if descriptors::ran_out(error) {
        return Error::new(Code::Overloaded, format!("the gateway cannot open another connection: {error}"))
            .retry_in(Duration::from_secs(1));
    }
    Error::new(Code::BackendFailed, format!("could not connect to the engine: {}", net::root_cause(error)))
        .blaming(Fault::Gone)
}

fn disconnected(cause: &io::Error) -> Error {
    let mut error =
        Error::new(Code::BackendFailed, format!("the connection to the engine broke: {}", net::root_cause(cause)));
    error.is_disconnect = true;
    error
}
