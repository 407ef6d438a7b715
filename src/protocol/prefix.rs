//! A prompt as a hash chain, for prefix-cache-aware routing. No text is kept.
//!
//! The prompt is split into chunks, and each chunk's hash covers the whole prompt up to its end. A chunk's boundary
//! depends only on what precedes it, so two prompts with a common prefix have the same leading chunks. Chunks grow with
//! their offset, so a prompt of any size has at most a few hundred:
//!
//! ```text
//! chunk size = max(256, offset / 16) bytes
//! ```

use std::ops::Range;

use crate::runtime::hash::xxh3_64_with_seed;

const MIN_CHUNK_BYTES: usize = 256;
/// A chunk's size is its offset divided by this, if that exceeds the minimum.
const CHUNK_GROWTH_DIVISOR: usize = 16;

/// One chunk of a prompt. Until [`PromptPrefix::chained`] is called, its hash covers only its own bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PrefixChunk {
    pub hash: u64,
    /// The offset of its end, in bytes from the start of the prompt.
    pub end: usize,
}

/// A prompt's chunks, in order.
#[derive(Debug, Clone, Default)]
pub struct PromptPrefix {
    pub chunks: Vec<PrefixChunk>,
    /// The byte range of the first user message, if the prompt has messages.
    pub first_user_message: Option<Range<usize>>,
}

impl PromptPrefix {
    /// Concatenates the tools, the system prompt and the messages. `first_user_message` is relative to the last of them.
    pub(super) fn from_parts(parts: [PromptChunker; 3], first_user_message: Option<Range<usize>>) -> Self {
        let (mut chunks, mut start) = (Vec::<PrefixChunk>::new(), 0);
        for mut part in parts {
            part.end_chunk();
            start = chunks.last().map_or(0, |chunk| chunk.end);
            if chunks.is_empty() {
                chunks = part.chunks;
            } else {
                chunks.extend(part.chunks.iter().map(|chunk| PrefixChunk { end: start + chunk.end, ..*chunk }));
            }
        }
        Self { chunks, first_user_message: first_user_message.map(|range| start + range.start..start + range.end) }
    }

    /// Chains the hashes, so that each depends on `seed` and on every earlier chunk.
    ///
    /// This is a separate step because the seed includes the model, which a body may name after its prompt.
    pub fn chained(mut self, mut seed: u64) -> Self {
        for chunk in &mut self.chunks {
            seed = xxh3_64_with_seed(&chunk.hash.to_le_bytes(), seed);
            chunk.hash = seed;
        }
        self
    }

    /// The length in bytes of this many leading chunks.
    pub fn bytes_in(&self, chunks: usize) -> usize {
        chunks.checked_sub(1).map_or(0, |last| self.chunks[last].end)
    }

    /// The length of the whole prompt, in bytes.
    pub fn bytes(&self) -> usize {
        self.bytes_in(self.chunks.len())
    }

    /// The length of what precedes the first user message: the tools and the system prompt.
    pub fn preamble_bytes(&self) -> usize {
        self.first_user_message.as_ref().map_or(0, |message| message.start)
    }

    /// Whether other messages follow the first user message.
    pub fn has_history(&self) -> bool {
        self.first_user_message.as_ref().is_some_and(|message| message.end < self.bytes())
    }

    /// How many leading chunks two chained prompts have in common.
    pub fn common_chunks(&self, other: &Self) -> usize {
        let (mut common, mut at_most) = (0, self.chunks.len().min(other.chunks.len()));
        while common < at_most {
            let middle = common.midpoint(at_most);
            if self.chunks[middle].hash == other.chunks[middle].hash {
                common = middle + 1;
            } else {
                at_most = middle;
            }
        }
        common
    }

    /// The share of the prompt that is in this many leading chunks.
    pub fn share_in(&self, chunks: usize) -> f64 {
        self.bytes_in(chunks) as f64 / self.bytes().max(1) as f64
    }
}

/// Splits one part of a prompt into hashed chunks, as it is read.
#[derive(Default)]
pub(super) struct PromptChunker {
    chunks: Vec<PrefixChunk>,
    /// The running hash of the unfinished chunk.
    hash: u64,
    /// The bytes added so far.
    pub offset: usize,
    chunk_start: usize,
}

impl PromptChunker {
    /// Adds text, which may be split at any byte.
    pub fn push_text(&mut self, mut text: &[u8]) {
        // Reserving an estimate avoids most reallocations.
        self.chunks.reserve((text.len() / MIN_CHUNK_BYTES).min(128));
        while !text.is_empty() {
            let (head, tail) = text.split_at(text.len().min(self.chunk_start + self.chunk_size() - self.offset));
            self.push_indivisible(head, head.len());
            text = tail;
        }
    }

    /// Adds an item that is never split between chunks, such as an image or a token id. It counts as `size` bytes.
    pub fn push_indivisible(&mut self, bytes: &[u8], size: usize) {
        self.hash = xxh3_64_with_seed(bytes, self.hash);
        self.offset += size;
        if self.offset - self.chunk_start >= self.chunk_size() {
            self.end_chunk();
        }
    }

    /// Ends the chunk at the end of a message, where other prompts are likely to diverge, unless it would be tiny.
    pub fn end_message(&mut self) {
        if self.offset - self.chunk_start >= self.chunk_size() / 4 {
            self.end_chunk();
        }
    }

    /// Ends the current chunk, unless it is empty.
    pub fn end_chunk(&mut self) {
        if self.offset > self.chunk_start {
            self.chunks.push(PrefixChunk { hash: std::mem::take(&mut self.hash), end: self.offset });
            self.chunk_start = self.offset;
        }
    }

    fn chunk_size(&self) -> usize {
        (self.chunk_start / CHUNK_GROWTH_DIVISOR).max(MIN_CHUNK_BYTES)
    }
}
