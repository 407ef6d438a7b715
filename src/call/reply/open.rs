//! Turns an engine's response into a reply.
//!
//! It reads for as long as a failure can still be an ordinary, retryable error: a stream up to its first event, and any
//! other answer to its end.

use std::{future::poll_fn, time::SystemTime};

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header, response::Parts};
use tokio::time::Instant;

use super::{
    Reply,
    body::ReplyBody,
    engine_reply::{EngineReply, with_reservation},
    events::{AnswerFormat, BodyStep, EventStream, concat, engine_failure},
    outcome::Progress,
    timeouts::AttemptPhase,
    upstream_body::UpstreamBody,
};
use crate::{
    call::{
        buffers,
        error::{Code, Error, Fault},
    },
    protocol::{
        envelope, headers,
        reply::{PayloadKind, ReplySummary},
    },
};

/// An answer that is not streamed is buffered and parsed up to this size. A larger one is relayed unparsed.
const MAX_BUFFERED_ANSWER_BYTES: usize = 32 << 20;
/// An answer up to this size is buffered even when memory is short.
const UNRESERVED_ANSWER_BYTES: usize = 128 << 10;
const MAX_ERROR_BYTES: usize = 1 << 20;
/// Comments before the first event are kept for the caller up to this size.
const MAX_PRELUDE_BYTES: usize = 4 << 10;

/// With no `expected` format, a successful reply is relayed without being parsed.
pub async fn open(mut head: Parts, mut upstream: UpstreamBody, expected: Option<AnswerFormat>) -> Result<Reply, Error> {
    headers::strip_hop_by_hop(&mut head.headers, |_| false);
    if head.status.is_client_error() || head.status.is_server_error() {
        return Err(engine_error(head, upstream).await);
    }
    let is_stream = headers::is_event_stream(&head.headers);
    if is_stream {
        head.headers.insert(headers::ACCEL_BUFFERING, HeaderValue::from_static("no"));
    }
    let readable = head.status == StatusCode::OK && !head.headers.contains_key(header::CONTENT_ENCODING);
    let body = match expected.filter(|_| readable) {
        Some(expected) if is_stream => first_event(upstream, expected).await?,
        Some(_) => match buffer_body(&mut upstream, UNRESERVED_ANSWER_BYTES, MAX_BUFFERED_ANSWER_BYTES).await? {
            BufferedBody::Whole(bytes) => {
                upstream.source.finish();
                answer(bytes)?
            }
            BufferedBody::Start(bytes) => {
                let progress =
                    Progress { is_unread: true, summary: ReplySummary::from_body_start(&bytes), ..Progress::default() };
                unread(upstream, bytes, progress)
            }
        },
        None => unread(upstream, Bytes::new(), Progress::default()),
    };
    let mut reply = Reply::new(body);
    (*reply.status_mut(), *reply.headers_mut()) = (head.status, head.headers);
    Ok(reply)
}

/// The 101 reply that begins a WebSocket. A WebSocket may be silent for any time, so only the deadline applies.
pub fn switch_protocols(mut head: Parts, upstream: UpstreamBody) -> Reply {
    headers::strip_hop_by_hop(&mut head.headers, |_| false);
    head.headers.extend(headers::WEBSOCKET);
    let mut reply =
        Reply::new(ReplyBody::from_engine(EngineReply::new(upstream, None), BodyStep::default(), Progress::default()));
    (*reply.status_mut(), *reply.headers_mut()) = (head.status, head.headers);
    reply
}

async fn engine_error(head: Parts, mut upstream: UpstreamBody) -> Error {
    // The status decides the error, even if the body then fails to arrive.
    let mut error = Error::from_engine(head.status, None);
    error.retry_after = headers::retry_after(&head.headers, SystemTime::now());
    upstream.timeouts.wait_for(AttemptPhase::NextChunk, Instant::now());
    if let Ok(BufferedBody::Whole(body)) = buffer_body(&mut upstream, MAX_ERROR_BYTES, MAX_ERROR_BYTES).await {
        upstream.source.finish();
        error.engine_body = Some(body).filter(|body| !body.is_empty());
    }
    // A gateway that is draining will not take this request or any other, and has done no work on it.
    if error.fault == Fault::Busy
        && error.engine_body.as_deref().and_then(envelope::error_code).is_some_and(|code| code == Code::Draining.name())
    {
        error.fault = Fault::Gone;
    }
    error.headers = head.headers;
    error
}

