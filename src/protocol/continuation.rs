//! The request that has an engine go on with an answer that another began.

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::{raw_object, raw_object::Members, route::Route};
use crate::policy::{Engine, units::round_to_u64};

/// With any of these, an engine would not go on from the text as it would have gone on unbroken.
const UNSOUND: [&str; 12] = [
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
const LIMITS: [&str; 3] = ["max_tokens", "max_completion_tokens", "n_predict"];
/// What vLLM and `SGLang` give a completion that sets no limit.
const COMPLETION_TOKENS: u64 = 16;

pub enum Continuation {
    Body(Vec<u8>),
    /// The answer has all the tokens that were allowed.
    AtLimit,
}

/// Whether an engine is known to continue an answer on this route, and not to begin another.
pub fn is_supported(engine: Engine, route: Route) -> bool {
    match route {
        Route::Chat | Route::Completions => matches!(engine, Engine::Vllm | Engine::Sglang | Engine::LlamaCpp),
        Route::Messages => engine == Engine::LlamaCpp,
        _ => false,
    }
}

/// `text` is the inside of a JSON string, which `engine` made in `tokens` tokens. `None` if it cannot be done rightly.
pub fn build(route: Route, engine: Engine, body: &[u8], text: &str, tokens: u64) -> Option<Continuation> {
    let body = raw_object::of_request(body)?;
    let raw = |name: &str| body.get(name).map(|value| value.get()).filter(|value| *value != "null");
    let count =
        |name: &str| raw(name)?.trim_matches('"').parse::<f64>().ok().filter(|count| *count >= 0.0).map(round_to_u64);
    if !is_free_text(&body) || count("best_of").is_some_and(|count| count > 1) {
        return None;
    }

    let mut changes: IndexMap<&str, String> = IndexMap::new();
    let mut limits: Vec<_> = LIMITS.into_iter().filter_map(|name| Some((name, count(name)?))).collect();
    if route == Route::Completions && engine != Engine::LlamaCpp && !body.contains_key("max_tokens") {
        limits.push(("max_tokens", COMPLETION_TOKENS));
    }
    if !limits.is_empty() && limits.iter().all(|(_, limit)| *limit <= tokens) {
        return Some(Continuation::AtLimit);
    }
    changes.extend(limits.into_iter().map(|(name, limit)| (name, limit.saturating_sub(tokens).max(1).to_string())));
    changes.extend(count("min_tokens").map(|least| ("min_tokens", least.saturating_sub(tokens).to_string())));

    if route == Route::Completions {
        let prompt = raw("prompt")?;
        changes.insert(
            "prompt",
            extended(serde_json::from_str::<[&RawValue; 1]>(prompt).map_or(prompt, |[only]| only.get()), text)?,
        );
    } else {
        let was_continuing = engine == Engine::LlamaCpp || raw("continue_final_message") == Some("true");
        if raw("add_generation_prompt") == Some("false") && !was_continuing {
            return None;
        }
        changes.insert("messages", with_answer(raw("messages")?, text, was_continuing)?);
    }
    if route == Route::Chat {
        changes.extend([("continue_final_message", "true".to_owned()), ("add_generation_prompt", "false".to_owned())]);
    }
    Some(Continuation::Body(changed(&body, changes)?.into_bytes()))
}

fn is_free_text(body: &Members<'_>) -> bool {
    let is_set = |(_, value): &(&String, &&RawValue)| !matches!(value.get(), "null" | "false" | r#""""#);
    let is_of = |value: &RawValue, kinds: &[&str]| {
        let value: serde_json::Value = serde_json::from_str(value.get()).unwrap_or_default();
        value.get("type").unwrap_or(&value).as_str().is_some_and(|kind| kinds.contains(&kind))
    };
    body.iter().filter(is_set).all(|(name, value)| match name.as_str() {
        "response_format" => is_of(value, &["text"]),
        "tool_choice" | "function_call" => is_of(value, &["auto", "none"]),
        name => !UNSOUND.contains(&name) && !name.starts_with("guided_"),
    })
}

/// A final message from the assistant that was being continued grows. Otherwise the answer is a new one.
fn with_answer(messages: &str, text: &str, was_continuing: bool) -> Option<String> {
    let messages: Vec<&RawValue> = serde_json::from_str(messages).ok()?;
    let last: Members<'_> = serde_json::from_str(messages.last()?.get()).ok()?;
    let (kept, answer) = if was_continuing && last.get("role")?.get() == r#""assistant""# {
        (messages.len() - 1, changed(&last, [("content", extended(last.get("content")?.get(), text)?)].into())?)
    } else {
        (messages.len(), format!(r#"{{"role":"assistant","content":"{text}"}}"#))
    };
    let all: Vec<_> = messages[..kept].iter().map(|message| message.get()).chain([answer.as_str()]).collect();
    Some(format!("[{}]", all.join(",")))
}

/// `None` if it is not a string.
fn extended(string: &str, text: &str) -> Option<String> {
    Some(format!(r#"{}{text}""#, string.strip_suffix('"')?))
}

/// Every other member keeps its place and its bytes.
fn changed(object: &Members<'_>, changes: IndexMap<&str, String>) -> Option<String> {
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

    fn after(route: Route, body: &str) -> Option<String> {
        build(route, Engine::Vllm, body.as_bytes(), r"a\n", 3).map(|continuation| match continuation {
            Continuation::Body(body) => String::from_utf8(body).unwrap(),
            Continuation::AtLimit => "at limit".to_owned(),
        })
    }

    #[test]
    fn only_what_continuing_needs_is_changed() {
        let flags = r#""continue_final_message":true,"add_generation_prompt":false"#;
        assert_eq!(
            after(Route::Chat, r#"{"z":1.50,"messages":[{"role": "user"}],"max_tokens":10,"tool_choice":"auto"}"#)
                .unwrap(),
            format!(
                r#"{{"z":1.50,"messages":[{{"role": "user"}},{{"role":"assistant","content":"a\n"}}],"max_tokens":7,"tool_choice":"auto",{flags}}}"#
            )
        );
        assert_eq!(
            after(Route::Chat, &format!(r#"{{"messages":[{{"role":"assistant","content":"b"}}],{flags}}}"#)).unwrap(),
            format!(r#"{{"messages":[{{"role":"assistant","content":"ba\n"}}],{flags}}}"#)
        );
        assert_eq!(after(Route::Completions, r#"{"prompt":["p"]}"#).unwrap(), r#"{"prompt":"pa\n","max_tokens":13}"#);
        assert_eq!(after(Route::Completions, r#"{"prompt":"p","max_tokens":3}"#).unwrap(), "at limit");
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
            assert_eq!(after(Route::Completions, &format!(r#"{{"prompt":"p",{member}}}"#)), None, "{member}");
        }
    }
}
