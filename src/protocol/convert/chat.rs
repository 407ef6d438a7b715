//! Stream conversion for OpenAI's chat completions and completions.

use serde_json::{Value, json};

use super::merge::{append, element_at, into_members, is_empty, set_once, with_members};
use crate::protocol::route::Route;

/// The members of a delta that hold text to concatenate.
const TEXT_MEMBERS: [&str; 4] = ["content", "reasoning", "reasoning_content", "refusal"];
/// The members of a choice that say why it ended.
const FINISH_MEMBERS: [&str; 4] = ["finish_reason", "stop_reason", "matched_stop", "native_finish_reason"];

pub fn to_whole(route: Route, chunks: impl Iterator<Item = Value>) -> Option<Value> {
    let mut whole = json!({});
    for chunk in chunks {
        into_members(chunk)?.into_iter().try_for_each(|(name, value)| merge_member(&mut whole, &name, value))?;
    }
    for choice in whole["choices"].as_array_mut()? {
        choice.get("finish_reason")?.as_str()?;
        if route == Route::Chat {
            set_once(&mut choice["message"]["role"], "assistant".into())?;
            set_once(&mut choice["message"]["content"], Value::Null)?;
        }
    }
    whole["object"] = if route == Route::Chat { "chat.completion" } else { "text_completion" }.into();
    whole["usage"].is_object().then_some(whole)
}

fn merge_member(whole: &mut Value, name: &str, value: Value) -> Option<()> {
    match (name, value) {
        ("choices", Value::Array(choices)) => {
            for choice in choices {
                merge_choice(element_at(&mut whole["choices"], choice.get("index").unwrap_or(&json!(0)))?, choice)?;
            }
        }
        // `obfuscation` is padding that hides the length of each token.
        ("obfuscation", _) | ("usage", Value::Null) => {}
        ("created", _) if whole.get("created").is_some() => {}
        ("usage" | "timings" | "metrics", value) => whole[name] = value,
        (_, value) => set_once(&mut whole[name], value)?,
    }
    Some(())
}

fn merge_choice(whole: &mut Value, choice: Value) -> Option<()> {
    into_members(choice)?.into_iter().try_for_each(|(name, value)| match (name.as_str(), value) {
        ("delta", delta) => merge_delta(&mut whole["message"], delta),
        ("text", text) => append(&mut whole["text"], text),
        ("logprobs", Value::Object(lists)) => {
            lists.into_iter().try_for_each(|(name, list)| append(&mut whole["logprobs"][name], list))
        }
        (name, value) if name == "index" || FINISH_MEMBERS.contains(&name) || value.is_null() => {
            set_once(&mut whole[name], value)
        }
        _ => None,
    })
}

fn merge_delta(message: &mut Value, delta: Value) -> Option<()> {
    into_members(delta)?.into_iter().try_for_each(|(name, value)| match (name.as_str(), value) {
        ("role", role) => set_once(&mut message["role"], role),
        ("tool_calls", Value::Array(calls)) => calls
            .into_iter()
            .try_for_each(|call| merge_tool_call(element_at(&mut message["tool_calls"], &call["index"])?, call)),
        (name, text) if TEXT_MEMBERS.contains(&name) => append(&mut message[name], text),
        (_, other) => is_empty(&other).then_some(()),
    })
}

fn merge_tool_call(whole: &mut Value, call: Value) -> Option<()> {
    into_members(call)?.into_iter().try_for_each(|(name, value)| match (name.as_str(), value) {
        ("index", _) | (_, Value::Null) => Some(()),
        ("function", function) => {
            into_members(function)?.into_iter().try_for_each(|(name, value)| match name.as_str() {
                "arguments" => append(&mut whole["function"]["arguments"], value),
                "name" => set_once(&mut whole["function"]["name"], value),
                _ => None,
            })
        }
        ("id" | "type", value) => set_once(&mut whole[&name], value),
        _ => None,
    })
}

pub fn to_stream(route: Route, whole: &Value) -> Option<Vec<Value>> {
    let mut head = whole.as_object()?.clone();
    let choices = head.shift_remove("choices")?;
    let totals = ["usage", "timings", "metrics"].map(|name| (name, head.shift_remove(name)));
    if route == Route::Chat {
        head.insert("object".to_owned(), "chat.completion.chunk".into());
    }
    let chunk = |choices: Value| with_members(&head.clone().into(), [("choices", choices)]);

    let mut chunks = Vec::new();
    for (index, choice) in choices.as_array()?.iter().enumerate() {
        let parts = if route == Route::Chat { split_choice(choice, index)? } else { vec![choice.clone()] };
        chunks.extend(parts.into_iter().filter_map(|part| chunk(json!([part]))));
    }
    let mut last = chunk(json!([]))?;
    last.as_object_mut()?.extend(totals.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
    last["usage"].is_object().then(|| chunks.into_iter().chain([last]).collect())
}

/// Splits a choice into three deltas, as clients expect: the role, the message and the finish reason.
fn split_choice(choice: &Value, index: usize) -> Option<Vec<Value>> {
    let part =
        |delta| json!({"index": choice.get("index").unwrap_or(&index.into()), "delta": delta, "finish_reason": null});
    let (mut body, mut finish) = (part(json!({})), part(json!({})));
    for (name, value) in
        choice["message"].as_object()?.iter().filter(|(name, value)| *name != "role" && !is_empty(value))
    {
        body["delta"][name] = match value {
            Value::Array(calls) if name == "tool_calls" => calls
                .iter()
                .enumerate()
                .map(|(at, call)| with_members(call, [("index", at.into())]))
                .collect::<Option<_>>()?,
            Value::String(_) if TEXT_MEMBERS.contains(&name.as_str()) => value.clone(),
            _ => return None,
        };
    }
    for (name, value) in choice.as_object()?.iter().filter(|(_, value)| !is_empty(value)) {
        match name.as_str() {
            "index" | "message" => {}
            "logprobs" => body[name] = value.clone(),
            _ if FINISH_MEMBERS.contains(&name.as_str()) => finish[name] = value.clone(),
            _ => return None,
        }
    }
    Some(vec![part(json!({"role": "assistant"})), body, finish])
}
