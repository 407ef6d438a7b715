//! When each thing happened to a request.
//!
//! Layers only write to it, which is cheap enough to do always, and no feature reads it to decide anything. Spans,
//! `Server-Timing`, metrics and the log are all derived from it afterwards, so they cannot disagree.

mod phases;
mod trace;

use std::{borrow::Cow, ops::Deref, sync::Arc};

use http::StatusCode;
use opentelemetry::SpanId;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::time::Instant;

pub use self::{
    phases::{Kind, Phase, Totals},
    trace::{Trace, new_span_id},
};
use crate::{
    call::{
        backend::Backend,
        error::{Code, Error},
        tenant::{Caller, TenantName},
    },
    policy::Priority,
    protocol::route::Route,
};

/// A handle on one request's record.
#[derive(Clone)]
pub struct Timeline(Arc<Mutex<Record>>);

/// What has happened to a request. It holds no prompt, answer or key.
#[derive(Debug, Clone)]
pub struct Record {
    pub route: Route,
    pub trace: Trace,
    pub started: Instant,
    pub tenant: Option<TenantName>,
    pub priority: Priority,
    pub receipt: Receipt,
    pub asked: Option<Asked>,
    /// When a cache was first consulted.
    pub consulted: Option<Instant>,
    pub cached: Option<Cached>,
    pub attempts: SmallVec<[Attempt; 1]>,
    /// A hedge that did not answer first. It ran beside the attempts, and is no part of the request's time.
    pub lost_hedge: Option<Box<Attempt>>,
    /// It was answered from another request's generation.
    pub is_replay: bool,
}

/// How far the request's body has been read.
#[derive(Debug, Clone, Copy)]
pub enum Receipt {
    /// The request was answered from its head alone.
    Skipped,
    Reading,
    Done(Instant),
}

/// What the caches did with a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cached {
    Hit,
    SemanticHit,
    /// It shared another request's generation.
    Collapsed,
    Miss,
    /// Its `Cache-Control` asked for a new answer.
    Declined,
    /// It is not of a kind that is cached.
    Bypass,
}

impl Cached {
    pub const ALL: [Self; 6] =
        [Self::Hit, Self::SemanticHit, Self::Collapsed, Self::Miss, Self::Declined, Self::Bypass];

    pub fn name(self) -> &'static str {
        match self {
            Self::Hit => "hit",
            Self::SemanticHit => "semantic_hit",
            Self::Collapsed => "collapsed",
            Self::Miss => "miss",
            Self::Declined => "declined",
            Self::Bypass => "bypass",
        }
    }
}

/// What the body asked for, and the pool that it was routed to.
#[derive(Debug, Clone)]
pub struct Asked {
    pub pool: Arc<str>,
    pub model: Option<Arc<str>>,
    pub stream: bool,
    pub max_tokens: Option<u32>,
    pub temperature: Option<f64>,
}

/// One pass through a pool's queue, and the call to a backend if it got one.
#[derive(Debug, Clone)]
pub struct Attempt {
    pub purpose: Purpose,
    pub queued: Instant,
    /// It found no engine running, and was held for one.
    pub is_cold: bool,
    pub grant: Option<Grant>,
    /// It opened a new connection.
    pub dialed: bool,
    pub connected: Option<Instant>,
    pub failure: Option<Failure>,
    /// When the pause before the next attempt began.
    pub backoff: Option<Instant>,
    /// When its first token came. It is set only in a stream that took several attempts.
    pub first_token: Option<Instant>,
    /// When it was cancelled, having lost a hedged race.
    pub cancelled: Option<Instant>,
}

/// Why an attempt is made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    First,
    Retry,
    Hedge,
    Resume,
    Fallback,
    /// The gateway's own check of a semantic hit.
    Audit,
}

impl Purpose {
    pub fn name(self) -> &'static str {
        match self {
            Self::First => "first",
            Self::Retry => "retry",
            Self::Hedge => "hedge",
            Self::Resume => "resume",
            Self::Fallback => "fallback",
            Self::Audit => "audit",
        }
    }
}

/// When an attempt left the queue, and for which backend.
#[derive(Debug, Clone)]
pub struct Grant {
    pub at: Instant,
    pub backend: Arc<Backend>,
    /// Why that backend was picked.
    pub reason: &'static str,
    /// How much of the prompt the backend was thought to have cached.
    pub predicted_tokens: u64,
    pub span: SpanId,
}

