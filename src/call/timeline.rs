//! When each thing happened to a request.
//!
//! Layers only write to it, which is cheap enough to do always, and no feature reads it to decide anything. Spans,
//! `Server-Timing`, metrics and the log are all derived from it afterwards, so they cannot disagree.

mod handoff;
mod phases;
mod trace;

use std::{borrow::Cow, ops::Deref, sync::Arc};

use http::StatusCode;
use opentelemetry::SpanId;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::time::Instant;

pub use self::{
    handoff::{HandoffResult, HandoffTimeline},
    phases::{Phase, PhaseKind, PhaseTotals},
    trace::{Sampler, TraceContext, new_span_id},
};
use crate::{
    call::{
        RoutingHints,
        backend::Backend,
        error::{Code, Error},
        tenant::{Caller, CredentialName, TenantName},
    },
    policy::{Money, Priority, Slo},
    protocol::route::Route,
};

/// A handle on one request's record.
#[derive(Clone)]
pub struct Timeline(Arc<Mutex<RequestRecord>>);

/// What has happened to a request. It holds no prompt, answer or key.
#[derive(Debug, Clone)]
pub struct RequestRecord {
    pub route: Route,
    pub trace: TraceContext,
    pub started: Instant,
    pub tenant: Option<TenantName>,
    pub credential: Option<CredentialName>,
    pub priority: Priority,
    /// The batch or background response that it is sent for.
    pub job_id: Option<Arc<str>>,
    pub is_batch_line: bool,
    pub upload: UploadState,
    pub request: Option<RequestSummary>,
    /// When a cache was first consulted.
    pub cache_lookup: Option<Instant>,
    pub cache_result: Option<CacheResult>,
    pub attempts: SmallVec<[AttemptRecord; 1]>,
    /// A hedge that did not answer first. It ran beside the attempts, and is no part of the request's time.
    pub lost_hedge: Option<Box<AttemptRecord>>,
    /// When an engine's stream first had a token for it. The reply's `Progress` says so too, but only once it has ended.
    pub first_token: Option<Instant>,
    /// About when the engine last sent a token. It is not kept for a stream that may rightly be silent for long.
    pub last_token: Option<Instant>,
    /// It was answered from another request's generation.
    pub is_replay: bool,
    pub charge: Option<ChargeRecord>,
}

/// How far the request's body has been read.
#[derive(Debug, Clone, Copy)]
pub enum UploadState {
    /// The request was answered from its head alone.
    Skipped,
    Reading,
    Done(Instant),
}

/// What the caches did with a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheResult {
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

impl CacheResult {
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
pub struct RequestSummary {
    pub pool: Arc<str>,
    pub model: Option<Arc<str>>,
    pub stream: bool,
    pub max_tokens: Option<u32>,
    pub temperature: Option<f64>,
    /// The prompt's hashes, for `telemetry.record`.
    pub hints: Arc<RoutingHints>,
    /// The objectives of its tenant in its pool.
    pub slo: Slo,
}

/// What a request was charged, if usage is counted.
#[derive(Debug, Clone)]
pub struct ChargeRecord {
    /// The model that answered, as far as it is safe to use as a metric label.
    pub model_label: Arc<str>,
    /// `None` if that model has no price.
    pub cost: Option<Money>,
}

/// One pass through a pool's queue, and the call to a backend if it got one.
#[derive(Debug, Clone)]
pub struct AttemptRecord {
    pub purpose: Purpose,
    pub queued: Instant,
    /// It found no engine running, and was held for one.
    pub is_cold: bool,
    /// It was held for room in KV memory.
    pub was_held: bool,
    pub dispatch: Option<DispatchRecord>,
    /// It opened a new connection.
    pub dialed: bool,
    pub connected: Option<Instant>,
    pub failure: Option<FailureRecord>,
    /// When the pause before the next attempt began.
    pub backoff: Option<Instant>,
    /// When its first token came. It is set only in a stream that took several attempts.
    pub first_token: Option<Instant>,
    /// When it was cancelled, having lost a hedged race.
    pub cancelled: Option<Instant>,
    /// Set in a pool that has prefill engines.
    pub handoff: Option<Box<handoff::HandoffRecord>>,
    /// When it ended. It is set only for a prefill leg, since any other attempt lasts until the next phase.
    pub ended: Option<Instant>,
}

/// Why an attempt is made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    First,
    Retry,
    Hedge,
    Resume,
    Fallback,
    /// The first leg of a handoff, on a prefill engine.
    Prefill,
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
            Self::Prefill => "prefill",
            Self::Audit => "audit",
        }
    }
}

/// When an attempt left the queue, and for which backend.
#[derive(Debug, Clone)]
pub struct DispatchRecord {
    pub at: Instant,
    pub backend: Arc<Backend>,
    pub rank: Option<u32>,
    /// Why that backend was picked.
    pub reason: &'static str,
    /// How much of the prompt the backend was thought to have cached.
    pub predicted_tokens: u64,
    /// Set for a turn of a conversation, if session admission follows it.
    pub session: Option<SessionRecord>,
    pub span: SpanId,
}

/// The state of session admission when a turn was sent.
#[derive(Debug, Clone, Copy)]
pub struct SessionRecord {
    /// Whether the conversation was already in the backend's KV memory.
    pub was_resident: bool,
    /// On the backend, as is the working set.
    pub resident_sessions: u64,
    pub working_set_tokens: u64,
    /// In the whole pool.
    pub held_sessions: u64,
}

