//! The semantic cache: serves a stored answer to a rewording of its question.
//!
//! A lookup has three stages, cheapest first, so a request waits for the model only when it is about to be a hit. The
//! [`index`] finds stored questions with nearly the same words. The rule-based [`verifier`] rejects those that may ask
//! something else. The [`embedder`] then checks the cosine similarity of the best one. The [`audit`] module measures
//! how often hits are wrong.

mod audit;
mod embedder;
#[cfg(feature = "testing")]
pub mod harness;
mod index;
mod verifier;

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

pub use self::index::IndexGuard;
use self::{
    audit::{AuditStatus, Auditor},
    embedder::{EmbedPriority, Embedder, EmbedderState, Embedding, cosine_similarity},
    index::{IndexPosition, QuestionIndex},
    verifier::ParsedPrompt,
};
use super::{
    key::CacheKey,
    local::{CacheEntry, CachedQuestion, LocalCache},
};
use crate::{
    call::{Call, offload::MAX_INLINE},
    policy,
    policy::{MatchLevel, SemanticMode},
    protocol::{headers, question},
    upstream::net::Network,
};

/// Longer questions are not looked up: they are rarely repeated, and the verifier's cost grows with length.
const MAX_QUESTION_BYTES: usize = 1536;
/// How much of the body before the question, and after it, is scanned for an instruction such as "translate".
const TASK_SCAN_BYTES: usize = 4096;
/// The memory that an indexed question takes besides its text and embedding. It counts against `max_size`.
const INDEX_OVERHEAD_BYTES: usize = 640;

/// The semantic cache of one policy snapshot. It indexes the exact cache's entries, and holds no answers itself.
#[derive(Clone)]
pub struct SemanticCache {
    policy: Arc<policy::SemanticCacheConfig>,
    embedder: Arc<Embedder>,
    index: Arc<QuestionIndex>,
    auditor: Arc<Auditor>,
}

/// A request's question (its last user message), parsed for lookup.
pub struct SemanticQuery {
    text: Box<str>,
    parsed: ParsedPrompt,
    position: IndexPosition,
    request_id: Box<str>,
    received_at: Instant,
    embedding: OnceLock<Embedding>,
}

/// A cached answer whose question the verifier has accepted. The embeddings have yet to confirm it.
pub struct SemanticCandidate {
    key: CacheKey,
    pub entry: Arc<CacheEntry>,
    /// The cosine similarity that the verifier requires for this pair of questions.
    min_similarity: f32,
    /// The stored question without greetings and thanks, which is the text to embed.
    core: Box<str>,
}

/// The `cache.semantic` member of `/status`.
#[derive(Debug, Serialize)]
pub struct SemanticStatus {
    pub mode: SemanticMode,
    #[serde(rename = "match")]
    pub level: MatchLevel,
    pub model: String,
    pub state: EmbedderState,
    /// Why the model is unavailable, or why the last embedding failed.
    pub problem: Option<String>,
    /// Embeddings that a lookup needed, but that failed or timed out.
    pub skipped: u64,
    #[serde(flatten)]
    pub audits: AuditStatus,
}

impl SemanticCache {
    /// Keeps the index and audit counters of the `previous` snapshot, and its embedder if the model is unchanged.
    pub fn new(policy: &policy::SemanticCacheConfig, previous: Option<&Self>, network: &Arc<dyn Network>) -> Self {
        // Loads the word lists now, so that the first request does not wait for that.
        ParsedPrompt::parse("", policy.level);
        Self {
            embedder: Embedder::for_policy(policy, previous.map(|previous| &previous.embedder), network),
            index: previous.map(|previous| previous.index.clone()).unwrap_or_default(),
            auditor: previous.map(|previous| previous.auditor.clone()).unwrap_or_default(),
            policy: Arc::new(policy.clone()),
        }
    }

    /// Whether readiness should still wait for the model.
    pub fn is_loading(&self) -> bool {
        self.embedder.delays_readiness()
    }

    pub fn status(&self) -> SemanticStatus {
        let (state, problem, skipped) = self.embedder.status();
        let (mode, level, model) = (self.policy.mode, self.policy.level, self.embedder.to_string());
        SemanticStatus { mode, level, model, state, problem, skipped, audits: self.auditor.status() }
    }

    /// Extracts and parses the request's question. `None` if the request bypasses the semantic cache.
    pub fn query(&self, request: &Call) -> Option<SemanticQuery> {
        if request.body.len() > MAX_INLINE || self.embedder.vocabulary().is_none() {
            return None;
        }
        let question = question::find(request.route, &request.body)?;
        let text = question.text().filter(|text| text.len() <= MAX_QUESTION_BYTES)?;
        let around = [&request.body[..question.range().start], &request.body[question.range().end..]];
        if around.iter().any(|part| verifier::sets_a_task(&part[..part.len().min(TASK_SCAN_BYTES)], self.policy.level))
        {
            return None;
        }
        let request_id = headers::text(&request.headers, &headers::REQUEST_ID).unwrap_or_default();
        Some(self.build_query(CacheKey::of(request, Some(question.range().start))?, &text, request_id))
    }

