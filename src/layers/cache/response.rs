//! A cached response, kept as JSON and as an event stream wherever one converts to the other without loss.

use std::ops::Range;

use bytes::Bytes;
use http::{StatusCode, header};
use serde_json::Value;

use crate::{
    call::{
        Request,
        reply::{Progress, Reply, ReplyBody},
        single_flight::RecordedReply,
        tenant::SpentTokens,
    },
    protocol::{cache_control::CacheControl, convert, headers, route::Route},
};

/// The finish reasons that mean the model ended the response. Any other, such as `abort`, comes from the server.
const NORMAL_FINISH_REASONS: [&str; 8] =
    ["stop", "length", "tool_calls", "function_call", "end_turn", "max_tokens", "stop_sequence", "tool_use"];

/// A parsed tree takes many times the memory of its text. So a larger response is kept only in the format that it came in,
/// unless it is a stream without log probabilities, whose events merge into little.
const MAX_CONVERTED_BYTES: usize = 1 << 20;

/// The format in which a request wants its response.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ResponseFormat {
    Json,
    Stream,
    /// An event stream without the usage chunk, which the caller did not ask for.
    StreamWithoutUsage,
}

impl ResponseFormat {
    pub fn of(request: &Request) -> Self {
        match (request.scan.stream && request.route != Route::Embeddings, request.scan.omits_usage()) {
            (false, _) => Self::Json,
            (true, true) => Self::StreamWithoutUsage,
            (true, false) => Self::Stream,
        }
    }
}

/// The body of a successful response, in at least one of the two formats.
#[derive(Clone)]
pub struct CachedResponse {
    pub json: Option<Bytes>,
    pub stream: Option<CachedStream>,
    /// The input and output tokens that it cost, which each hit saves.
    pub tokens: u64,
    /// The part of `tokens` that is output.
    pub output_tokens: u64,
}

/// A complete stream of server-sent events.
#[derive(Clone)]
pub struct CachedStream {
    events: Bytes,
    /// Where in `events` the usage chunk is, or would go.
    usage: Range<usize>,
}

impl CachedStream {
    pub fn new(route: Route, events: Bytes) -> Self {
        let has_usage_chunk = matches!(route, Route::Chat | Route::Completions);
        Self { usage: if has_usage_chunk { convert::usage_chunk(&events) } else { 0..0 }, events }
    }

    /// A copy with the usage chunk replaced by `usage`.
    fn with_usage(&self, usage: &[u8]) -> Self {
        let Range { start, end } = self.usage;
        Self {
            events: [&self.events[..start], usage, &self.events[end..]].concat().into(),
            usage: start..start + usage.len(),
        }
    }
}

impl CachedResponse {
    /// `None` unless the reply is cacheable: complete, successful, and from the model that was asked for.
    pub fn from_recording(route: Route, choices: u32, recording: &RecordedReply) -> Option<Self> {
        let RecordedReply { status, headers: response_headers, chunks, progress, served } = recording;
        let (summary, is_stream) = (&progress.summary, headers::is_event_stream(response_headers));
        let was_parsed = if is_stream {
            !response_headers.contains_key(header::CONTENT_ENCODING)
        } else {
            progress.arrived.is_some()
        };
        let has_vectors =
            || chunks.first().is_some_and(|start| memchr::memmem::find(start, b"\"embedding\"").is_some());
        let is_finished = route == Route::Responses
            || route == Route::Embeddings && has_vectors()
            || summary.finished_choices >= choices.max(1)
                && summary.finish_reasons.iter().all(|reason| NORMAL_FINISH_REASONS.contains(&reason.as_str()));
        // `no-cache` is ignored, because engines put it on every stream.
        let CacheControl { no_store, max_age, .. } = CacheControl::parse(response_headers);
        let is_storable = !served.as_ref().is_some_and(|served| served.is_fallback)
            && !no_store
            && max_age.is_none_or(|age| !age.is_zero());
        if *status != StatusCode::OK || !was_parsed || !is_finished || !is_storable {
            return None;
        }

        let bytes = Bytes::from(chunks.concat());
        let has_logprobs = || {
            [&b"\"logprob\""[..], b"\"token_logprobs\""].iter().any(|name| memchr::memmem::find(&bytes, name).is_some())
        };
        let may_convert = bytes.len() <= MAX_CONVERTED_BYTES || is_stream && !has_logprobs();
        let (json, stream, parsed) = if is_stream {
            let mut stream = CachedStream::new(route, bytes);
            if let Some(usage) = &progress.hidden_usage {
                stream = stream.with_usage(usage);
            }
            let parsed = may_convert.then(|| convert::to_whole(route, &stream.events)).flatten();
            (parsed.as_ref().map(|json| shrink_to_bytes(json.to_string())), Some(stream), parsed)
        } else {
            let parsed = (route != Route::Embeddings && may_convert)
                .then(|| serde_json::from_slice::<Value>(&bytes).ok())
                .flatten();
            let events = parsed.as_ref().and_then(|json| convert::to_stream(route, json));
            (Some(bytes), events.map(|events| CachedStream::new(route, shrink_to_bytes(events))), parsed)
        };

        // An empty answer is what a caller tries again for.
        let is_empty = parsed.as_ref().map_or(is_stream && progress.tokens.is_none(), convert::is_empty_answer);
        let is_finished = route != Route::Responses || summary.is_response_finished;
        (is_finished && !is_empty).then_some(Self {
            json,
            stream,
            tokens: progress.total_tokens(),
            output_tokens: progress.output_tokens().unwrap_or(0),
        })
    }

    pub fn saved_tokens(&self) -> SpentTokens {
        SpentTokens::uncached(self.tokens.saturating_sub(self.output_tokens) as f64, self.output_tokens as f64)
    }

    pub fn has_format(&self, format: ResponseFormat) -> bool {
        if format == ResponseFormat::Json { self.json.is_some() } else { self.stream.is_some() }
    }

    /// `None` if the response is not held in that format.
    pub fn to_reply(&self, format: ResponseFormat) -> Option<Reply> {
        let bytes = match (format, &self.stream) {
            (ResponseFormat::Json, _) => self.json.clone()?,
            (ResponseFormat::StreamWithoutUsage, Some(stream)) if !stream.usage.is_empty() => {
                stream.with_usage(&[]).events
            }
            (_, stream) => stream.as_ref()?.events.clone(),
        };
        let mut reply = Reply::new(ReplyBody::whole(bytes, Progress::default()));
        if format == ResponseFormat::Json {
            reply.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
        } else {
            reply.headers_mut().extend(headers::EVENT_STREAM);
        }
        Some(reply)
    }

    /// The generated text.
    pub fn text(&self) -> Option<String> {
        Some(convert::answer_text(&serde_json::from_slice(self.json.as_ref()?).ok()?))
    }

    /// The JSON body and the event stream, for the shared store. A format that is missing is empty.
    pub fn bodies(&self) -> [Bytes; 2] {
        [self.json.clone(), self.stream.as_ref().map(|stream| stream.events.clone())].map(Option::unwrap_or_default)
    }

    pub fn bytes(&self) -> usize {
        self.json.as_ref().map_or(0, Bytes::len) + self.stream.as_ref().map_or(0, |stream| stream.events.len())
    }
}

/// Drops the string's spare capacity, which would use memory that the cache does not count.
fn shrink_to_bytes(text: String) -> Bytes {
    text.into_bytes().into_boxed_slice().into()
}
