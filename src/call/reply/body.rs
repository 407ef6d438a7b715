//! The one type that knows when a request is over.
//!
//! Layers do not wrap the body. Each moves its guard into an end hook, so an event costs the same
//! however many features are on. The hooks run exactly once, innermost layer first, and before the
//! last frame leaves: a caller that has its whole answer finds its slot free.
//!
//! A stream that breaks may be resumed. The hooks of the layers below the one that resumes it then run for the
//! attempt that broke, and those of the next attempt take their place.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body::{Body, Frame, SizeHint};
use tokio::time::Instant;

use super::{
    events::{Events, Failure, Step},
    live::Live,
    outcome::{End, Outcome, Progress},
    splice::{Break, Splice},
};
use crate::{
    call::{buffers::BufferReservation, error::Error},
    protocol::route::{Dialect, Route},
    runtime::cancellation::CancellationToken,
};

/// A large reply leaves in frames of this size, so that its slot is held for as long as its memory.
const MAX_FRAME: usize = 32 << 10;
/// How many layers usually wait for a reply's end.
const HOOKS: usize = 4;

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
    resume: Option<(Route, Box<dyn Resume>)>,
    /// `None` until a stream has broken.
    splice: Option<Box<Splice>>,
    /// How many of the first hooks are the attempt's, in a reply that may be resumed.
    attempts_hooks: usize,
    cut: Option<Cut>,
}

/// What ends a reply from outside.
struct Cut {
    cord: CancellationToken,
    /// `None` unless the reply is a stream of events.
    dialect: Option<Dialect>,
    error: fn() -> Error,
}

/// Finds the rest of a stream that has broken.
pub trait Resume: Send {
    fn resume(self: Box<Self>, broke: Break) -> Mending;
}

pub type Mending = BoxFuture<'static, Sequel>;

pub enum Sequel {
    /// With what resumes it in its turn.
    Rest(ReplyBody, Box<dyn Resume>),
    /// There is no more to make. `input` is an estimate of the prompt's tokens.
    Whole {
        input: u64,
        shows_usage: bool,
    },
    None,
}

/// A reply that is still being made for another request, or has been.
pub(super) trait Replay: Send {
    fn poll_step(&mut self, progress: &mut Progress, cx: &mut Context<'_>) -> Poll<Step>;

    fn remaining(&self) -> Option<u64>;
}

#[expect(clippy::large_enum_variant, reason = "it is boxed already, and each event would follow one more pointer")]
enum State {
    Live(Live),
    /// `ready` is the last of what came before a stream's failure. The charge is for its draft.
    Broken(Failure, Box<Events>, BufferReservation),
    Mending(Failure, Mending),
    Replay(Box<dyn Replay>),
    /// Nothing follows `ready`.
    Settled(Result<(), Error>),
    Over,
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

    /// A reply that another request's generation makes, or has made.
    pub(super) fn replay(reader: Box<dyn Replay>, progress: Progress) -> Self {
        Self::new(Bytes::new(), State::Replay(reader), progress)
    }

