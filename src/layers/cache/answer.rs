//! A finished answer, in each of the forms that it can take with nothing lost.

use std::ops::Range;

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header};
use serde_json::Value;

use crate::{
    call::{
        Request,
        reply::{Progress, Recording, Reply, ReplyBody},
    },
    protocol::{cache_control::CacheControl, convert, headers, route::Route},
};

/// The reasons for which a model, and not its server, ends an answer.
const FINISHED: [&str; 8] =
    ["stop", "length", "tool_calls", "function_call", "end_turn", "max_tokens", "stop_sequence", "tool_use"];

/// How a request wants its answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    Whole,
    Stream,
    /// Less the usage chunk.
    BareStream,
}

impl Form {
    pub fn of(request: &Request) -> Self {
        match request.scan.include_usage {
            _ if !request.scan.stream || request.route == Route::Embeddings => Self::Whole,
            Some(_) => Self::BareStream,
            None => Self::Stream,
        }
    }
}

#[derive(Clone)]
pub struct Answer {
    pub whole: Option<Bytes>,
    pub stream: Option<Stream>,
    /// What it cost, in input and output together.
    pub tokens: u64,
}

#[derive(Clone)]
pub struct Stream {
    events: Bytes,
    usage: Range<usize>,
}

impl Stream {
    pub fn new(route: Route, events: Bytes) -> Self {
        let has_chunk = matches!(route, Route::Chat | Route::Completions);
        Self { usage: if has_chunk { convert::usage_chunk(&events) } else { 0..0 }, events }
    }

    fn with_usage(&self, usage: &[u8]) -> Self {
        let Range { start, end } = self.usage;
        Self {
            events: [&self.events[..start], usage, &self.events[end..]].concat().into(),
            usage: start..start + usage.len(),
        }
    }
}

impl Answer {
    /// `None` unless it is a complete and successful answer by the model that was asked.
    pub fn of(route: Route, choices: u32, recording: &Recording) -> Option<Self> {
        let Recording { status, headers: sent, chunks, progress } = recording;
        let (summary, is_stream) = (&progress.summary, headers::is_event_stream(sent));
        let is_read = if is_stream { !sent.contains_key(header::CONTENT_ENCODING) } else { progress.arrived.is_some() };
        let has_vectors =
            || chunks.first().is_some_and(|start| memchr::memmem::find(start, b"\"embedding\"").is_some());
        let is_finished = route == Route::Responses
            || route == Route::Embeddings && has_vectors()
            || summary.finished_choices >= choices.max(1)
                && summary.finish_reasons.iter().all(|reason| FINISHED.contains(&reason.as_str()));
        // Engines put `no-cache` on every stream, so that says nothing.
        let CacheControl { no_store, max_age, .. } = CacheControl::parse(sent);
        let may_be_kept =
            !sent.contains_key(headers::FALLBACK) && !no_store && max_age.is_none_or(|age| !age.is_zero());
        if *status != StatusCode::OK || !is_read || !is_finished || !may_be_kept {
            return None;
        }

        let bytes = Bytes::from(chunks.concat());
        let (whole, stream, parsed) = if is_stream {
            let mut stream = Stream::new(route, bytes);
            if let Some(usage) = &progress.withheld {
                stream = stream.with_usage(usage);
            }
            let parsed = convert::to_whole(route, &stream.events);
            (parsed.as_ref().map(|whole| exactly(whole.to_string())), Some(stream), parsed)
        } else {
            let parsed = (route != Route::Embeddings).then(|| serde_json::from_slice::<Value>(&bytes).ok()).flatten();
            let events = parsed.as_ref().and_then(|whole| convert::to_stream(route, whole));
            (Some(bytes), events.map(|events| Stream::new(route, exactly(events))), parsed)
        };

        (route != Route::Responses || parsed.as_ref().is_some_and(convert::is_finished_response)).then_some(Self {
            whole,
            stream,
            tokens: progress.total_tokens(),
        })
    }

    pub fn has(&self, form: Form) -> bool {
        if form == Form::Whole { self.whole.is_some() } else { self.stream.is_some() }
    }

    pub fn reply(&self, form: Form) -> Option<Reply> {
        let bytes = match (form, &self.stream) {
            (Form::Whole, _) => self.whole.clone()?,
            (Form::BareStream, Some(stream)) if !stream.usage.is_empty() => stream.with_usage(&[]).events,
            (_, stream) => stream.as_ref()?.events.clone(),
        };
        let mut reply = Reply::new(ReplyBody::whole(bytes, Progress::default()));
        if form == Form::Whole {
            reply.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
        } else {
            let fixed = [(header::CONTENT_TYPE, "text/event-stream"), (headers::ACCEL_BUFFERING, "no")];
            reply.headers_mut().extend(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
        }
        Some(reply)
    }

    /// What it says to its user.
    pub fn text(&self) -> Option<String> {
        Some(convert::answer_text(&serde_json::from_slice(self.whole.as_ref()?).ok()?))
    }

    /// Whole, and as a stream. One that it lacks is empty.
    pub fn forms(&self) -> [Bytes; 2] {
        [self.whole.clone(), self.stream.as_ref().map(|stream| stream.events.clone())].map(Option::unwrap_or_default)
    }

    pub fn bytes(&self) -> usize {
        self.whole.as_ref().map_or(0, Bytes::len) + self.stream.as_ref().map_or(0, |stream| stream.events.len())
    }
}

/// With no spare capacity, which would be held and not counted.
fn exactly(text: String) -> Bytes {
    text.into_bytes().into_boxed_slice().into()
}
