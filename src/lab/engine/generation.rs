//! The text of a simulated answer: each word is a hash of all the text before it.

use std::sync::Arc;

use super::{
    driver::{BatchEntry, RankDriver},
    request::{EngineRequest, TOKEN_BYTES},
};

/// The output vocabulary. Each word is exactly one token.
const WORDS: [&str; 32] = [
    " the", " and", " sea", " sky", " old", " new", " red", " big", " low", " far", " fog", " oak", " fox", " owl",
    " elk", " dam", " bay", " ice", " mud", " sun", " was", " has", " saw", " met", " ran", " sat", " dug", " led",
    " but", " yet", " for", " all",
];

/// One request's generation. Dropping it frees its slot.
pub(super) struct EngineGeneration {
    entry: BatchEntry,
    /// The prompt, followed by the output so far.
    text: Vec<u8>,
    prompt_bytes: usize,
    salt: u64,
    /// The running hash of `text`, which picks the next word.
    text_hash: u64,
    pub cached_tokens: usize,
    is_prefilled: bool,
}

impl EngineGeneration {
    /// Queues a request, which stops making progress once it has `stalls_after` tokens. `None` if the queue is full.
    ///
    /// If another engine has prefilled it, `remote_cached` is what to report as cached.
    pub fn start(
        rank: &Arc<RankDriver>,
        request: &EngineRequest,
        stalls_after: Option<u32>,
        remote_cached: Option<usize>,
    ) -> Option<Self> {
        Some(Self {
            entry: rank.submit(
                (request.salt, &request.prompt),
                request.output_tokens,
                stalls_after,
                remote_cached.is_some(),
            )?,
            text_hash: fnv1a(FNV_OFFSET, &request.prompt),
            text: request.prompt.clone(),
            prompt_bytes: request.prompt.len(),
            salt: request.salt,
            cached_tokens: remote_cached.unwrap_or(0),
            is_prefilled: remote_cached.is_some(),
        })
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompt_bytes.div_ceil(TOKEN_BYTES)
    }

    pub fn output(&self) -> &str {
        str::from_utf8(&self.text[self.prompt_bytes..]).unwrap_or_default()
    }

    /// The number of output tokens so far.
    pub fn produced(&self) -> u32 {
        u32::try_from((self.text.len() - self.prompt_bytes) / TOKEN_BYTES).unwrap_or(u32::MAX)
    }

    /// Waits for the next word, and returns it. Returns `None` once the output is complete.
    pub async fn next(&mut self) -> Option<&'static str> {
        let read = self.produced();
        let progress = *self.entry.progress.wait_for(|it| it.produced > read || it.is_done).await.ok()?;
        if !self.is_prefilled {
            self.cached_tokens = progress.cached_tokens;
        }
        if progress.produced == read {
            self.entry.complete(self.salt, &self.text);
            return None;
        }
        let word = WORDS[(self.text_hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 59) as usize];
        self.text_hash = fnv1a(self.text_hash, word.as_bytes());
        self.text.extend_from_slice(word.as_bytes());
        Some(word)
    }
}

const FNV_OFFSET: u64 = 0xcbf2_9ce4_8422_2325;

/// Extends an FNV-1a hash. The result does not depend on how the text is split between calls.
fn fnv1a(hash: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(hash, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3))
}
