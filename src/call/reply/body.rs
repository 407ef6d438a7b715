//! A reply's body: the one type that knows when a request is over.
//!
//! tower's middleware ends at a response's headers, so it cannot bound a stream. Here a layer moves its guard into an
//! end hook instead of wrapping the body, so an event costs the same however many features are on. The hooks run exactly
//! once, innermost layer first, and before the last frame leaves: a caller that has its whole answer finds its slot free.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{
    KeepAliveTimer,
    engine_reply::EngineReply,
    events::{BodyStep, StreamFailure},
    outcome::{End, Outcome, Progress},
};
use crate::{
    call::{Served, buffers::BufferReservation, error::Error},
    protocol::{reply::PartialAnswer, route::Dialect},
    runtime::cancellation::CancellationToken,
};

/// A large reply leaves in frames of this size, so that its slot is held for as long as its memory.
const MAX_FRAME_BYTES: usize = 32 << 10;
/// How many layers usually wait for a reply's end.
const USUAL_HOOKS: usize = 4;

type EndHook = Box<dyn FnOnce(&Outcome) + Send>;

/// A reply's body, boxed so that replies are cheap to move through the layers.
pub struct ReplyBody(Box<BodyState>);

struct BodyState {
    /// Bytes that are sent before anything more is read.
    ready: Bytes,
    origin: BodyOrigin,
    /// How the reply ends, once that is known. Nothing but a failure's event then follows `ready`.
    result: Option<Result<(), StreamFailure>>,
    /// The end hooks have run.
    has_ended: bool,
    is_stream: bool,
    progress: Progress,
    served: Option<Served>,
    /// Set when a stream breaks.
    broken: Option<Box<BrokenStream>>,
    read_timeout: Option<ReadTimeout>,
    end_hooks: SmallVec<[EndHook; USUAL_HOOKS]>,
    first_token_hook: Option<Box<dyn FnOnce() + Send>>,
    cancellation: Option<BodyCancellation>,
    keep_alive: Option<KeepAliveTimer>,
}

/// Where the rest of a body comes from.
#[expect(clippy::large_enum_variant, reason = "it is boxed already, and each event would follow one more pointer")]
enum BodyOrigin {
    Engine(EngineReply),
    Layer(Box<dyn BodySource>),
    None,
}

/// What ends a reply from outside.
struct BodyCancellation {
    token: CancellationToken,
    /// `None` unless the reply is a stream of events.
    dialect: Option<Dialect>,
    error: fn() -> Error,
}

/// A body that a layer produces from other bodies: a generation that is shared, or a stream that may be resumed.
pub trait BodySource: Send {
    /// The next bytes. It is not called again after a step that has an `end`.
    fn poll_step(&mut self, progress: &mut Progress, cx: &mut Context<'_>) -> Poll<BodyStep>;

    /// How many bytes are still to come, if that is known.
    fn remaining(&self) -> Option<u64>;

    /// Called when the request is over, however it ends. It may amend the `outcome` before the end hooks see it.
    fn close(self: Box<Self>, _outcome: &mut Outcome) {}
}

/// What a broken stream had sent.
pub struct BrokenStream {
    /// `None` if the text was not kept.
    pub partial_answer: Option<PartialAnswer>,
    pub has_shown_usage: bool,
    /// For the partial answer's memory.
    pub reservation: BufferReservation,
}

/// How long a caller may leave a reply unread before it is disconnected.
#[derive(Debug, Clone, Copy)]
pub struct ReadTimeout {
    pub idle: Duration,
    pub deadline: Instant,
}

impl ReplyBody {
    /// A successful reply that is all there.
    pub fn whole(bytes: Bytes, progress: Progress) -> Self {
        Self::new(bytes, BodyOrigin::None, Some(Ok(())), progress)
    }

    /// The body that reports `error`.
    pub fn failed(bytes: Bytes, error: Error) -> Self {
        Self::new(bytes, BodyOrigin::None, Some(Err(error.into())), Progress::default())
    }

    /// An engine's reply that has got as far as `first`.
    pub(super) fn from_engine(engine: EngineReply, first: BodyStep, progress: Progress) -> Self {
        let is_stream = engine.events.is_some();
        let mut body = Self::new(Bytes::new(), BodyOrigin::Engine(engine), None, progress);
        body.0.is_stream = is_stream;
        body.0.apply(first);
        body
    }

    /// A body that a layer produces.
    pub fn from_source(source: Box<dyn BodySource>, progress: Progress) -> Self {
        Self::new(Bytes::new(), BodyOrigin::Layer(source), None, progress)
    }

