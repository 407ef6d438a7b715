//! Rewrites the events of a [continuation](super::continuation), so that the caller sees one uninterrupted stream.
//!
//! They get the original id, model and creation time, lose their opening events, and have their usage and their block
//! indices corrected.

mod responses;

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    reply::{PartialAnswer, ReplySummary, Usage},
    route::Route,
    sse,
    sse::SseEvent,
};

/// What the caller had been sent when its stream broke.
pub struct ResumePoint<'a> {
    pub route: Route,
    pub summary: &'a ReplySummary,
    pub partial_answer: &'a PartialAnswer,
    /// The output tokens in the partial answer.
    pub tokens: u64,
}

/// How far the rewriting of a stream has got.
#[derive(Debug, Clone, Copy)]
pub struct RewriteState {
    pub block: TextBlockState,
    /// The next `sequence_number` of a Responses stream.
    pub sequence: u64,
}

/// The state of the text block or item that was open when a stream broke.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TextBlockState {
    /// The continuation has not yet started a block.
    Open,
    /// The continuation extends the block, or none was open, so its block indices need no change.
    Continued,
    /// The continuation began with something other than text, so the block was closed and later indices shift by one.
    Closed,
}

impl ResumePoint<'_> {
    /// Rewrites complete frames of the continuation.
    pub fn rewrite_events(&self, mut events: &[u8], state: &mut RewriteState) -> Bytes {
        let mut rewritten = Vec::with_capacity(events.len());
        while !events.is_empty() {
            // A frame that ends in LF CR is known to be complete only from the next byte, which may not be in `events`.
            let frame;
            (frame, events) = events.split_at(sse::frame_len(events, 0).unwrap_or(events.len()));
            let data = SseEvent::parse(frame).and_then(|event| serde_json::from_slice::<Value>(&event.data).ok());
            match data.filter(Value::is_object) {
                Some(data) if self.route == Route::Responses => {
                    let events = self.rewrite_response_event(data, state);
                    rewritten.extend(events.iter().flat_map(|data| self.format_event(data).into_bytes()));
                }
                Some(data) => {
                    let events = renumber_blocks(data, &mut state.block)
                        .into_iter()
                        .flatten()
                        .filter_map(|data| self.rewrite_event(data));
                    rewritten.extend(events.flat_map(|data| self.format_event(&data).into_bytes()));
                }
                None => rewritten.extend_from_slice(frame),
            }
        }
        rewritten.into()
    }

    /// Synthesises the final events of an answer that is complete, but whose engine did not send them. A usage chunk is
    /// included if `usage` is given.
    pub fn closing_events(&self, usage: Option<Usage>) -> Bytes {
        let is_finished = self.summary.finished_choices > 0;
        if self.route == Route::Messages {
            let stop = json!({"type": "message_delta", "delta": {"stop_reason": "max_tokens", "stop_sequence": null}, "usage": {"output_tokens": self.tokens}});
            let closing =
                (!self.partial_answer.is_block_closed).then(|| json!({"type": "content_block_stop", "index": 0}));
            let events = [closing, (!is_finished).then_some(stop), Some(json!({"type": "message_stop"}))];
            return events.iter().flatten().map(|data| self.format_event(data)).collect::<String>().into();
        }
        let (object, choice) = match self.route {
            Route::Chat => ("chat.completion.chunk", json!({"index": 0, "delta": {}, "finish_reason": "length"})),
            _ => ("text_completion", json!({"index": 0, "text": "", "finish_reason": "length"})),
        };
        let ReplySummary { id, created, model, .. } = self.summary;
        let chunk = |choices: Value| json!({"id": id, "object": object, "created": created, "model": model, "choices": choices});
        let usage = usage.map(|usage| {
            let (input, output, mut chunk) = (usage.input.unwrap_or(0), usage.output.unwrap_or(0), chunk(json!([])));
            chunk["usage"] = json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input.saturating_add(output)});
            chunk
        });
        let events = [(!is_finished).then(|| chunk(json!([choice]))), usage];
        (events.iter().flatten().map(|data| self.format_event(data)).collect::<String>() + "data: [DONE]\n\n").into()
    }

    /// Restores the original metadata in one event. `None` for an event that only repeats the stream's opening role.
    fn rewrite_event(&self, mut data: Value) -> Option<Value> {
        let ReplySummary { id, created, model, .. } = self.summary;
        for (name, original) in [("id", json!(id)), ("created", json!(created)), ("model", json!(model))] {
            if let Some(value) = data.get_mut(name).filter(|_| !original.is_null()) {
                *value = original;
            }
        }
        if let Some(usage) = data.get_mut("usage").filter(|usage| usage.is_object()) {
            self.correct_usage(usage);
        }
        let had_role =
            data.pointer_mut("/choices/0/delta").and_then(|delta| delta.as_object_mut()?.shift_remove("role"));
        let (choice, is_blank) = (&data["choices"][0], |value: &Value| value.is_null() || value == "");
        let is_empty_delta = choice["delta"].as_object().is_some_and(|delta| delta.values().all(is_blank));
        (had_role.is_none() || !is_empty_delta || !choice["finish_reason"].is_null()).then_some(data)
    }

    /// Moves the partial answer from input to output tokens: the continuation counted it as part of its prompt.
    fn correct_usage(&self, usage: &mut Value) {
        let count = |usage: &Value, pointer| usage.pointer(pointer).and_then(Value::as_u64);
        let uncached = count(usage, "/input_tokens").unwrap_or(0);
        let input = count(usage, "/prompt_tokens")
            .or(count(usage, "/input_tokens"))
            .map(|input| input.saturating_sub(self.tokens));
        let changes: [(&str, &dyn Fn(u64) -> u64); 7] = [
            ("/input_tokens_details/cached_tokens", &|count| count.min(input.unwrap_or(count))),
            ("/prompt_tokens", &|count| count.saturating_sub(self.tokens)),
            ("/prompt_tokens_details/cached_tokens", &|count| count.min(input.unwrap_or(count))),
            ("/completion_tokens", &|count| count.saturating_add(self.tokens)),
            ("/input_tokens", &|count| count.saturating_sub(self.tokens)),
            ("/cache_read_input_tokens", &|count| count.saturating_sub(self.tokens.saturating_sub(uncached))),
            ("/output_tokens", &|count| count.saturating_add(self.tokens)),
        ];
        for (pointer, change) in changes {
            if let Some((count, target)) = count(usage, pointer).zip(usage.pointer_mut(pointer)) {
                *target = change(count).into();
            }
        }
    }

    fn format_event(&self, data: &Value) -> String {
        match data["type"]
            .as_str()
            .filter(|name| matches!(self.route, Route::Messages | Route::Responses) && !name.contains(['\n', '\r']))
        {
            Some(name) => format!("event: {name}\ndata: {data}\n\n"),
            None => format!("data: {data}\n\n"),
        }
    }
}

/// Maps one Anthropic event of a continuation to the events (none, one or two) that fit the caller's open block.
fn renumber_blocks(mut data: Value, block: &mut TextBlockState) -> [Option<Value>; 2] {
    let mut closing = None;
    match (data["type"].as_str(), *block) {
        (Some("message_start"), _) => return [None, None],
        (Some("content_block_start"), TextBlockState::Open) if data["content_block"]["type"] == "text" => {
            *block = TextBlockState::Continued;
            return [None, None];
        }
        (Some("content_block_start" | "message_delta"), TextBlockState::Open) => {
            (*block, closing) = (TextBlockState::Closed, Some(json!({"type": "content_block_stop", "index": 0})));
        }
        _ => {}
    }
    if let (TextBlockState::Closed, Some(index)) = (*block, data["index"].as_u64()) {
        data["index"] = index.saturating_add(1).into();
    }
    [closing, Some(data)]
}
