//! The four timeouts of an attempt (connect, first token, idle and total), on one timer.
//!
//! Progress only stores the time, and the timer is moved when it fires early, so an event costs no timer registration.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll},
};

use tokio::time::{Instant, Sleep, sleep_until};

use crate::{
    call::error::{Code, Error, Fault},
    policy::{TimeoutsConfig, units::Time},
    runtime::timer::poll_until,
};

/// When the whole request must be over.
#[derive(Debug, Clone, Copy)]
pub struct Deadline {
    pub at: Instant,
    /// The caller set it, with `x-sluicegate-timeout`. Missing it then does not count against the backend.
    pub by_caller: bool,
}

/// What an attempt is waiting for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AttemptPhase {
    Connection,
    /// A reply that is not streamed sends nothing until it is done, so only the deadline applies.
    WholeReply,
    FirstToken,
    NextChunk,
}

pub struct AttemptTimeouts {
    timeouts: TimeoutsConfig,
    deadline: Deadline,
    waiting: AttemptPhase,
    since: Instant,
    timer: Pin<Box<Sleep>>,
}

impl AttemptTimeouts {
    pub fn new(timeouts: TimeoutsConfig, deadline: Deadline, now: Instant) -> Self {
        Self {
            timeouts,
            deadline,
            waiting: AttemptPhase::WholeReply,
            since: now,
            timer: Box::pin(sleep_until(deadline.at)),
        }
    }

    /// Starts the timeout for `waiting`.
    pub fn wait_for(&mut self, waiting: AttemptPhase, now: Instant) {
        (self.waiting, self.since) = (waiting, now);
    }

    /// Starts the first-token timeout if it is not running, for an engine that streams though it was not asked to.
    pub(super) fn expect_tokens(&mut self, now: Instant) {
        if self.waiting != AttemptPhase::FirstToken {
            self.wait_for(AttemptPhase::FirstToken, now);
        }
    }

    /// Runs `future` until the current timeout expires.
    pub async fn bound<T>(&mut self, future: impl Future<Output = T>) -> Result<T, Error> {
        let mut future = pin!(future);
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => self.poll(cx).map(Err),
        })
        .await
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let due = self.due();
        poll_until(self.timer.as_mut(), due, cx).map(|()| self.error())
    }

    /// Checks the timeout without the timer, which is never polled while an engine sends without a pause.
    pub(super) fn check(&self, now: Instant) -> Result<(), Error> {
        if now < self.due() { Ok(()) } else { Err(self.error()) }
    }

    fn limit(&self) -> Option<Time> {
        match self.waiting {
            AttemptPhase::Connection => Some(self.timeouts.connect),
            AttemptPhase::WholeReply => None,
            AttemptPhase::FirstToken => Some(self.timeouts.first_token),
            AttemptPhase::NextChunk => Some(self.timeouts.idle),
        }
    }

    fn due(&self) -> Instant {
        self.limit().map_or(self.deadline.at, |limit| self.deadline.at.min(self.since + limit.0))
    }

    fn error(&self) -> Error {
        let TimeoutsConfig { connect, first_token, idle, total } = self.timeouts;
        let at_deadline = self.due() == self.deadline.at;
        let (message, fault) = match self.waiting {
            _ if at_deadline && self.deadline.by_caller => {
                ("the request was not done within its `x-sluicegate-timeout`".to_owned(), Fault::Caller)
            }
            AttemptPhase::Connection if !at_deadline => {
                (format!("could not connect to the engine within {connect} (`timeouts.connect`)"), Fault::Gone)
            }
            AttemptPhase::FirstToken if !at_deadline => {
                (format!("the engine sent no token within {first_token} (`timeouts.first_token`)"), Fault::Backend)
            }
            AttemptPhase::NextChunk if !at_deadline => {
                (format!("the engine sent nothing more for {idle} (`timeouts.idle`)"), Fault::Backend)
            }
            // An engine that is still producing is not at fault: the caller asked for more than fits in the time.
            waiting => {
                let fault = if waiting == AttemptPhase::NextChunk { Fault::Caller } else { Fault::Backend };
                (format!("the request was not done within {total} (`timeouts.total`)"), fault)
            }
        };
        let mut error = Error::new(Code::BackendTimeout, message).blaming(fault);
        error.retries_spent = at_deadline;
        error
    }
}
