//! The semantic cache. A stored answer serves a rewording only if the verifier and the embeddings both say so.
//!
//! The cheap tests come first, so a request waits for the model only when it is about to be a hit.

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
    embedder::{Embedder, Embedding, State, Urgency, similarity},
    index::{IndexPosition, QuestionIndex},
    verifier::Gist,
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

/// A longer question is not looked up. Few are asked twice, and each byte is work for the verifier.
const MAX_QUESTION: usize = 1536;
/// A task is set this early in a conversation.
const TASK_BYTES: usize = 4096;
/// What a question takes in the index, and beside its text.
const LISTING_BYTES: usize = 640;

#[derive(Clone)]
pub struct SemanticCache {
    policy: Arc<policy::SemanticCacheConfig>,
    embedder: Arc<Embedder>,
    index: Arc<QuestionIndex>,
    auditor: Arc<Auditor>,
}

/// A request's question.
pub struct SemanticQuery {
    text: Box<str>,
    gist: Gist,
    place: IndexPosition,
    request_id: Box<str>,
    asked: Instant,
    embedding: OnceLock<Embedding>,
}

/// A stored answer whose question the verifier has passed.
pub struct SemanticCandidate {
    key: CacheKey,
    pub entry: Arc<CacheEntry>,
    least_similarity: f32,
    /// Its question, less the manners.
    core: Box<str>,
}

#[derive(Debug, Serialize)]
pub struct SemanticStatus {
    pub mode: SemanticMode,
    #[serde(rename = "match")]
    pub level: MatchLevel,
    pub model: String,
    pub state: State,
    /// Why requests go on uncached, or why the last one did.
    pub problem: Option<String>,
    /// Embeddings that were wanted for a lookup, and did not come in time.
    pub skipped: u64,
    #[serde(flatten)]
    pub audits: AuditStatus,
}

impl SemanticCache {
    pub fn new(policy: &policy::SemanticCacheConfig, before: Option<&Self>, network: &Arc<dyn Network>) -> Self {
        // Reads the word lists, which the first request would otherwise wait for.
        Gist::of("", policy.level);
        Self {
            embedder: Embedder::for_policy(policy, before.map(|before| &before.embedder), network),
            index: before.map(|before| before.index.clone()).unwrap_or_default(),
            auditor: before.map(|before| before.auditor.clone()).unwrap_or_default(),
            policy: Arc::new(policy.clone()),
        }
    }

    pub fn is_loading(&self) -> bool {
        self.embedder.is_awaited()
    }

    pub fn status(&self) -> SemanticStatus {
        let (state, problem, skipped) = self.embedder.status();
        let (mode, level, model) = (self.policy.mode, self.policy.level, self.embedder.to_string());
        SemanticStatus { mode, level, model, state, problem, skipped, audits: self.auditor.status() }
    }

    /// `None` for a request that the semantic cache leaves alone.
    pub fn query(&self, request: &Call) -> Option<SemanticQuery> {
        if request.body.len() > MAX_INLINE || self.embedder.vocabulary().is_none() {
            return None;
        }
        let question = question::find(request.route, &request.body)?;
        let text = question.text().filter(|text| text.len() <= MAX_QUESTION)?;
        let around = [&request.body[..question.range().start], &request.body[question.range().end..]];
        if around.iter().any(|part| verifier::sets_a_task(&part[..part.len().min(TASK_BYTES)], self.policy.level)) {
            return None;
        }
        let request_id = headers::text(&request.headers, &headers::REQUEST_ID).unwrap_or_default();
        Some(self.build_query(CacheKey::of(request, Some(question.range().start))?, &text, request_id))
    }

    fn build_query(&self, context: CacheKey, text: &str, request_id: &str) -> SemanticQuery {
        let gist = Gist::of(text, self.policy.level);
        let place = IndexPosition { partition: (context, gist.anchor(), self.embedder.id), sketch: gist.sketch() };
        SemanticQuery {
            text: text.into(),
            gist,
            place,
            request_id: request_id.into(),
            asked: Instant::now(),
            embedding: OnceLock::new(),
        }
    }

