//! Reads a prompt in any dialect, for its size and its [`PromptPrefix`].
//!
//! Only content is hashed, so the prefix is the same whether that is a string or a list of parts, and
//! wherever a client moves its `cache_control` marks.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    json::{JsonReader, RawJson, Result},
    prefix::{Cutter, PromptPrefix},
};

/// Content of this size is worth not hashing twice.
const LONG: usize = 1024;
const BYTES_PER_TOKEN: usize = 4;
/// An image, a sound or a file, however large its encoding.
pub const MEDIA_TOKENS: u16 = 1000;
/// What a chat template puts around each message.
const TOKENS_PER_MESSAGE: f64 = 4.0;

/// What a prompt is made of.
#[derive(Debug, Default, Clone, Copy)]
pub struct PromptSize {
    text_bytes: usize,
    messages: u32,
    pub token_ids: u32,
    /// Images, sounds and files. Their encoding is not counted as text.
    pub media: u32,
}

impl PromptSize {
    /// The tokens of its text, for a typical tokenizer and template.
    pub fn estimated_tokens(self) -> f64 {
        self.text_bytes as f64 / BYTES_PER_TOKEN as f64 + f64::from(self.messages) * TOKENS_PER_MESSAGE
    }
}

/// A prompt, as its members are met.
#[derive(Default)]
pub struct Prompt {
    pub size: PromptSize,
    tools: Cutter,
    system: Cutter,
    turns: Cutter,
    first_user_message: Option<Range<usize>>,
    /// Where its long content lies in the body, in order.
    long: Vec<Range<usize>>,
}

impl Prompt {
    /// With a hash of the whole `body`, in which the prefix stands in for the long content.
    pub fn finish(self, body: &[u8]) -> (PromptPrefix, u64) {
        let prefix = PromptPrefix::of([self.tools, self.system, self.turns], self.first_user_message);
        let (mut hash, mut at) =
            (prefix.chunks.iter().fold(0, |hash, piece| xxh3_64_with_seed(&piece.hash.to_le_bytes(), hash)), 0);
        for long in self.long {
            (hash, at) = (xxh3_64_with_seed(&body[at..long.start], hash), long.end);
        }
        (prefix, xxh3_64_with_seed(&body[at..], hash))
    }

    /// Reads `tools`, which a template renders as the JSON that they are.
    pub fn tools(&mut self, tools: RawJson<'_>) {
        if tools.is_non_empty() {
            Content { size: &mut self.size, cutter: &mut self.tools, long: &mut self.long }.text(tools);
        }
    }

    /// Reads `system` or `instructions`.
    pub fn system(&mut self, reader: &mut JsonReader<'_>) -> Result {
        Content { size: &mut self.size, cutter: &mut self.system, long: &mut self.long }.read(reader)
    }

    /// Reads `messages`, or the `input` of a response, where a string is one user message.
    pub fn messages(&mut self, reader: &mut JsonReader<'_>) -> Result {
        if reader.at_array() { reader.elements(|message| self.message(message)) } else { self.message(reader) }
    }

    /// Reads a completion's `prompt`, or the `input` to embed: text or token ids, one or many.
    /// Returns how many there are in a batch.
    pub fn bare(&mut self, reader: &mut JsonReader<'_>) -> Result<u32> {
        let (mut content, mut batch) =
            (Content { size: &mut self.size, cutter: &mut self.turns, long: &mut self.long }, 0u32);
        if !reader.at_array() {
            return content.read(reader).map(|()| 0);
        }
        // A list of strings or of lists is a batch. A list of numbers is one prompt.
        reader.elements(|item| {
            let item = item.spanning(|item| content.read(item))?;
            batch = batch.saturating_add(item.raw.starts_with(['"', '[']).into());
            Ok(())
        })?;
        Ok(batch)
    }

    fn message(&mut self, reader: &mut JsonReader<'_>) -> Result {
        self.size.messages = self.size.messages.saturating_add(1);
        let (start, mut is_users) = (self.turns.at, !reader.at_object());
        let mut content = Content { size: &mut self.size, cutter: &mut self.turns, long: &mut self.long };
        if reader.at_object() {
            reader.members(|reader, name| match name {
                "role" => reader.value().map(|role| is_users = role.escaped() == Some("user")),
                _ => content.member(reader, name),
            })?;
        } else {
            content.read(reader)?;
        }
        if is_users && self.first_user_message.is_none() {
            self.first_user_message = Some(start..self.turns.at);
            self.turns.cut();
        } else {
            self.turns.pause();
        }
        Ok(())
    }
}

/// Where content goes as it is read.
struct Content<'a> {
    size: &'a mut PromptSize,
    cutter: &'a mut Cutter,
    long: &'a mut Vec<Range<usize>>,
}

impl Content<'_> {
    fn read(&mut self, reader: &mut JsonReader<'_>) -> Result {
        if reader.at_array() {
            return reader.elements(|part| self.read(part));
        }
        if reader.at_object() {
            return reader.members(|reader, name| self.member(reader, name));
        }
        let value = reader.value()?;
        if value.escaped().is_some() {
            self.text(value);
        } else if value.raw.starts_with(|c: char| c.is_ascii_digit()) {
            self.size.token_ids = self.size.token_ids.saturating_add(1);
            self.cutter.atom(value.raw.as_bytes(), BYTES_PER_TOKEN);
        }
        Ok(())
    }

    fn member(&mut self, reader: &mut JsonReader<'_>, name: &str) -> Result {
        match name {
            "type" | "cache_control" => {}
            "image_url" | "video_url" | "audio_url" | "input_audio" | "image_embeds" | "file_data" => {
                self.media(reader.value()?);
            }
            "source" => {
                let mut is_text = false;
                let source = reader.spanning(|source| {
                    source.members(|reader, name| {
                        is_text |= name == "type" && matches!(reader.value()?.escaped(), Some("text" | "content"));
                        Ok(())
                    })
                })?;
                if is_text { self.text(source) } else { self.media(source) }
            }
            _ => self.read(reader)?,
        }
        Ok(())
    }

    fn text(&mut self, value: RawJson<'_>) {
        let text = value.escaped().unwrap_or(value.raw);
        self.note(value);
        self.size.text_bytes += text.len();
        self.cutter.text(text.as_bytes());
    }

    fn note(&mut self, content: RawJson<'_>) {
        self.long.extend(Some(content.range()).filter(|range| range.len() >= LONG));
    }

    fn media(&mut self, media: RawJson<'_>) {
        self.note(media);
        self.size.media = self.size.media.saturating_add(1);
        self.cutter.atom(media.raw.as_bytes(), usize::from(MEDIA_TOKENS) * BYTES_PER_TOKEN);
    }
}
