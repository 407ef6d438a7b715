//! The root of a conversation: the part of a prompt that every later turn repeats.
//!
//! Only text is hashed, so the root is the same whether content is a string or a list of parts, and
//! wherever a client moves its `cache_control` marks.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::json::{Reader, Result, Value};

/// A bare prompt has no turns, so its root is this many leading bytes.
const BARE_ROOT: usize = 1024;

/// The instructions, and the messages up to the end of the first one from the user.
#[derive(Default)]
pub struct Root {
    system: u64,
    opening: u64,
}

impl Root {
    pub fn hash(&self) -> Option<u64> {
        (self.opening != 0).then(|| chain(self.system, &self.opening.to_le_bytes()))
    }

    /// Reads `system` or `instructions`.
    pub fn system(&mut self, reader: &mut Reader<'_>) -> Result {
        self.system = content(reader)?;
        Ok(())
    }

    /// Reads `messages`, or the `input` of a response, where a string is one user message.
    pub fn messages(&mut self, reader: &mut Reader<'_>) -> Result {
        if !reader.at_array() {
            self.push(content(reader)?);
            return Ok(());
        }
        let mut complete = false;
        reader.elements(|message| {
            if complete {
                return Ok(());
            }
            message.members(|reader, name| {
                match name {
                    "role" => complete = reader.value()?.escaped() == Some("user"),
                    "content" => self.push(content(reader)?),
                    _ => {}
                }
                Ok(())
            })
        })
    }

    /// Reads a completion's `prompt`: text or token ids, one or many.
    pub fn bare(&mut self, prompt: Value<'_>) {
        let bytes = prompt.escaped().unwrap_or(prompt.raw).as_bytes();
        self.push(chain(0, &bytes[..bytes.len().min(BARE_ROOT)]));
    }

    fn push(&mut self, content: u64) {
        self.opening = chain(self.opening, &content.to_le_bytes());
    }
}

fn content(reader: &mut Reader<'_>) -> Result<u64> {
    if !reader.at_array() {
        return Ok(chain(0, reader.value()?.raw.as_bytes()));
    }
    let mut hash = 0;
    reader.elements(|part| {
        part.members(|reader, name| {
            if !matches!(name, "type" | "cache_control") {
                hash = chain(hash, reader.value()?.raw.as_bytes());
            }
            Ok(())
        })
    })?;
    Ok(hash)
}

fn chain(previous: u64, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, previous)
}
