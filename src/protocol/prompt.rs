//! Reads a prompt in any dialect, for its size and its [`PromptPrefix`].
//!
//! Only content is hashed, so the prefix is the same whether that is a string or a list of parts, and
//! wherever a client moves its `cache_control` marks.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    json::{JsonReader, JsonResult, RawJson},
    prefix::{PromptChunker, PromptPrefix},
};
use crate::runtime::hash::xxh3_64_with_seed;

/// Content of this size is hashed only once: the body's hash reuses the hashes of its chunks.
const LONG_CONTENT_BYTES: usize = 1024;
/// Claude Code begins its system prompt with a line that may differ in every request. Engines leave it out of the prompt.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
const BYTES_PER_TOKEN: usize = 4;
/// The tokens assumed for an image, an audio clip or a file, whatever the size of its encoding.
pub const MEDIA_TOKENS: u16 = 1000;
/// The tokens that a chat template adds to each message.
const TOKENS_PER_MESSAGE: f64 = 4.0;

/// Inline, so that a request with a few long messages needs no allocation.
type LongRanges = SmallVec<[Range<usize>; 4]>;

/// The counts from which a prompt's tokens are estimated.
#[derive(Debug, Default, Clone, Copy)]
pub struct PromptSize {
    text_bytes: usize,
    messages: u32,
    pub token_ids: u32,
    /// Images, audio clips and files. Their encoding is not counted as text.
    pub media: u32,
}

impl PromptSize {
    /// Estimates the tokens of the text for a typical tokenizer and template: `bytes / 4 + 4 × messages`.
    pub fn estimated_tokens(self) -> f64 {
        self.text_bytes as f64 / BYTES_PER_TOKEN as f64 + f64::from(self.messages) * TOKENS_PER_MESSAGE
    }
}

/// Accumulates a prompt from a body's members. Its three parts are chunked apart, since they may come in any order.
#[derive(Default)]
pub struct PromptScanner {
    pub size: PromptSize,
    tools: PromptChunker,
    system: PromptChunker,
    messages: PromptChunker,
    first_user_message: Option<Range<usize>>,
    /// The body's byte ranges that hold content of at least `LONG_CONTENT_BYTES`, in order.
    long_content: LongRanges,
}

impl PromptScanner {
    /// Returns the prefix and a hash of the whole `body`. In that hash, the chunks' hashes replace the long content.
    pub fn finish(self, body: &[u8]) -> (PromptPrefix, u64) {
        let prefix = PromptPrefix::from_parts([self.tools, self.system, self.messages], self.first_user_message);
        let (mut hash, mut at) =
            (prefix.chunks.iter().fold(0, |hash, chunk| xxh3_64_with_seed(&chunk.hash.to_le_bytes(), hash)), 0);
        for range in self.long_content {
            (hash, at) = (xxh3_64_with_seed(&body[at..range.start], hash), range.end);
        }
        (prefix, xxh3_64_with_seed(&body[at..], hash))
    }

    /// Reads `tools`, which a template renders as the JSON that they are.
    pub fn tools(&mut self, tools: RawJson<'_>) {
        if tools.is_non_empty() {
            ContentSink { size: &mut self.size, chunker: &mut self.tools, long_content: &mut self.long_content }
                .text(tools);
        }
    }

    /// Reads `system` or `instructions`.
    pub fn system(&mut self, reader: &mut JsonReader<'_>) -> JsonResult {
        ContentSink { size: &mut self.size, chunker: &mut self.system, long_content: &mut self.long_content }
            .read(reader)
    }

    /// Reads `messages`, or the `input` of a response, where a string is one user message.
    pub fn messages(&mut self, reader: &mut JsonReader<'_>) -> JsonResult {
        if reader.at_array() { reader.elements(|message| self.message(message)) } else { self.message(reader) }
    }

    /// Reads a completion's `prompt`, or the `input` to embed: text or token ids, one or many.
    /// Returns how many there are in a batch.
    pub fn raw_input(&mut self, reader: &mut JsonReader<'_>) -> JsonResult<u32> {
        let (mut content, mut batch) = (
            ContentSink { size: &mut self.size, chunker: &mut self.messages, long_content: &mut self.long_content },
            0u32,
        );
        if !reader.at_array() {
            return content.read(reader).map(|()| 0);
        }
        // A list of strings or of lists is a batch. A list of numbers is one prompt.
        reader.elements(|item| {
            let item = item.capture(|item| content.read(item))?;
            batch = batch.saturating_add(item.raw.starts_with(['"', '[']).into());
            Ok(())
        })?;
        Ok(batch)
    }

    fn message(&mut self, reader: &mut JsonReader<'_>) -> JsonResult {
        self.size.messages = self.size.messages.saturating_add(1);
        let (start, mut is_from_user) = (self.messages.offset, !reader.at_object());
        let mut content =
            ContentSink { size: &mut self.size, chunker: &mut self.messages, long_content: &mut self.long_content };
        if reader.at_object() {
            reader.members(|reader, name| match name {
                // Codex gives its items new ids in each session, and no template renders them.
                "id" | "status" => Ok(()),
                "role" => reader.value().map(|role| is_from_user = role.escaped() == Some("user")),
                _ => content.member(reader, name),
            })?;
        } else {
            content.read(reader)?;
        }
        if is_from_user && self.first_user_message.is_none() {
            self.first_user_message = Some(start..self.messages.offset);
            self.messages.end_chunk();
        } else {
            self.messages.end_message();
        }
        Ok(())
    }
}

/// Adds content to the size and to one part of a prompt.
struct ContentSink<'a> {
    size: &'a mut PromptSize,
    chunker: &'a mut PromptChunker,
    long_content: &'a mut LongRanges,
}

impl ContentSink<'_> {
    fn read(&mut self, reader: &mut JsonReader<'_>) -> JsonResult {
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
            self.chunker.push_indivisible(value.raw.as_bytes(), BYTES_PER_TOKEN);
        }
        Ok(())
    }

    fn member(&mut self, reader: &mut JsonReader<'_>, name: &str) -> JsonResult {
        match name {
            "type" | "cache_control" => {}
            "image_url" | "video_url" | "audio_url" | "input_audio" | "image_embeds" | "file_data" => {
                self.media(reader.value()?);
            }
            "source" => {
                let mut is_text = false;
                let source = reader.capture(|source| {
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
        let mut text = value.escaped().unwrap_or(value.raw);
        if text.starts_with(BILLING_LINE) {
            let (line, rest) = text.split_once("\\n").unwrap_or((text, ""));
            // It still counts towards the size, or it would be a way to send text that no budget sees.
            self.size.text_bytes += line.len();
            text = rest;
        } else {
            self.record_if_long(value);
        }
        self.size.text_bytes += text.len();
        self.chunker.push_text(text.as_bytes());
    }

    fn record_if_long(&mut self, content: RawJson<'_>) {
        self.long_content.extend(Some(content.range()).filter(|range| range.len() >= LONG_CONTENT_BYTES));
    }

    fn media(&mut self, media: RawJson<'_>) {
        self.record_if_long(media);
        self.size.media = self.size.media.saturating_add(1);
        self.chunker.push_indivisible(media.raw.as_bytes(), usize::from(MEDIA_TOKENS) * BYTES_PER_TOKEN);
    }
}
