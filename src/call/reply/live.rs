//! One attempt's reply, as it arrives.

use std::{
    mem,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    events::{Events, Step, broken},
    outcome::Progress,
    timeouts::Waiting,
    upstream_body::UpstreamBody,
};
use crate::call::{
    buffers::BufferReservation,
    error::{Code, Error, Fault},
};

/// Any stream may keep this much of its text, to be resumed from.
const SMALL_DRAFT: usize = 32 << 10;
/// Any stream may hold an event of this size. A larger one counts against the buffers until the caller has it all.
const SMALL_EVENT: usize = 128 << 10;

/// A reply that is still arriving.
pub(super) struct Live {
    pub feed: UpstreamBody,
    /// `None` for bytes that are relayed unread.
    pub events: Option<Events>,
    /// The last step was progress. The wait for more starts when the caller is ready for it.
    has_advanced: bool,
    /// For a large event that is still arriving.
    large_event: Option<BufferReservation>,
}

impl Live {
    pub fn new(feed: UpstreamBody, events: Option<Events>) -> Self {
        Self { feed, events, has_advanced: false, large_event: None }
    }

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
                if let Some(draft) = &mut events.draft
                    && !self.feed.charge.try_resize(draft.text.capacity().saturating_sub(SMALL_DRAFT))
                {
                    draft.discard();
                }
                self.has_advanced = events.count > before && progress.tokens.is_some();
                let waiting = events.waiting();
                self.charge_for(step, waiting)
            }
            (Ok(Some(bytes)), None) => {
                self.has_advanced = true;
                // hyper does not poll a body again once its declared length is sent.
                Step { bytes, end: (self.feed.source.remaining() == Some(0)).then_some(Ok(())) }
            }
            (Ok(None), Some(events)) => {
                let step = events.close(progress, now);
                self.charge_for(step, 0)
            }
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

    fn charge_for(&mut self, step: Step, waiting: usize) -> Step {
        let charge = &self.feed.charge;
        if waiting <= SMALL_EVENT {
            self.large_event = None;
        } else if !charge.could_fit(waiting) {
            // Another attempt would end the same way.
            let error = broken("sent an event larger than `server.max_buffered`").blaming(Fault::Caller);
            return self.fail(step.bytes, error);
        } else if !self.large_event.get_or_insert_with(|| charge.new_empty()).force_grow_to(waiting) {
            let message = "the gateway has no room for an event this large (`server.max_buffered`); try again shortly";
            return self.fail(step.bytes, Error::new(Code::Overloaded, message).retry_soon());
        }
        Step { bytes: charged(step.bytes, &self.feed.charge), ..step }
    }

    fn fail(&mut self, bytes: Bytes, error: Error) -> Step {
        match &mut self.events {
            Some(events) => events.fail(bytes, error),
            None => Step { bytes: Bytes::new(), end: Some(Err(error.into())) },
        }
    }
}

/// If `events` are large, they count against the buffers of `beside` for as long as they last.
pub fn charged(events: Bytes, beside: &BufferReservation) -> Bytes {
    if events.len() <= SMALL_EVENT {
        return events;
    }
    let mut charge = beside.new_empty();
    charge.grow(events.len());
    charge.attach(events)
}
