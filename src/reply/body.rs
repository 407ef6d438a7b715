//! The one type that knows when a request is over.
//!
//! Layers do not wrap the body. Each moves its guard into an end hook, so an event costs the same
//! however many features are on. The hooks run exactly once, innermost layer first, and before the
//! last frame leaves: a caller that has its whole answer finds its slot free.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::time::Instant;

use super::{
    alarm::Waiting,
    events::{Events, Step},
    feed::Feed,
    outcome::{End, Outcome, Progress},
};
use crate::error::Error;

/// A large reply leaves in frames of this size, so that its slot is held for as long as its memory.
const MAX_FRAME: usize = 128 << 10;

type Hook = Box<dyn FnOnce(&Outcome) + Send>;

/// A reply's body, boxed so that replies are cheap to move through the layers.
pub struct ReplyBody(Box<Inner>);

struct Inner {
    /// Leaves before anything more is read.
    ready: Bytes,
    state: State,
    streamed: bool,
    progress: Progress,
    hooks: Vec<Hook>,
    first_token: Option<Box<dyn FnOnce() + Send>>,
}

enum State {
    Live(Live),
    /// Nothing follows `ready`.
    Settled(Result<(), Error>),
    Over,
}

/// A reply that is still arriving.
pub(super) struct Live {
    pub feed: Feed,
    /// `None` for bytes that are relayed unread.
    pub events: Option<Events>,
    /// The last step was progress. The wait for more starts when the caller is ready for it.
    pub has_advanced: bool,
}

impl Live {
    pub fn poll_step(&mut self, progress: &mut Progress, cx: &mut Context<'_>) -> Poll<Step> {
        if mem::take(&mut self.has_advanced) {
            self.feed.alarm.wait_for(Waiting::More, Instant::now());
        }
        let chunk = ready!(self.feed.poll_chunk(cx));
        let now = Instant::now();
        let mut step = match (chunk, &mut self.events) {
            (Ok(Some(chunk)), Some(events)) => {
                let before = events.count;
                let step = events.push(chunk, progress, now);
                self.has_advanced = events.count > before && progress.tokens.is_some();
                step
            }
            (Ok(Some(bytes)), None) => {
                self.has_advanced = true;
                // hyper does not poll a body again once its declared length is sent.
                Step { bytes, end: (self.feed.source.remaining() == Some(0)).then_some(Ok(())) }
            }
            (Ok(None), Some(events)) => events.close(progress, now),
            (Ok(None), None) => Step { bytes: Bytes::new(), end: Some(Ok(())) },
            (Err(error), _) => self.fail(Bytes::new(), error),
        };
        if self.has_advanced {
            self.feed.alarm.wait_for(Waiting::More, now);
        }
        if let (None, Err(error)) = (&step.end, self.feed.alarm.check(now)) {
            step = self.fail(step.bytes, error);
        }
        Poll::Ready(step)
    }

    fn fail(&self, bytes: Bytes, error: Error) -> Step {
        match &self.events {
            Some(events) => events.fail(bytes, error),
            None => Step { bytes: Bytes::new(), end: Some(Err(error)) },
        }
    }
}

impl ReplyBody {
    /// A successful reply that is all there.
    pub fn whole(bytes: Bytes, progress: Progress) -> Self {
        Self::new(bytes, State::Settled(Ok(())), progress)
    }

    /// The body that reports `error`.
    pub fn failed(bytes: Bytes, error: Error) -> Self {
        Self::new(bytes, State::Settled(Err(error)), Progress::default())
    }

    /// A reply that has got as far as `first`.
    pub(super) fn live(live: Live, first: Step, progress: Progress) -> Self {
        let streamed = live.events.is_some();
        let mut body = Self::new(Bytes::new(), State::Live(live), progress);
        body.0.streamed = streamed;
        body.0.take(first);
        body
    }

    fn new(ready: Bytes, state: State, progress: Progress) -> Self {
        Self(Box::new(Inner { ready, state, streamed: false, progress, hooks: Vec::new(), first_token: None }))
    }

    pub fn progress(&self) -> &Progress {
        &self.0.progress
    }

    /// Calls `hook` once a token has arrived. Some engines send events before they have begun.
    pub fn on_first_token(&mut self, hook: impl FnOnce() + Send + 'static) {
        match self.0.progress.tokens {
            Some(_) => hook(),
            None => self.0.first_token = Some(Box::new(hook)),
        }
    }

    /// Calls `hook` when the request is over, however it ends.
    pub fn on_end(&mut self, hook: impl FnOnce(&Outcome) + Send + 'static) {
        self.0.hooks.push(Box::new(hook));
    }
}

impl Inner {
    fn take(&mut self, step: Step) {
        if let Some(hook) = self.first_token.take_if(|_| self.progress.tokens.is_some()) {
            hook();
        }
        self.ready = step.bytes;
        let Some(result) = step.end else { return };
        let complete = result.is_ok();
        if let State::Live(live) = mem::replace(&mut self.state, State::Settled(result))
            && complete
        {
            live.feed.source.finish();
        }
    }

    fn end(&mut self) -> Option<End> {
        // Dropping a live source comes first, so that the engine is rid of this request before the
        // slot goes to another.
        let end = match mem::replace(&mut self.state, State::Over) {
            State::Over => return None,
            State::Settled(Err(error)) => End::Failed(error),
            State::Settled(Ok(())) if self.ready.is_empty() => End::Complete,
            State::Settled(Ok(())) | State::Live(_) => End::ClientGone,
        };
        let outcome = Outcome { end, at: Instant::now(), progress: mem::take(&mut self.progress) };
        self.hooks.drain(..).for_each(|hook| hook(&outcome));
        Some(outcome.end)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.end();
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = &mut *self.0;
        while this.ready.is_empty() {
            let State::Live(live) = &mut this.state else {
                // Bytes that are relayed unread have no error event. Breaking the connection says it.
                return Poll::Ready(match this.end() {
                    Some(End::Failed(error)) => Some(Err(error)),
                    _ => None,
                });
            };
            let step = ready!(live.poll_step(&mut this.progress, cx));
            this.take(step);
        }
        let frame = this.ready.split_to(this.ready.len().min(MAX_FRAME));
        if this.ready.is_empty() && matches!(this.state, State::Settled(_)) {
            this.end();
        }
        Poll::Ready(Some(Ok(Frame::data(frame))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.0.state, State::Over)
    }

    fn size_hint(&self) -> SizeHint {
        let remaining = match &self.0.state {
            _ if self.0.streamed => None,
            State::Live(live) => live.feed.source.remaining(),
            State::Settled(_) | State::Over => Some(0),
        };
        remaining
            .map_or_else(SizeHint::default, |remaining| SizeHint::with_exact(remaining + self.0.ready.len() as u64))
    }
}
