//! Why a scheduler gives no slot, and how a caller is told.

use std::time::Duration;

use crate::call::error::{Code, Error};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    QueueFull,
    /// With the wait that was foreseen.
    WouldMiss(Bound, Duration),
    Missed(Bound),
    AllDown,
    HolderAway,
    HolderGone,
    Poisonous,
    /// With the time until the first breaker lets a probe through.
    AllOpen(Duration),
}

/// What limits a wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bound {
    Target,
    Deadline,
    MaxWait,
    ColdStart,
}

impl Refusal {
    /// `jitter` is from 0 to 1: callers that were refused together should not return together.
    pub fn explain(self, pool: &str, jitter: f64) -> Error {
        const SOON: Duration = Duration::from_secs(1);
        const LEAST: Duration = Duration::from_millis(250);
        let (code, message, wait) = match self {
            Self::QueueFull => (
                Code::Overloaded,
                format!("every backend of pool `{pool}` is busy and its queue is full; try again shortly"),
                SOON,
            ),
            Self::WouldMiss(bound, wait) => (
                Code::Overloaded,
                format!(
                    "pool `{pool}` is busy: a wait of about {wait:.1?} would not fit in {}; try again later",
                    bound.name()
                ),
                wait.max(LEAST),
            ),
            Self::Missed(Bound::ColdStart) => (
                Code::NoBackend,
                format!("no backend of pool `{pool}` started within {}", Bound::ColdStart.name()),
                SOON,
            ),
            Self::Missed(bound) => (
                if bound == Bound::Target { Code::Overloaded } else { Code::QueueTimeout },
                format!("no backend of pool `{pool}` had room within {}; try again shortly", bound.name()),
                SOON,
            ),
            Self::AllDown => (
                Code::NoBackend,
                format!(
                    "no backend of pool `{pool}` that has this model is passing its health check; the admin port's /status says why"
                ),
                SOON,
            ),
            Self::HolderGone => {
                let message = "the backend that held this response has left the pool; send the whole input instead";
                return Error::new(Code::ResponseNotFound, message);
            }
            Self::Poisonous => {
                let message = format!("this request has kept failing on several backends of pool `{pool}`; change it");
                let mut error = Error::new(Code::CircuitOpen, message);
                error.retries_spent = true;
                return error;
            }
            Self::HolderAway => (
                Code::NoBackend,
                "the backend that holds this response is not usable; try again shortly, or send the whole input"
                    .to_owned(),
                SOON,
            ),
            Self::AllOpen(wait) => (
                Code::CircuitOpen,
                format!("every backend of pool `{pool}` has been failing and is resting; try again shortly"),
                wait.max(SOON),
            ),
        };
        Error::new(code, message).retry_in(wait + wait.min(10 * SOON).mul_f64(jitter / 2.0))
    }
}

impl Bound {
    fn name(self) -> &'static str {
        match self {
            Self::Target => "`slo.ttft`",
            Self::Deadline => "the request's timeout",
            Self::MaxWait => "`queue.max_wait`",
            Self::ColdStart => "`queue.cold_start_wait`",
        }
    }
}
