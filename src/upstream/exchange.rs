//! One attempt's exchange with its engine: a connection, the request, and the start of the reply.

use std::{io, sync::Arc, time::Duration};

use http::{StatusCode, response::Parts};
use tokio::time::Instant;

use super::{
    idle::ConnectionPool,
    net::{self, Connection, Network, ThroughProxy},
    outgoing,
    tunnel::Tunnel,
};
use crate::{
    call::{
        Attempt,
        error::{Code, Error, Fault},
        reply::{self, AnswerFormat, AttemptPhase, AttemptTimeouts, ExpectedReply, Reply, UpstreamBody},
    },
    protocol::{
        http1,
        route::{self, Dialect},
        stream_options::UsageRequest,
    },
    runtime::descriptors,
};

/// If a reused connection breaks this soon, the engine was closing it as the request arrived, and the request is sent
/// again on a new one. After that, the engine may have begun the work.
const STALE_CONNECTION_WINDOW: Duration = Duration::from_secs(1);

pub async fn exchange(
    connections: &Arc<ConnectionPool>,
    attempt: &Attempt,
    usage: UsageRequest,
) -> Result<Reply, Error> {
    let Attempt { call, backend, .. } = attempt;
    let started = Instant::now();
    let mut timeouts = AttemptTimeouts::new(call.target.pool.timeouts, call.deadline, started);
    if call.scan.stream {
        timeouts.for_stream(backend, &call.timeline, call.scan.may_be_silent);
    }
    let mut reused = connections.take(backend.connection_key, started);
    let (connection, head) = loop {
        let is_reused = reused.is_some();
        let mut connection = match reused.take() {
            Some(connection) => connection,
            None => Box::pin(dial(connections.network(), attempt, &mut timeouts)).await?,
        };
        let now = if is_reused { started } else { Instant::now() };
        match send(&mut connection, attempt, usage, &mut timeouts, now).await? {
            Ok(head) => break (connection, head),
            Err(error) if is_reused && !http1::is_malformed(&error) && started.elapsed() < STALE_CONNECTION_WINDOW => {}
            Err(error) => return Err(disconnect_error(&error)),
        }
    };
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        let unexpected = || Error::new(Code::BackendFailed, "the engine switched protocols unasked");
        let caller = call.upgrade.clone().ok_or_else(unexpected)?;
        let source = Box::new(Tunnel::new(caller, connection, call.request.clone()));
        return Ok(reply::switch_protocols(head, UpstreamBody::new(source, timeouts, call.buffers.reservation())));
    }
    let source = connections.response_body(backend.connection_key, connection);
    reply::open(head, UpstreamBody::new(source, timeouts, call.buffers.reservation()), expected_reply(attempt, usage))
        .await
}

fn expected_reply(Attempt { call, remote_prefill, .. }: &Attempt, usage: UsageRequest) -> ExpectedReply {
    if !call.route.is_charged() {
        return route::response_id(call.uri.path()).map_or(ExpectedReply::Opaque, |_| ExpectedReply::StoredResponse);
    }
    let (dialect, scan) = (Dialect::of(call.uri.path()), &call.scan);
    let is_continuation = call.target.hints.continues.is_some();
    ExpectedReply::Answer(AnswerFormat {
        dialect,
        hide_usage: scan.omits_usage(),
        hide_running_usage: usage == UsageRequest::Running
            && scan.stream_options.as_ref().is_some_and(|options| !options.has_running_usage),
        // A continuation is checked first, and only output shows that a transfer has worked. The caller of a background
        // response needs its id at once.
        waits_for_output: is_continuation
            || remote_prefill.is_some() && !scan.is_background
            || dialect != Dialect::OpenAi && !scan.is_background,
        may_stream: call.route.generates(),
        choices: scan.choices,
        keep_text: call.keeps_text,
        cached_tokens: remote_prefill.and_then(|prefill| prefill.cached_tokens),
    })
}

async fn dial(network: &dyn Network, attempt: &Attempt, timeouts: &mut AttemptTimeouts) -> Result<Connection, Error> {
    let timeline = &attempt.call.timeline;
    timeline.attempt(|attempt| attempt.dialed = true);
    timeouts.wait_for(AttemptPhase::Connection, Instant::now());
    let proxied = attempt.backend.provider.as_ref().map(|_| ThroughProxy::to(&attempt.backend.endpoint, network));
    let network = proxied.as_ref().map_or(network, |proxied| proxied as &dyn Network);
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
    usage: UsageRequest,
    timeouts: &mut AttemptTimeouts,
    now: Instant,
) -> Result<io::Result<Parts>, Error> {
    timeouts.wait_for(if attempt.call.scan.stream { AttemptPhase::FirstToken } else { AttemptPhase::WholeReply }, now);
    timeouts.bound(connection.send(outgoing::request(attempt, usage, now))).await
}

fn connect_error(error: &io::Error) -> Error {
    if descriptors::are_exhausted(error) {
        return Error::new(Code::Overloaded, format!("the gateway cannot open another connection: {error}"))
            .retry_in(Duration::from_secs(1));
    }
    let mut failure =
        Error::new(Code::BackendFailed, format!("could not connect to the engine: {}", net::root_cause(error)));
    failure.was_refused = matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::HostUnreachable);
    failure.blaming(Fault::Gone)
}

pub fn disconnect_error(cause: &io::Error) -> Error {
    let mut error =
        Error::new(Code::BackendFailed, format!("the connection to the engine broke: {}", net::root_cause(cause)));
    error.is_disconnect = true;
    error
}
