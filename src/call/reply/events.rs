//! Reads a stream of server-sent events as it is relayed: counts tokens, finds usage, and notices errors and the end.
//!
//! Only whole events are passed on, so an error event can always follow, and the caller receives the same bytes however
//! the reads were split. A read that holds whole events is passed on without being copied.

use std::{mem, ops::Range};

use bytes::{Bytes, BytesMut};
use tokio::time::Instant;

use super::outcome::Progress;
use crate::{
    call::error::{Code, Error},
    protocol::{
        cached_tokens, envelope,
        envelope::ErrorEnvelope,
        event_template::EventTemplate,
        json,
        reply::{ParsedEvent, PartialAnswer, PayloadKind},
        route::Dialect,
        sse,
        sse::SseEvent,
    },
};

/// The last event of a Responses stream repeats the whole answer, so this is generous.
const MAX_EVENT_BYTES: usize = 8 << 20;
/// The most bytes of events that wait for the next one.
const MAX_HELD_BYTES: usize = 64 << 10;

/// How to read an answer, going by its request.
#[derive(Debug, Clone, Copy)]
#[expect(clippy::struct_excessive_bools, reason = "independent settings")]
pub struct AnswerFormat {
    pub dialect: Dialect,
    /// Whether to remove the usage chunk, which the gateway asked for and the caller did not.
    pub hide_usage: bool,
    /// Whether to remove the running count from the other events, for the same reason.
    pub hide_running_usage: bool,
    /// Whether the events that open a stream are held back until it has output, so that a failure until then can be
    /// retried unseen.
    pub waits_for_output: bool,
    /// Whether the route has streams at all. An answer on any other may be binary.
    pub may_stream: bool,
    /// How many choices a complete answer has.
    pub choices: u32,
    /// Whether to keep the text, for resuming.
    pub keep_text: bool,
    /// The count of cached tokens to report in place of the engine's.
    pub cached_tokens: Option<u64>,
}

/// The state of one event stream.
pub struct EventStream {
    format: AnswerFormat,
    /// Events that end a block. In a stream that may be resumed they wait for the next event, which may be an abort.
    block_end: Vec<u8>,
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
        let engine_message = error.engine_body.as_deref().and_then(envelope::error_message);
        let message = engine_message.as_deref().unwrap_or(&error.message);
        // Clients act on such codes as `context_length_exceeded`.
        let engine_code = error.engine_body.as_deref().and_then(envelope::error_code);
        let code = engine_code.as_deref().unwrap_or(error.code.name());
        let envelope = |dialect| ErrorEnvelope { dialect, status: error.status, code, message };
        Self { event: dialect.map(|dialect| envelope(dialect).event()).unwrap_or_default(), error }
    }
}

impl From<Error> for StreamFailure {
    fn from(error: Error) -> Self {
        Self { error, event: Bytes::new() }
    }
}

