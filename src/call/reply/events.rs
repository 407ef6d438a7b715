//! Reads a stream of server-sent events as it is relayed: counts tokens, finds usage, and notices errors and the end.
//!
//! Only whole events are passed on, so an error event can always follow, and the caller receives the same bytes however
//! the reads were split. A read that holds whole events is passed on without being copied.

use std::mem;

use bytes::{Bytes, BytesMut};
use tokio::time::Instant;

use super::outcome::Progress;
use crate::{
    call::error::{Code, Error},
    protocol::{
        envelope,
        envelope::ErrorEnvelope,
        event_template::EventTemplate,
        reply::{PartialAnswer, PayloadKind},
        route::Dialect,
        sse,
        sse::SseEvent,
    },
};

/// The last event of a Responses stream repeats the whole answer, so this is generous.
const MAX_EVENT_BYTES: usize = 8 << 20;

/// How to read an answer, going by its request.
#[derive(Debug, Clone, Copy)]
pub struct AnswerFormat {
    pub dialect: Dialect,
    /// Whether to remove the usage chunk, which the gateway asked for and the caller did not.
    pub hide_usage: bool,
    /// How many choices a complete answer has.
    pub choices: u32,
    /// Whether to keep the text, for resuming.
    pub keep_text: bool,
}

/// The state of one event stream.
pub struct EventStream {
    dialect: Dialect,

    hide_usage: bool,
    choices: u32,
    /// The start of an event whose end has not arrived.
    unfinished: BytesMut,
    template: EventTemplate,
    /// How many events have been read, not counting comments and heartbeats.
    pub count: u64,
    /// The answer so far. `None` if the stream will not be resumed.
    pub partial_answer: Option<PartialAnswer>,
    /// Whether the caller has been sent the usage chunk.
    pub has_shown_usage: bool,
}

/// The next bytes for the caller, and how the reply ends if these are the last.
#[derive(Default)]
pub struct BodyStep {
    pub bytes: Bytes,
    pub end: Option<Result<(), StreamFailure>>,
}

/// An error that ends a reply which has begun.
pub struct StreamFailure {
    pub error: Error,
    /// The error event for the caller, unless the stream is resumed. It is empty if the reply is not a stream.
    pub event: Bytes,
}

impl StreamFailure {
    /// A failure with an error event in `dialect`, or with none if the reply is not a stream.
    pub fn with_event(error: Error, dialect: Option<Dialect>) -> Self {
        let envelope =
            |dialect| ErrorEnvelope { dialect, status: error.status, code: error.code.name(), message: &error.message };
        Self { event: dialect.map(|dialect| envelope(dialect).event()).unwrap_or_default(), error }
    }
}

impl From<Error> for StreamFailure {
    fn from(error: Error) -> Self {
        Self { error, event: Bytes::new() }
    }
}

impl EventStream {
    pub fn new(AnswerFormat { dialect, hide_usage, choices, keep_text }: AnswerFormat) -> Self {
        Self {
            dialect,
            hide_usage,
            choices,
            unfinished: BytesMut::new(),
            template: EventTemplate::default(),
            count: 0,
            partial_answer: keep_text.then(PartialAnswer::default),
            has_shown_usage: false,
        }
    }

    /// How many bytes have arrived of an event that has not ended.
    pub fn waiting(&self) -> usize {
        self.unfinished.len()
    }