    /// `context` is the cache key of the request without its question.
    fn build_query(&self, context: CacheKey, text: &str, request_id: &str) -> SemanticQuery {
        let parsed = ParsedPrompt::parse(text, self.policy.level);
        let position = IndexPosition {
            partition: (context, parsed.exact_terms_hash(), self.embedder.id),
            sketch: parsed.sketch(),
        };
        SemanticQuery {
            text: text.into(),
            parsed,
            position,
            request_id: request_id.into(),
            received_at: Instant::now(),
            embedding: OnceLock::new(),
        }
    }

    /// Finds an answer to serve, among the entries that `is_usable` accepts. Always `None` in shadow mode.
    pub async fn look_up(
        &self,
        query: &SemanticQuery,
        answers: &LocalCache,
        is_usable: impl Fn(&CacheEntry) -> bool,
    ) -> Option<SemanticCandidate> {
        let candidate =
            (self.policy.mode == SemanticMode::Serve).then(|| self.best_candidate(query, answers, is_usable))??;
        let priority = EmbedPriority::Foreground(self.policy.timeout);
        self.embeddings_agree(query, &candidate, priority).await?.then_some(candidate)
    }

    /// Of the nearest questions that the verifier accepts, the one that needs the lowest similarity.
    fn best_candidate(
        &self,
        query: &SemanticQuery,
        answers: &LocalCache,
        is_usable: impl Fn(&CacheEntry) -> bool,
    ) -> Option<SemanticCandidate> {
        let vocabulary = self.embedder.vocabulary()?;
        let verified =
            self.index.nearest(query.position, ParsedPrompt::MAX_SKETCH_DISTANCE).into_iter().filter_map(|key| {
                let entry = answers.get(&key).filter(|entry| is_usable(entry))?;
                let text = &entry.question.as_ref()?.text;
                let parsed = ParsedPrompt::parse(text, self.policy.level);
                let (min_similarity, core) =
                    (verifier::verify(&query.parsed, &parsed, vocabulary)?, text[parsed.core].into());
                Some(SemanticCandidate { key, entry, min_similarity, core })
            });
        verified.min_by(|a, b| a.min_similarity.total_cmp(&b.min_similarity))
    }

    /// Whether the two questions' embeddings are similar enough. `None` if either is unavailable.
    async fn embeddings_agree(
        &self,
        query: &SemanticQuery,
        candidate: &SemanticCandidate,
        priority: EmbedPriority,
    ) -> Option<bool> {
        let stored = &candidate.entry.question.as_ref()?.embedding;
        let (new, old) = tokio::join!(
            self.embedder.embed_cached(&query.embedding, &query.text[query.parsed.core.clone()], priority),
            self.embedder.embed_cached(stored, &candidate.core, priority),
        );
        Some(cosine_similarity(new?, old?) >= candidate.min_similarity)
    }

    /// In shadow mode, the candidate that a lookup would have found when the request arrived.
    pub fn shadow_candidate(&self, query: &SemanticQuery, answers: &LocalCache) -> Option<SemanticCandidate> {
        (self.policy.mode == SemanticMode::Shadow)
            .then(|| self.best_candidate(query, answers, |entry| entry.stored_at <= query.received_at))?
    }

    /// Adds a question to the index. Dropping the returned value removes it.
    pub fn index_question(&self, query: &SemanticQuery, key: CacheKey) -> Box<CachedQuestion> {
        Box::new(CachedQuestion {
            text: query.text.clone(),
            request_id: query.request_id.clone(),
            embedding: query.embedding.clone(),
            index_bytes: INDEX_OVERHEAD_BYTES + self.embedder.dimensions(),
            index_guard: Mutex::new(Some(self.index.insert(query.position, key))),
        })
    }

    /// Background work after an answer is stored. If the embeddings confirm the `earlier` shadow candidate, counts a
    /// shadow hit and compares the two answers. Then embeds the new question, if the model is idle.
    pub fn follow_up(&self, query: SemanticQuery, entry: Arc<CacheEntry>, earlier: Option<SemanticCandidate>) {
        let semantic = self.clone();
        tokio::spawn(async move {
            if let Some(earlier) = earlier
                && semantic.embeddings_agree(&query, &earlier, EmbedPriority::Background).await?
            {
                semantic.auditor.count_shadow_hit(earlier.entry.response.tokens);
                semantic.compare(&earlier.entry, &entry.response, &query.request_id).await;
            }
            let (stored, core) = (&entry.question.as_ref()?.embedding, &query.text[query.parsed.core.clone()]);
            match query.embedding.get() {
                Some(known) => stored.set(known.clone()).ok(),
                None => semantic.embedder.embed_cached(stored, core, EmbedPriority::IfIdle).await.map(drop),
            }
        });
    }
}
