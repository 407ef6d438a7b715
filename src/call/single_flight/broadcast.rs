//! Broadcasts one reply to any number of readers. Each reads it from the first byte, at its own pace, while it grows.
//!
//! The writer runs apart from the readers and buffers the whole reply, so a slow reader delays nobody. If the reply
//! outgrows its memory limit, it *overflows*: nobody else can subscribe, only a sliding window is kept, and the writer
//! waits for the fastest reader. A reader that falls behind the window gets an error.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, timeout_at},
};

use crate::{
    call::{
        Served,
        error::{Code, Error, Fault},
        reply::{BodySource, BodyStep, End, Progress, Reply, ReplyBody, StreamFailure, TokenTimes},
    },
    protocol::{headers, reply::Usage, route::Dialect},
};

/// How far a reader may lag behind the fastest one, once the reply has overflowed.
const LAG_WINDOW_BYTES: usize = 256 << 10;
/// The memory that a buffered chunk uses beyond its bytes.
const CHUNK_OVERHEAD_BYTES: usize = 48;

/// The writing side of a broadcast. It does not count as a reader.
#[derive(Clone)]
pub struct ReplyBroadcast(Arc<BroadcastState>);

struct BroadcastState {
    dialect: Dialect,
    /// The error for a reader that falls behind the window.
    lag_code: Code,
    /// Each `Subscription` holds a receiver, so the receivers are the count of readers.
    log: watch::Sender<ReplyLog>,
    /// How many chunks the fastest reader has read.
    max_read: watch::Sender<usize>,
    /// Whether the leader is still reading.
    has_leader: AtomicBool,
    /// Whether anyone has tried to subscribe. If not, an overflowed reply needs no window.
    was_joined: AtomicBool,
    joins: AtomicU64,
}

/// The reply so far.
#[derive(Default)]
struct ReplyLog {
    head: Option<Result<RecordedHead, Error>>,
    chunks: VecDeque<Bytes>,
    /// The memory that `chunks` use.
    bytes: usize,
    /// How many earlier chunks have been dropped from the window.
    dropped: usize,
    has_overflowed: bool,
    end: Option<Result<(), Error>>,
    /// The final token counts and timings. One reader takes them, so that they are reported once: the leader, or any
    /// follower if the leader has left.
    progress: Option<Progress>,
}

/// What a reader needs to start its reply.
#[derive(Clone)]
struct RecordedHead {
    status: StatusCode,
    headers: HeaderMap,
    length: Option<u64>,
    progress: Progress,
}

/// A reply that ended without an error and was buffered in full.
pub struct RecordedReply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub chunks: Vec<Bytes>,
    pub progress: Progress,
    pub served: Option<Served>,
}

/// One reader's handle on a broadcast. The generation is not cancelled while one exists.
pub struct Subscription {
    state: Arc<BroadcastState>,
    log: watch::Receiver<ReplyLog>,
    is_leader: bool,
    /// A follower's own deadline. The leader's is enforced by the generation itself.
    deadline: Option<Instant>,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if self.is_leader {
            self.state.has_leader.store(false, Relaxed);
        }
    }
}

impl ReplyBroadcast {
    /// Returns the broadcast and the leader's subscription.
    pub(super) fn new(dialect: Dialect, lag_code: Code) -> (Self, Subscription) {
        let (log, receiver) = watch::channel(ReplyLog::default());
        let state = Arc::new(BroadcastState {
            dialect,
            lag_code,
            log,
            max_read: watch::Sender::new(0),
            has_leader: AtomicBool::new(true),
            was_joined: AtomicBool::new(false),
            joins: AtomicU64::new(0),
        });
        (Self(state.clone()), Subscription { state, log: receiver, is_leader: true, deadline: None })
    }

    /// Adds a follower. `None` if the reply has overflowed, so that its start is gone.
    pub fn subscribe(&self) -> Option<Subscription> {
        // Set before the log is locked, because the writer reads it under that lock.
        self.0.was_joined.store(true, Relaxed);
        let log = self.0.log.subscribe();
        if log.borrow().has_overflowed {
            return None;
        }
        self.0.joins.fetch_add(1, Relaxed);
        Some(Subscription { state: self.0.clone(), log, is_leader: false, deadline: None })
    }

    /// How many followers have subscribed, including those that have left.
    pub fn joins(&self) -> u64 {
        self.0.joins.load(Relaxed)
    }