async fn first_event(mut upstream: UpstreamBody, expected: AnswerFormat) -> Result<ReplyBody, Error> {
    upstream.timeouts.expect_tokens(Instant::now());
    let mut engine = EngineReply::new(upstream, Some(EventStream::new(expected)));
    let (mut progress, mut prelude) = (Progress::default(), Bytes::new());
    loop {
        let step = poll_fn(|cx| engine.poll_step(&mut progress, cx)).await;
        let begun = engine.events.as_ref().is_some_and(|events| events.count > 0);
        match step.end {
            Some(Err(failure)) if !begun => return Err(failure.error),
            None if !begun && prelude.len() > MAX_PRELUDE_BYTES => {}
            None if !begun => prelude = concat(prelude, step.bytes),
            end => {
                let bytes = if prelude.is_empty() {
                    step.bytes
                } else {
                    with_reservation(concat(prelude, step.bytes), &engine.upstream.reservation)
                };
                return Ok(ReplyBody::from_engine(engine, BodyStep { bytes, end }, progress));
            }
        }
    }
}

fn answer(bytes: Bytes) -> Result<ReplyBody, Error> {
    let mut progress = Progress { arrived: Some(Instant::now()), ..Progress::default() };
    match progress.summary.read_whole(&bytes) {
        PayloadKind::Done => Ok(ReplyBody::whole(bytes, progress)),
        PayloadKind::Error { status, .. } => Err(Error::from_engine(status, Some(bytes))),
        PayloadKind::Aborted => Err(engine_failure("aborted the answer")),
        _ => Err(engine_failure("answered 200 with something that is not a completion")),
    }
}

fn unread(mut upstream: UpstreamBody, bytes: Bytes, progress: Progress) -> ReplyBody {
    upstream.timeouts.wait_for(AttemptPhase::NextChunk, Instant::now());
    let end = (upstream.source.remaining() == Some(0)).then_some(Ok(()));
    ReplyBody::from_engine(EngineReply::new(upstream, None), BodyStep { bytes, end }, progress)
}

/// As much of a body as could be buffered.
enum BufferedBody {
    Whole(Bytes),
    Start(Bytes),
}

/// Buffers a body of up to `limit` bytes. Beyond `small` bytes, it does so only while memory can be spared.
async fn buffer_body(upstream: &mut UpstreamBody, small: usize, limit: usize) -> Result<BufferedBody, Error> {
    let declared = upstream.source.remaining().and_then(|bytes| bytes.try_into().ok()).filter(|bytes| *bytes <= limit);
    let mut buffered = Vec::new();
    loop {
        let now = Instant::now();
        // Some servers send their headers at once, and only then generate.
        if !buffered.is_empty() {
            upstream.timeouts.wait_for(AttemptPhase::NextChunk, now);
        }
        upstream.timeouts.check(now)?;
        let chunk = match upstream.chunk().await? {
            None => return Ok(BufferedBody::Whole(upstream.reservation.attach(buffered.into()))),
            Some(chunk) if buffered.is_empty() && upstream.source.remaining() == Some(0) => {
                return Ok(BufferedBody::Whole(chunk));
            }
            Some(chunk) => chunk,
        };
        let arrived = buffered.len() + chunk.len();
        let has_room = arrived <= limit
            && upstream.reservation.try_resize(buffers::capacity_for(arrived, declared).saturating_sub(small));
        buffers::append(&mut buffered, &chunk, declared.filter(|_| has_room));
        if !has_room && upstream.source.remaining() != Some(0) {
            return Ok(BufferedBody::Start(upstream.reservation.attach(buffered.into())));
        }
    }
}
