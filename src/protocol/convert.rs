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
    let data = sse::events(stream).filter(|(_, event)| event.data.trim_ascii() != b"[DONE]");
    // One event is parsed at a time, since a parsed one takes many times its size.
    let data = data.map(|(_, event)| serde_json::from_slice(&event.data).unwrap_or_default());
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
    let kind_of = |event: &SseEvent<'_>| ReplySummary::default().read_event(Dialect::OpenAi, event, None).kind;
    let mut last = [None, None];
    sse::events(stream).for_each(|event| last = [last[1].take(), Some(event)]);
    let found = last.into_iter().flatten().find_map(|(range, event)| match kind_of(&event) {
        PayloadKind::UsageOnly => Some(range),
        PayloadKind::Done => Some(range.start..range.start),
        _ => None,
    });
    found.unwrap_or(stream.len()..stream.len())
}

/// The text of the answer in a whole reply of any dialect, without its reasoning.
pub fn answer_text(whole: &Value) -> String {
    let parts = each(whole, "content").chain(each(whole, "output").flat_map(|item| each(item, "content")));
    let parts = parts.filter(|part| part["type"] != "reasoning_text").map(|part| &part["text"]);
    parts.chain([&whole["choices"][0]["message"]["content"]]).filter_map(Value::as_str).collect()
}

/// Whether a whole reply of any dialect has neither text nor a tool call. Reasoning alone is no answer.
pub fn is_empty_answer(whole: &Value) -> bool {
    let has_text = |value: &Value| value.as_str().is_some_and(|text| !text.trim().is_empty());
    let has_choice = |choice: &Value| {
        let message = choice["message"].as_object().into_iter().flatten();
        let mut output = message.filter(|(name, _)| *name != "role" && !name.starts_with("reasoning"));
        has_text(&choice["text"])
            || choice["logprobs"].is_object()
            || output.any(|(_, value)| has_text(value) || !value.is_string() && !merge::is_empty(value))
    };
    let is_call = |item: &Value| !matches!(item["type"].as_str(), Some("text" | "thinking" | "message" | "reasoning"));
    !each(whole, "choices").any(has_choice)
        && !each(whole, "content").chain(each(whole, "output")).any(is_call)
        && answer_text(whole).trim().is_empty()
}

fn each<'a>(value: &'a Value, name: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    value[name].as_array().into_iter().flatten()
}
