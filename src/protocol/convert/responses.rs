//! Stream conversion for OpenAI's Responses API, whose last event holds the whole reply.

use serde_json::{Value, json};

use super::merge::with_members;

pub fn to_whole(events: impl Iterator<Item = Value>) -> Option<Value> {
    Some(events.last()?.get_mut("response")?.take()).filter(|whole| whole["output"].is_array())
}

pub fn to_stream(whole: &Value) -> Option<Vec<Value>> {
    let in_progress =
        with_members(whole, [("status", "in_progress".into()), ("output", json!([])), ("usage", Value::Null)])?;
    let mut events = ["created", "in_progress"].map(|name| (name, json!({"response": in_progress}))).to_vec();
    for (index, item) in whole["output"].as_array()?.iter().enumerate() {
        let (member, blank, steps) = match item["type"].as_str()? {
            "message" => ("content", json!([]), content_events(item)?),
            "function_call" => {
                let delta = ("function_call_arguments.delta", json!({"delta": item["arguments"]}));
                let done =
                    ("function_call_arguments.done", json!({"name": item["name"], "arguments": item["arguments"]}));
                ("arguments", "".into(), vec![delta, done])
            }
            _ => return None,
        };
        let in_progress = with_members(item, [("status", "in_progress".into()), (member, blank)])?;
        events.push(("output_item.added", json!({"output_index": index, "item": in_progress})));
        for (name, step) in steps {
            events
                .push((name, with_members(&step, [("item_id", item["id"].clone()), ("output_index", index.into())])?));
        }
        events.push(("output_item.done", json!({"output_index": index, "item": item})));
    }
    events.push((if whole["status"] == "incomplete" { "incomplete" } else { "completed" }, json!({"response": whole})));
    let numbered = events.iter().enumerate();
    numbered
        .map(|(at, (name, data))| {
            with_members(data, [("type", format!("response.{name}").into()), ("sequence_number", at.into())])
        })
        .collect()
}

/// The events that stream a message's content parts, each with its type after `response.`.
fn content_events(message: &Value) -> Option<Vec<(&'static str, Value)>> {
    let mut steps = Vec::new();
    for (index, part) in message["content"].as_array()?.iter().enumerate() {
        let text = part.get("text").filter(|_| part["type"] == "output_text")?;
        let logprobs = part.get("logprobs").filter(|list| list.is_array()).cloned().unwrap_or(json!([]));
        steps.extend([
            ("content_part.added", json!({"content_index": index, "part": with_members(part, [("text", "".into())])?})),
            ("output_text.delta", json!({"content_index": index, "delta": text, "logprobs": logprobs})),
            ("output_text.done", json!({"content_index": index, "text": text, "logprobs": logprobs})),
            ("content_part.done", json!({"content_index": index, "part": part})),
        ]);
    }
    Some(steps)
}
