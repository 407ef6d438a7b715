//! OpenAI's chat completions and completions.

use serde_json::{Value, json};

use super::merge::{append, into_members, is_empty, set, slot, with};
use crate::protocol::route::Route;

const TEXTS: [&str; 4] = ["content", "reasoning", "reasoning_content", "refusal"];
/// What a choice says of how it ended.
const ENDINGS: [&str; 4] = ["finish_reason", "stop_reason", "matched_stop", "native_finish_reason"];

pub fn to_whole(route: Route, chunks: Vec<Value>) -> Option<Value> {
    let mut whole = json!({});
    for (name, value) in chunks.into_iter().map(into_members).collect::<Option<Vec<_>>>()?.into_iter().flatten() {
        match (name.as_str(), value) {
            ("choices", Value::Array(choices)) => {
                for choice in choices {
                    add_choice(slot(&mut whole["choices"], choice.get("index").unwrap_or(&json!(0)))?, choice)?;
                }
            }
            // Padding, against guessing a token from its size.
            ("obfuscation", _) | ("usage", Value::Null) => {}
            ("created", _) if whole.get("created").is_some() => {}
            ("usage" | "timings" | "metrics", value) => whole[&name] = value,
            (_, value) => set(&mut whole[&name], value)?,
        }
    }
    for choice in whole["choices"].as_array_mut()? {
        choice.get("finish_reason")?.as_str()?;
        if route == Route::Chat {
            set(&mut choice["message"]["role"], "assistant".into())?;
            set(&mut choice["message"]["content"], Value::Null)?;
        }
    }
    whole["object"] = if route == Route::Chat { "chat.completion" } else { "text_completion" }.into();
    whole["usage"].is_object().then_some(whole)
}

fn add_choice(whole: &mut Value, choice: Value) -> Option<()> {
    into_members(choice)?.into_iter().try_for_each(|(name, value)| match (name.as_str(), value) {
        ("delta", delta) => add_delta(&mut whole["message"], delta),
        ("text", text) => append(&mut whole["text"], text),
        ("logprobs", Value::Object(lists)) => {
            lists.into_iter().try_for_each(|(name, list)| append(&mut whole["logprobs"][name], list))
        }
        (name, value) if name == "index" || ENDINGS.contains(&name) || value.is_null() => set(&mut whole[name], value),
        _ => None,
    })
}

fn add_delta(message: &mut Value, delta: Value) -> Option<()> {
    into_members(delta)?.into_iter().try_for_each(|(name, value)| match (name.as_str(), value) {
        ("role", role) => set(&mut message["role"], role),
        ("tool_calls", Value::Array(calls)) => {
            calls.into_iter().try_for_each(|call| add_call(slot(&mut message["tool_calls"], &call["index"])?, call))
        }
        (name, text) if TEXTS.contains(&name) => append(&mut message[name], text),
        (_, other) => is_empty(&other).then_some(()),
    })
}

fn add_call(whole: &mut Value, call: Value) -> Option<()> {
    into_members(call)?.into_iter().try_for_each(|(name, value)| match (name.as_str(), value) {
        ("index", _) | (_, Value::Null) => Some(()),
        ("function", function) => {
            into_members(function)?.into_iter().try_for_each(|(name, value)| match name.as_str() {
                "arguments" => append(&mut whole["function"]["arguments"], value),
                "name" => set(&mut whole["function"]["name"], value),
                _ => None,
            })
        }
        ("id" | "type", value) => set(&mut whole[&name], value),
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
    let chunk = |choices: Value| with(&head.clone().into(), [("choices", choices)]);

    let mut chunks = Vec::new();
    for (index, choice) in choices.as_array()?.iter().enumerate() {
        let pieces = if route == Route::Chat { split(choice, index)? } else { vec![choice.clone()] };
        chunks.extend(pieces.into_iter().filter_map(|piece| chunk(json!([piece]))));
    }
    let mut last = chunk(json!([]))?;
    last.as_object_mut()?.extend(totals.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
    last["usage"].is_object().then(|| chunks.into_iter().chain([last]).collect())
}

/// The role, the message and the ending, each in a chunk of its own as clients expect.
fn split(choice: &Value, index: usize) -> Option<Vec<Value>> {
    let piece =
        |delta| json!({"index": choice.get("index").unwrap_or(&index.into()), "delta": delta, "finish_reason": null});
    let (mut said, mut ending) = (piece(json!({})), piece(json!({})));
    for (name, value) in
        choice["message"].as_object()?.iter().filter(|(name, value)| *name != "role" && !is_empty(value))
    {
        said["delta"][name] = match value {
            Value::Array(calls) if name == "tool_calls" => {
                calls.iter().enumerate().map(|(at, call)| with(call, [("index", at.into())])).collect::<Option<_>>()?
            }
            Value::String(_) if TEXTS.contains(&name.as_str()) => value.clone(),
            _ => return None,
        };
    }
    for (name, value) in choice.as_object()?.iter().filter(|(_, value)| !is_empty(value)) {
        match name.as_str() {
            "index" | "message" => {}
            "logprobs" => said[name] = value.clone(),
            _ if ENDINGS.contains(&name.as_str()) => ending[name] = value.clone(),
            _ => return None,
        }
    }
    Some(vec![piece(json!({"role": "assistant"})), said, ending])
}
