//! Signs of life for the caller (`server.keep_alive`): a stream that has been silent for long is sent a comment, so that
//! proxies and clients do not give up on it.
//!
//! If there is no reply yet, its headers are sent first. The request goes on behind them, with its retries and fallbacks,
//! and a failure is then an error event.

use std::{
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::header;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use crate::{
    call::{
        Decoded, Handler, ReplyFuture, Request,
        error::{Code, Error},
        reply::{BodySource, BodyStep, KeepAliveTimer, Outcome, Progress, Reply, ReplyBody, StreamFailure},
    },
    layers::Middleware,
    protocol::{
        convert, headers,
        route::{Dialect, Route},
    },
};

/// A whole answer to a request for a stream is turned into events up to this size.
const MAX_CONVERTED_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct KeepAlive {
    pub interval: Option<Duration>,
}

impl Middleware<Decoded> for KeepAlive {
    async fn call(&self, decoded: Decoded, next: &impl Handler<Decoded>) -> Result<Reply, Error> {
        let request = &decoded.request;
        // A gateway in front of this one does it, and needs the true status in order to retry. So does a job.
        let is_wanted = request.scan.stream
            && request.route.generates()
            && !request.is_from_gateway()
            && request.caller.job.is_none();
        let stream =
            self.interval.filter(|_| is_wanted).map(|interval| (StreamForm::of(request), interval, request.started));
        // Always boxed: awaiting `next.handle` in one branch would add its size to this future, even for streams.
        let pending = next.handle_owned(decoded);
        match stream {
            Some((form, interval, started)) => Box::pin(keep_alive(pending, form, interval, started)).await,
            None => pending.await,
        }
    }
}

/// The kind of stream that a caller asked for.
#[derive(Clone, Copy)]
struct StreamForm {
    route: Route,
    dialect: Dialect,
    omits_usage: bool,
}

impl StreamForm {
    fn of(request: &Request) -> Self {
        Self { route: request.route, dialect: Dialect::of(request.uri.path()), omits_usage: request.scan.omits_usage() }
    }
}

async fn keep_alive(
    mut pending: ReplyFuture,
    form: StreamForm,
    interval: Duration,
    started: Instant,
) -> Result<Reply, Error> {
    if let Ok(result) = timeout_at(started + interval, &mut pending).await {
        let mut reply = result?;
        if has_readable_events(&reply) && !reply.body().is_settled() {
            reply.body_mut().keep_alive(KeepAliveTimer::new(interval, Instant::now()));
        }
        return Ok(reply);
    }
    let pending = Box::pin(async move { into_events(pending.await?, form).await });
    let source = LateReply { dialect: form.dialect, state: LateReplyState::Waiting(pending) };
    let mut reply = Reply::new(ReplyBody::from_source(Box::new(source), Progress::default()));
    // Its first comment is due already.
    reply.body_mut().keep_alive(KeepAliveTimer::new(interval, started));
    reply.headers_mut().extend(headers::EVENT_STREAM);
    Ok(reply)
}

fn has_readable_events(reply: &Reply) -> bool {
    headers::is_event_stream(reply.headers()) && !reply.headers().contains_key(header::CONTENT_ENCODING)
}

/// The caller has been promised a stream, so a whole answer is converted to one.
async fn into_events(reply: Reply, form: StreamForm) -> Result<Reply, Error> {
    if has_readable_events(&reply) {
        return Ok(reply);
    }
    let progress = reply.body().progress().clone();
    let whole = http_body_util::Limited::new(reply.into_body(), MAX_CONVERTED_BYTES).collect().await.ok();
    let events =
        whole.and_then(|whole| convert::to_stream(form.route, &serde_json::from_slice(&whole.to_bytes()).ok()?));
    let mut events =
        events.ok_or_else(|| Error::new(Code::BackendFailed, "the engine did not answer with a stream"))?;
    if form.omits_usage {
        events.replace_range(convert::usage_chunk(events.as_bytes()), "");
    }
    Ok(Reply::new(ReplyBody::whole(events.into(), progress)))
}

/// The body of a stream whose headers were sent before there was a reply.
struct LateReply {
    dialect: Dialect,
    state: LateReplyState,
}

enum LateReplyState {
    Waiting(ReplyFuture),
    Streaming(ReplyBody),
}

impl BodySource for LateReply {
    fn poll_step(&mut self, _: &mut Progress, cx: &mut Context<'_>) -> Poll<BodyStep> {
        loop {
            match &mut self.state {
                LateReplyState::Streaming(body) => return body.poll_step(cx),
                LateReplyState::Waiting(pending) => match ready!(pending.poll_unpin(cx)) {
                    Ok(reply) => self.state = LateReplyState::Streaming(reply.into_body()),
                    Err(error) => {
                        let failure = StreamFailure::with_event(error, Some(self.dialect));
                        return Poll::Ready(BodyStep { bytes: Bytes::new(), end: Some(Err(failure)) });
                    }
                },
            }
        }
    }

    fn remaining(&self) -> Option<u64> {
        None
    }

    fn close(self: Box<Self>, outcome: &mut Outcome) {
        if let LateReplyState::Streaming(body) = self.state {
            body.finish_into(outcome);
        }
    }
}
