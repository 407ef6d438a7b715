//! Zero-copy edits to a request body, which leave every other byte as the caller sent it.

use std::{collections::VecDeque, io::IoSlice, ops::Range};

use bytes::{Buf, Bytes};

/// Replaces a range of a body. An empty range inserts.
#[derive(Debug, Clone)]
pub struct Edit {
    pub range: Range<usize>,
    pub text: Bytes,
}

/// A body made of slices of the original and the edits between them, so that nothing is copied.
#[derive(Debug)]
pub struct EditedBody(VecDeque<Bytes>);

impl EditedBody {
    /// `edits` must not overlap.
    pub fn new(original: &Bytes, edits: impl IntoIterator<Item = Edit>) -> Self {
        let mut edits: Vec<Edit> = edits.into_iter().collect();
        edits.sort_by_key(|edit| (edit.range.start, edit.range.end));
        let mut segments = VecDeque::with_capacity(2 * edits.len() + 2);
        let mut at = 0;
        for edit in edits {
            segments.extend([original.slice(at..edit.range.start), edit.text]);
            at = edit.range.end;
        }
        segments.push_back(original.slice(at..));
        segments.retain(|segment| !segment.is_empty());
        Self(segments)
    }

    /// Puts the HTTP head before the body, so that one vectored write sends both. `head` must not be empty.
    pub fn prepend(&mut self, head: Bytes) {
        self.0.push_front(head);
    }

    pub fn into_vec(mut self) -> Vec<u8> {
        self.0.make_contiguous().concat()
    }
}

impl Buf for EditedBody {
    fn remaining(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }

    fn chunk(&self) -> &[u8] {
        self.0.front().map_or(&[], |segment| segment)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        slices.iter_mut().zip(&self.0).map(|(slice, segment)| *slice = IoSlice::new(segment)).count()
    }

    fn advance(&mut self, mut count: usize) {
        while let Some(segment) = self.0.pop_front_if(|segment| segment.len() <= count) {
            count -= segment.len();
        }
        if count > 0 {
            self.0[0].advance(count);
        }
    }
}
