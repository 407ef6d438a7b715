//! The four timeouts of an attempt, on one timer.
//!
//! Progress only notes the time, so an event costs no timer registration.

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
    /// The caller chose it. Missing it is then no evidence against an engine.
    pub by_caller: bool,
}

/// What an attempt is waiting for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    Connection,
    /// A reply that is not streamed sends nothing until it is done, so only the deadline applies.
    WholeReply,
    FirstToken,
    More,
}

pub struct AttemptTimeouts {
    timeouts: TimeoutsConfig,
    deadline: Deadline,
    waiting: Waiting,
    since: Instant,
    timer: Pin<Box<Sleep>>,
}

impl AttemptTimeouts {
    pub fn new(timeouts: TimeoutsConfig, deadline: Deadline, now: Instant) -> Self {
        Self { timeouts, deadline, waiting: Waiting::WholeReply, since: now, timer: Box::pin(sleep_until(deadline.at)) }
    }

    pub fn wait_for(&mut self, waiting: Waiting, now: Instant) {
        (self.waiting, self.since) = (waiting, now);
    }

    /// A stream has begun, whatever the request asked for.
    pub(super) fn expect_tokens(&mut self, now: Instant) {
        if self.waiting != Waiting::FirstToken {
            self.wait_for(Waiting::FirstToken, now);
        }
    }

    /// Runs `future` until the alarm rings.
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

    /// For an engine that sends so fast that nobody ever waits on the timer.
    pub(super) fn check(&self, now: Instant) -> Result<(), Error> {
        if now < self.due() { Ok(()) } else { Err(self.error()) }
    }

    fn limit(&self) -> Option<Time> {
        match self.waiting {
            Waiting::Connection => Some(self.timeouts.connect),
            Waiting::WholeReply => None,
            Waiting::FirstToken => Some(self.timeouts.first_token),
            Waiting::More => Some(self.timeouts.idle),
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
            Waiting::Connection if !at_deadline => {
                (format!("could not connect to the engine within {connect} (`timeouts.connect`)"), Fault::Gone)
            }
            Waiting::FirstToken if !at_deadline => {
                (format!("the engine sent no token within {first_token} (`timeouts.first_token`)"), Fault::Backend)
            }
            Waiting::More if !at_deadline => {
                (format!("the engine sent nothing more for {idle} (`timeouts.idle`)"), Fault::Backend)
            }
            // An engine that is still producing has only been asked for too much.
            waiting => {
                let fault = if waiting == Waiting::More { Fault::Caller } else { Fault::Backend };
                (format!("the request was not done within {total} (`timeouts.total`)"), fault)
            }
        };
        let mut error = Error::new(Code::BackendTimeout, message).blaming(fault);
        error.retries_spent = at_deadline;
        error
    }
}
