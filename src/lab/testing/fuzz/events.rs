//! Fuzzes the reply path: how a stream is split into reads makes no difference, and the events that we write hold JSON.

use std::iter;

use bytes::Bytes;
use serde_json::Value;
use tokio::time::Instant;

use super::{assert_json, is_json};
use crate::{
    call::reply::{AnswerFormat, EventStream, Progress},
    protocol::{
        convert,
        reply::{PartialAnswer, ReplySummary},
        resumed_stream::{ResumePoint, RewriteState, TextBlockState},
        route::{Dialect, Route},
        sse,
        sse::SseEvent,
    },
};

pub fn check(reply: &[u8]) {
    ReplySummary::default().read_whole(reply);
    assert!(reply.get(convert::usage_chunk(reply)).is_some());
    for (route, dialect, hide_usage) in [
        (Route::Chat, Dialect::OpenAi, true),
        (Route::Completions, Dialect::OpenAi, false),
        (Route::Messages, Dialect::Anthropic, false),
        (Route::Responses, Dialect::Responses, false),
    ] {
        let expected = AnswerFormat {
            cached_tokens: None,
            dialect,
            hide_usage,
            hide_running_usage: hide_usage,
            waits_for_output: false,
            may_stream: true,
            choices: 1,
            keep_text: true,
        };
        let at_once = relay(expected, iter::once(reply));
        let mut rest = reply;
        let frames = iter::from_fn(|| rest.split_off(..sse::frame_len(rest, 0).unwrap_or(rest.len().max(1))));
        assert_eq!(relay(expected, frames), at_once, "an event at a time");
        // One-byte reads are slow, so they run once: dialects are framed alike, except where the usage chunk is hidden.
        for size in iter::once(2 + reply.len() % 97).chain(hide_usage.then_some(1)) {
            assert_eq!(relay(expected, reply.chunks(size)), at_once, "in reads of {size}");
        }
        let unheld = relay(AnswerFormat { keep_text: false, ..expected }, iter::once(reply));
        assert!(hide_usage || [reply, b"\n\n"].concat().starts_with(&unheld.passed));
        assert_json(format!(r#""{}""#, at_once.partial_answer.text).as_bytes());
        check_resuming(route, &at_once);
        check_conversion(route, reply);
    }
}

/// The result of relaying a stream: what the caller is sent, and what the gateway recorded.
#[derive(Debug)]
struct RelayedStream {
    passed: Bytes,
    error_event: Option<Bytes>,
    hidden_usage: Option<Bytes>,
    tokens: u64,
    summary: ReplySummary,
    partial_answer: PartialAnswer,
}

impl PartialEq for RelayedStream {
    fn eq(&self, other: &Self) -> bool {
        let recorded =
            |relayed: &Self| format!("{} {:?} {:?}", relayed.tokens, relayed.summary, relayed.partial_answer);
        (&self.passed, &self.error_event, &self.hidden_usage)
            == (&other.passed, &other.error_event, &other.hidden_usage)
            && recorded(self) == recorded(other)
    }
}

fn relay<'a>(expected: AnswerFormat, mut reads: impl Iterator<Item = &'a [u8]>) -> RelayedStream {
    let (mut events, mut progress, now) = (EventStream::new(expected), Progress::default(), Instant::now());
    let mut passed = Vec::new();
    let end = loop {
        let step = match reads.next() {
            Some(read) => events.push(Bytes::copy_from_slice(read), &mut progress, now),
            None => events.close(&mut progress, now),
        };
        passed.extend_from_slice(&step.bytes);
        if let Some(end) = step.end {
            break end;
        }
    };
    RelayedStream {
        passed: passed.into(),
        error_event: end.err().map(|failure| failure.event),
        tokens: progress.output_tokens().unwrap_or(0),
        hidden_usage: progress.hidden_usage,
        summary: progress.summary,
        partial_answer: events.partial_answer.unwrap_or_default(),
    }
}

/// Rewrites a stream as if it were its own continuation, which must add no invalid events.
fn check_resuming(route: Route, RelayedStream { passed, tokens, summary, partial_answer, .. }: &RelayedStream) {
    let resume_point = ResumePoint { route, summary, partial_answer, tokens: *tokens };
    let block = if partial_answer.is_block_opened { TextBlockState::Open } else { TextBlockState::Continued };
    assert_eq!(
        invalid_events(&resume_point.rewrite_events(passed, &mut RewriteState { block, sequence: 0 })),
        invalid_events(passed)
    );
    assert_eq!(invalid_events(&resume_point.closing_events(Some(summary.usage))), [""; 0]);
}

/// Converting between a stream and a whole reply writes valid events, and preserves the answer's text.
fn check_conversion(route: Route, reply: &[u8]) {
    let to_stream = |whole: &Value| {
        convert::to_stream(route, whole)
            .inspect(|stream| assert_eq!(invalid_events(stream.as_bytes()), [""; 0], "{stream}"))
    };
    if let Ok(whole) = serde_json::from_slice(reply) {
        convert::answer_text(&whole);
        to_stream(&whole).and_then(|stream| convert::to_whole(route, stream.as_bytes()));
    }
    if let Some(whole) = convert::to_whole(route, reply)
        && let Some(again) = to_stream(&whole).and_then(|stream| convert::to_whole(route, stream.as_bytes()))
    {
        assert_eq!(convert::answer_text(&again), convert::answer_text(&whole));
    }
}

/// The data of each event that is neither JSON nor `[DONE]`. The stream must end at the end of a frame.
fn invalid_events(stream: &[u8]) -> Vec<String> {
    // A last CR is known to end a line only once something follows it.
    let mut stream = &*[stream, if stream.ends_with(b"\r") { b"\n" } else { b"" }].concat();
    let frames = iter::from_fn(|| stream.split_off(..sse::frame_len(stream, 0)?));
    let data = frames.filter_map(SseEvent::parse).map(|event| event.data);
    let found = data.filter(|data| !is_json(data) && **data != *b"[DONE]");
    let found = found.map(|data| data.escape_ascii().to_string()).collect();
    assert!(stream.is_empty(), "an unfinished event: {}", stream.escape_ascii());
    found
}
