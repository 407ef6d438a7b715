//! The user's last message, in a conversation that is nothing but text.

use super::{
    json,
    json::{JsonReader, RawJson},
    route::Route,
};

/// The string that holds it. `None` if the request has tools, their calls or results, or parts that are not text.
pub fn find(route: Route, body: &[u8]) -> Option<RawJson<'_>> {
    let turns = match route {
        Route::Chat | Route::Messages => "messages",
        Route::Responses => "input",
        _ => return None,
    };
    let mut talk = Talk { is_plain: true, question: None };
    let read = json::read(body, |reader| {
        reader.members(|reader, name| {
            match name {
                "tools" | "functions" => talk.is_plain &= !reader.value()?.is_non_empty(),
                _ if name != turns => {}
                _ if reader.at_array() => reader.elements(|turn| talk.turn(turn))?,
                _ => talk.question = Some(reader.value()?),
            }
            Ok(())
        })
    });
    talk.question.filter(|_| read.is_ok() && talk.is_plain)
}

struct Talk<'a> {
    is_plain: bool,
    question: Option<RawJson<'a>>,
}

impl<'a> Talk<'a> {
    fn turn(&mut self, reader: &mut JsonReader<'a>) -> json::Result {
        let (mut role, mut texts) = ("", Vec::new());
        reader.members(|reader, name| {
            match name {
                "role" => role = reader.value()?.escaped().unwrap_or_default(),
                "tool_calls" => self.is_plain &= !reader.value()?.is_non_empty(),
                "function_call" => self.is_plain &= reader.value()?.is_null(),
                "content" if reader.at_array() => reader.elements(|part| self.part(part, &mut texts))?,
                "content" => texts.push(reader.value()?),
                _ => {}
            }
            Ok(())
        })?;
        self.is_plain &= matches!(role, "system" | "developer" | "user" | "assistant");
        self.question = texts.pop().filter(|_| role == "user" && texts.is_empty());
        Ok(())
    }

    fn part(&mut self, reader: &mut JsonReader<'a>, texts: &mut Vec<RawJson<'a>>) -> json::Result {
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
        self.is_plain &= is_text;
        Ok(())
    }
}