/// The part of an error that may be recorded.
#[derive(Debug, Clone)]
pub struct FailureRecord {
    pub code: Code,
    pub status: StatusCode,
    pub message: Cow<'static, str>,
}

impl From<&Error> for FailureRecord {
    fn from(error: &Error) -> Self {
        Self { code: error.code, status: error.status, message: error.message.clone() }
    }
}

impl Timeline {
    pub fn new(route: Route, trace: TraceContext, started: Instant) -> Self {
        let record = RequestRecord {
            route,
            trace,
            started,
            tenant: None,
            credential: None,
            priority: Priority::default(),
            job_id: None,
            is_batch_line: false,
            upload: UploadState::Skipped,
            request: None,
            cache_lookup: None,
            cache_result: None,
            attempts: SmallVec::new(),
            lost_hedge: None,
            first_token: None,
            last_token: None,
            is_replay: false,
            charge: None,
        };
        Self(Arc::new(Mutex::new(record)))
    }

    /// What has been recorded so far. No feature may decide anything by it.
    pub fn for_telemetry(&self) -> impl Deref<Target = RequestRecord> {
        self.0.lock()
    }

    /// A separate timeline of the same request, for an attempt that runs beside another.
    pub fn fork(&self) -> Self {
        Self(Arc::new(Mutex::new(RequestRecord { attempts: SmallVec::new(), ..self.0.lock().clone() })))
    }

    /// Takes in the attempt of a hedge's [`fork`](Self::fork), if it reached a backend.
    pub fn join_hedge(&self, fork: &Self, has_won: bool, now: Instant) {
        let Some(hedge) = fork.0.lock().attempts.pop().filter(|hedge| hedge.dispatch.is_some()) else { return };
        if has_won {
            self.0.lock().attempts.push(hedge);
            self.saw_first_token(now);
        } else {
            self.0.lock().lost_hedge = Some(Box::new(AttemptRecord { cancelled: Some(now), ..hedge }));
        }
    }

    pub fn authenticated(&self, caller: &Caller) {
        let record = &mut *self.0.lock();
        (record.tenant, record.priority) = (caller.tenant.name.clone(), caller.priority);
        record.credential.clone_from(&caller.credential);
        (record.job_id, record.is_batch_line) =
            (caller.job.as_ref().map(|job| job.job_id.clone()), caller.is_batch_line());
    }

    /// The path is one that only the policy makes a route.
    pub fn found_route(&self, route: Route) {
        self.0.lock().route = route;
    }

    pub fn receiving(&self) {
        self.0.lock().upload = UploadState::Reading;
    }

    pub fn routed(&self, request: RequestSummary, now: Instant) {
        let record = &mut *self.0.lock();
        (record.upload, record.request) = (UploadState::Done(now), Some(request));
    }

    /// The request was answered from another's generation, under the same idempotency key.
    pub fn replayed(&self) {
        self.0.lock().is_replay = true;
    }

    pub fn saw_first_token(&self, now: Instant) {
        self.0.lock().first_token.get_or_insert(now);
    }

    pub fn saw_token(&self, now: Instant) {
        self.0.lock().last_token = Some(now);
    }

    pub fn cache_consulted(&self, now: Instant) {
        self.0.lock().cache_lookup = Some(now);
    }

    pub fn cache_result(&self, result: CacheResult) {
        self.0.lock().cache_result = Some(result);
    }

    pub fn charged(&self, charge: ChargeRecord) {
        self.0.lock().charge = Some(charge);
    }

    pub fn fell_back_to(&self, pool: &Arc<str>) {
        self.0.lock().request.iter_mut().for_each(|request| request.pool = pool.clone());
    }

    /// The attempt under way has left the queue. Returns the `traceparent` to send with it, if tracing is on.
    pub fn dispatched(&self, dispatch: DispatchRecord) -> Option<String> {
        let record = &mut *self.0.lock();
        let traceparent = record.trace.parent_header(dispatch.span);
        record.attempts.last_mut()?.dispatch = Some(dispatch);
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
        let attempt = AttemptRecord {
            purpose,
            first_token: None,
            cancelled: None,
            queued: now,
            is_cold: false,
            was_held: false,
            handoff: None,
            ended: None,
            dispatch: None,
            dialed: false,
            connected: None,
            failure: None,
            backoff: None,
        };
        self.0.lock().attempts.push(attempt);
    }

    /// Records something about the attempt under way.
    pub fn attempt(&self, note: impl FnOnce(&mut AttemptRecord)) {
        self.0.lock().attempts.last_mut().map(note);
    }
}

impl RequestRecord {
    /// Whether the caller asked for a stream.
    pub fn is_stream(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.stream)
    }

    /// Whether it is a stream with attempts of its own, and so has its `first_token` recorded.
    pub fn streams_from_engine(&self) -> bool {
        self.is_stream() && !self.attempts.is_empty()
    }

    /// The attempts that got a backend.
    pub fn dispatches(&self) -> impl DoubleEndedIterator<Item = &DispatchRecord> {
        self.attempts.iter().filter_map(|attempt| attempt.dispatch.as_ref())
    }

    /// Why each call to an engine was made.
    pub fn calls(&self) -> impl Iterator<Item = Purpose> {
        let all = self.attempts.iter().chain(self.lost_hedge.as_deref());
        all.filter(|attempt| attempt.dispatch.is_some()).map(|attempt| attempt.purpose)
    }
}
