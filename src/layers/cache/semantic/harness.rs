//! A harness that runs the semantic cache without a gateway, for the accuracy and latency benchmarks.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};

use super::{
    MAX_QUESTION_BYTES, SemanticCache,
    embedder::{EmbedPriority, EmbedderState, cosine_similarity},
};
use crate::{
    Policy,
    call::tenant::Owner,
    layers::cache::{
        key::CacheKey,
        local::{CacheEntry, LocalCache},
        response::CachedResponse,
    },
    upstream::net::{Network, Tcp},
};

/// A semantic cache, with the local cache that it indexes.
pub struct SemanticHarness {
    semantic: SemanticCache,
    local: LocalCache,
}

impl SemanticHarness {
    /// Waits until the model is loaded.
    ///
    /// # Errors
    ///
    /// If the policy has no semantic cache, or its model cannot be loaded.
    pub async fn start(policy: &Policy) -> Result<Self, String> {
        let (cache, network) = (&policy.settings.cache, Arc::new(Tcp) as Arc<dyn Network>);
        let semantic = cache.semantic.as_ref().ok_or("no semantic cache")?;
        let semantic = SemanticCache::new(semantic, None, &network);
        while semantic.status().state == EmbedderState::Loading {
            sleep(Duration::from_millis(10)).await;
        }
        semantic
            .status()
            .problem
            .map_or(Ok(Self { semantic, local: LocalCache::new(cache.exact.unwrap_or_default()) }), Err)
    }

    /// Stores an empty answer to `question`, in the partition of `context`. The question is embedded on first use.
    pub fn store(&self, context: u64, question: &str) {
        let key = CacheKey(Sha256::new().chain_update(context.to_le_bytes()).chain_update(question).finalize().into());
        let entry = CacheEntry {
            response: CachedResponse { json: Some(Bytes::new()), stream: None, tokens: 0, output_tokens: 0 },
            owner: Owner::tenant(""),
            model: None,
            requested_at: Instant::now(),
            stored_at: Instant::now(),
            initial_age: Duration::ZERO,
            question: Some(
                self.semantic.index_question(&self.semantic.build_query(partition(context), question, ""), key),
            ),
        };
        self.local.put(key, Arc::new(entry), self.local.epoch(Owner::tenant(""), None));
    }

    /// Whether a question would be served from the cache.
    pub async fn hits(&self, context: u64, question: &str) -> bool {
        let query = self.semantic.build_query(partition(context), question, "");
        question.len() <= MAX_QUESTION_BYTES && self.semantic.look_up(&query, &self.local, |_| true).await.is_some()
    }

    /// The cosine similarity of two texts. `None` if either exceeds the model's context window.
    pub async fn similarity(&self, a: &str, b: &str) -> Option<f32> {
        let embed = |text| self.semantic.embedder.embed(text, EmbedPriority::Background);
        Some(cosine_similarity(&embed(a).await?, &embed(b).await?))
    }

    /// How many answers are stored.
    #[must_use]
    pub fn entries(&self) -> u64 {
        self.local.size().0
    }
}

fn partition(context: u64) -> CacheKey {
    CacheKey(Sha256::digest(context.to_le_bytes()).into())
}
