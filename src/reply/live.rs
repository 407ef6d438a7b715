//! One attempt's reply, as it arrives.

use std::{
    mem,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    alarm::Waiting,
    events::{Events, Step},
    feed::Feed,
    outcome::Progress,
};
use crate::error::Error;

/// Any stream may keep this much of its text, to be resumed from.
const SMALL_DRAFT: usize = 32 << 10;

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
                if let Some(draft) = &mut events.draft
                    && !self.feed.charge.cover(draft.text.capacity().saturating_sub(SMALL_DRAFT))
                {
                    draft.give_up();
                }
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
            None => Step { bytes: Bytes::new(), end: Some(Err(error.into())) },
        }
    }
}
