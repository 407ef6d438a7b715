//! Finds the question that the semantic cache embeds: the final user message of a text-only conversation.

use super::{
    json,
    json::{JsonReader, JsonResult, RawJson},
    route::Route,
};

/// The JSON string that holds the question.
///
/// `None` if the request has tools, tool calls, tool results or parts that are not text, or if its last message is not
/// a single text from the user.
pub fn find(route: Route, body: &[u8]) -> Option<RawJson<'_>> {
    let messages_member = match route {
        Route::Chat | Route::Messages => "messages",
        Route::Responses => "input",
        _ => return None,
    };
    let mut conversation = ConversationScanner { is_text_only: true, question: None };
    let read = json::read(body, |reader| {
        reader.members(|reader, name| {
            match name {
                "tools" | "functions" => conversation.is_text_only &= !reader.value()?.is_non_empty(),
                _ if name != messages_member => {}
                _ if reader.at_array() => reader.elements(|message| conversation.message(message))?,
                _ => conversation.question = Some(reader.value()?),
            }
            Ok(())
        })
    });
    conversation.question.filter(|_| read.is_ok() && conversation.is_text_only)
}

struct ConversationScanner<'a> {
    is_text_only: bool,
    /// The text of the latest message, if that is a single text from the user.
    question: Option<RawJson<'a>>,
}

impl<'a> ConversationScanner<'a> {
    fn message(&mut self, reader: &mut JsonReader<'a>) -> JsonResult {
        let (mut role, mut texts) = ("", Vec::new());
        reader.members(|reader, name| {
            match name {
                "role" => role = reader.value()?.escaped().unwrap_or_default(),
                "tool_calls" => self.is_text_only &= !reader.value()?.is_non_empty(),
                "function_call" => self.is_text_only &= reader.value()?.is_null(),
                "content" if reader.at_array() => reader.elements(|part| self.part(part, &mut texts))?,
                "content" => texts.push(reader.value()?),
                _ => {}
            }
            Ok(())
        })?;
        self.is_text_only &= matches!(role, "system" | "developer" | "user" | "assistant");
        self.question = texts.pop().filter(|_| role == "user" && texts.is_empty());
        Ok(())
    }

    fn part(&mut self, reader: &mut JsonReader<'a>, texts: &mut Vec<RawJson<'a>>) -> JsonResult {
        let mut is_text = false;
        reader.members(|reader, name| {
            match name {
                "type" => is_text = matches!(reader.value()?.escaped(), Some("text" | "input_text" | "output_text")),
                // Two are enough to show that there is more than one.
                "text" if texts.len() < 2 => texts.push(reader.value()?),
                _ => {}
            }
            Ok(())
        })?;
        self.is_text_only &= is_text;
        Ok(())
    }
}
