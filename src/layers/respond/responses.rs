//! Follows a Responses stream as its caller sees it, so that a failure can be reported with the response's id and the next
//! sequence numbers. Clients check both, and only here are they known whichever layer the failure comes from.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use serde_json::Value;

use crate::{
    call::reply::{BodySource, BodyStep, Outcome, Progress, ReplyBody, StreamFailure},
    protocol::{envelope, reply::ReplySummary, sse},
};

pub struct ResponsesStream {
    body: ReplyBody,
    id: Option<String>,
    sequence: Option<u64>,
}

impl ResponsesStream {
    pub fn new(body: ReplyBody) -> Self {
        Self { body, id: None, sequence: None }
    }

    /// Replaces the error event at the end of `events`.
    fn fail(&mut self, events: &[u8], failure: &mut StreamFailure) -> Option<Bytes> {
        let (frame, event) = sse::events(events).last()?;
        let event: Value = serde_json::from_slice(&event.data).ok()?;
        let before = &events[..frame.start];
        let sequence = last_sequence(before).or(self.sequence).map_or(0, |last| last.saturating_add(1));
        let id = self.id.take().unwrap_or_else(|| format!("resp_{:032x}", fastrand::u128(..)));
        failure.event = envelope::response_failure(&event, &id, sequence);
        Some(Bytes::copy_from_slice(before))
    }
}

impl BodySource for ResponsesStream {
    fn poll_step(&mut self, _: &mut Progress, cx: &mut Context<'_>) -> Poll<BodyStep> {
        let mut step = ready!(self.body.poll_step(cx));
        if self.id.is_none() && self.sequence.is_none() {
            self.id = response_id(&step.bytes);
        }
        if let Some(Err(failure)) = &mut step.end {
            let events = [&step.bytes[..], &failure.event].concat();
            step.bytes = self.fail(&events, failure).unwrap_or(step.bytes);
        } else {
            self.sequence = last_sequence(&step.bytes).or(self.sequence);
        }
        Poll::Ready(step)
    }

    fn remaining(&self) -> Option<u64> {
        None
    }

    fn close(self: Box<Self>, outcome: &mut Outcome) {
        self.body.finish_into(outcome);
    }
}

/// The id in `response.created`. That event may have arrived only in part, but the id is near its start.
fn response_id(events: &[u8]) -> Option<String> {
    let start = &events[memchr::memmem::find(events, b"data:")? + "data:".len()..];
    ReplySummary::from_body_start(start).id
}

fn last_sequence(events: &[u8]) -> Option<u64> {
    const NAME: &[u8] = br#""sequence_number":"#;
    let rest = events[memchr::memmem::rfind(events, NAME)? + NAME.len()..].trim_ascii_start();
    str::from_utf8(&rest[..rest.iter().take_while(|byte| byte.is_ascii_digit()).count()]).ok()?.parse().ok()
}