    /// Puts a layer's source between this body and the caller. The end hooks added so far stay with the inner body.
    pub fn wrap(self, source: impl FnOnce(Self) -> Box<dyn BodySource>) -> Self {
        let (progress, served, is_stream) = (self.0.progress.clone(), self.0.served.clone(), self.0.is_stream);
        let read_timeout = self.0.read_timeout;
        let mut outer = Self::from_source(source(self), progress);
        (outer.0.served, outer.0.is_stream, outer.0.read_timeout) = (served, is_stream, read_timeout);
        outer
    }

    fn new(ready: Bytes, origin: BodyOrigin, result: Option<Result<(), StreamFailure>>, progress: Progress) -> Self {
        Self(Box::new(BodyState {
            ready,
            origin,
            result,
            has_ended: false,
            is_stream: false,
            progress,
            served: None,
            broken: None,
            read_timeout: None,
            end_hooks: SmallVec::new(),
            first_token_hook: None,
            cancellation: None,
            keep_alive: None,
        }))
    }

    pub fn progress(&self) -> &Progress {
        &self.0.progress
    }

    /// The error that it reports, if it is known to have failed.
    pub fn failure(&self) -> Option<&Error> {
        self.0.result.as_ref()?.as_ref().err().map(|failure| &failure.error)
    }

    pub fn served(&self) -> Option<&Served> {
        self.0.served.as_ref()
    }

    pub fn served_mut(&mut self) -> &mut Option<Served> {
        &mut self.0.served
    }

    pub fn read_timeout(&self) -> Option<ReadTimeout> {
        self.0.read_timeout
    }

    pub fn set_read_timeout(&mut self, timeout: ReadTimeout) {
        self.0.read_timeout = Some(timeout);
    }

    /// Whether it is a stream of events that the gateway reads.
    pub fn is_stream(&self) -> bool {
        self.0.is_stream
    }

    /// The text of a stream so far, if that is being kept. Taking it stops the keeping.
    pub fn partial_answer_mut(&mut self) -> Option<&mut Option<PartialAnswer>> {
        match (&mut self.0.origin, &mut self.0.broken) {
            (BodyOrigin::Engine(engine), _) => engine.events.as_mut().map(|events| &mut events.partial_answer),
            (_, broken) => broken.as_mut().map(|broken| &mut broken.partial_answer),
        }
    }

    /// Calls `hook` once a token has arrived. Some engines send events before they have begun.
    pub fn on_first_token(&mut self, hook: impl FnOnce() + Send + 'static) {
        match self.0.progress.tokens {
            Some(_) => hook(),
            None => self.0.first_token_hook = Some(Box::new(hook)),
        }
    }

    /// Calls `hook` when the request is over, however it ends.
    pub fn on_end(&mut self, hook: impl FnOnce(&Outcome) + Send + 'static) {
        self.0.end_hooks.push(Box::new(hook));
    }

    /// Ends the reply with `error` when `token` is cancelled, if there is still more to wait for.
    pub fn cancel_on(&mut self, token: CancellationToken, dialect: Option<Dialect>, error: fn() -> Error) {
        self.0.cancellation = self.0.result.is_none().then_some(BodyCancellation { token, dialect, error });
    }

    /// Whether how it ends is known, with nothing more to wait for.
    pub fn is_settled(&self) -> bool {
        self.0.result.is_some()
    }

    /// Sends a comment whenever `timer` finds the stream silent. The body must be whole events.
    pub fn keep_alive(&mut self, mut timer: KeepAliveTimer) {
        timer.record_sent(&self.0.ready);
        self.0.keep_alive = Some(timer);
    }

    /// Ends a wrapped body as its wrapper has ended, and hands on what it observed.
    pub fn finish_into(self, outcome: &mut Outcome) {
        *outcome = self.finish(outcome.end.clone());
    }

    /// Reads a body that a layer has [wrapped](Self::wrap). A failure's event is left in the step's `end`, and the
    /// end hooks wait for [`finish`](Self::finish).
    pub fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<BodyStep> {
        let this = &mut *self.0;
        if this.ready.is_empty() && this.result.is_none() {
            ready!(this.poll_origin(cx));
        }
        Poll::Ready(BodyStep { bytes: mem::take(&mut this.ready), end: this.result.take() })
    }

    /// After a step that failed, what the stream had sent.
    pub fn take_broken(&mut self) -> Option<BrokenStream> {
        self.0.broken.take().map(|broken| *broken)
    }

