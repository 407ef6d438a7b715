//! The reasons for which the scheduler refuses a request, and the error that the caller gets for each.

use std::time::Duration;

use http::HeaderValue;

use crate::{
    call::error::{Code, Error},
    protocol::headers,
};

const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(1);
/// With its jitter it is less than the time for which a refusal counts as demand.
const BATCH_RETRY_AFTER: Duration = Duration::from_secs(3);
const MIN_RETRY_AFTER: Duration = Duration::from_millis(250);
/// Jitter adds up to half of `Retry-After`, or half of this if it is less.
const MAX_JITTERED_WAIT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    QueueFull,
    /// The predicted wait, which is given, would exceed this limit.
    WaitTooLong(WaitLimit, Duration),
    /// The request has waited until this limit.
    TimedOut(WaitLimit),
    /// The session was held for room in KV memory until this limit, or without one, until the queue was full.
    Held(Option<WaitLimit>),
    AllDown,
    /// A line of a batch has waited as long as it may at one time.
    NoSpareCapacity,
    /// A line of a batch has found no usable backend.
    DownForBatches,
    /// The backend that holds the request's stored response is down, or its breaker is open.
    PinnedBackendUnusable,
    /// The backend that held the request's stored response has left the pool.
    PinnedBackendRemoved,
    /// The same request keeps failing on several backends.
    PoisonRequest,
    /// With the time until the first breaker lets a probe through.
    AllBreakersOpen(Duration),
    /// The pool's provider has asked for a pause, of which this much is left.
    ProviderPaused(Duration),
}

/// A limit on the time that a request may spend in the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WaitLimit {
    Ttft,
    Deadline,
    MaxWait,
    ColdStart,
}

impl Refusal {
    /// The error for the caller. `jitter`, from 0 to 1, lengthens its `Retry-After`, so that callers which were refused
    /// together do not return together.
    pub fn into_error(self, pool: &str, jitter: f64) -> Error {
        let (code, message, wait) = match self {
            Self::QueueFull => (
                Code::Overloaded,
                format!("every backend of pool `{pool}` is busy and its queue is full; try again shortly"),
                DEFAULT_RETRY_AFTER,
            ),
            Self::WaitTooLong(limit, wait) => (
                Code::Overloaded,
                format!(
                    "pool `{pool}` is busy: a wait of about {wait:.1?} would not fit in {}; try again later",
                    limit.name()
                ),
                wait.max(MIN_RETRY_AFTER),
            ),
            Self::TimedOut(WaitLimit::ColdStart) => (
                Code::NoBackend,
                format!("no backend of pool `{pool}` started within {}", WaitLimit::ColdStart.name()),
                DEFAULT_RETRY_AFTER,
            ),
            Self::TimedOut(limit) => (
                if limit == WaitLimit::Ttft { Code::Overloaded } else { Code::QueueTimeout },
                format!("no backend of pool `{pool}` had room within {}; try again shortly", limit.name()),
                DEFAULT_RETRY_AFTER,
            ),
            Self::Held(limit) => (
                if limit.is_none_or(|limit| limit == WaitLimit::Ttft) { Code::Overloaded } else { Code::QueueTimeout },
                format!(
                    "the KV memory of pool `{pool}` had no room for this conversation within {}; try again shortly, and it keeps its place in line",
                    limit.map_or("`queue.max_requests` and `queue.max_bytes`", WaitLimit::name)
                ),
                DEFAULT_RETRY_AFTER,
            ),
            Self::NoSpareCapacity => {
                return Error::new(Code::Deferred, format!("pool `{pool}` has had no backend with spare capacity"));
            }
            Self::DownForBatches => (
                Code::Deferred,
                format!("no backend of pool `{pool}` is up with its breaker closed"),
                BATCH_RETRY_AFTER,
            ),
            Self::AllDown => (
                Code::NoBackend,
                format!(
                    "no backend of pool `{pool}` that has this model is passing its health check and not cordoned; the admin port's /status says why"
                ),
                DEFAULT_RETRY_AFTER,
            ),
            Self::PinnedBackendRemoved => {
                let message = "the backend that held this response has left the pool; send the whole input instead";
                return Error::new(Code::ResponseNotFound, message);
            }
            Self::PoisonRequest => {
                let message = format!("this request has kept failing on several backends of pool `{pool}`; change it");
                let mut error = Error::new(Code::CircuitOpen, message);
                error.retries_spent = true;
                return error;
            }
            Self::PinnedBackendUnusable => (
                Code::NoBackend,
                "the backend that holds this response is not usable; try again shortly, or send the whole input"
                    .to_owned(),
                DEFAULT_RETRY_AFTER,
            ),
            Self::ProviderPaused(wait) => (
                Code::Overloaded,
                format!("the provider of pool `{pool}` is at its rate limit; try again later"),
                wait.max(MIN_RETRY_AFTER),
            ),
            Self::AllBreakersOpen(wait) => (
                Code::CircuitOpen,
                format!(
                    "every backend of pool `{pool}` has been failing, and its circuit breaker is open; try again shortly"
                ),
                wait.max(DEFAULT_RETRY_AFTER),
            ),
        };
        let mut error = Error::new(code, message).retry_in(wait + wait.min(MAX_JITTERED_WAIT).mul_f64(jitter / 2.0));
        if matches!(self, Self::Held(_)) {
            error.headers.insert(headers::HELD, HeaderValue::from_static("true"));
        }
        error
    }
}

impl WaitLimit {
    fn name(self) -> &'static str {
        match self {
            Self::Ttft => "`slo.ttft`",
            Self::Deadline => "the request's timeout",
            Self::MaxWait => "`queue.max_wait`",
            Self::ColdStart => "`queue.cold_start_wait`",
        }
    }
}
