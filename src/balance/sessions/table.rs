//! Recognises a conversation: a prompt that has history, or that extends an earlier prompt.
//!
//! A prompt is remembered under the hashes of a few of its last chunks, its *anchors*. The next turn contains one of them
//! even if the client has rewritten the end of its history.

use std::num::NonZeroUsize;

use lru::LruCache;
use tokio::time::Instant;

use crate::{call::backend::BackendId, protocol::prefix::PromptPrefix};

const MAX_ANCHORS: NonZeroUsize = NonZeroUsize::new(28 << 10).unwrap();
/// The anchors, counted back from the last chunk. A chunk is about a sixteenth of all before it.
const ANCHOR_OFFSETS: [usize; 3] = [0, 1, 4];

/// What is remembered of a conversation between its turns.
#[derive(Debug, Clone, Copy, Default)]
pub struct KnownSession {
    /// Where its last turn was sent.
    pub backend: Option<BackendId>,
    /// Set if its last turn was refused while it was held: when it began to wait, and when it was refused.
    pub refused: Option<(Instant, Instant)>,
}

#[derive(Debug, Clone, Copy)]
struct SeenPrompt {
    session: KnownSession,
    bytes: usize,
    is_conversation: bool,
}

pub struct SessionTable(LruCache<u64, SeenPrompt>);

impl Default for SessionTable {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_ANCHORS))
    }
}

impl SessionTable {
    /// `None` for a first turn, which cannot be told from a one-off request.
    pub fn recognise(&self, prefix: &PromptPrefix) -> Option<KnownSession> {
        match distinctive_hashes(prefix).find_map(|hash| self.0.peek(&hash)) {
            Some(seen) if seen.is_conversation || prefix.bytes() > seen.bytes => Some(seen.session),
            _ => prefix.has_history().then(KnownSession::default),
        }
    }

    /// Remembers a prompt in place of the earlier ones that it extends. Returns whether it is part of a conversation.
    pub fn record(&mut self, prefix: &PromptPrefix, session: KnownSession) -> bool {
        let is_conversation = self.recognise(prefix).is_some();
        for hash in distinctive_hashes(prefix) {
            self.0.pop(&hash);
        }
        for anchor in ANCHOR_OFFSETS.into_iter().filter_map(|offset| distinctive_hashes(prefix).nth(offset)) {
            self.0.put(anchor, SeenPrompt { session, bytes: prefix.bytes(), is_conversation });
        }
        is_conversation
    }

    #[cfg(test)]
    pub(super) fn is_within_bound(&self) -> bool {
        self.0.len() <= MAX_ANCHORS.get()
    }
}

/// The hashes that identify a conversation, last first: those in the prompt's second half, and past its system prompt.
fn distinctive_hashes(prefix: &PromptPrefix) -> impl Iterator<Item = u64> {
    let start = prefix.preamble_bytes().max(prefix.bytes() / 2);
    prefix.chunks.iter().rev().take_while(move |chunk| chunk.end > start).map(|chunk| chunk.hash)
}
