//! Builds a continuation: a request that makes an engine continue a partial answer, to resume a broken stream.
//!
//! The partial answer is appended to the prompt, or sent as an assistant prefill, and the output limits are reduced by
//! its tokens. [`resumed_stream`](super::resumed_stream) joins the reply to the original stream.

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::{
    engine::{EngineProfile, FinalAssistantMessage},
    raw_object,
    raw_object::RawObject,
    route::Route,
};
use crate::policy::{Engine, units::round_to_u64};

/// Members with which a continuation would differ from an uninterrupted answer, such as those that constrain decoding.
const UNRESUMABLE_MEMBERS: [&str; 20] = [
    "structured_outputs",
    "json_schema",
    "grammar",
    "regex",
    "ebnf",
    "structural_tag",
    "output_format",
    "output_config",
    "echo",
    "suffix",
    "use_beam_search",
    "truncate_prompt_tokens",
    "input_ids",
    "prompt_embeds",
    "session_params",
    "previous_response_id",
    "conversation",
    "previous_input_messages",
    "background",
    "stop_regex",
];

/// What it takes to complete a partial answer.
pub enum Continuation {
    /// The body of the request to send.
    Body(Vec<u8>),
    /// No request is needed: the answer has reached its output limit.
    AtLimit,
}

/// Whether an engine is known to continue an answer on this route, and not to begin another.
pub fn is_supported(engine: Engine, route: Route) -> bool {
    EngineProfile::of(engine).continuation.routes.contains(&route)
}

/// Builds the continuation of the request `body`, whose answer so far is `text` (JSON-escaped, without quotes).
///
/// `engine` generated that text, in `tokens` tokens. `None` if the request cannot be continued faithfully.
pub fn build(route: Route, engine: Engine, body: &[u8], text: &str, tokens: u64) -> Option<Continuation> {
    let profile = &EngineProfile::of(engine).continuation;
    let body = raw_object::of_request(body)?;
    let raw = |name: &str| body.get(name).map(|value| value.get()).filter(|value| *value != "null");
    let count =
        |name: &str| raw(name)?.trim_matches('"').parse::<f64>().ok().filter(|count| *count >= 0.0).map(round_to_u64);
    // The rest would be stored under another id than the one that the caller has.
    let is_stored = route == Route::Responses && raw("store") == Some("true");
    if is_stored || !is_free_text(&body) || count("best_of").is_some_and(|count| count > 1) {
        return None;
    }

    let mut changes: IndexMap<&str, String> = IndexMap::new();
    let names: &[&str] = match route {
        Route::Responses => &["max_output_tokens"],
        Route::Chat => &["max_completion_tokens", "max_tokens"],
        _ => &["max_tokens"],
    };
    // In the order in which the engine looks for one.
    let names = profile.own_limit_member.iter().chain(names);
    let mut limits: Vec<_> = names.filter_map(|name| Some((*name, count(name)?))).collect();
    if route == Route::Completions && raw("max_tokens").is_none() {
        limits.extend(profile.default_completion_tokens.map(|limit| ("max_tokens", limit)));
    }
    if limits.first().is_some_and(|(_, limit)| *limit <= tokens) {
        // The last event of a response repeats its settings, which only the engine knows.
        return (route != Route::Responses).then_some(Continuation::AtLimit);
    }
    changes.extend(limits.into_iter().map(|(name, limit)| (name, limit.saturating_sub(tokens).max(1).to_string())));
    changes.extend(count("min_tokens").map(|min| ("min_tokens", min.saturating_sub(tokens).to_string())));

    if route == Route::Completions {
        let prompt = raw("prompt")?;
        changes.insert(
            "prompt",
            append_to_string(serde_json::from_str::<[&RawValue; 1]>(prompt).map_or(prompt, |[only]| only.get()), text)?,
        );
    } else if route == Route::Responses {
        changes.insert("input", with_answer_item(raw("input")?, text)?);
    } else {
        let is_asked = raw("continue_final_message") == Some("true");
        let final_message = if is_asked { FinalAssistantMessage::Continued } else { profile.final_assistant_message };
        if raw("add_generation_prompt") == Some("false") && final_message != FinalAssistantMessage::Continued {
            return None;
        }
        changes.insert("messages", with_answer(raw("messages")?, text, final_message)?);
    }
    if route == Route::Chat {
        changes.extend([("continue_final_message", "true".to_owned()), ("add_generation_prompt", "false".to_owned())]);
    }
    Some(Continuation::Body(with_changes(&body, changes)?.into_bytes()))
}