    pub(super) fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn has_readers(&self) -> bool {
        !self.0.log.is_closed()
    }

    /// Resolves when there are no readers. Another may subscribe straight afterwards.
    pub async fn no_readers(&self) {
        self.0.log.closed().await;
    }

    /// Reads a reply to its end, and broadcasts it.
    ///
    /// `try_buffer` is given the memory that the reply uses, whenever that changes. The reply overflows the first time
    /// it returns false. `on_finish` is given the reply if it is complete and fully buffered, and runs before any reader
    /// can see the end, so a caller that repeats its request at once finds whatever `on_finish` stored.
    pub async fn record(
        &self,
        result: Result<Reply, Error>,
        mut try_buffer: impl FnMut(usize) -> bool,
        on_finish: impl AsyncFnOnce(Option<RecordedReply>),
    ) {
        let (parts, mut body) = match result {
            Ok(reply) => reply.into_parts(),
            Err(error) => {
                on_finish(None).await;
                return self.0.log.send_modify(|log| log.head = Some(Err(error)));
            }
        };
        let headers = headers::deep_copy(&parts.headers);
        let status = parts.status;
        drop(parts);
        // The head carries only the timings. Token counts are reported at the end.
        let (length, mut progress) = (body.size_hint().exact(), body.progress().clone());
        (progress.summary.usage, progress.tokens) =
            (Usage::default(), progress.tokens.map(|tokens| TokenTimes { events: 0, ..tokens }));
        let head = RecordedHead { status, headers: headers.clone(), length, progress };
        self.0.log.send_modify(|log| log.head = Some(Ok(head)));

        let (end_sender, mut end_receiver) = oneshot::channel();
        body.on_end(|outcome| {
            drop(end_sender.send((outcome.end.clone(), outcome.progress.clone(), outcome.served.clone())));
        });
        let mut is_buffered = true;
        let (last, (end, progress, served)) = loop {
            // The chunk is copied, since a slice would keep the connection's whole read buffer alive.
            let frame = body.frame().await.and_then(|frame| frame.ok()?.into_data().ok());
            let chunk = frame.map(|chunk| Bytes::copy_from_slice(&chunk)).unwrap_or_default();
            let buffered = self.0.log.borrow().bytes;
            is_buffered &= try_buffer(buffered + footprint(&chunk));
            if let Ok(outcome) = end_receiver.try_recv() {
                break (chunk, outcome);
            }
            let max_read = *self.0.max_read.borrow();
            self.0.log.send_modify(|log| {
                log.bytes += footprint(&chunk);
                log.chunks.push_back(chunk);
                if !is_buffered {
                    log.trim(max_read, if self.0.was_joined.load(Relaxed) { LAG_WINDOW_BYTES } else { 0 });
                }
            });
            if !is_buffered {
                let (written, buffered) = {
                    let log = self.0.log.borrow();
                    (log.len(), log.bytes)
                };
                try_buffer(buffered);
                drop(self.0.max_read.subscribe().wait_for(|max_read| *max_read >= written).await);
            }
        };
        let end = if let End::Failed(error) = end { Err(error) } else { Ok(()) };
        let recorded = (is_buffered && end.is_ok()).then(|| {
            let chunks = self.0.log.borrow().chunks.iter().chain([&last]).cloned().collect();
            RecordedReply { status, headers, chunks, progress: progress.clone(), served }
        });
        on_finish(recorded).await;
        self.0.log.send_modify(|log| {
            log.chunks.push_back(last);
            (log.end, log.progress) = (Some(end), Some(progress));
        });
    }

    /// Fails the readers if the reply has not ended, for a generation that was cancelled or panicked.
    pub(super) fn abort(&self) {
        let error = || Error::new(Code::Internal, "the generation that this request shared was stopped");
        self.0.log.send_modify(|log| {
            log.head.get_or_insert_with(|| Err(error()));
            log.end.get_or_insert_with(|| Err(error()));
        });
    }
}

impl ReplyLog {
    /// The number of chunks written, including those dropped.
    fn len(&self) -> usize {
        self.dropped + self.chunks.len()
    }

    /// Drops the first `max_read` chunks, except for about the last `window` bytes of them.
    fn trim(&mut self, max_read: usize, window: usize) {
        let read = self.chunks.range(..max_read.saturating_sub(self.dropped).min(self.chunks.len()));
        let sizes = read.clone().rev().scan(0, |sum, chunk| Some(std::mem::replace(sum, *sum + footprint(chunk))));
        let excess = read.len() - sizes.take_while(|newer| *newer < window).count();
        self.bytes -= self.chunks.drain(..excess).map(|chunk| footprint(&chunk)).sum::<usize>();
        (self.dropped, self.has_overflowed) = (self.dropped + excess, true);
    }
}

