//! Cuts a request down to the beginning that it shares with others, to be sent only for an engine to cache it.

use serde_json::value::RawValue;

use super::{raw_object, raw_object::Members, route::Route};

/// The members that are kept whole. They shape a prompt, or say where it is cached.
const KEPT: [&str; 5] = ["model", "tools", "functions", "cache_salt", "chat_template_kwargs"];
/// Messages, their parts and their text nest no deeper.
const DEPTH: u8 = 6;

/// A request with no more of `body`'s prompt than its first `bytes`, which asks for as little as it may.
///
/// Bytes are counted as they were written, as [`prompt`](super::prompt) counts them, or it would keep what is one caller's own.
pub fn prefix_request(route: Route, body: &[u8], bytes: usize) -> Option<Vec<u8>> {
    let body = raw_object::of_request(body)?;
    let raw = |name: &str| body.get(name).map(|value| value.get());
    let mut primer: Vec<_> = KEPT.into_iter().filter_map(|name| Some((name, raw(name)?.to_owned()))).collect();
    let tools = ["tools", "functions"].into_iter().filter_map(raw).filter(|tools| tools.contains('{'));
    let mut left = bytes.checked_sub(tools.map(str::len).sum())?;
    for name in ["system", "instructions"] {
        primer.extend(raw(name).map(|system| (name, shorten(system, &mut left, DEPTH))));
    }
    let (member, limit, least) = match route {
        Route::Completions => ("prompt", "max_tokens", "1"),
        Route::Responses => ("input", "max_output_tokens", "16"),
        _ => ("messages", "max_tokens", "1"),
    };
    let prompt = shorten(raw(member)?, &mut left, DEPTH);
    primer.extend([
        (member, if route == Route::Completions { prompt } else { with_question(prompt) }),
        (limit, least.to_owned()),
    ]);
    Some(object(primer).into_bytes())
}

/// Templates and engines want the user to have the last word.
fn with_question(prompt: String) -> String {
    const QUESTION: &str = r#"{"role":"user","content":"."}"#;
    let is_users = |turn: &Members<'_>| turn.get("role").is_some_and(|role| role.get() == r#""user""#);
    match serde_json::from_str::<Vec<Members<'_>>>(&prompt).map(|turns| turns.last().map(is_users)) {
        Ok(Some(false)) => format!("{},{QUESTION}]", &prompt[..prompt.len() - 1]),
        Ok(None) => format!("[{QUESTION}]"),
        _ if prompt == r#""""# => r#"".""#.to_owned(),
        _ => prompt,
    }
}

/// The JSON of `content`, with `left` bytes of its text.
fn shorten(content: &str, left: &mut usize, depth: u8) -> String {
    let inner = |value: &RawValue, left: &mut usize| shorten(value.get(), left, depth - 1);
    if let Some(text) = content.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        // A cut may fall inside an escape, or a pair of them.
        let ends = (0..=text.len().min(*left)).rev().take(12).filter_map(|end| text.get(..end));
        *left = left.saturating_sub(text.len());
        let mut strings = ends.map(|text| format!(r#""{text}""#));
        return strings
            .find(|string| serde_json::from_str::<String>(string).is_ok())
            .unwrap_or_else(|| r#""""#.to_owned());
    }
    if !content.starts_with(['[', '{']) {
        *left = left.saturating_sub(if content.starts_with(|c: char| c.is_ascii_digit()) { 4 } else { 0 });
        return content.to_owned();
    }
    if let (1.., Ok(parts)) = (depth, serde_json::from_str::<Vec<&RawValue>>(content)) {
        let parts: Vec<_> = parts.into_iter().map_while(|part| (*left > 0).then(|| inner(part, left))).collect();
        return format!("[{}]", parts.join(","));
    }
    if let (1.., Ok(part)) = (depth, serde_json::from_str::<Members<'_>>(content))
        && (part.contains_key("role") || part.contains_key("text"))
    {
        let members = part.iter().filter_map(|(name, value)| match name.as_str() {
            "role" | "type" => Some((name.as_str(), value.get().to_owned())),
            "content" | "text" | "name" => Some((name.as_str(), inner(value, left))),
            "cache_control" => None,
            _ => {
                *left = left.saturating_sub(value.get().len());
                None
            }
        });
        return object(members.collect());
    }
    // Media and tool calls cannot be cut.
    *left = 0;
    r#"{"type":"text","text":"."}"#.to_owned()
}

fn object(members: Vec<(&str, String)>) -> String {
    let members: Vec<_> = members.into_iter().map(|(name, value)| format!(r#""{name}":{value}"#)).collect();
    format!("{{{}}}", members.join(","))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn primer(route: Route, body: &Value, bytes: usize) -> Value {
        serde_json::from_slice(&prefix_request(route, body.to_string().as_bytes(), bytes).unwrap()).unwrap()
    }

    #[test]
    fn escapes_count_as_they_were_written() {
        let body =
            br#"{"messages":[{"role":"system","content":"\u4e2d\ud83d\ude00"},{"role":"user","content":"secret"}]}"#;
        for (bytes, kept) in [(18, "中😀"), (17, "中")] {
            let primer: Value = serde_json::from_slice(&prefix_request(Route::Chat, body, bytes).unwrap()).unwrap();
            assert_eq!([&primer["messages"][0]["content"], &primer["messages"][1]["content"]], [kept, "."]);
        }
    }

    #[test]
    fn a_byte_order_mark_is_passed_over() {
        let primer = prefix_request(Route::Completions, "\u{feff}{\"prompt\":\"ab\"}".as_bytes(), 1).unwrap();
        assert_eq!(primer, br#"{"prompt":"a","max_tokens":1}"#);
    }

    #[test]
    fn only_the_shared_beginning_is_kept() {
        let system = json!({"role": "system", "content": "é\nshared"});
        let chat = json!({"model": "m", "user": "ann", "stream": true, "messages": [system, {"role": "user", "content": "secret"}]});
        let expected = json!({"model": "m", "messages": [system, {"role": "user", "content": "."}], "max_tokens": 1});
        assert_eq!(primer(Route::Chat, &chat, 10), expected);
        assert_eq!(primer(Route::Chat, &chat, 12)["messages"][1]["content"], "se");
        assert_eq!(primer(Route::Completions, &json!({"prompt": [1, 2, 3]}), 8)["prompt"], json!([1, 2]));
        assert_eq!(primer(Route::Responses, &json!({"instructions": "shared", "input": "secret"}), 6)["input"], ".");
    }
}
