//! The timer that finds a stream silent, and the comment that is sent then.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::Instant;

use crate::{protocol::sse, runtime::timer::StreamTimer};

pub struct KeepAliveTimer {
    interval: Duration,
    last_sent: Instant,
    /// Whether something has been sent since `last_sent` was set.
    has_sent: bool,
    /// Whether an event has had an `id` field.
    has_ids: bool,
    timer: StreamTimer,
}

impl KeepAliveTimer {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self { interval, last_sent: now, has_sent: false, has_ids: false, timer: StreamTimer::default() }
    }

    pub fn record_sent(&mut self, events: &[u8]) {
        if !events.is_empty() {
            self.has_sent = true;
            self.has_ids = self.has_ids || sse::has_id(events);
        }
    }

    /// Resolves to a comment once nothing has been sent for the interval.
    pub fn poll_comment(&mut self, cx: &mut Context<'_>) -> Poll<Bytes> {
        let now = Instant::now();
        if std::mem::take(&mut self.has_sent) {
            self.last_sent = now;
        }
        self.timer.poll_until(self.last_sent + self.interval, now, cx).map(|()| {
            self.last_sent = now;
            // Simple clients split a stream at blank lines. But after an `id`, OpenAI's Python SDK takes one for an event.
            Bytes::from_static(if self.has_ids { b": keep-alive\n" } else { b": keep-alive\n\n" })
        })
    }
}