/// The part of an error that may be recorded.
#[derive(Debug, Clone)]
pub struct Failure {
    pub code: Code,
    pub status: StatusCode,
    pub message: Cow<'static, str>,
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self { code: error.code, status: error.status, message: error.message.clone() }
    }
}

impl Timeline {
    pub fn new(route: Route, trace: Trace, started: Instant) -> Self {
        let record = Record {
            route,
            trace,
            started,
            tenant: None,
            priority: Priority::default(),
            receipt: Receipt::Skipped,
            asked: None,
            consulted: None,
            cached: None,
            attempts: SmallVec::new(),
            lost_hedge: None,
            is_replay: false,
        };
        Self(Arc::new(Mutex::new(record)))
    }

    /// What has been recorded so far. It is for telemetry alone.
    pub fn read(&self) -> impl Deref<Target = Record> {
        self.0.lock()
    }

    /// A separate timeline of the same request, for an attempt that runs beside another.
    pub fn fork(&self) -> Self {
        Self(Arc::new(Mutex::new(Record { attempts: SmallVec::new(), ..self.0.lock().clone() })))
    }

    /// Takes in the attempt of a hedge's [`fork`](Self::fork), if it reached a backend.
    pub fn join_hedge(&self, fork: &Self, has_won: bool, now: Instant) {
        let Some(hedge) = fork.0.lock().attempts.pop().filter(|hedge| hedge.grant.is_some()) else { return };
        if has_won {
            self.0.lock().attempts.push(hedge);
        } else {
            self.0.lock().lost_hedge = Some(Box::new(Attempt { cancelled: Some(now), ..hedge }));
        }
    }

    pub fn authenticated(&self, caller: &Caller) {
        let record = &mut *self.0.lock();
        (record.tenant, record.priority) = (caller.tenant.name.clone(), caller.priority);
    }

    /// The path is one that `server.passthrough` lists.
    pub fn passed_through(&self) {
        self.0.lock().route = Route::Relayed;
    }

    pub fn receiving(&self) {
        self.0.lock().receipt = Receipt::Reading;
    }

    pub fn routed(&self, asked: Asked, now: Instant) {
        let record = &mut *self.0.lock();
        (record.receipt, record.asked) = (Receipt::Done(now), Some(asked));
    }

    /// The request was answered from another's generation, under the same idempotency key.
    pub fn replayed(&self) {
        self.0.lock().is_replay = true;
    }

    pub fn cache_consulted(&self, now: Instant) {
        self.0.lock().consulted = Some(now);
    }

    pub fn cache_result(&self, result: Cached) {
        self.0.lock().cached = Some(result);
    }

    pub fn fell_back_to(&self, pool: &Arc<str>) {
        self.0.lock().asked.iter_mut().for_each(|asked| asked.pool = pool.clone());
    }

    /// The attempt under way has left the queue. Returns the `traceparent` to send with it, if tracing is on.
    pub fn dispatched(&self, grant: Grant) -> Option<String> {
        let record = &mut *self.0.lock();
        let traceparent = record.trace.parent_header(grant.span);
        record.attempts.last_mut()?.grant = Some(grant);
        traceparent
    }

    /// Forgets the attempt under way, which found no backend. Its time counts as backoff after the one before.
    pub fn discard_attempt(&self, now: Instant) {
        let attempts = &mut self.0.lock().attempts;
        attempts.pop();
        attempts.last_mut().map(|attempt| attempt.backoff.get_or_insert(now));
    }

    /// Begins an attempt.
    pub fn queued(&self, purpose: Purpose, now: Instant) {
        let attempt = Attempt {
            purpose,
            first_token: None,
            cancelled: None,
            queued: now,
            is_cold: false,
            grant: None,
            dialed: false,
            connected: None,
            failure: None,
            backoff: None,
        };
        self.0.lock().attempts.push(attempt);
    }

    /// Records something about the attempt under way.
    pub fn attempt(&self, note: impl FnOnce(&mut Attempt)) {
        self.0.lock().attempts.last_mut().map(note);
    }
}

impl Record {
    /// The attempts that got a backend.
    pub fn grants(&self) -> impl DoubleEndedIterator<Item = &Grant> {
        self.attempts.iter().filter_map(|attempt| attempt.grant.as_ref())
    }

    /// Why each call to an engine was made.
    pub fn calls(&self) -> impl Iterator<Item = Purpose> {
        let all = self.attempts.iter().chain(self.lost_hedge.as_deref());
        all.filter(|attempt| attempt.grant.is_some()).map(|attempt| attempt.purpose)
    }
}