fn footprint(chunk: &Bytes) -> usize {
    chunk.len() + CHUNK_OVERHEAD_BYTES
}

impl Subscription {
    /// A follower's reply. Headers that applied only to the leader's request are removed.
    pub async fn follow(mut self, deadline: Instant) -> Result<Reply, Error> {
        self.deadline = Some(deadline);
        let mut result = timeout_at(deadline, self.reply()).await.map_err(|_| deadline_error())?;
        headers::strip_per_request(match &mut result {
            Ok(reply) => reply.headers_mut(),
            Err(error) => &mut error.headers,
        });
        result
    }

    /// Waits for the head, and returns the reply. A follower calls [`follow`](Self::follow) instead.
    pub async fn reply(mut self) -> Result<Reply, Error> {
        let head = self.log.wait_for(|log| log.head.is_some()).await.ok().and_then(|log| log.head.clone());
        let head = head.unwrap_or_else(|| Err(Error::new(Code::Internal, "a shared generation was lost")))?;
        let dialect = headers::is_event_stream(&head.headers).then_some(self.state.dialect);
        let progress = if self.is_leader { head.progress } else { Progress::default() };
        let reader = SubscriberBody { next: Box::pin(self.next(0)), at: 0, remaining: head.length, dialect };
        let mut reply = Reply::new(ReplyBody::from_source(Box::new(reader), progress));
        (*reply.status_mut(), *reply.headers_mut()) = (head.status, head.headers);
        Ok(reply)
    }

    /// Waits for chunk number `at`, or for the end. `None` if the deadline comes first.
    async fn next(mut self, at: usize) -> Option<Self> {
        let more = async { drop(self.log.wait_for(|log| log.len() > at || log.end.is_some()).await) };
        match self.deadline {
            Some(deadline) => timeout_at(deadline, more).await.ok()?,
            None => more.await,
        }
        Some(self)
    }
}

fn deadline_error() -> Error {
    Error::new(Code::BackendTimeout, "the generation that this request shares was not done in time")
        .blaming(Fault::Caller)
}

/// The body of one reader's reply.
struct SubscriberBody {
    next: BoxFuture<'static, Option<Subscription>>,
    /// The number of the next chunk to read.
    at: usize,
    remaining: Option<u64>,
    /// The dialect in which to report an error mid-stream. `None` unless the reply is an event stream.
    dialect: Option<Dialect>,
}

impl BodySource for SubscriberBody {
    fn remaining(&self) -> Option<u64> {
        self.remaining
    }

    fn poll_step(&mut self, progress: &mut Progress, cx: &mut Context<'_>) -> Poll<BodyStep> {
        let Some(subscription) = ready!(self.next.as_mut().poll(cx)) else {
            return Poll::Ready(self.fail(deadline_error()));
        };
        let (state, log) = (&subscription.state, subscription.log.borrow());
        let Some(index) = self.at.checked_sub(log.dropped) else {
            let message = "this caller fell too far behind another that shares an answer too large to keep";
            return Poll::Ready(self.fail(Error::new(state.lag_code, message)));
        };
        let bytes = log.chunks.get(index).cloned().unwrap_or_default();
        self.at += 1;
        let end = log.end.clone().filter(|_| self.at >= log.len());
        drop(log);
        self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(bytes.len() as u64));
        state.max_read.send_if_modified(|max_read| std::mem::replace(max_read, self.at.max(*max_read)) < self.at);
        if end.is_some() && (subscription.is_leader || !state.has_leader.load(Relaxed)) {
            state.log.send_if_modified(|log| {
                match log.progress.take() {
                    Some(total) if subscription.is_leader => *progress = total,
                    Some(total) => progress.summary = total.summary,
                    None => {}
                }
                false
            });
        }
        self.next = Box::pin(subscription.next(self.at));
        Poll::Ready(BodyStep { bytes, end: end.map(|end| end.map_err(Into::into)) })
    }
}

impl SubscriberBody {
    fn fail(&self, error: Error) -> BodyStep {
        let StreamFailure { error, event } = StreamFailure::with_event(error, self.dialect);
        BodyStep { bytes: event, end: Some(Err(error.into())) }
    }
}
