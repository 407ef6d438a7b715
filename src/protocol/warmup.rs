//! Builds warm-up requests: a caller's request, truncated to the prefix that it shares with other requests.
//!
//! Sending one fills a new backend's prefix cache. Its answer is discarded.

use serde_json::value::RawValue;

use super::{raw_object, raw_object::RawObject, route::Route};

/// Members that are copied unchanged, because they affect how a prompt is rendered or where it is cached.
const COPIED_MEMBERS: [&str; 5] = ["model", "tools", "functions", "cache_salt", "chat_template_kwargs"];
/// Messages, their parts and their text nest no deeper.
const MAX_CONTENT_DEPTH: u8 = 6;

/// Truncates `body`'s prompt to its first `bytes`, and asks for the fewest output tokens that the route allows.
///
/// Bytes are counted still escaped, as [`prompt`](super::prompt) counts them. Counting them unescaped would keep text
/// beyond the shared prefix, which is private to one caller.
pub fn prefix_request(route: Route, body: &[u8], bytes: usize) -> Option<Vec<u8>> {
    let body = raw_object::of_request(body)?;
    let raw = |name: &str| body.get(name).map(|value| value.get());
    let mut request: Vec<_> =
        COPIED_MEMBERS.into_iter().filter_map(|name| Some((name, raw(name)?.to_owned()))).collect();
    let tools = ["tools", "functions"].into_iter().filter_map(raw).filter(|tools| tools.contains('{'));
    let mut left = bytes.checked_sub(tools.map(str::len).sum())?;
    for name in ["system", "instructions"] {
        request.extend(raw(name).map(|system| (name, truncate(system, &mut left, MAX_CONTENT_DEPTH))));
    }
    let (member, limit, min_output) = match route {
        Route::Completions => ("prompt", "max_tokens", "1"),
        Route::Responses => ("input", "max_output_tokens", "16"),
        _ => ("messages", "max_tokens", "1"),
    };
    let prompt = truncate(raw(member)?, &mut left, MAX_CONTENT_DEPTH);
    request.extend([
        (member, if route == Route::Completions { prompt } else { ending_with_user(prompt) }),
        (limit, min_output.to_owned()),
    ]);
    Some(object(request).into_bytes())
}

/// Adds a placeholder user message unless `prompt` ends in one, as chat templates and engines require.
fn ending_with_user(prompt: String) -> String {
    const PLACEHOLDER: &str = r#"{"role":"user","content":"."}"#;
    let is_from_user = |turn: &RawObject<'_>| turn.get("role").is_some_and(|role| role.get() == r#""user""#);
    match serde_json::from_str::<Vec<RawObject<'_>>>(&prompt).map(|turns| turns.last().map(is_from_user)) {
        Ok(Some(false)) => format!("{},{PLACEHOLDER}]", &prompt[..prompt.len() - 1]),
        Ok(None) => format!("[{PLACEHOLDER}]"),
        _ if prompt == r#""""# => r#"".""#.to_owned(),
        _ => prompt,
    }
}

/// Truncates the JSON `content` to at most `left` bytes of text, and subtracts from `left` what it used.
fn truncate(content: &str, left: &mut usize, depth: u8) -> String {
    let inner = |value: &RawValue, left: &mut usize| truncate(value.get(), left, depth - 1);
    if let Some(text) = content.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        // The cut may fall inside an escape or a surrogate pair (12 bytes), so back up until the string is valid.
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
    if let (1.., Ok(part)) = (depth, serde_json::from_str::<RawObject<'_>>(content))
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
    // Media and tool calls cannot be truncated, so the prefix ends here.
    *left = 0;
    r#"{"type":"text","text":"."}"#.to_owned()
}

/// Serialises an object from names that need no escapes and values that are already JSON.
fn object(members: Vec<(&str, String)>) -> String {
    let members: Vec<_> = members.into_iter().map(|(name, value)| format!(r#""{name}":{value}"#)).collect();
    format!("{{{}}}", members.join(","))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn warmup(route: Route, body: &Value, bytes: usize) -> Value {
        serde_json::from_slice(&prefix_request(route, body.to_string().as_bytes(), bytes).unwrap()).unwrap()
    }

    #[test]
    fn escapes_count_as_they_were_written() {
        let body =
            br#"{"messages":[{"role":"system","content":"\u4e2d\ud83d\ude00"},{"role":"user","content":"secret"}]}"#;
        for (bytes, kept) in [(18, "中😀"), (17, "中")] {
            let request: Value = serde_json::from_slice(&prefix_request(Route::Chat, body, bytes).unwrap()).unwrap();
            assert_eq!([&request["messages"][0]["content"], &request["messages"][1]["content"]], [kept, "."]);
        }
    }

    #[test]
    fn a_byte_order_mark_is_skipped() {
        let request = prefix_request(Route::Completions, "\u{feff}{\"prompt\":\"ab\"}".as_bytes(), 1).unwrap();
        assert_eq!(request, br#"{"prompt":"a","max_tokens":1}"#);
    }

    #[test]
    fn only_the_shared_beginning_is_kept() {
        let system = json!({"role": "system", "content": "é\nshared"});
        let chat = json!({"model": "m", "user": "ann", "stream": true, "messages": [system, {"role": "user", "content": "secret"}]});
        let expected = json!({"model": "m", "messages": [system, {"role": "user", "content": "."}], "max_tokens": 1});
        assert_eq!(warmup(Route::Chat, &chat, 10), expected);
        assert_eq!(warmup(Route::Chat, &chat, 12)["messages"][1]["content"], "se");
        assert_eq!(warmup(Route::Completions, &json!({"prompt": [1, 2, 3]}), 8)["prompt"], json!([1, 2]));
        assert_eq!(warmup(Route::Responses, &json!({"instructions": "shared", "input": "secret"}), 6)["input"], ".");
    }
}
