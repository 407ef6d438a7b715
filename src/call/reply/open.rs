//! Reads an engine's response for as long as its failure can still be an ordinary error: a stream
//! to its first event, and any other answer to its end.

use std::{future::poll_fn, time::SystemTime};

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header, response::Parts};
use tokio::time::Instant;

use super::{
    Reply,
    body::ReplyBody,
    events::{Events, Expected, Step, broken, join},
    live::{Live, charged},
    outcome::Progress,
    timeouts::Waiting,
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

/// An answer larger than this is relayed unread. So is one that is not small, while memory is short.
const MAX_HELD: usize = 32 << 20;
const SMALL: usize = 128 << 10;
const MAX_ERROR: usize = 1 << 20;
/// Comments before the first event are kept for the caller up to this size.
const MAX_PRELUDE: usize = 4 << 10;

/// With nothing `expected`, a successful reply is relayed unread.
pub async fn open(mut head: Parts, mut feed: UpstreamBody, expected: Option<Expected>) -> Result<Reply, Error> {
    headers::strip_hop_by_hop(&mut head.headers, |_| false);
    if head.status.is_client_error() || head.status.is_server_error() {
        return Err(engine_error(head, feed).await);
    }
    let is_stream = headers::is_event_stream(&head.headers);
    if is_stream {
        head.headers.insert(headers::ACCEL_BUFFERING, HeaderValue::from_static("no"));
    }
    let readable = head.status == StatusCode::OK && !head.headers.contains_key(header::CONTENT_ENCODING);
    let body = match expected.filter(|_| readable) {
        Some(expected) if is_stream => first_event(feed, expected).await?,
        Some(_) => match gather(&mut feed, SMALL, MAX_HELD).await? {
            Gathered::Whole(bytes) => {
                feed.source.finish();
                answer(bytes)?
            }
            Gathered::Start(bytes) => {
                let progress =
                    Progress { is_unread: true, summary: ReplySummary::from_body_start(&bytes), ..Progress::default() };
                unread(feed, bytes, progress)
            }
        },
        None => unread(feed, Bytes::new(), Progress::default()),
    };
    let mut reply = Reply::new(body);
    (*reply.status_mut(), *reply.headers_mut()) = (head.status, head.headers);
    Ok(reply)
}

/// The reply that begins a WebSocket. It may be silent for any time, so only its deadline applies.
pub fn switch(mut head: Parts, feed: UpstreamBody) -> Reply {
    headers::strip_hop_by_hop(&mut head.headers, |_| false);
    head.headers.extend(headers::WEBSOCKET);
    let mut reply = Reply::new(ReplyBody::live(Live::new(feed, None), Step::default(), Progress::default()));
    (*reply.status_mut(), *reply.headers_mut()) = (head.status, head.headers);
    reply
}

async fn engine_error(head: Parts, mut feed: UpstreamBody) -> Error {
    // The status is the verdict, even if the body then fails to arrive.
    let mut error = Error::from_engine(head.status, None);
    error.retry_after = headers::retry_after(&head.headers, SystemTime::now());
    feed.alarm.wait_for(Waiting::More, Instant::now());
    if let Ok(Gathered::Whole(body)) = gather(&mut feed, MAX_ERROR, MAX_ERROR).await {
        feed.source.finish();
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

async fn first_event(mut feed: UpstreamBody, expected: Expected) -> Result<ReplyBody, Error> {
    feed.alarm.expect_tokens(Instant::now());
    let mut live = Live::new(feed, Some(Events::new(expected)));
    let (mut progress, mut prelude) = (Progress::default(), Bytes::new());
    loop {
        let step = poll_fn(|cx| live.poll_step(&mut progress, cx)).await;
        let begun = live.events.as_ref().is_some_and(|events| events.count > 0);
        match step.end {
            Some(Err(failure)) if !begun => return Err(failure.error),
            None if !begun && prelude.len() > MAX_PRELUDE => {}
            None if !begun => prelude = join(prelude, step.bytes),
            end => {
                let bytes =
                    if prelude.is_empty() { step.bytes } else { charged(join(prelude, step.bytes), &live.feed.charge) };
                return Ok(ReplyBody::live(live, Step { bytes, end }, progress));
            }
        }
    }
}

fn answer(bytes: Bytes) -> Result<ReplyBody, Error> {
    let mut progress = Progress { arrived: Some(Instant::now()), ..Progress::default() };
    match progress.summary.read_whole(&bytes) {
        PayloadKind::Done => Ok(ReplyBody::whole(bytes, progress)),
        PayloadKind::Error { status, .. } => Err(Error::from_engine(status, Some(bytes))),
        PayloadKind::Aborted => Err(broken("aborted the answer")),
        _ => Err(broken("answered 200 with something that is not a completion")),
    }
}

fn unread(mut feed: UpstreamBody, bytes: Bytes, progress: Progress) -> ReplyBody {
    feed.alarm.wait_for(Waiting::More, Instant::now());
    let end = (feed.source.remaining() == Some(0)).then_some(Ok(()));
    ReplyBody::live(Live::new(feed, None), Step { bytes, end }, progress)
}

enum Gathered {
    Whole(Bytes),
    Start(Bytes),
}

/// What lies between `small` and `limit` is kept only if the memory can be spared.
async fn gather(feed: &mut UpstreamBody, small: usize, limit: usize) -> Result<Gathered, Error> {
    let declared = feed.source.remaining().and_then(|bytes| bytes.try_into().ok()).filter(|bytes| *bytes <= limit);
    let mut gathered = Vec::new();
    loop {
        let now = Instant::now();
        // Some servers send their headers at once, and only then generate.
        if !gathered.is_empty() {
            feed.alarm.wait_for(Waiting::More, now);
        }
        feed.alarm.check(now)?;
        let chunk = match feed.chunk().await? {
            None => return Ok(Gathered::Whole(feed.charge.attach(gathered.into()))),
            Some(chunk) if gathered.is_empty() && feed.source.remaining() == Some(0) => {
                return Ok(Gathered::Whole(chunk));
            }
            Some(chunk) => chunk,
        };
        let arrived = gathered.len() + chunk.len();
        let has_room =
            arrived <= limit && feed.charge.try_resize(buffers::capacity_for(arrived, declared).saturating_sub(small));
        buffers::append(&mut gathered, &chunk, declared.filter(|_| has_room));
        if !has_room && feed.source.remaining() != Some(0) {
            return Ok(Gathered::Start(feed.charge.attach(gathered.into())));
        }
    }
}
