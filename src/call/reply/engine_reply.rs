//! One attempt's reply while it arrives from the engine, under its timeouts and the bounds on memory.

use std::{
    mem,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    events::{BodyStep, EventStream, engine_failure},
    outcome::Progress,
    timeouts::AttemptPhase,
    upstream_body::UpstreamBody,
};
use crate::call::{
    buffers::BufferReservation,
    error::{Code, Error, Fault},
};

/// A stream may keep this much of its text for resuming without reserving buffer memory.
const UNRESERVED_TEXT_BYTES: usize = 32 << 10;
/// An event up to this size needs no reservation. A larger one counts against `server.max_buffered` until the caller
/// has all of it.
const UNRESERVED_EVENT_BYTES: usize = 128 << 10;

/// A reply that is still arriving.
pub(super) struct EngineReply {
    pub upstream: UpstreamBody,
    /// `None` for bytes that are relayed unread.
    pub events: Option<EventStream>,
    /// The last step made progress. The idle timeout restarts at the next poll, so a slow caller's time is not counted
    /// against the engine.
    has_advanced: bool,
    /// The memory of a large event that is still arriving.
    large_event: Option<BufferReservation>,
}

impl EngineReply {
    pub fn new(upstream: UpstreamBody, events: Option<EventStream>) -> Self {
        Self { upstream, events, has_advanced: false, large_event: None }
    }

    pub fn poll_step(&mut self, progress: &mut Progress, cx: &mut Context<'_>) -> Poll<BodyStep> {
        if mem::take(&mut self.has_advanced) {
            self.upstream.timeouts.wait_for(AttemptPhase::NextChunk, Instant::now());
        }
        let chunk = ready!(self.upstream.poll_chunk(cx));
        let now = Instant::now();
        let mut step = match (chunk, &mut self.events) {
            (Ok(Some(chunk)), Some(events)) => {
                let (before, prefilled) = (events.count, progress.summary.prefilled);
                let mut step = events.push(chunk, progress, now);
                events.correct_usage(&mut step.bytes, progress);
                if progress.summary.prefilled > prefilled {
                    self.upstream.timeouts.wait_for(AttemptPhase::FirstToken, now);
                }
                if let Some(partial_answer) = &mut events.partial_answer
                    && !self
                        .upstream
                        .reservation
                        .try_resize(partial_answer.text.capacity().saturating_sub(UNRESERVED_TEXT_BYTES))
                {
                    partial_answer.discard();
                }
                self.has_advanced = events.count > before && progress.tokens.is_some();
                let waiting = events.waiting();
                self.reserve_for(step, waiting)
            }
            (Ok(Some(bytes)), None) => {
                self.has_advanced = true;
                // hyper does not poll a body again once its declared length is sent.
                BodyStep { bytes, end: (self.upstream.remaining() == Some(0)).then_some(Ok(())) }
            }
            (Ok(None), Some(events)) => {
                let mut step = events.close(progress, now);
                events.correct_usage(&mut step.bytes, progress);
                self.reserve_for(step, 0)
            }
            (Ok(None), None) => BodyStep { bytes: Bytes::new(), end: Some(Ok(())) },
            (Err(error), _) => self.fail(Bytes::new(), error),
        };
        if self.has_advanced {
            self.upstream.timeouts.record_token(now);
        }
        if let (None, Err(error)) = (&step.end, self.upstream.timeouts.check(now)) {
            step = self.fail(step.bytes, error);
        }
        Poll::Ready(step)
    }

    /// Reserves memory for the step's events and for the `waiting` bytes of an unfinished one, or fails the stream.
    fn reserve_for(&mut self, step: BodyStep, waiting: usize) -> BodyStep {
        let reservation = &self.upstream.reservation;
        if waiting <= UNRESERVED_EVENT_BYTES {
            self.large_event = None;
        } else if !reservation.could_fit(waiting) {
            // Another attempt would end the same way.
            let error = engine_failure("sent an event larger than `server.max_buffered`").blaming(Fault::Caller);
            return self.fail(step.bytes, error);
        } else if !self.large_event.get_or_insert_with(|| reservation.new_empty()).force_grow_to(waiting) {
            let message = "the gateway has no room for an event this large (`server.max_buffered`); try again shortly";
            return self.fail(step.bytes, Error::new(Code::Overloaded, message).retry_soon());
        }
        BodyStep { bytes: with_reservation(step.bytes, &self.upstream.reservation), ..step }
    }

    fn fail(&mut self, bytes: Bytes, error: Error) -> BodyStep {
        match &mut self.events {
            Some(events) => events.fail(bytes, error),
            None => BodyStep { bytes: Bytes::new(), end: Some(Err(error.into())) },
        }
    }
}

/// Makes large `events` count against the same buffer budget as `beside`, until they are dropped.
pub fn with_reservation(events: Bytes, beside: &BufferReservation) -> Bytes {
    if events.len() <= UNRESERVED_EVENT_BYTES {
        return events;
    }
    let mut reservation = beside.new_empty();
    reservation.grow(events.len());
    reservation.attach(events)
}
