//! Builds a continuation: a request that makes an engine continue a partial answer, to resume a broken stream.
//!
//! The partial answer is appended to the prompt, or sent as an assistant prefill, and the output limits are reduced by
//! its tokens. [`resumed_stream`](super::resumed_stream) joins the reply to the original stream.

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::{engine::EngineProfile, raw_object, raw_object::RawObject, route::Route};
use crate::policy::{Engine, units::round_to_u64};

/// Members with which a continuation would differ from an uninterrupted answer, such as those that constrain decoding.
const UNRESUMABLE_MEMBERS: [&str; 12] = [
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
];
const OUTPUT_LIMIT_MEMBERS: [&str; 3] = ["max_tokens", "max_completion_tokens", "n_predict"];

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
    if !is_free_text(&body) || count("best_of").is_some_and(|count| count > 1) {
        return None;
    }

    let mut changes: IndexMap<&str, String> = IndexMap::new();
    let mut limits: Vec<_> = OUTPUT_LIMIT_MEMBERS.into_iter().filter_map(|name| Some((name, count(name)?))).collect();
    if route == Route::Completions && !body.contains_key("max_tokens") {
        limits.extend(profile.default_completion_tokens.map(|limit| ("max_tokens", limit)));
    }
    if !limits.is_empty() && limits.iter().all(|(_, limit)| *limit <= tokens) {
        return Some(Continuation::AtLimit);
    }
    changes.extend(limits.into_iter().map(|(name, limit)| (name, limit.saturating_sub(tokens).max(1).to_string())));
    changes.extend(count("min_tokens").map(|min| ("min_tokens", min.saturating_sub(tokens).to_string())));

    if route == Route::Completions {
        let prompt = raw("prompt")?;
        changes.insert(
            "prompt",
            append_to_string(serde_json::from_str::<[&RawValue; 1]>(prompt).map_or(prompt, |[only]| only.get()), text)?,
        );
    } else {
        let has_prefill = profile.prefills_by_default || raw("continue_final_message") == Some("true");
        if raw("add_generation_prompt") == Some("false") && !has_prefill {
            return None;
        }
        changes.insert("messages", with_answer(raw("messages")?, text, has_prefill)?);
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
    body.iter().filter(is_set).all(|(name, value)| match name.as_str() {
        "response_format" => has_type(value, &["text"]),
        "tool_choice" | "function_call" => has_type(value, &["auto", "none"]),
        name => !UNRESUMABLE_MEMBERS.contains(&name) && !name.starts_with("guided_"),
    })
}

/// Adds the partial answer to `messages`: to the final assistant message if that was a prefill, or else as a new one.
fn with_answer(messages: &str, text: &str, has_prefill: bool) -> Option<String> {
    let messages: Vec<&RawValue> = serde_json::from_str(messages).ok()?;
    let last: RawObject<'_> = serde_json::from_str(messages.last()?.get()).ok()?;
    let (kept, answer) = if has_prefill && last.get("role")?.get() == r#""assistant""# {
        (
            messages.len() - 1,
            with_changes(&last, [("content", append_to_string(last.get("content")?.get(), text)?)].into())?,
        )
    } else {
        (messages.len(), format!(r#"{{"role":"assistant","content":"{text}"}}"#))
    };
    let all: Vec<_> = messages[..kept].iter().map(|message| message.get()).chain([answer.as_str()]).collect();
    Some(format!("[{}]", all.join(",")))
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
