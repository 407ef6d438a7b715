//! One generation's reply, which any number of callers can read from its first byte while it still grows.
//!
//! The generation is driven apart from its readers, so a slow one holds back nobody. One that outgrows the
//! memory that it is allowed keeps only a window, and goes at the pace of its fastest reader.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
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

use super::{
    Reply,
    body::{Replay, ReplyBody},
    events::{Failure, Step},
    outcome::{End, Progress, Tokens},
};
use crate::{
    call::{
        Served,
        error::{Code, Error, Fault},
    },
    protocol::{headers, reply::Usage, route::Dialect},
};

/// What is kept behind the fastest of several readers, once it has overflowed.
const WINDOW: usize = 256 << 10;
/// What keeping one chunk takes beyond its bytes.
const OVERHEAD: usize = 48;

#[derive(Clone)]
pub struct Transcript(Arc<Shared>);

struct Shared {
    dialect: Dialect,
    /// The error for a reader that falls behind the window.
    left_behind: Code,
    log: watch::Sender<Log>,
    /// How many chunks the fastest reader has taken.
    taken: watch::Sender<usize>,
    /// Whether the request that began it is still reading.
    has_first: AtomicBool,
    was_joined: AtomicBool,
}

#[derive(Default)]
struct Log {
    head: Option<Result<Head, Error>>,
    chunks: VecDeque<Bytes>,
    /// The memory that they take.
    bytes: usize,
    /// The chunks before those.
    dropped: usize,
    has_overflowed: bool,
    end: Option<Result<(), Error>>,
    /// One reader takes it, so that tokens are counted once: the first request, or if that has left, any.
    progress: Option<Progress>,
}

#[derive(Clone)]
struct Head {
    status: StatusCode,
    headers: HeaderMap,
    length: Option<u64>,
    progress: Progress,
}

/// A reply that is complete, and is all there.
pub struct Recording {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub chunks: Vec<Bytes>,
    pub progress: Progress,
    pub served: Option<Served>,
}

/// A place among a transcript's readers, which keeps it wanted.
pub struct Ticket {
    shared: Arc<Shared>,
    log: watch::Receiver<Log>,
    is_first: bool,
    /// When a reader that did not begin it stops waiting.
    deadline: Option<Instant>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.is_first {
            self.shared.has_first.store(false, Relaxed);
        }
    }
}

impl Transcript {
    /// With the ticket of the request that begins it.
    pub fn begin(dialect: Dialect, left_behind: Code) -> (Self, Ticket) {
        let (log, reading) = watch::channel(Log::default());
        let shared = Arc::new(Shared {
            dialect,
            left_behind,
            log,
            taken: watch::Sender::new(0),
            has_first: AtomicBool::new(true),
            was_joined: AtomicBool::new(false),
        });
        (Self(shared.clone()), Ticket { shared, log: reading, is_first: true, deadline: None })
    }

    /// `None` if its beginning is no longer kept.
    pub fn join(&self) -> Option<Ticket> {
        // Before the log's lock, under which the writer looks at it.
        self.0.was_joined.store(true, Relaxed);
        let log = self.0.log.subscribe();
        let is_whole = !log.borrow().has_overflowed;
        is_whole.then(|| Ticket { shared: self.0.clone(), log, is_first: false, deadline: None })
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn has_readers(&self) -> bool {
        !self.0.log.is_closed()
    }

    pub async fn deserted(&self) {
        self.0.log.closed().await;
    }

    /// Writes down a reply. `may_keep` is told of all the memory that it takes, whenever that changes. `settle` is given
    /// the recording if there is one, before any reader can tell that it is over.
    pub async fn record(
        &self,
        answer: Result<Reply, Error>,
        mut may_keep: impl FnMut(usize) -> bool,
        settle: impl AsyncFnOnce(Option<Recording>),
    ) {
        let (parts, mut body) = match answer {
            Ok(reply) => reply.into_parts(),
            Err(error) => {
                settle(None).await;
                return self.0.log.send_modify(|log| log.head = Some(Err(error)));
            }
        };
        let headers = headers::deep_copy(&parts.headers);
        let status = parts.status;
        drop(parts);
        // Only its times are of use so far.
        let (length, mut progress) = (body.size_hint().exact(), body.progress().clone());
        (progress.summary.usage, progress.tokens) =
            (Usage::default(), progress.tokens.map(|tokens| Tokens { events: 0, ..tokens }));
        let head = Head { status, headers: headers.clone(), length, progress };
        self.0.log.send_modify(|log| log.head = Some(Ok(head)));

        let (tell, mut ended) = oneshot::channel();
        body.on_end(|outcome| drop(tell.send((outcome.end.clone(), outcome.progress.clone(), outcome.served.clone()))));
        let mut is_whole = true;
        let (last, (end, progress, served)) = loop {
            // A copy, since a slice would pin the whole of a connection's buffer.
            let frame = body.frame().await.and_then(|frame| frame.ok()?.into_data().ok());
            let chunk = frame.map(|chunk| Bytes::copy_from_slice(&chunk)).unwrap_or_default();
            let kept = self.0.log.borrow().bytes;
            is_whole &= may_keep(kept + weight(&chunk));
            if let Ok(outcome) = ended.try_recv() {
                break (chunk, outcome);
            }
            let taken = *self.0.taken.borrow();
            self.0.log.send_modify(|log| {
                log.bytes += weight(&chunk);
                log.chunks.push_back(chunk);
                if !is_whole {
                    log.trim(taken, if self.0.was_joined.load(Relaxed) { WINDOW } else { 0 });
                }
            });
            if !is_whole {
                let (written, kept) = {
                    let log = self.0.log.borrow();
                    (log.len(), log.bytes)
                };
                may_keep(kept);
                drop(self.0.taken.subscribe().wait_for(|taken| *taken >= written).await);
            }
        };
        let end = if let End::Failed(error) = end { Err(error) } else { Ok(()) };
        let recording = (is_whole && end.is_ok()).then(|| {
            let chunks = self.0.log.borrow().chunks.iter().chain([&last]).cloned().collect();
            Recording { status, headers, chunks, progress: progress.clone(), served }
        });
        settle(recording).await;
        self.0.log.send_modify(|log| {
            log.chunks.push_back(last);
            (log.end, log.progress) = (Some(end), Some(progress));
        });
    }

    /// For a generation that ended without saying so.
    pub fn abandon(&self) {
        let error = || Error::new(Code::Internal, "the generation that this request shared was stopped");
        self.0.log.send_modify(|log| {
            log.head.get_or_insert_with(|| Err(error()));
            log.end.get_or_insert_with(|| Err(error()));
        });
    }
}

impl Log {
    fn len(&self) -> usize {
        self.dropped + self.chunks.len()
    }