/// Whether the answer is plain text: no grammar, schema, forced tool call or other unresumable member applies.
fn is_free_text(body: &RawObject<'_>) -> bool {
    let is_set = |(_, value): &(&String, &&RawValue)| !matches!(value.get(), "null" | "false" | r#""""#);
    let has_type = |value: &RawValue, kinds: &[&str]| {
        let value: serde_json::Value = serde_json::from_str(value.get()).unwrap_or_default();
        value.get("type").unwrap_or(&value).as_str().is_some_and(|kind| kinds.contains(&kind))
    };
    let is_false = |name: &str| body.get(name).is_some_and(|value| value.get() == "false");
    // Hidden reasoning is part of the answer's context, and the gateway does not have it.
    let hides_reasoning = is_false("include_reasoning") || is_false("stream_reasoning");
    let member = |value: &RawValue, name: &str| {
        serde_json::from_str::<serde_json::Value>(value.get()).unwrap_or_default()[name].clone()
    };
    !hides_reasoning
        && body.iter().filter(is_set).all(|(name, value)| match name.as_str() {
            "text" => member(value, "format")["type"].as_str().is_none_or(|kind| kind == "text"),
            "thinking" => member(value, "display") != "omitted",
            // They count only generated tokens, and a continuation has the earlier ones in its prompt.
            "frequency_penalty" | "presence_penalty" => value.get().parse() == Ok(0.0),
            "response_format" => has_type(value, &["text"]),
            "tool_choice" | "function_call" => has_type(value, &["auto", "none"]),
            name => !UNRESUMABLE_MEMBERS.contains(&name) && !name.starts_with("guided_"),
        })
}

/// Adds the partial answer to `messages`, so that the engine builds the same prompt as before and then that answer.
fn with_answer(messages: &str, text: &str, final_message: FinalAssistantMessage) -> Option<String> {
    let mut messages: Vec<&RawValue> = serde_json::from_str(messages).ok()?;
    let last = messages.pop()?;
    let members: RawObject<'_> = serde_json::from_str(last.get()).ok()?;
    let answer = format!(r#"{{"role":"assistant","content":"{text}"}}"#);
    let is_assistants = members.get("role").is_some_and(|role| role.get() == r#""assistant""#);
    let content = || Some(members.get("content")?.get());
    let ending = match final_message {
        FinalAssistantMessage::Continued if is_assistants => {
            with_changes(&members, [("content", append_to_string(content()?, text)?)].into())?
        }
        // SGLang has other rules for a message that is more than a string.
        FinalAssistantMessage::BecomesUsers if is_assistants => {
            let content = content().filter(|content| content.starts_with('"') && members.len() == 2)?;
            format!(r#"{{"role":"user","content":{content}}},{answer}"#)
        }
        _ => format!("{},{answer}", last.get()),
    };
    let all: Vec<_> = messages.iter().map(|message| message.get()).chain([ending.as_str()]).collect();
    Some(format!("[{}]", all.join(",")))
}

/// Adds the partial answer to a response's `input`, as an item that is still in progress.
fn with_answer_item(input: &str, text: &str) -> Option<String> {
    let content = format!(r#"[{{"type":"output_text","text":"{text}","annotations":[]}}]"#);
    let answer = format!(
        r#"{{"type":"message","id":"msg_resumed","role":"assistant","status":"in_progress","content":{content}}}"#
    );
    if input.starts_with('"') {
        return Some(format!(r#"[{{"role":"user","content":{input}}},{answer}]"#));
    }
    // An engine may merge the answer into an assistant's item that comes just before it.
    let items: Vec<&RawValue> = serde_json::from_str(input).ok()?;
    let last: serde_json::Value = serde_json::from_str(items.last()?.get()).ok()?;
    let is_assistants = last["role"] == "assistant" || last["type"] == "reasoning" || last["type"] == "function_call";
    (!is_assistants).then(|| Some(format!("{},{answer}]", input.strip_suffix(']')?)))?
}

/// Appends escaped `text` to a JSON string. `None` if `string` is another kind of value.
fn append_to_string(string: &str, text: &str) -> Option<String> {
    Some(format!(r#"{}{text}""#, string.strip_suffix('"')?))
}

/// Serialises `object` with `changes` applied. Every other member keeps its position and its bytes.
fn with_changes(object: &RawObject<'_>, changes: IndexMap<&str, String>) -> Option<String> {
    let mut members: IndexMap<&str, Box<RawValue>> =
        object.iter().map(|(name, value)| (name.as_str(), (*value).to_owned())).collect();
    for (name, value) in changes {
        members.insert(name, RawValue::from_string(value).ok()?);
    }
    serde_json::to_string(&members).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn continued(route: Route, body: &str) -> Option<String> {
        build(route, Engine::Vllm, body.as_bytes(), r"a\n", 3).map(|continuation| match continuation {
            Continuation::Body(body) => String::from_utf8(body).unwrap(),
            Continuation::AtLimit => "at limit".to_owned(),
        })
    }

    #[test]
    fn only_what_continuing_needs_is_changed() {
        let flags = r#""continue_final_message":true,"add_generation_prompt":false"#;
        assert_eq!(
            continued(Route::Chat, r#"{"z":1.50,"messages":[{"role": "user"}],"max_tokens":10,"tool_choice":"auto"}"#)
                .unwrap(),
            format!(
                r#"{{"z":1.50,"messages":[{{"role": "user"}},{{"role":"assistant","content":"a\n"}}],"max_tokens":7,"tool_choice":"auto",{flags}}}"#
            )
        );
        assert_eq!(
            continued(Route::Chat, &format!(r#"{{"messages":[{{"role":"assistant","content":"b"}}],{flags}}}"#))
                .unwrap(),
            format!(r#"{{"messages":[{{"role":"assistant","content":"ba\n"}}],{flags}}}"#)
        );
        assert_eq!(
            continued(Route::Completions, r#"{"prompt":["p"]}"#).unwrap(),
            r#"{"prompt":"pa\n","max_tokens":13}"#
        );
        assert_eq!(continued(Route::Completions, r#"{"prompt":"p","max_tokens":3}"#).unwrap(), "at limit");
    }

    #[test]
    fn what_cannot_be_continued_rightly_is_not() {
        for member in [
            r#""prompt":[1,2]"#,
            r#""echo":true"#,
            r#""guided_regex":"a""#,
            r#""response_format":{"type":"json_object"}"#,
            r#""tool_choice":"required""#,
        ] {
            assert_eq!(continued(Route::Completions, &format!(r#"{{"prompt":"p",{member}}}"#)), None, "{member}");
        }
    }
}
