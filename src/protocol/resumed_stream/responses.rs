//! Rewrites a continuation in the Responses API, whose events are numbered, and repeat the text when it is complete.

use serde_json::{Value, json};

use super::{ResumePoint, RewriteState, TextBlockState};

impl ResumePoint<'_> {
    /// Maps one event of the continuation to those that the caller is sent.
    pub(super) fn rewrite_response_event(&self, mut event: Value, state: &mut RewriteState) -> Vec<Value> {
        let kind = event["type"].as_str().unwrap_or_default().trim_start_matches("response.").to_owned();
        let is_first_item = event["output_index"] == 0;
        let mut events = Vec::new();
        match (kind.as_str(), state.block) {
            ("created" | "in_progress", _) => return events,
            ("output_item.added", TextBlockState::Open) if event["item"]["type"] == "message" => {
                state.block = TextBlockState::Continued;
                return events;
            }
            ("content_part.added", TextBlockState::Continued) if is_first_item => return events,
            // The text was complete, and the engine has gone straight on to a tool call or to the end.
            ("output_item.added" | "completed" | "incomplete", TextBlockState::Open) => {
                state.block = TextBlockState::Closed;
                events.extend(self.item_closing_events());
            }
            _ => {}
        }

        match (state.block, event["output_index"].as_u64()) {
            (TextBlockState::Closed, Some(index)) => event["output_index"] = index.saturating_add(1).into(),
            (TextBlockState::Continued, Some(0)) => {
                self.restore(&mut event, "/item_id", "/text");
                self.restore(&mut event, "/item/id", "/item/content/0/text");
                self.restore(&mut event, "/item_id", "/part/text");
            }
            _ => {}
        }
        if let Some(response) = event.get_mut("response").filter(|response| response.is_object()) {
            self.rewrite_response(response, state.block);
        }
        events.push(event);
        for event in &mut events {
            event["sequence_number"] = state.sequence.into();
            state.sequence = state.sequence.saturating_add(1);
        }
        events
    }

    fn rewrite_response(&self, response: &mut Value, block: TextBlockState) {
        response["id"] = json!(self.summary.id);
        if let Some(created) = self.summary.created {
            response["created_at"] = created.into();
        }
        if let Some(limit) = response["max_output_tokens"].as_u64() {
            response["max_output_tokens"] = limit.saturating_add(self.tokens).into();
        }
        if let Some(usage) = response.get_mut("usage").filter(|usage| usage.is_object()) {
            self.correct_usage(usage);
        }
        if block == TextBlockState::Continued && response["output"][0]["type"] == "message" {
            self.restore(response, "/output/0/id", "/output/0/content/0/text");
        } else if let Some(output) = response["output"].as_array_mut() {
            output.insert(0, self.whole_item());
        }
    }

    /// Gives the item its first id at `id`, and puts the earlier text before that at `text`.
    fn restore(&self, event: &mut Value, id: &str, text: &str) {
        if let Some(id) = event.pointer_mut(id) {
            *id = json!(self.partial_answer.item_id);
        }
        if let Some(Value::String(text)) = event.pointer_mut(text) {
            text.insert_str(0, &self.partial_answer.unescaped().unwrap_or_default());
        }
    }

    fn whole_item(&self) -> Value {
        let part = json!({"type": "output_text", "text": self.partial_answer.unescaped(), "annotations": []});
        json!({"id": self.partial_answer.item_id, "type": "message", "role": "assistant", "status": "completed", "content": [part]})
    }

    fn item_closing_events(&self) -> [Value; 3] {
        let item = self.whole_item();
        let (id, part) = (&item["id"], &item["content"][0]);
        [
            json!({"type": "response.output_text.done", "item_id": id, "output_index": 0, "content_index": 0, "text": part["text"], "logprobs": []}),
            json!({"type": "response.content_part.done", "item_id": id, "output_index": 0, "content_index": 0, "part": part}),
            json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        ]
    }
}
