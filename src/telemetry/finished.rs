//! A finished request, from which all telemetry is derived.

use std::{borrow::Cow, time::Duration};

use http::{Method, StatusCode};
use tokio::time::Instant;

use crate::{
    call::{
        reply::{Progress, TokenTimes},
        timeline::{FailureRecord, RequestRecord},
    },
    protocol::route::Route,
    stats::millis,
};

/// The parts of a request's head that telemetry reports.
#[derive(Debug, Clone, Default)]
pub struct RequestInfo {
    pub id: String,
    pub method: Method,
    pub scheme: &'static str,
    /// Without the query, which may hold a key.
    pub path: String,
}

/// How a request ended.
#[derive(Debug, Clone)]
pub enum RequestEnd {
    Complete,
    Failed(FailureRecord),
    ClientGone,
}

/// Everything that is known about a finished request. The parts are borrowed, and cloned only to queue a trace for export.
#[derive(Debug)]
pub struct Finished<'a> {
    pub head: Cow<'a, RequestInfo>,
    pub record: Cow<'a, RequestRecord>,
    pub progress: Cow<'a, Progress>,
    /// `None` if the caller disconnected before the response began.
    pub status: Option<StatusCode>,
    pub ending: RequestEnd,
    pub at: Instant,
}

/// Whether a request met one of the policy's `slo` targets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SloResult {
    Met,
    Missed,
}

impl SloResult {
    pub fn name(self) -> &'static str {
        match self {
            Self::Met => "met",
            Self::Missed => "missed",
        }
    }
}

impl<'a> Finished<'a> {
    /// A request that is still open, as it would be recorded if its caller left `now`.
    pub fn so_far(record: &'a RequestRecord, now: Instant) -> Self {
        let tokens =
            record.first_token.map(|first| TokenTimes { first, last: first, events: 1, longest_gap: Duration::ZERO });
        Self {
            head: Cow::default(),
            record: Cow::Borrowed(record),
            progress: Cow::Owned(Progress { tokens, ..Progress::default() }),
            status: None,
            ending: RequestEnd::ClientGone,
            at: now,
        }
    }

    /// The pool's name. Empty if the request ended before it was routed.
    pub fn pool_label(&self) -> &str {
        self.record.request.as_ref().map_or("", |request| &request.pool)
    }

    /// The name of the tenant's entry in the policy, which a caller cannot choose. Empty if there is no tenant.
    pub fn tenant_label(&self) -> &str {
        self.record.tenant.as_ref().map_or("", |name| &name.listed)
    }

    /// `ok`, `client_gone` or an error code.
    pub fn outcome(&self) -> &'static str {
        match &self.ending {
            RequestEnd::Complete => "ok",
            RequestEnd::Failed(failure) => failure.code.name(),
            RequestEnd::ClientGone => "client_gone",
        }
    }

    pub fn failure(&self) -> Option<&FailureRecord> {
        match &self.ending {
            RequestEnd::Failed(failure) => Some(failure),
            RequestEnd::Complete | RequestEnd::ClientGone => None,
        }
    }

    pub fn total(&self) -> Duration {
        self.at - self.record.started
    }

    /// Measured as the caller sees it, from the request's first byte.
    pub fn time_to_first_token(&self) -> Option<Duration> {
        self.progress.tokens.map(|tokens| tokens.first - self.record.started)
    }

    /// Time to first token, time per token and total time, in the order of
    /// [`Slo::targets`](crate::policy::Slo::targets).
    pub fn latencies(&self) -> [Option<Duration>; 3] {
        [self.time_to_first_token(), self.progress.time_per_token(), Some(self.total())]
    }

    /// Whether somebody waits for its answer. Nobody does for a WebSocket session, a line of a batch or the submission of a job.
    pub fn is_awaited(&self) -> bool {
        self.record.request.is_some()
            && !self.record.is_batch_line
            && self.record.route != Route::Jobs
            && self.status != Some(StatusCode::SWITCHING_PROTOCOLS)
    }

    /// Whether its duration is a latency, which that of a failure or a disconnect is not.
    pub fn has_latency(&self) -> bool {
        matches!(self.ending, RequestEnd::Complete) && self.is_awaited()
    }

    /// Whether the caller disconnected before receiving any of the answer.
    pub fn is_abandoned(&self) -> bool {
        matches!(self.ending, RequestEnd::ClientGone)
            && self.record.request.is_some()
            && self.record.job_id.is_none()
            && !self.has_answer_begun()
    }

    /// A stream's headers may be sent long before its first token.
    fn has_answer_begun(&self) -> bool {
        self.progress.tokens.is_some()
            || self.record.first_token.is_some()
            || !self.record.streams_from_engine()
                && self.status.is_some_and(|status| status.is_success() || status.is_informational())
    }

    /// How long the caller waited, in the order of [`latencies`](Self::latencies). Without a complete answer, these are
    /// lower bounds of the latencies.
    pub fn waits(&self) -> [Option<Duration>; 3] {
        if self.has_latency() {
            return self.latencies();
        }
        if !self.is_awaited() || self.record.job_id.is_some() {
            return [None; 3];
        }
        let first_token = self.time_to_first_token().or(self.record.first_token.map(|at| at - self.record.started));
        let without_token = (self.record.is_stream() && !self.has_answer_begun()).then(|| self.total());
        [first_token.or(without_token), None, Some(self.total())]
    }

    /// The result for each of its targets. Only a complete answer meets a target, but any wait past one misses it.
    pub fn slo_results(&self) -> [(&'static str, Option<SloResult>); 3] {
        let targets = self.record.request.as_ref().map(|request| request.slo).unwrap_or_default().targets();
        let waits = if targets.iter().any(|(_, target)| target.is_some()) { self.waits() } else { [None; 3] };
        std::array::from_fn(|at| {
            let result = match waits[at].zip(targets[at].1) {
                Some((wait, target)) if millis(wait) > target => Some(SloResult::Missed),
                Some(_) if self.has_latency() => Some(SloResult::Met),
                _ => None,
            };
            (targets[at].0, result)
        })
    }

    /// Whether it missed each of its targets.
    pub fn slo_misses(&self) -> [bool; 3] {
        self.slo_results().map(|(_, result)| result == Some(SloResult::Missed))
    }

    /// If an engine has this request: for how long it is known to have made no progress on it.
    pub fn silence(&self) -> Option<Duration> {
        let dispatch = self.record.attempts.last()?.dispatch.as_ref().filter(|_| self.record.route.generates())?;
        match self.record.last_token.filter(|at| *at >= dispatch.at) {
            Some(last_token) => Some(self.at.saturating_duration_since(last_token)),
            // Until its first token it may be in the engine's queue, so progress on any request counts.
            None => dispatch.backend.silence(dispatch.at, self.record.is_stream(), self.at),
        }
    }

    pub fn to_owned(&self) -> Finished<'static> {
        Finished {
            head: Cow::Owned((*self.head).clone()),
            record: Cow::Owned((*self.record).clone()),
            progress: Cow::Owned((*self.progress).clone()),
            status: self.status,
            ending: self.ending.clone(),
            at: self.at,
        }
    }
}
