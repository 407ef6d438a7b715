//! Makes a whole reply of a stream, and a stream of a whole reply.
//!
//! Each gives `None` where it meets something that the other form has no known place for.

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

pub fn to_stream(route: Route, whole: &Value) -> Option<String> {
    let events = match route {
        Route::Chat | Route::Completions => chat::to_stream(route, whole)?,
        Route::Messages => messages::to_stream(whole)?,
        Route::Responses => responses::to_stream(whole)?,
        _ => return None,
    };
    let is_named = matches!(route, Route::Messages | Route::Responses);
    let written = events.iter().map(|data| match data["type"].as_str().filter(|_| is_named) {
        Some(name) => format!("event: {name}\ndata: {data}\n\n"),
        None => format!("data: {data}\n\n"),
    });
    Some(written.chain((!is_named).then(|| "data: [DONE]\n\n".to_owned())).collect())
}

/// Where the chunk that `include_usage` asks for lies in an OpenAI stream. If it is not there, where it would go.
pub fn usage_chunk(stream: &[u8]) -> Range<usize> {
    let meaning = |event: &SseEvent<'_>| ReplySummary::default().read_event(Dialect::OpenAi, event, None);
    let mut last = [None, None];
    events(stream).for_each(|event| last = [last[1].take(), Some(event)]);
    let found = last.into_iter().flatten().find_map(|(range, event)| match meaning(&event) {
        PayloadKind::UsageOnly => Some(range),
        PayloadKind::Done => Some(range.start..range.start),
        _ => None,
    });
    found.unwrap_or(stream.len()..stream.len())
}

/// What a whole reply says to its user.
pub fn answer_text(whole: &Value) -> String {
    fn each<'a>(value: &'a Value, name: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
        value[name].as_array().into_iter().flatten()
    }
    let parts = each(whole, "content").chain(each(whole, "output").flat_map(|item| each(item, "content")));
    let parts = parts.filter(|part| part["type"] != "reasoning_text").map(|part| &part["text"]);
    parts.chain([&whole["choices"][0]["message"]["content"]]).filter_map(Value::as_str).collect()
}

/// Whether a response ran to its own end, or to the limit that it was given.
pub fn is_finished_response(whole: &Value) -> bool {
    whole["status"] == "completed" || whole["incomplete_details"]["reason"] == "max_output_tokens"
}

fn events(stream: &[u8]) -> impl Iterator<Item = (Range<usize>, SseEvent<'_>)> {
    let unit = |at: usize| Some(at..at + sse::frame_len(&stream[at..], 0)?);
    let units = std::iter::successors(unit(0), move |last| unit(last.end));
    units.filter_map(|range| Some((range.clone(), SseEvent::parse(&stream[range])?)))
}