    /// The answer to serve, among those that `suits` accepts.
    pub async fn look_up(
        &self,
        query: &SemanticQuery,
        answers: &LocalCache,
        suits: impl Fn(&CacheEntry) -> bool,
    ) -> Option<SemanticCandidate> {
        let candidate = (self.policy.mode == SemanticMode::Serve).then(|| self.candidate(query, answers, suits))??;
        let urgency = Urgency::Within(self.policy.timeout);
        self.confirms(query, &candidate, urgency).await?.then_some(candidate)
    }

    fn candidate(
        &self,
        query: &SemanticQuery,
        answers: &LocalCache,
        suits: impl Fn(&CacheEntry) -> bool,
    ) -> Option<SemanticCandidate> {
        let vocabulary = self.embedder.vocabulary()?;
        let verified = self.index.shortlist(query.place, Gist::NEAR).into_iter().filter_map(|key| {
            let entry = answers.get(&key).filter(|entry| suits(entry))?;
            let text = &entry.question.as_ref()?.text;
            let gist = Gist::of(text, self.policy.level);
            let (least_similarity, core) = (verifier::verify(&query.gist, &gist, vocabulary)?, text[gist.core].into());
            Some(SemanticCandidate { key, entry, least_similarity, core })
        });
        verified.min_by(|a, b| a.least_similarity.total_cmp(&b.least_similarity))
    }

    /// `None` if the embeddings could not be had.
    async fn confirms(&self, query: &SemanticQuery, candidate: &SemanticCandidate, urgency: Urgency) -> Option<bool> {
        let stored = &candidate.entry.question.as_ref()?.embedding;
        let (ours, theirs) = tokio::join!(
            self.embedder.embed_once(&query.embedding, &query.text[query.gist.core.clone()], urgency),
            self.embedder.embed_once(stored, &candidate.core, urgency),
        );
        Some(similarity(ours?, theirs?) >= candidate.least_similarity)
    }

    /// In shadow mode, what the request would have been served.
    pub fn shadow_candidate(&self, query: &SemanticQuery, answers: &LocalCache) -> Option<SemanticCandidate> {
        (self.policy.mode == SemanticMode::Shadow)
            .then(|| self.candidate(query, answers, |entry| entry.stored_at <= query.asked))?
    }

    /// Puts a question in the index, for as long as what is returned lives.
    pub fn index_question(&self, query: &SemanticQuery, key: CacheKey) -> Box<CachedQuestion> {
        Box::new(CachedQuestion {
            text: query.text.clone(),
            request_id: query.request_id.clone(),
            embedding: query.embedding.clone(),
            index_bytes: LISTING_BYTES + self.embedder.dimensions(),
            index_guard: Mutex::new(Some(self.index.insert(query.place, key))),
        })
    }

    /// Embeds a stored question if the model has the time, and compares its answer with the `earlier` one.
    pub fn follow_up(&self, query: SemanticQuery, entry: Arc<CacheEntry>, earlier: Option<SemanticCandidate>) {
        let semantic = self.clone();
        tokio::spawn(async move {
            if let Some(earlier) = earlier
                && semantic.confirms(&query, &earlier, Urgency::Patient).await?
            {
                semantic.auditor.would_have_hit(earlier.entry.response.tokens);
                semantic.compare(&earlier.entry, &entry.response, &query.request_id).await;
            }
            let (stored, core) = (&entry.question.as_ref()?.embedding, &query.text[query.gist.core.clone()]);
            match query.embedding.get() {
                Some(known) => stored.set(known.clone()).ok(),
                None => semantic.embedder.embed_once(stored, core, Urgency::IfIdle).await.map(drop),
            }
        });
    }
}
