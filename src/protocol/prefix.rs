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
pub struct Piece {
    pub hash: u64,
    /// In bytes from the start of the prompt.
    pub end: usize,
}

#[derive(Debug, Clone, Default)]
pub struct Prefix {
    pub pieces: Vec<Piece>,
    /// The user's first message, in a prompt that has turns.
    pub question: Option<Range<usize>>,
}

impl Prefix {
    /// Joins the parts of a prompt. `question` is within the last.
    pub(super) fn of(parts: [Cutter; 3], question: Option<Range<usize>>) -> Self {
        let (mut pieces, mut start) = (Vec::<Piece>::new(), 0);
        for mut part in parts {
            part.cut();
            start = pieces.last().map_or(0, |piece| piece.end);
            if pieces.is_empty() {
                pieces = part.pieces;
            } else {
                pieces.extend(part.pieces.iter().map(|piece| Piece { end: start + piece.end, ..*piece }));
            }
        }
        Self { pieces, question: question.map(|question| start + question.start..start + question.end) }
    }

    /// Makes each hash depend on `seed` and on all before it. A body may name its model last, so this is a step apart.
    pub fn chained(mut self, mut seed: u64) -> Self {
        for piece in &mut self.pieces {
            seed = xxh3_64_with_seed(&piece.hash.to_le_bytes(), seed);
            piece.hash = seed;
        }
        self
    }

    /// The bytes in this many leading pieces.
    pub fn bytes_in(&self, pieces: usize) -> usize {
        pieces.checked_sub(1).map_or(0, |last| self.pieces[last].end)
    }

    /// The share of the prompt that is in this many leading pieces.
    pub fn share_in(&self, pieces: usize) -> f64 {
        self.bytes_in(pieces) as f64 / self.bytes_in(self.pieces.len()).max(1) as f64
    }
}

/// Cuts one part of a prompt into pieces, as it is read.
#[derive(Default)]
pub(super) struct Cutter {
    pieces: Vec<Piece>,
    hash: u64,
    pub at: usize,
    last_cut: usize,
}

impl Cutter {
    pub fn text(&mut self, mut text: &[u8]) {
        // A guess at its pieces, which spares the list most of its growing.
        self.pieces.reserve((text.len() / SMALLEST_PIECE).min(128));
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
            self.pieces.push(Piece { hash: std::mem::take(&mut self.hash), end: self.at });
            self.last_cut = self.at;
        }
    }

    fn piece_size(&self) -> usize {
        (self.last_cut / FRACTION).max(SMALLEST_PIECE)
    }
}