    fn new(ready: Bytes, state: State, progress: Progress) -> Self {
        Self(Box::new(Inner {
            ready,
            state,
            streamed: false,
            progress,
            hooks: Vec::with_capacity(HOOKS),
            first_token: None,
            resume: None,
            splice: None,
            attempts_hooks: 0,
            cut: None,
        }))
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

    /// Whether it is a stream of events that are being read.
    pub fn is_stream(&self) -> bool {
        self.0.streamed
    }

    /// Whether it is a stream whose text is being kept.
    pub fn is_resumable(&self) -> bool {
        match &self.0.state {
            State::Live(live) => live.events.as_ref().is_some_and(|events| events.draft.is_some()),
            State::Broken(_, events, _) => events.draft.is_some(),
            _ => false,
        }
    }

    /// Has `resume` asked for the rest, should the stream break. Hooks that are added later see one unbroken reply.
    pub fn resume_with(&mut self, route: Route, resume: Box<dyn Resume>) {
        (self.0.resume, self.0.attempts_hooks) = (Some((route, resume)), self.0.hooks.len());
    }

    /// Ends the reply with `error` when `cord` is pulled, if there is still more to wait for.
    pub fn cut_by(&mut self, cord: CancellationToken, dialect: Option<Dialect>, error: fn() -> Error) {
        self.0.cut = (!matches!(self.0.state, State::Settled(_))).then_some(Cut { cord, dialect, error });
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
        self.ready = self.stitched(step.bytes);
        let Some(result) = step.end else { return };
        self.state = match (mem::replace(&mut self.state, State::Over), result) {
            (State::Live(live), Ok(())) => {
                live.feed.source.finish();
                State::Settled(Ok(()))
            }
            (State::Live(Live { events: Some(events), feed, .. }), Err(failure)) => {
                State::Broken(failure, Box::new(events), feed.charge)
            }
            (_, result) => State::Settled(result.map_err(|failure| failure.error)),
        };
    }

    fn stitched(&mut self, events: Bytes) -> Bytes {
        match &mut self.splice {
            Some(splice) => splice.stitch(events),
            None => events,
        }
    }

    /// Moves on by one step. It is ready with `false` if nothing more will come.
    fn poll_advance(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        if let Some(cut) = self.cut.take_if(|cut| Pin::new(&mut cut.cord).poll(cx).is_ready())
            && !matches!(self.state, State::Settled(_) | State::Over)
        {
            self.give_up(Failure::told((cut.error)(), cut.dialect));
            return Poll::Ready(true);
        }
        match &mut self.state {
            State::Live(live) => {
                let step = ready!(live.poll_step(&mut self.progress, cx));
                self.take(step);
            }
            State::Replay(reader) => {
                let step = ready!(reader.poll_step(&mut self.progress, cx));
                self.take(step);
            }
            State::Broken(..) => self.begin_mending(),
            State::Mending(_, mending) => {
                let sequel = ready!(mending.as_mut().poll(cx));
                self.finish_mending(sequel);
            }
            State::Settled(_) | State::Over => return Poll::Ready(false),
        }
        Poll::Ready(true)
    }

    fn begin_mending(&mut self) {
        let State::Broken(failure, events, charge) = mem::replace(&mut self.state, State::Over) else { return };
        let Some((route, resume)) = self.resume.take() else { return self.give_up(failure) };
        let (end, progress) = (End::Failed(failure.error.clone()), mem::take(&mut self.progress));
        let outcome = Outcome { end, at: Instant::now(), progress };
        self.hooks.drain(..mem::take(&mut self.attempts_hooks)).for_each(|hook| hook(&outcome));
        self.first_token = None;
        let splice = self.splice.get_or_insert_with(|| Box::new(Splice::new(route, charge.new_empty())));
        let mending = resume.resume(splice.broke(&failure.error, outcome.progress, *events, &charge));
        self.state = State::Mending(failure, mending);
    }

    fn finish_mending(&mut self, sequel: Sequel) {
        let (State::Mending(failure, _), Some(splice)) = (mem::replace(&mut self.state, State::Over), &mut self.splice)
        else {
            return;
        };
        match sequel {
            Sequel::Rest(mut rest, resume) => {
                self.resume = Some((splice.route, resume));
                self.ready = splice.stitch(mem::take(&mut rest.0.ready));
                self.attempts_hooks = rest.0.hooks.len();
                self.hooks.splice(..0, mem::take(&mut rest.0.hooks));
                self.state = mem::replace(&mut rest.0.state, State::Over);
                (self.progress, self.first_token) = (mem::take(&mut rest.0.progress), rest.0.first_token.take());
            }
            Sequel::Whole { input, shows_usage } => {
                (self.ready, self.state) = (splice.ending(input, shows_usage), State::Settled(Ok(())));
            }
            Sequel::None => self.give_up(failure),
        }
    }

    fn give_up(&mut self, failure: Failure) {
        self.ready = failure.event;
        self.state = State::Settled(Err(failure.error));
    }

    fn end(&mut self) -> Option<End> {
        // Dropping a live source comes first, so that the engine is rid of this request before the
        // slot goes to another.
        let end = match mem::replace(&mut self.state, State::Over) {
            State::Over => return None,
            State::Settled(Err(error)) | State::Broken(Failure { error, .. }, ..) => End::Failed(error),
            State::Settled(Ok(())) if self.ready.is_empty() => End::Complete,
            State::Settled(Ok(())) | State::Live(_) | State::Mending(..) | State::Replay(_) => End::ClientGone,
        };
        let mut outcome = Outcome { end, at: Instant::now(), progress: mem::take(&mut self.progress) };
        self.hooks.drain(..self.attempts_hooks).for_each(|hook| hook(&outcome));
        self.resume = None;
        if let Some(splice) = self.splice.take() {
            outcome.progress = splice.whole(outcome.progress);
        }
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
            if !ready!(this.poll_advance(cx)) {
                // Bytes that are relayed unread have no error event. Breaking the connection says it.
                return Poll::Ready(match this.end() {
                    Some(End::Failed(error)) => Some(Err(error)),
                    _ => None,
                });
            }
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
            State::Replay(reader) => reader.remaining(),
            State::Broken(..) | State::Mending(..) => None,
            State::Settled(_) | State::Over => Some(0),
        };
        remaining
            .map_or_else(SizeHint::default, |remaining| SizeHint::with_exact(remaining + self.0.ready.len() as u64))
    }
}
