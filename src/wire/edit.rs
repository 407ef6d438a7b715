//! Changes to a request body that leave every other byte as the caller sent it.

use std::{
    collections::VecDeque,
    convert::Infallible,
    ops::Range,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

/// Replaces a range of a body. An empty range inserts.
#[derive(Debug, Clone)]
pub struct Edit {
    pub range: Range<usize>,
    pub text: Bytes,
}

/// A body made of slices of the original and the edits between them, so that nothing is copied.
#[derive(Debug, Default)]
pub struct Spliced(VecDeque<Bytes>);

impl Spliced {
    /// `edits` must not overlap.
    pub fn new(original: &Bytes, edits: impl IntoIterator<Item = Edit>) -> Self {
        let mut edits: Vec<Edit> = edits.into_iter().collect();
        edits.sort_by_key(|edit| edit.range.start);
        let mut pieces = VecDeque::with_capacity(2 * edits.len() + 1);
        let mut at = 0;
        for edit in edits {
            pieces.extend([original.slice(at..edit.range.start), edit.text]);
            at = edit.range.end;
        }
        pieces.push_back(original.slice(at..));
        pieces.retain(|piece| !piece.is_empty());
        Self(pieces)
    }

    pub fn into_vec(mut self) -> Vec<u8> {
        self.0.make_contiguous().concat()
    }
}

impl Body for Spliced {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop_front().map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.iter().map(|piece| piece.len() as u64).sum())
    }
}
