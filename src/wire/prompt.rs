//! A prompt's size, and its root: the part that every later turn of the conversation repeats.
//!
//! Only content is hashed, so the root is the same whether that is a string or a list of parts, and
//! wherever a client moves its `cache_control` marks.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::json::{Reader, Result, Value};

/// A bare prompt has no turns, so its root is this many leading bytes.
const BARE_ROOT: usize = 1024;
const BYTES_PER_TOKEN: f64 = 4.0;
/// What a chat template puts around each message.
const TOKENS_PER_MESSAGE: f64 = 4.0;

/// What a prompt is made of.
#[derive(Debug, Default, Clone, Copy)]
pub struct Size {
    text_bytes: usize,
    messages: u32,
    pub token_ids: u32,
    /// Images, sounds and files. Their encoding is not counted as text.
    pub media: u32,
}

impl Size {
    /// The tokens of its text, for a typical tokenizer and template.
    pub fn guess(self) -> f64 {
        self.text_bytes as f64 / BYTES_PER_TOKEN + f64::from(self.messages) * TOKENS_PER_MESSAGE
    }
}

/// A prompt, as its members are met.
#[derive(Default)]
pub struct Prompt {
    pub size: Size,
    system: u64,
    /// The messages up to the end of the first one from the user.
    opening: u64,
}

impl Prompt {
    pub fn root(&self) -> Option<u64> {
        (self.opening != 0).then(|| chain(self.system, &self.opening.to_le_bytes()))
    }

    /// Reads `tools`, which a template renders as the JSON that they are.
    pub fn tools(&mut self, tools: Value<'_>) {
        self.size.text_bytes += tools.raw.len();
    }

    /// Reads `system` or `instructions`.
    pub fn system(&mut self, reader: &mut Reader<'_>) -> Result {
        self.system = self.content(reader, 0)?;
        Ok(())
    }

    /// Reads `messages`, or the `input` of a response, where a string is one user message.
    pub fn messages(&mut self, reader: &mut Reader<'_>) -> Result {
        if !reader.at_array() {
            return self.message(reader, true).map(drop);
        }
        let mut is_opening = true;
        reader.elements(|message| {
            is_opening &= !self.message(message, is_opening)?;
            Ok(())
        })
    }

    /// Reads a completion's `prompt`, or the `input` to embed: text or token ids, one or many.
    /// Returns how many there are in a batch.
    pub fn bare(&mut self, reader: &mut Reader<'_>) -> Result<u32> {
        let mut batch = 0u32;
        let prompt = reader.spanning(|prompt| {
            if !prompt.at_array() {
                return self.content(prompt, 0).map(drop);
            }
            // A list of strings or of lists is a batch. A list of numbers is one prompt.
            prompt.elements(|item| {
                let item = item.spanning(|item| self.content(item, 0).map(drop))?;
                batch = batch.saturating_add(item.raw.starts_with(['"', '[']).into());
                Ok(())
            })
        })?;
        let bytes = prompt.escaped().unwrap_or(prompt.raw).as_bytes();
        self.opening = chain(0, &bytes[..bytes.len().min(BARE_ROOT)]);
        Ok(batch)
    }

    /// Returns whether it is from the user.
    fn message(&mut self, reader: &mut Reader<'_>, is_opening: bool) -> Result<bool> {
        self.size.messages = self.size.messages.saturating_add(1);
        let (mut hash, mut is_users) = (self.opening, false);
        if reader.at_object() {
            reader.members(|reader, name| {
                match name {
                    "role" => is_users = reader.value()?.escaped() == Some("user"),
                    _ => hash = self.member(reader, name, hash)?,
                }
                Ok(())
            })?;
        } else {
            hash = self.content(reader, hash)?;
        }
        if is_opening {
            self.opening = hash;
        }
        Ok(is_users)
    }

    fn member(&mut self, reader: &mut Reader<'_>, name: &str, hash: u64) -> Result<u64> {
        match name {
            "type" | "cache_control" => Ok(hash),
            "image_url" | "video_url" | "audio_url" | "input_audio" | "image_embeds" | "file_data" => {
                self.size.media = self.size.media.saturating_add(1);
                Ok(chain(hash, reader.value()?.raw.as_bytes()))
            }
            "source" => {
                let mut is_text = false;
                let source = reader.spanning(|source| {
                    source.members(|reader, name| {
                        is_text |= name == "type" && matches!(reader.value()?.escaped(), Some("text" | "content"));
                        Ok(())
                    })
                })?;
                self.size.text_bytes += if is_text { source.raw.len() } else { 0 };
                self.size.media = self.size.media.saturating_add((!is_text).into());
                Ok(chain(hash, source.raw.as_bytes()))
            }
            _ => self.content(reader, hash),
        }
    }

    fn content(&mut self, reader: &mut Reader<'_>, mut hash: u64) -> Result<u64> {
        if reader.at_array() {
            reader.elements(|part| self.content(part, hash).map(|next| hash = next))?;
        } else if reader.at_object() {
            reader.members(|reader, name| self.member(reader, name, hash).map(|next| hash = next))?;
        } else {
            let value = reader.value()?;
            if let Some(text) = value.escaped() {
                self.size.text_bytes += text.len();
                hash = chain(hash, text.as_bytes());
            } else if value.raw.starts_with(|c: char| c.is_ascii_digit()) {
                self.size.token_ids = self.size.token_ids.saturating_add(1);
            }
        }
        Ok(hash)
    }
}

fn chain(previous: u64, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, previous)
}
