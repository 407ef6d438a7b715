//! When each thing happened to a request.
//!
//! Layers only note instants, which is cheap enough to do always. Spans, `Server-Timing`, metrics and
//! the log are all derived from them afterwards, so they cannot disagree.

mod phases;
mod trace;

use std::{borrow::Cow, sync::Arc};

use http::StatusCode;
use opentelemetry::SpanId;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

pub use self::{
    phases::{Kind, Phase},
    trace::{Trace, new_span_id},
};
use crate::{
    call::{
        backend::Backend,
        error::{Code, Error},
        tenant::TenantName,
    },
    policy::Priority,
    protocol::route::Route,
};

/// A handle on one request's record.
#[derive(Clone)]
pub struct Timeline(Arc<Mutex<Record>>);

/// It holds no prompt, answer or key.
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
    pub attempts: Vec<Attempt>,
    /// A hedge that did not answer first. It ran beside the attempts, and is no part of the request's time.
    pub lost_hedge: Option<Box<Attempt>>,
    /// It was answered from another request's generation.
    pub is_replay: bool,
}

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
    /// It asked for a new answer.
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

/// What the body asked for.
#[derive(Debug, Clone)]
pub struct Asked {
    pub pool: Arc<str>,
    pub model: Option<String>,
    pub stream: bool,
    pub max_tokens: Option<u32>,
    pub temperature: Option<f64>,
}

#[derive(Debug, Clone)]
pub struct Attempt {
    pub purpose: Purpose,
    pub queued: Instant,
    /// It found no engine running, and was held for one.
    pub is_cold: bool,
    pub grant: Option<Grant>,
    pub dialed: bool,
    pub connected: Option<Instant>,
    pub failure: Option<Failure>,
    /// When the pause before the next attempt began.
    pub backoff: Option<Instant>,
    /// In a stream that took several attempts.
    pub first_token: Option<Instant>,
    /// When it was given up, in a race.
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

/// The end of an attempt's wait in the queue.
#[derive(Debug, Clone)]
pub struct Grant {
    pub at: Instant,
    pub backend: Arc<Backend>,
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
            attempts: Vec::new(),
            lost_hedge: None,
            is_replay: false,
        };
        Self(Arc::new(Mutex::new(record)))
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock()
    }

    /// One of the same request, for an attempt that runs beside another.
    pub fn fork(&self) -> Self {
        Self(Arc::new(Mutex::new(Record { attempts: Vec::new(), ..self.record().clone() })))
    }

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
        let attempts = &mut self.record().attempts;
        attempts.reserve_exact(1);
        attempts.push(attempt);
    }

    /// Notes something about the attempt under way.
    pub fn attempt(&self, note: impl FnOnce(&mut Attempt)) {
        self.record().attempts.last_mut().map(note);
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

    /// The `traceparent` for the attempt under way, if this gateway records spans.
    pub fn traceparent(&self) -> Option<String> {
        self.trace.parent_header(self.grants().next_back()?.span)
    }
}
