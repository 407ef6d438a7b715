//! Sets the cached tokens in a reply's usage.
//!
//! After a handoff, only the prefill engine knows how much of the prompt did not have to be computed. A decoder reports
//! none of it as cached, or all of it, depending on its version.

use std::ops::Range;

use bytes::Bytes;
use serde_json::{Map, Value};

use super::{
    edit::{Edit, EditedBody},
    json::{self, JsonReader, JsonResult},
    route::Dialect,
    sse::{self, SseEvent},
};

/// Sets the count in a reply that is not streamed.
pub fn set_in_reply(dialect: Dialect, reply: Bytes, cached: u64) -> Bytes {
    let edit = usage_edit(dialect, &reply, 0, cached);
    apply(reply, edit.into_iter().collect())
}

/// Sets the count in each of some whole events that has a usage.
pub fn set_in_events(dialect: Dialect, events: Bytes, cached: u64) -> Bytes {
    if memchr::memmem::find(&events, b"_tokens\"").is_none() {
        return events;
    }
    let (mut edits, mut at) = (Vec::new(), 0);
    while let Some(len) = sse::frame_len(&events[at..], 0) {
        let event = SseEvent::parse(&events[at..at + len]);
        edits.extend(event.and_then(|event| usage_edit(dialect, &event.data, at + event.at?, cached)));
        at += len;
    }
    apply(events, edits)
}

fn apply(original: Bytes, edits: Vec<Edit>) -> Bytes {
    if edits.is_empty() { original } else { EditedBody::new(&original, edits).into_vec().into() }
}

/// The edit for a JSON `payload` that begins at `offset`. `None` if it has no count of input tokens, or is right already.
fn usage_edit(dialect: Dialect, payload: &[u8], offset: usize, cached: u64) -> Option<Edit> {
    let mut range = None;
    json::read_python(payload, |reader| find_usage(reader, true, &mut range)).ok()?;
    let range = range?;
    let reported: Map<String, Value> = serde_json::from_slice(&payload[range.clone()]).ok()?;
    let usage = with_cached(dialect, reported.clone(), cached).filter(|usage| *usage != reported)?;
    Some(Edit { range: offset + range.start..offset + range.end, text: Value::from(usage).to_string().into() })
}

fn find_usage(reader: &mut JsonReader<'_>, is_top_level: bool, found: &mut Option<Range<usize>>) -> JsonResult {
    reader.members(|reader, name| match name {
        "usage" => reader.value().map(|usage| *found = Some(usage.range())),
        "response" | "message" if is_top_level => find_usage(reader, false, found),
        _ => Ok(()),
    })
}

fn with_cached(dialect: Dialect, mut usage: Map<String, Value>, cached: u64) -> Option<Map<String, Value>> {
    let count = |name| usage.get(name).and_then(Value::as_u64);
    let (input, details) = match dialect {
        Dialect::OpenAi => (count("prompt_tokens")?, "prompt_tokens_details"),
        Dialect::Responses => (count("input_tokens")?, "input_tokens_details"),
        // Its `input_tokens` leaves out what was read from or written to the cache.
        Dialect::Anthropic => {
            let others = [count("cache_read_input_tokens"), count("cache_creation_input_tokens")];
            let input = others.into_iter().flatten().fold(count("input_tokens")?, u64::saturating_add);
            let written = others[1].map(|written| written.min(input.saturating_sub(cached)));
            usage.insert("input_tokens".to_owned(), (input.saturating_sub(cached) - written.unwrap_or(0)).into());
            usage.insert("cache_read_input_tokens".to_owned(), cached.min(input).into());
            usage.extend(written.map(|written| ("cache_creation_input_tokens".to_owned(), written.into())));
            return Some(usage);
        }
    };
    let details = usage.entry(details).or_insert(Value::Null);
    if !details.is_object() {
        *details = Map::new().into();
    }
    details["cached_tokens"] = cached.min(input).into();
    Some(usage)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_usage_changes_in_each_dialect() {
        for (dialect, before, after) in [
            (
                Dialect::OpenAi,
                r#"{"x": NaN, "usage":{"prompt_tokens":90,"prompt_tokens_details":null}}"#,
                r#"{"x": NaN, "usage":{"prompt_tokens":90,"prompt_tokens_details":{"cached_tokens":64}}}"#,
            ),
            (
                Dialect::Responses,
                r#"{"response":{"usage":{"input_tokens":9,"input_tokens_details":{"cached_tokens":0,"a":1}}}}"#,
                r#"{"response":{"usage":{"input_tokens":9,"input_tokens_details":{"cached_tokens":9,"a":1}}}}"#,
            ),
            (
                Dialect::Anthropic,
                r#"{"usage":{"input_tokens":1,"cache_read_input_tokens":9,"cache_creation_input_tokens":80}}"#,
                r#"{"usage":{"input_tokens":0,"cache_read_input_tokens":64,"cache_creation_input_tokens":26}}"#,
            ),
            (Dialect::Anthropic, r#"{"usage": {"output_tokens": 3}}"#, r#"{"usage": {"output_tokens": 3}}"#),
            (Dialect::OpenAi, r#"{"max_tokens":1,"usage":null}"#, r#"{"max_tokens":1,"usage":null}"#),
        ] {
            assert_eq!(set_in_reply(dialect, before.into(), 64), after);
            let events = |data| format!(": comment\n\nevent: e\ndata: {data}\n\ndata: [DONE]\n\n");
            assert_eq!(set_in_events(dialect, events(before).into(), 64), events(after));
        }
    }
}
