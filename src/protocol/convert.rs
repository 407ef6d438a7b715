//! Converts between a streamed reply and a whole (non-streamed) one, so that the cache can serve either from one answer.
//!
//! A conversion returns `None` if it meets anything that has no known equivalent in the other form.

mod chat;
mod merge;
mod messages;
mod responses;

use std::ops::Range;

use serde_json::Value;

use super::{
    reply::{PayloadKind, ReplySummary},
    route::{Dialect, Route},
    sse,
    sse::SseEvent,
};

/// Assembles a whole reply from a complete event stream.
pub fn to_whole(route: Route, stream: &[u8]) -> Option<Value> {
    let data = events(stream).filter(|(_, event)| event.data.trim_ascii() != b"[DONE]");
    let data = data.map(|(_, event)| serde_json::from_slice(&event.data).ok()).collect::<Option<Vec<Value>>>()?;
    match route {
        Route::Chat | Route::Completions => chat::to_whole(route, data),
        Route::Messages => messages::to_whole(data),
        Route::Responses => responses::to_whole(data),
        _ => None,
    }
}

/// Renders a whole reply as an event stream.
pub fn to_stream(route: Route, whole: &Value) -> Option<String> {
    let events = match route {
        Route::Chat | Route::Completions => chat::to_stream(route, whole)?,
        Route::Messages => messages::to_stream(whole)?,
        Route::Responses => responses::to_stream(whole)?,
        _ => return None,
    };
    let has_event_names = matches!(route, Route::Messages | Route::Responses);
    let written = events.iter().map(|data| match data["type"].as_str().filter(|_| has_event_names) {
        Some(name) => format!("event: {name}\ndata: {data}\n\n"),
        None => format!("data: {data}\n\n"),
    });
    Some(written.chain((!has_event_names).then(|| "data: [DONE]\n\n".to_owned())).collect())
}

/// The byte range of the usage chunk (`include_usage`) in an OpenAI stream. If there is none, the empty range at which
/// to insert one.
pub fn usage_chunk(stream: &[u8]) -> Range<usize> {
    let kind_of = |event: &SseEvent<'_>| ReplySummary::default().read_event(Dialect::OpenAi, event, None);
    let mut last = [None, None];
    events(stream).for_each(|event| last = [last[1].take(), Some(event)]);
    let found = last.into_iter().flatten().find_map(|(range, event)| match kind_of(&event) {
        PayloadKind::UsageOnly => Some(range),
        PayloadKind::Done => Some(range.start..range.start),
        _ => None,
    });
    found.unwrap_or(stream.len()..stream.len())
}

/// The text of the answer in a whole reply of any dialect, without its reasoning.
pub fn answer_text(whole: &Value) -> String {
    fn each<'a>(value: &'a Value, name: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
        value[name].as_array().into_iter().flatten()
    }
    let parts = each(whole, "content").chain(each(whole, "output").flat_map(|item| each(item, "content")));
    let parts = parts.filter(|part| part["type"] != "reasoning_text").map(|part| &part["text"]);
    parts.chain([&whole["choices"][0]["message"]["content"]]).filter_map(Value::as_str).collect()
}

/// Whether a Responses API reply ended normally: it completed, or reached `max_output_tokens`.
pub fn is_finished_response(whole: &Value) -> bool {
    whole["status"] == "completed" || whole["incomplete_details"]["reason"] == "max_output_tokens"
}

/// Each event in `stream`, with the byte range of its frame.
fn events(stream: &[u8]) -> impl Iterator<Item = (Range<usize>, SseEvent<'_>)> {
    let frame = |at: usize| Some(at..at + sse::frame_len(&stream[at..], 0)?);
    let frames = std::iter::successors(frame(0), move |last| frame(last.end));
    frames.filter_map(|range| Some((range.clone(), SseEvent::parse(&stream[range])?)))
}
