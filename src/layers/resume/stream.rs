//! One body made of several attempts' bodies.
//!
//! ```text
//! Streaming --breaks--> Resuming --continued--> Streaming ...
//!                           '--complete, or failed--> the closing events, or an error event
//! ```
//!
//! The layers below see each attempt end. The layers above see one unbroken reply.

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, ready},
};

use super::{
    Resumer, Resumption,
    splice::{self, SentSoFar, Splice},
};
use crate::{
    call::{
        Handler, Served,
        error::Fault,
        reply::{BodySource, BodyStep, BrokenStream, End, Outcome, Progress, ReplyBody, StreamFailure},
    },
    policy::units::round_to_u64,
    protocol::route::Dialect,
};

pub struct ResumableStream<H> {
    resumer: Arc<Resumer<H>>,
    state: ResumeState,
    /// `None` until the stream has broken.
    splice: Option<Box<Splice>>,
    /// Of the last attempt that broke.
    served: Option<Served>,
}

enum ResumeState {
    Streaming(ReplyBody),
    /// The failure is what the caller is told if no attempt continues the stream.
    Resuming(StreamFailure, BoxFuture<'static, Option<Resumption>>),
    Done,
}

impl<H: Handler> ResumableStream<H> {
    pub fn new(first: ReplyBody, resumer: Resumer<H>) -> Self {
        Self { resumer: Arc::new(resumer), state: ResumeState::Streaming(first), splice: None, served: None }
    }

    /// Ends the attempt that broke, which frees its slot, and prepares the next.
    fn begin_resuming(&mut self, failure: StreamFailure, broken: BrokenStream) {
        let ResumeState::Streaming(body) = mem::replace(&mut self.state, ResumeState::Done) else { return };
        let (resumer, mut error) = (self.resumer.clone(), failure.error.clone());
        let Outcome { progress, served, .. } = body.finish(End::Failed(error.clone()));
        resumer.call.timeline.attempt(|attempt| {
            (attempt.failure, attempt.first_token) =
                (Some((&error).into()), progress.tokens.map(|tokens| tokens.first));
        });
        (error.served, self.served) = (served.clone(), served);
        let splice = self
            .splice
            .get_or_insert_with(|| Box::new(Splice::new(resumer.call.route, broken.reservation.new_empty())));
        let resumption = match splice.add_broken(progress, broken) {
            SentSoFar::Everything => ready(Some(Resumption::Complete { tokens: None })).boxed(),
            SentSoFar::Text(sent) if error.fault != Fault::Caller => {
                async move { resumer.resume(error, sent).await }.boxed()
            }
            SentSoFar::Text(..) | SentSoFar::Unresumable => ready(None).boxed(),
        };
        self.state = ResumeState::Resuming(failure, resumption);
    }

    fn finish_resuming(&mut self, resumption: Option<Resumption>) -> BodyStep {
        let call = &self.resumer.call;
        match (mem::replace(&mut self.state, ResumeState::Done), resumption, &mut self.splice) {
            (_, Some(Resumption::Continued { body, tokens }), Some(splice)) => {
                splice.set_tokens(tokens);
                self.state = ResumeState::Streaming(body);
                BodyStep::default()
            }
            (_, Some(Resumption::Complete { tokens }), Some(splice)) => {
                if let Some(tokens) = tokens {
                    splice.set_tokens(tokens);
                }
                let bytes = splice.closing_events(round_to_u64(call.estimate.input), !call.scan.omits_usage());
                BodyStep { bytes, end: Some(Ok(())) }
            }
            (ResumeState::Resuming(failure, _), ..) => BodyStep { bytes: Bytes::new(), end: Some(Err(failure)) },
            _ => BodyStep::default(),
        }
    }
}

impl<H: Handler> BodySource for ResumableStream<H> {
    fn poll_step(&mut self, _: &mut Progress, cx: &mut Context<'_>) -> Poll<BodyStep> {
        Poll::Ready(match &mut self.state {
            ResumeState::Streaming(body) => {
                let mut step = ready!(body.poll_step(cx));
                if let Some(splice) = &mut self.splice {
                    if !splice.still_fits(&body.progress().summary) {
                        let dialect = Dialect::of(self.resumer.call.uri.path());
                        let failure = StreamFailure::with_event(splice::mismatch_error(), Some(dialect));
                        return Poll::Ready(BodyStep { bytes: Bytes::new(), end: Some(Err(failure)) });
                    }
                    step.bytes = splice.rewrite_events(step.bytes);
                }
                if let Some(broken) = body.take_broken()
                    && let Some(Err(failure)) = step.end.take()
                {
                    self.begin_resuming(failure, broken);
                }
                step
            }
            ResumeState::Resuming(_, resumption) => {
                let resumption = ready!(resumption.poll_unpin(cx));
                self.finish_resuming(resumption)
            }
            ResumeState::Done => BodyStep { bytes: Bytes::new(), end: Some(Ok(())) },
        })
    }

    fn remaining(&self) -> Option<u64> {
        None
    }

    fn close(self: Box<Self>, outcome: &mut Outcome) {
        let (progress, served) = match self.state {
            ResumeState::Streaming(body) => {
                let last = body.finish(outcome.end.clone());
                (last.progress, last.served)
            }
            ResumeState::Resuming(..) | ResumeState::Done => (Progress::default(), self.served),
        };
        outcome.progress = match self.splice {
            Some(splice) => splice.whole(progress),
            None => progress,
        };
        // The layers above may have marked the first attempt's reply as a fallback's.
        let is_fallback = outcome.served.as_ref().is_some_and(|served| served.is_fallback);
        outcome.served = served.map(|served| Served { is_fallback: is_fallback || served.is_fallback, ..served });
    }
}
