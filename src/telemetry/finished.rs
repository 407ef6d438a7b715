//! A finished request, from which all telemetry is derived.

use std::{borrow::Cow, time::Duration};

use http::{Method, StatusCode};
use tokio::time::Instant;

use crate::{
    call::{
        reply::Progress,
        timeline::{FailureRecord, RequestRecord},
    },
    protocol::route::Route,
};

/// The parts of a request's head that telemetry reports.
#[derive(Debug, Clone)]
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

impl Finished<'_> {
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

    /// Whether its duration is a latency. That of a failure, a disconnect, a WebSocket session, a line of a batch or the
    /// submission of a job is not.
    pub fn has_latency(&self) -> bool {
        matches!(self.ending, RequestEnd::Complete)
            && self.record.request.is_some()
            && !self.record.is_batch_line
            && self.record.route != Route::Jobs
            && self.status != Some(StatusCode::SWITCHING_PROTOCOLS)
    }

    /// Whether the caller disconnected before receiving any of the answer.
    pub fn is_abandoned(&self) -> bool {
        matches!(self.ending, RequestEnd::ClientGone)
            && self.record.request.is_some()
            && self.record.job_id.is_none()
            && self.progress.tokens.is_none()
            && self.status.is_none()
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
