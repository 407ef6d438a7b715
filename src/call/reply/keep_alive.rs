//! The timer that finds a stream silent, and the comment that is sent then.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::{protocol::sse, runtime::timer::poll_until};

pub struct KeepAliveTimer {
    interval: Duration,
    last_sent: Instant,
    /// Whether an event has had an `id` field.
    has_ids: bool,
    timer: Pin<Box<Sleep>>,
}

impl KeepAliveTimer {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self { interval, last_sent: now, has_ids: false, timer: Box::pin(sleep_until(now + interval)) }
    }

    pub fn record_sent(&mut self, events: &[u8]) {
        if !events.is_empty() {
            self.last_sent = Instant::now();
            self.has_ids = self.has_ids || sse::has_id(events);
        }
    }

    /// Resolves to a comment once nothing has been sent for the interval.
    pub fn poll_comment(&mut self, cx: &mut Context<'_>) -> Poll<Bytes> {
        poll_until(self.timer.as_mut(), self.last_sent + self.interval, cx).map(|()| {
            self.last_sent = Instant::now();
            // Simple clients split a stream at blank lines. But after an `id`, OpenAI's Python SDK takes one for an event.
            Bytes::from_static(if self.has_ids { b": keep-alive\n" } else { b": keep-alive\n\n" })
        })
    }
}
