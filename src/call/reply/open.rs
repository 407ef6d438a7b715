//! Turns an engine's response into a reply.
//!
//! It reads for as long as a failure can still be an ordinary, retryable error: a stream up to its first event or output, and any
//! other answer to its end.

use std::{future::poll_fn, time::SystemTime};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header, response::Parts};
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
        buffers::{self, BufferReservation},
        error::{Code, Error, Fault},
    },
    protocol::{
        cached_tokens, envelope, headers,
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

/// Events that wait for a stream's first output are passed on once they reach this size. Each may repeat the request's tools.
const MAX_OPENING_BYTES: usize = 1 << 20;

/// What a successful reply is expected to be.
#[derive(Clone, Copy)]
pub enum ExpectedReply {
    Answer(AnswerFormat),
    /// A stored response, of which only the usage is read.
    StoredResponse,
    /// Anything. It is relayed without being parsed.
    Opaque,
}

pub async fn open(mut head: Parts, mut upstream: UpstreamBody, expected: ExpectedReply) -> Result<Reply, Error> {
    headers::strip_hop_by_hop(&mut head.headers, |_| false);
    if head.status.is_client_error() || head.status.is_server_error() {
        return Err(Box::pin(engine_error(head, upstream)).await);
    }
    let is_readable = head.status == StatusCode::OK && !head.headers.contains_key(header::CONTENT_ENCODING);
    let expected = if is_readable { expected } else { ExpectedReply::Opaque };
    if matches!(expected, ExpectedReply::Answer(format) if format.may_stream) {
        correct_content_type(&mut head.headers, &mut upstream).await?;
    }
    let is_stream = headers::is_event_stream(&head.headers);
    if is_stream {
        head.headers.insert(headers::ACCEL_BUFFERING, HeaderValue::from_static("no"));
    }
    let body = match (expected, is_stream) {
        // Boxed, as the rare paths are, because the largest future here sets the size of every request's.
        (ExpectedReply::Answer(format), true) => Box::pin(first_event(upstream, format)).await?,
        (ExpectedReply::Opaque, _) | (ExpectedReply::StoredResponse, true) => {
            unread(upstream, Bytes::new(), Progress::default())
        }
        (_, false) => match buffer_body(&mut upstream, UNRESERVED_ANSWER_BYTES, MAX_BUFFERED_ANSWER_BYTES).await? {
            BufferedBody::Whole(bytes) => {
                upstream.source.finish();
                if let ExpectedReply::Answer(format) = expected {
                    answer(bytes, format, &upstream.reservation)?
                } else {
                    stored_response(bytes)
                }
            }
            BufferedBody::Start(bytes) => {
                let progress =
                    Progress { is_unread: true, summary: ReplySummary::from_body_start(&bytes), ..Progress::default() };
                unread(upstream, bytes, progress)
            }
        },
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

/// Some servers label a stream as JSON or text, or answer a request for a stream with JSON under a stream's label. The
/// first bytes say which it is.
async fn correct_content_type(sent: &mut HeaderMap, upstream: &mut UpstreamBody) -> Result<(), Error> {
    let is_labelled_stream = headers::is_event_stream(sent);
    if is_labelled_stream {
        upstream.timeouts.expect_tokens(Instant::now());
    }
    let start = upstream.peek().await?.trim_ascii_start();
    if is_labelled_stream && start.starts_with(b"{\"") {
        sent.insert(header::CONTENT_TYPE, headers::JSON);
    } else if !is_labelled_stream && [&b"data:"[..], b"event:", b": "].iter().any(|field| start.starts_with(field)) {
        sent.extend(headers::EVENT_STREAM);
    }
    Ok(())
}

async fn engine_error(head: Parts, mut upstream: UpstreamBody) -> Error {
    // The status decides the error, even if the body then fails to arrive.
    let mut error = Error::from_engine(head.status, None);
    error.engine_status = Some(head.status);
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
    let (mut progress, mut prelude) = (Progress::default(), Vec::new());
    loop {
        let step = poll_fn(|cx| engine.poll_step(&mut progress, cx)).await;
        let has_events = engine.events.as_ref().is_some_and(|events| events.count > 0);
        let has_begun = has_events
            && (!expected.waits_for_output
                || progress.tokens.is_some()
                || prelude.len() + step.bytes.len() > MAX_OPENING_BYTES);
        match step.end {
            Some(Err(failure)) if !has_begun => return Err(failure.error),
            None if !has_events && prelude.len() > MAX_PRELUDE_BYTES => {}
            None if !has_begun => prelude.extend_from_slice(&step.bytes),
            end => {
                let bytes = if prelude.is_empty() {
                    step.bytes
                } else {
                    with_reservation(concat(prelude.into(), step.bytes), &engine.upstream.reservation)
                };
                return Ok(ReplyBody::from_engine(engine, BodyStep { bytes, end }, progress));
            }
        }
    }
}

fn answer(mut bytes: Bytes, format: AnswerFormat, reservation: &BufferReservation) -> Result<ReplyBody, Error> {
    let mut progress = Progress { arrived: Some(Instant::now()), ..Progress::default() };
    match progress.summary.read_whole(&bytes) {
        PayloadKind::Done => {
            if let Some(cached) = format.cached_tokens {
                progress.summary.usage.set_cached(cached);
                bytes = with_reservation(cached_tokens::set_in_reply(format.dialect, bytes, cached), reservation);
            }
            Ok(ReplyBody::whole(bytes, progress))
        }
        PayloadKind::Error { status, .. } => Err(Error::from_engine(status, Some(bytes))),
        PayloadKind::Aborted => Err(engine_failure("aborted the answer")),
        _ => Err(engine_failure("answered 200 with something that is not a completion")),
    }
}

/// Its usage is kept out of the summary, since looking it up generates nothing.
fn stored_response(bytes: Bytes) -> ReplyBody {
    let mut summary = ReplySummary::default();
    summary.read_whole(&bytes);
    let stored_usage = Some(summary.usage).filter(|usage| usage.output.is_some() && !summary.is_response_pending);
    ReplyBody::whole(bytes, Progress { stored_usage, ..Progress::default() })
}

fn unread(mut upstream: UpstreamBody, bytes: Bytes, progress: Progress) -> ReplyBody {
    upstream.timeouts.wait_for(AttemptPhase::NextChunk, Instant::now());
    let end = (upstream.remaining() == Some(0)).then_some(Ok(()));
    ReplyBody::from_engine(EngineReply::new(upstream, None), BodyStep { bytes, end }, progress)
}

/// As much of a body as could be buffered.
enum BufferedBody {
    Whole(Bytes),
    Start(Bytes),
}

/// Buffers a body of up to `limit` bytes. Beyond `small` bytes, it does so only while memory can be spared.
async fn buffer_body(upstream: &mut UpstreamBody, small: usize, limit: usize) -> Result<BufferedBody, Error> {
    let declared = upstream.remaining().and_then(|bytes| bytes.try_into().ok()).filter(|bytes| *bytes <= limit);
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
            Some(chunk) if buffered.is_empty() && upstream.remaining() == Some(0) => {
                return Ok(BufferedBody::Whole(chunk));
            }
            Some(chunk) => chunk,
        };
        let arrived = buffered.len() + chunk.len();
        let has_room = arrived <= limit
            && upstream.reservation.try_resize(buffers::capacity_for(arrived, declared).saturating_sub(small));
        buffers::append(&mut buffered, &chunk, declared.filter(|_| has_room));
        if !has_room && upstream.remaining() != Some(0) {
            return Ok(BufferedBody::Start(upstream.reservation.attach(buffered.into())));
        }
    }
}