    /// Ends a wrapped body, and runs its end hooks.
    pub fn finish(mut self, end: End) -> Outcome {
        self.0.finish(end)
    }
}

impl Default for ReplyBody {
    fn default() -> Self {
        Self::whole(Bytes::new(), Progress::default())
    }
}

impl BodyState {
    /// Moves on by one step, which may have no bytes.
    fn poll_origin(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(cancelled) = self.cancellation.take_if(|it| Pin::new(&mut it.token).poll(cx).is_ready()) {
            self.result = Some(Err(StreamFailure::with_event((cancelled.error)(), cancelled.dialect)));
            return Poll::Ready(());
        }
        let step = match &mut self.origin {
            BodyOrigin::Engine(engine) => engine.poll_step(&mut self.progress, cx),
            BodyOrigin::Layer(source) => source.poll_step(&mut self.progress, cx),
            BodyOrigin::None => Poll::Ready(BodyStep { bytes: Bytes::new(), end: Some(Ok(())) }),
        };
        let step = match (step, &mut self.keep_alive) {
            (step, None) => ready!(step),
            (Poll::Pending, Some(timer)) => BodyStep { bytes: ready!(timer.poll_comment(cx)), end: None },
            (Poll::Ready(step), Some(timer)) => {
                timer.record_sent(&step.bytes);
                step
            }
        };
        self.apply(step);
        Poll::Ready(())
    }

    fn apply(&mut self, step: BodyStep) {
        if let Some(hook) = self.first_token_hook.take_if(|_| self.progress.tokens.is_some()) {
            hook();
        }
        self.ready = step.bytes;
        let Some(result) = step.end else { return };
        match mem::replace(&mut self.origin, BodyOrigin::None) {
            BodyOrigin::Engine(engine) if result.is_ok() => engine.upstream.source.finish(),
            BodyOrigin::Engine(EngineReply { events: Some(events), upstream, .. }) => {
                let (partial_answer, has_shown_usage) = (events.partial_answer, events.has_shown_usage);
                self.broken =
                    Some(Box::new(BrokenStream { partial_answer, has_shown_usage, reservation: upstream.reservation }));
            }
            layer @ BodyOrigin::Layer(_) => self.origin = layer,
            BodyOrigin::Engine(_) | BodyOrigin::None => {}
        }
        self.result = Some(result);
    }

    /// Whether the caller has been handed every byte.
    fn is_exhausted(&self) -> bool {
        self.ready.is_empty()
            && self
                .result
                .as_ref()
                .is_some_and(|result| result.as_ref().err().is_none_or(|failure| failure.event.is_empty()))
    }

    /// Ends the request, unless it has ended before.
    fn end(&mut self) -> Option<End> {
        if self.has_ended {
            return None;
        }
        let end = match self.result.replace(Ok(())) {
            Some(Err(failure)) => End::Failed(failure.error),
            Some(Ok(())) if self.ready.is_empty() => End::Complete,
            Some(Ok(())) | None => End::ClientGone,
        };
        Some(self.finish(end).end)
    }

    fn finish(&mut self, end: End) -> Outcome {
        self.has_ended = true;
        let (progress, served) = (mem::take(&mut self.progress), self.served.take());
        let mut outcome = Outcome { end, at: Instant::now(), progress, served };
        // The engine's connection is closed first, so that it is rid of this request before the slot goes to another.
        if let BodyOrigin::Layer(source) = mem::replace(&mut self.origin, BodyOrigin::None) {
            source.close(&mut outcome);
        }
        self.broken = None;
        self.end_hooks.drain(..).for_each(|hook| hook(&outcome));
        outcome
    }
}

impl Drop for BodyState {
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
            match &mut this.result {
                None => ready!(this.poll_origin(cx)),
                Some(Err(failure)) if !failure.event.is_empty() => this.ready = mem::take(&mut failure.event),
                // Bytes that are relayed unread have no error event, so a failure breaks the connection instead.
                Some(_) => {
                    return Poll::Ready(if let Some(End::Failed(error)) = this.end() {
                        Some(Err(error))
                    } else {
                        None
                    });
                }
            }
        }
        let frame = this.ready.split_to(this.ready.len().min(MAX_FRAME_BYTES));
        if this.is_exhausted() {
            this.end();
        }
        Poll::Ready(Some(Ok(Frame::data(frame))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.has_ended
    }

    fn size_hint(&self) -> SizeHint {
        let remaining = match &self.0.origin {
            _ if self.0.is_stream => None,
            _ if self.0.result.is_some() => Some(0),
            BodyOrigin::Engine(engine) => engine.upstream.remaining(),
            BodyOrigin::Layer(source) => source.remaining(),
            BodyOrigin::None => Some(0),
        };
        remaining
            .map_or_else(SizeHint::default, |remaining| SizeHint::with_exact(remaining + self.0.ready.len() as u64))
    }
}