    /// Reads the next `chunk` from the engine, and returns the whole events that it completes.
    pub fn push(&mut self, chunk: Bytes, progress: &mut Progress, now: Instant) -> BodyStep {
        let bytes = if self.unfinished.is_empty() {
            if let Some(text) = self.template.match_text(&chunk) {
                self.partial_answer.iter_mut().for_each(|partial_answer| partial_answer.push_text(text));
                progress.token(now);
                self.count += 1;
                return BodyStep { bytes: chunk, end: None };
            }
            chunk
        } else {
            let from = sse::rescan_from(self.unfinished.len());
            self.unfinished.extend_from_slice(&chunk);
            match sse::frame_len(&self.unfinished, from) {
                Some(_) => mem::take(&mut self.unfinished).freeze(),
                None if self.unfinished.len() > MAX_EVENT_BYTES => {
                    return self.fail(Bytes::new(), engine_failure("sent an event larger than 8 MiB"));
                }
                None => return BodyStep::default(),
            }
        };

        // The bytes to pass on are `kept`, followed by `bytes[start..at]`.
        let (mut kept, mut start, mut at) = (Bytes::new(), 0, 0);
        while let Some(len) = sse::frame_len(&bytes[at..], 0) {
            let unit = at..at + len;
            at = unit.end;
            let Some(event) = SseEvent::parse(&bytes[unit.clone()]) else { continue };
            let through = |end: usize| concat(kept.clone(), bytes.slice(start..end));
            match progress.summary.read_event(self.dialect, &event, self.partial_answer.as_mut()) {
                PayloadKind::Heartbeat | PayloadKind::Unrecognized => continue,
                PayloadKind::Token(text) => {
                    progress.token(now);
                    if let Some((data, (from, to))) = event.at.zip(text).filter(|_| unit.len() == bytes.len()) {
                        self.template.learn(&bytes, data + from..data + to);
                    }
                }
                PayloadKind::UsageOnly if self.hide_usage => {
                    (kept, start) = (through(unit.start), at);
                    progress.hidden_usage = Some(Bytes::copy_from_slice(&bytes[unit]));
                    continue;
                }
                PayloadKind::UsageOnly => self.has_shown_usage = true,
                PayloadKind::Data => {}
                PayloadKind::Done if self.count == 0 && self.dialect == Dialect::OpenAi => {
                    return self.fail(through(unit.start), engine_failure("ended its stream without an answer"));
                }
                PayloadKind::Done => return BodyStep { bytes: through(at), end: Some(Ok(())) },
                PayloadKind::Aborted => return self.fail(through(unit.start), engine_failure("aborted the answer")),
                PayloadKind::Error { status, sdk_raises } => {
                    let error = Error::from_engine(status, Some(Bytes::copy_from_slice(&event.data)));
                    return if sdk_raises {
                        BodyStep {
                            bytes: through(unit.start),
                            end: Some(Err(StreamFailure { error, event: bytes.slice(unit) })),
                        }
                    } else {
                        self.fail(through(unit.start), error)
                    };
                }
            }
            self.count += 1;
        }
        self.unfinished.extend_from_slice(&bytes[at..]);
        BodyStep { bytes: concat(kept, bytes.slice(start..at)), end: None }
    }

    /// Handles the end of the engine's HTTP response, when the dialect's final event has not been seen.
    pub fn close(&mut self, progress: &mut Progress, now: Instant) -> BodyStep {
        // The final event is accepted if it lacks only its blank line. Any other fragment is dropped.
        let mut last = Bytes::new();
        if !self.unfinished.is_empty() {
            let (before, finished) = (self.count, progress.summary.finished_choices);
            let step = self.push(Bytes::from_static(b"\n\n"), progress, now);
            match step.end {
                Some(_) => return step,
                None if self.count > before => last = step.bytes,
                None => progress.summary.finished_choices = finished,
            }
        }
        // Some servers never send `[DONE]`. With every choice finished, nothing is missing.
        if self.dialect == Dialect::OpenAi && progress.summary.finished_choices >= self.choices.max(1) {
            return BodyStep { bytes: last, end: Some(Ok(())) };
        }
        self.fail(last, engine_failure("ended its stream before the answer was complete"))
    }

    /// Ends the stream with `before` and then an error event.
    pub fn fail(&mut self, before: Bytes, error: Error) -> BodyStep {
        self.unfinished = BytesMut::new();
        let engine_message = error.engine_body.as_deref().and_then(envelope::error_message);
        let message = engine_message.as_deref().unwrap_or(&error.message);
        let event =
            ErrorEnvelope { dialect: self.dialect, status: error.status, code: error.code.name(), message }.event();
        BodyStep { bytes: before, end: Some(Err(StreamFailure { error, event })) }
    }
}

/// An engine's failure. `what` completes the sentence "the engine ...".
pub fn engine_failure(what: &str) -> Error {
    Error::new(Code::BackendFailed, format!("the engine {what}"))
}

/// Concatenates two buffers, and copies only if neither is empty.
pub fn concat(first: Bytes, second: Bytes) -> Bytes {
    match (first.is_empty(), second.is_empty()) {
        (true, _) => second,
        (_, true) => first,
        _ => [first, second].concat().into(),
    }
}
