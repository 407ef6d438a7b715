//! A prompt as a chain of hashes, each of which stands for all of it up to that point. It holds no text.
//!
//! Where a piece ends depends only on what came before, so two prompts that begin alike have the same
//! first pieces. Pieces grow with the offset, so that a prompt of any size has a few hundred at most.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

const SMALLEST_PIECE: usize = 256;
/// Further in, a piece is at most this fraction of all that came before it.
const FRACTION: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PrefixChunk {
    pub hash: u64,
    /// In bytes from the start of the prompt.
    pub end: usize,
}

#[derive(Debug, Clone, Default)]
pub struct PromptPrefix {
    pub chunks: Vec<PrefixChunk>,
    /// The user's first message, in a prompt that has turns.
    pub first_user_message: Option<Range<usize>>,
}

impl PromptPrefix {
    /// Joins the parts of a prompt. `question` is within the last.
    pub(super) fn of(parts: [Cutter; 3], first_user_message: Option<Range<usize>>) -> Self {
        let (mut chunks, mut start) = (Vec::<PrefixChunk>::new(), 0);
        for mut part in parts {
            part.cut();
            start = chunks.last().map_or(0, |piece| piece.end);
            if chunks.is_empty() {
                chunks = part.chunks;
            } else {
                chunks.extend(part.chunks.iter().map(|piece| PrefixChunk { end: start + piece.end, ..*piece }));
            }
        }
        Self {
            chunks,
            first_user_message: first_user_message
                .map(|first_user_message| start + first_user_message.start..start + first_user_message.end),
        }
    }

    /// Makes each hash depend on `seed` and on all before it. A body may name its model last, so this is a step apart.
    pub fn chained(mut self, mut seed: u64) -> Self {
        for piece in &mut self.chunks {
            seed = xxh3_64_with_seed(&piece.hash.to_le_bytes(), seed);
            piece.hash = seed;
        }
        self
    }

    /// The bytes in this many leading pieces.
    pub fn bytes_in(&self, chunks: usize) -> usize {
        chunks.checked_sub(1).map_or(0, |last| self.chunks[last].end)
    }

    /// The share of the prompt that is in this many leading pieces.
    pub fn share_in(&self, chunks: usize) -> f64 {
        self.bytes_in(chunks) as f64 / self.bytes_in(self.chunks.len()).max(1) as f64
    }
}

/// Cuts one part of a prompt into pieces, as it is read.
#[derive(Default)]
pub(super) struct Cutter {
    chunks: Vec<PrefixChunk>,
    hash: u64,
    pub at: usize,
    last_cut: usize,
}

impl Cutter {
    pub fn text(&mut self, mut text: &[u8]) {
        // A guess at its pieces, which spares the list most of its growing.
        self.chunks.reserve((text.len() / SMALLEST_PIECE).min(128));
        while !text.is_empty() {
            let (head, tail) = text.split_at(text.len().min(self.last_cut + self.piece_size() - self.at));
            self.atom(head, head.len());
            text = tail;
        }
    }

    /// Adds what cannot be matched in part, and counts as `size` bytes of text.
    pub fn atom(&mut self, bytes: &[u8], size: usize) {
        self.hash = xxh3_64_with_seed(bytes, self.hash);
        self.at += size;
        if self.at - self.last_cut >= self.piece_size() {
            self.cut();
        }
    }

    /// Cuts at the end of a message, where other prompts are likely to part from this one, unless the piece would be tiny.
    pub fn pause(&mut self) {
        if self.at - self.last_cut >= self.piece_size() / 4 {
            self.cut();
        }
    }

    pub fn cut(&mut self) {
        if self.at > self.last_cut {
            self.chunks.push(PrefixChunk { hash: std::mem::take(&mut self.hash), end: self.at });
            self.last_cut = self.at;
        }
    }

    fn piece_size(&self) -> usize {
        (self.last_cut / FRACTION).max(SMALLEST_PIECE)
    }
}