impl EventStream {
    pub fn new(format: AnswerFormat) -> Self {
        Self {
            format,
            block_end: Vec::new(),
            unfinished: BytesMut::new(),
            template: EventTemplate::default(),
            count: 0,
            partial_answer: format.keep_text.then(PartialAnswer::default),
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
            if let Some(hidden) = self.push_by_template(&chunk, progress, now) {
                return BodyStep { bytes: without(chunk, hidden), end: None };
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

        let (mut output, mut at) = (EditedEvents::new(&bytes), 0);
        while let Some(len) = sse::frame_len(&bytes[at..], 0) {
            let frame = at..at + len;
            at = frame.end;
            if let Some(last) = self.read_frame(&mut output, frame, progress, now) {
                return last;
            }
        }
        self.unfinished.extend_from_slice(&bytes[at..]);
        BodyStep { bytes: output.through(at), end: None }
    }

    /// Puts [`AnswerFormat::cached_tokens`] into events that have been read, and into their `progress`.
    pub fn correct_usage(&self, events: &mut Bytes, progress: &mut Progress) {
        let AnswerFormat { dialect, cached_tokens: Some(cached), .. } = self.format else { return };
        progress.summary.usage.set_cached(cached);
        for events in [events].into_iter().chain(&mut progress.hidden_usage) {
            *events = cached_tokens::set_in_events(dialect, mem::take(events), cached);
        }
    }

    /// Reads `chunk` if it is one event that matches the template, and returns the range of it to hide.
    fn push_by_template(&mut self, chunk: &[u8], progress: &mut Progress, now: Instant) -> Option<Range<usize>> {
        let found = self.template.matches(chunk).filter(|_| self.block_end.is_empty())?;
        if let Some(partial_answer) = &mut self.partial_answer {
            partial_answer.push_text(found.text);
            partial_answer.tokens = found.output_tokens;
            partial_answer.sequence = found.sequence.or(partial_answer.sequence);
        }
        progress.summary.usage.output = found.output_tokens.or(progress.summary.usage.output);
        progress.token(now);
        self.count += 1;
        Some(if self.format.hide_running_usage { found.usage_member } else { 0..0 })
    }

    /// Reads one frame of `output`. Returns the stream's last step, if this ends it.
    fn read_frame(
        &mut self,
        output: &mut EditedEvents<'_>,
        frame: Range<usize>,
        progress: &mut Progress,
        now: Instant,
    ) -> Option<BodyStep> {
        let (bytes, format) = (output.original, self.format);
        let event = SseEvent::parse(&bytes[frame.clone()])?;
        let ParsedEvent { kind, usage_member } =
            progress.summary.read_event(format.dialect, &event, self.partial_answer.as_mut());
        let usage_member = event.at.zip(usage_member).map(|(data, member)| data + member.start..data + member.end);
        let failure = match kind {
            PayloadKind::Heartbeat => return None,
            PayloadKind::Unrecognized if !event.data.starts_with(b"{") => return None,
            PayloadKind::Done if self.count == 0 && format.dialect == Dialect::OpenAi => {
                Some(engine_failure("ended its stream without an answer"))
            }
            PayloadKind::Aborted => Some(engine_failure("aborted the answer")),
            PayloadKind::Error { status, sdk_raises } => {
                let error = Error::from_engine(status, Some(Bytes::copy_from_slice(&event.data)));
                if sdk_raises {
                    let failure = StreamFailure { error, event: bytes.slice(frame.clone()) };
                    return Some(BodyStep { bytes: output.through(frame.start), end: Some(Err(failure)) });
                }
                Some(error)
            }
            _ => None,
        };
        if let Some(error) = failure {
            return Some(self.fail(output.through(frame.start), error));
        }
        if kind == PayloadKind::UsageOnly && format.hide_usage {
            progress.hidden_usage = Some(Bytes::copy_from_slice(&bytes[frame.clone()]));
            output.replace(frame, &[]);
            return None;
        }

        self.count += 1;
        let is_resumable = self.partial_answer.as_ref().is_some_and(|partial_answer| !partial_answer.is_unresumable);
        if kind == PayloadKind::BlockEnd && is_resumable && self.block_end.len() + frame.len() <= MAX_HELD_BYTES {
            self.block_end.extend_from_slice(&bytes[frame.clone()]);
            output.replace(frame, &[]);
            return None;
        }
        if kind == PayloadKind::BlockEnd || !self.block_end.is_empty() {
            output.replace(frame.start..frame.start, &mem::take(&mut self.block_end));
            self.partial_answer.iter_mut().for_each(|partial_answer| partial_answer.is_block_closed = true);
        }
        match kind {
            PayloadKind::Done => return Some(BodyStep { bytes: output.through(frame.end), end: Some(Ok(())) }),
            PayloadKind::UsageOnly => self.has_shown_usage = true,
            // An object that cannot be read may well be output, which a continuation would lack.
            PayloadKind::Unrecognized => {
                progress.token(now);
                self.partial_answer.iter_mut().for_each(PartialAnswer::discard);
            }
            PayloadKind::Token(text) => {
                progress.token(now);
                if let Some((data, (from, to))) = event.at.zip(text).filter(|_| frame.len() == bytes.len()) {
                    self.template.learn(bytes, data + from..data + to, usage_member.as_ref());
                }
            }
            _ => {}
        }
        if let Some(member) = usage_member.filter(|_| format.hide_running_usage && kind != PayloadKind::UsageOnly) {
            output.replace(frame.start + member.start..frame.start + member.end, &[]);
        }
        None
    }

    /// Handles the end of the engine's HTTP response, when the dialect's final event has not been seen.
    pub fn close(&mut self, progress: &mut Progress, now: Instant) -> BodyStep {
        // The final event is accepted if it lacks only its blank line. Any other fragment is dropped.
        let mut last = Bytes::new();
        let is_whole = |data: &[u8]| data.trim_ascii() == b"[DONE]" || json::read_python(data, |_| Ok(())).is_ok();
        if SseEvent::parse(&self.unfinished).is_some_and(|event| is_whole(&event.data)) {
            let step = self.push(Bytes::from_static(b"\n\n"), progress, now);
            if step.end.is_some() {
                return step;
            }
            last = step.bytes;
        }
        // Some servers never send `[DONE]`. With every choice finished, nothing is missing.
        if self.format.dialect == Dialect::OpenAi && progress.summary.finished_choices >= self.format.choices.max(1) {
            return BodyStep { bytes: last, end: Some(Ok(())) };
        }
        self.fail(last, engine_failure("ended its stream before the answer was complete"))
    }

    /// Ends the stream with `before` and then an error event.
    pub fn fail(&mut self, before: Bytes, error: Error) -> BodyStep {
        self.unfinished = BytesMut::new();
        BodyStep { bytes: before, end: Some(Err(StreamFailure::with_event(error, Some(self.format.dialect)))) }
    }
}

/// Events on their way to the caller, which are copied only if something in them is replaced.
struct EditedEvents<'a> {
    original: &'a Bytes,
    /// What takes the place of `original[..edited_to]`.
    edited: Vec<u8>,
    edited_to: usize,
}

impl<'a> EditedEvents<'a> {
    fn new(original: &'a Bytes) -> Self {
        Self { original, edited: Vec::new(), edited_to: 0 }
    }

    /// Ranges must be replaced in order.
    fn replace(&mut self, range: Range<usize>, with: &[u8]) {
        self.edited.extend_from_slice(&self.original[self.edited_to..range.start]);
        self.edited.extend_from_slice(with);
        self.edited_to = range.end;
    }

    /// Takes the events up to `end` in the original.
    fn through(&mut self, end: usize) -> Bytes {
        if self.edited.is_empty() {
            return self.original.slice(self.edited_to..end);
        }
        self.replace(end..end, &[]);
        mem::take(&mut self.edited).into()
    }
}

/// Cuts a range out of `bytes`, in place if nothing else refers to them.
fn without(bytes: Bytes, range: Range<usize>) -> Bytes {
    if range.is_empty() {
        return bytes;
    }
    let mut bytes = BytesMut::from(bytes);
    bytes.copy_within(range.end.., range.start);
    bytes.truncate(bytes.len() - range.len());
    bytes.freeze()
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