    /// Drops what has been `taken`, but for about `window` bytes.
    fn trim(&mut self, taken: usize, window: usize) {
        let read = self.chunks.range(..taken.saturating_sub(self.dropped).min(self.chunks.len()));
        let sizes = read.clone().rev().scan(0, |sum, chunk| Some(std::mem::replace(sum, *sum + weight(chunk))));
        let excess = read.len() - sizes.take_while(|newer| *newer < window).count();
        self.bytes -= self.chunks.drain(..excess).map(|chunk| weight(&chunk)).sum::<usize>();
        (self.dropped, self.has_overflowed) = (self.dropped + excess, true);
    }
}

fn weight(chunk: &Bytes) -> usize {
    chunk.len() + OVERHEAD
}

impl Ticket {
    /// The reply of a request that has joined.
    pub async fn follow(mut self, deadline: Instant) -> Result<Reply, Error> {
        self.deadline = Some(deadline);
        let mut answer = timeout_at(deadline, self.reply()).await.map_err(|_| late())?;
        headers::strip_per_request(match &mut answer {
            Ok(reply) => reply.headers_mut(),
            Err(error) => &mut error.headers,
        });
        answer
    }

    /// The reply of the request that began the generation, whose timeline and deadline it has.
    pub async fn reply(mut self) -> Result<Reply, Error> {
        let head = self.log.wait_for(|log| log.head.is_some()).await.ok().and_then(|log| log.head.clone());
        let head = head.unwrap_or_else(|| Err(Error::new(Code::Internal, "a shared generation was lost")))?;
        let dialect = headers::is_event_stream(&head.headers).then_some(self.shared.dialect);
        let progress = if self.is_first { head.progress } else { Progress::default() };
        let reader = Reader { next: Box::pin(self.next(0)), at: 0, remaining: head.length, dialect };
        let mut reply = Reply::new(ReplyBody::replay(Box::new(reader), progress));
        (*reply.status_mut(), *reply.headers_mut()) = (head.status, head.headers);
        Ok(reply)
    }

    /// `None` at the deadline.
    async fn next(mut self, at: usize) -> Option<Self> {
        let more = async { drop(self.log.wait_for(|log| log.len() > at || log.end.is_some()).await) };
        match self.deadline {
            Some(deadline) => timeout_at(deadline, more).await.ok()?,
            None => more.await,
        }
        Some(self)
    }
}

fn late() -> Error {
    Error::new(Code::BackendTimeout, "the generation that this request shares was not done in time")
        .blaming(Fault::Caller)
}

struct Reader {
    next: BoxFuture<'static, Option<Ticket>>,
    at: usize,
    remaining: Option<u64>,
    /// `None` unless it is a stream of events.
    dialect: Option<Dialect>,
}

impl Replay for Reader {
    fn remaining(&self) -> Option<u64> {
        self.remaining
    }

    fn poll_step(&mut self, progress: &mut Progress, cx: &mut Context<'_>) -> Poll<Step> {
        let Some(ticket) = ready!(self.next.as_mut().poll(cx)) else { return Poll::Ready(self.fail(late())) };
        let (shared, log) = (&ticket.shared, ticket.log.borrow());
        let Some(index) = self.at.checked_sub(log.dropped) else {
            let message = "this caller fell too far behind another that shares an answer too large to keep";
            return Poll::Ready(self.fail(Error::new(shared.left_behind, message)));
        };
        let bytes = log.chunks.get(index).cloned().unwrap_or_default();
        self.at += 1;
        let end = log.end.clone().filter(|_| self.at >= log.len());
        drop(log);
        self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(bytes.len() as u64));
        shared.taken.send_if_modified(|taken| std::mem::replace(taken, self.at.max(*taken)) < self.at);
        if end.is_some() && (ticket.is_first || !shared.has_first.load(Relaxed)) {
            shared.log.send_if_modified(|log| {
                match log.progress.take() {
                    Some(whole) if ticket.is_first => *progress = whole,
                    Some(whole) => progress.summary = whole.summary,
                    None => {}
                }
                false
            });
        }
        self.next = Box::pin(ticket.next(self.at));
        Poll::Ready(Step { bytes, end: end.map(|end| end.map_err(Into::into)) })
    }
}

impl Reader {
    fn fail(&self, error: Error) -> Step {
        let Failure { error, event } = Failure::told(error, self.dialect);
        Step { bytes: event, end: Some(Err(error.into())) }
    }
}
