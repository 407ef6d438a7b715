//! Identifies a conversation by its first user message, which every later turn repeats.

use super::json::{self, JsonReader, JsonResult};
use crate::runtime::hash::xxh3_64;

/// The hash of the first user message in a request `body`. `None` if it has none.
///
/// It leaves out what clients change between turns: the system prompt, cache markers, and whether the text is a string or
/// a list of parts.
pub fn first_message_hash(body: &[u8]) -> Option<u64> {
    let mut hash = None;
    let read = json::read(body, |request| {
        request.members(|value, name| match name {
            "messages" | "input" if value.at_array() => value.elements(|message| {
                if hash.is_none() {
                    hash = user_content(message)?.map(|content| xxh3_64(&content));
                }
                Ok(())
            }),
            "input" => value.value().map(|input| hash = input.text().map(|text| xxh3_64(text.as_bytes()))),
            _ => Ok(()),
        })
    });
    read.ok().and(hash)
}

/// `None` unless the message is a user's.
fn user_content(message: &mut JsonReader<'_>) -> JsonResult<Option<Vec<u8>>> {
    let (mut is_user, mut content) = (false, Vec::new());
    message.members(|value, name| match name {
        "role" => value.value().map(|role| is_user = role.escaped() == Some("user")),
        "content" if value.at_array() => {
            value.elements(|part| {
                part.members(|value, name| {
                    if matches!(name, "type" | "cache_control") { Ok(()) } else { append(value, &mut content) }
                })
            })
        }
        "content" => append(value, &mut content),
        _ => Ok(()),
    })?;
    Ok(is_user.then_some(content))
}

fn append(reader: &mut JsonReader<'_>, content: &mut Vec<u8>) -> JsonResult {
    let value = reader.value()?;
    content.extend_from_slice(value.text().as_deref().unwrap_or(value.raw).as_bytes());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_turn_and_spelling_of_a_conversation_has_one_hash() {
        let hashes = [
            r#"{"messages":[{"role":"system","content":"It is 9:00."},{"role":"user","content":"café"}]}"#,
            r#"{"messages":[{"content":"caf\u00e9","role":"user"},{"role":"assistant","content":"a"},{"role":"user","content":"b"}]}"#,
            r#"{"system":"s","messages":[{"role":"user","content":[{"type":"text","text":"café","cache_control":{"type":"ephemeral"}}]}]}"#,
            r#"{"input":"café"}"#,
            r#"{"input":[{"id":"msg_1","role":"user","content":[{"type":"input_text","text":"café"}]}]}"#,
        ];
        assert_eq!(hashes.map(|body| first_message_hash(body.as_bytes())), [Some(xxh3_64("café".as_bytes())); 5]);
        assert_eq!(first_message_hash(br#"{"prompt":"a","input":[1,2]}"#), None);
    }
}
