//! The four timeouts of an attempt (connect, first token, idle and total), on one timer.
//!
//! Progress only stores the time, and the timer is moved when it fires early, so an event costs no timer registration.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use crate::{
    call::{
        backend::{Backend, activity::SilenceWatch},
        error::{Code, Error, Fault},
        timeline::Timeline,
    },
    policy::{TimeoutsConfig, units::Time},
    runtime::timer::{StreamTimer, poll_sockets},
};

/// A timer that fires this late shows that the process was paused.
const PAUSE_THRESHOLD: Duration = Duration::from_millis(250);
/// A stream reports its first token to its backend and its timeline, and then at most one token in each such interval.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);
const PROBES_FOR_A_STALL: u32 = 4;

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
    timer: StreamTimer,
    /// Set for a stream, whose tokens are signs of life. With a watch, other signs of life postpone its timeouts.
    backend: Option<(Arc<Backend>, Option<SilenceWatch>)>,
    /// Set for a stream that should never be silent for long.
    timeline: Option<Timeline>,
    /// What `since` was before it was postponed.
    silent_since: Option<Instant>,
    /// When the backend was last told of a token.
    reported: Instant,
    /// Set once the timeout is due, while the runtime takes in what has arrived.
    last_look: Option<BoxFuture<'static, ()>>,
    /// When [`check`](Self::check) first found the timeout due.
    overdue_since: Option<Instant>,
}

impl AttemptTimeouts {
    pub fn new(timeouts: TimeoutsConfig, deadline: Deadline, now: Instant) -> Self {
        Self {
            timeouts,
            deadline,
            waiting: AttemptPhase::WholeReply,
            since: now,
            timer: StreamTimer::default(),
            backend: None,
            timeline: None,
            silent_since: None,
            reported: now,
            last_look: None,
            overdue_since: None,
        }
    }

    /// Makes these the timeouts of a stream from `backend`. One that `may_be_silent` goes on while the engine shows progress.
    pub fn for_stream(&mut self, backend: &Arc<Backend>, timeline: &Timeline, may_be_silent: bool) {
        self.timeline = (!may_be_silent).then(|| timeline.clone());
        self.backend = Some((backend.clone(), may_be_silent.then(|| SilenceWatch::new(backend.clone()))));
    }

    /// Restarts the idle timeout, and records that the engine has made progress.
    pub(super) fn record_token(&mut self, now: Instant) {
        if let Some((backend, _)) = &self.backend
            && (self.waiting == AttemptPhase::FirstToken || now >= self.reported + REPORT_INTERVAL)
        {
            backend.activity.record_progress(now);
            self.timeline.iter().for_each(|timeline| timeline.saw_token(now));
            self.reported = now;
        }
        self.wait_for(AttemptPhase::NextChunk, now);
    }

    /// Starts the timeout for `waiting`.
    pub fn wait_for(&mut self, waiting: AttemptPhase, now: Instant) {
        (self.waiting, self.since) = (waiting, now);
        (self.silent_since, self.last_look, self.overdue_since) = (None, None, None);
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
        loop {
            let (due, now) = (self.due(), Instant::now());
            ready!(self.timer.poll_until(due, now, cx));
            if now >= self.deadline.at {
                break;
            }
            if now >= due + PAUSE_THRESHOLD && self.last_look.is_none() {
                // The gateway itself was paused, and could have seen no progress.
                self.wait_for(self.waiting, now);
            } else if !self.postpone(now) {
                ready!(self.last_look.get_or_insert_with(|| Box::pin(poll_sockets())).as_mut().poll(cx));
                self.last_look = None;
                break;
            }
        }
        Poll::Ready(self.error())
    }

    /// Checks the timeout without the timer, which is never polled while an engine sends without a pause. What had
    /// arrived by then is still read.
    pub(super) fn check(&mut self, now: Instant) -> Result<(), Error> {
        let is_in_time = now < self.due()
            || now < self.deadline.at
                && (self.postpone(now) || now < *self.overdue_since.get_or_insert(now) + PAUSE_THRESHOLD);
        if is_in_time { Ok(()) } else { Err(self.error()) }
    }

    /// If the attempt may be silent and the engine has shown progress lately, counts the timeout from then.
    fn postpone(&mut self, now: Instant) -> bool {
        let (Some((backend, Some(_))), Some(limit)) = (&self.backend, self.limit()) else { return false };
        // However short the timeout, it takes a few probes to see that a counter has stopped.
        let allowed = limit.0.max(PROBES_FOR_A_STALL * backend.probe_interval(self.timeouts));
        let began = *self.silent_since.get_or_insert(self.since);
        let until = backend.activity.silent_since(began) + allowed;
        if self.waiting == AttemptPhase::Connection || until <= now {
            return false;
        }
        (self.since, self.last_look) = (until - limit.0, None);
        true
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
                let fault = if waiting == AttemptPhase::NextChunk || self.silent_since.is_some() {
                    Fault::Caller
                } else {
                    Fault::Backend
                };
                (format!("the request was not done within {total} (`timeouts.total`)"), fault)
            }
        };
        let mut error = Error::new(Code::BackendTimeout, message).blaming(fault);
        error.retries_spent = at_deadline;
        error
    }
}
