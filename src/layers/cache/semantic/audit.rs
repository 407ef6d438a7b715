//! Audits semantic hits: compares the cached answer with a freshly generated one, to estimate how often hits are wrong.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use http::{HeaderValue, header};
use http_body_util::{BodyExt, Limited};
use serde::Serialize;
use tokio::{
    sync::{Semaphore, oneshot},
    time::Instant,
};

use super::{
    SemanticCache, SemanticCandidate,
    embedder::{EmbedPriority, cosine_similarity},
    verifier,
};
use crate::{
    call::{
        Call, Handler, Request,
        reply::{Deadline, End, Reply},
        single_flight::RecordedReply,
        timeline::Purpose,
    },
    layers::cache::{
        local::{CacheEntry, LocalCache},
        response::CachedResponse,
    },
    policy::Priority,
    protocol::headers,
};

/// Hits are not audited while this many audits are running.
const MAX_CONCURRENT_AUDITS: usize = 16;
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// Only this prefix of each answer is compared, so that it fits in any embedding model's context window.
const COMPARED_PREFIX_BYTES: usize = 500;
/// Two answers disagree if the cosine similarity of their embeddings is lower.
const MIN_ANSWER_SIMILARITY: f32 = 0.75;

/// The audits' concurrency limit and counters. It outlives reloads.
pub struct Auditor {
    permits: Arc<Semaphore>,
    shadow_hits: AtomicU64,
    shadow_tokens: AtomicU64,
    agreed: AtomicU64,
    disagreed: AtomicU64,
}

/// The audit counters in `/status`.
#[derive(Debug, Serialize)]
pub struct AuditStatus {
    /// In shadow mode, the requests that would have hit, and the tokens that they would have saved.
    pub shadow_hits: u64,
    pub shadow_tokens: u64,
    pub agreed: u64,
    pub disagreed: u64,
    pub disagreement_rate: Option<f64>,
}

impl Default for Auditor {
    fn default() -> Self {
        let [shadow_hits, shadow_tokens, agreed, disagreed] = <[AtomicU64; 4]>::default();
        Self { permits: Arc::new(Semaphore::new(MAX_CONCURRENT_AUDITS)), shadow_hits, shadow_tokens, agreed, disagreed }
    }
}

impl Auditor {
    pub fn count_shadow_hit(&self, tokens: u64) {
        self.shadow_hits.fetch_add(1, Relaxed);
        self.shadow_tokens.fetch_add(tokens, Relaxed);
    }

    pub fn status(&self) -> AuditStatus {
        let [shadow_hits, shadow_tokens, agreed, disagreed] =
            [&self.shadow_hits, &self.shadow_tokens, &self.agreed, &self.disagreed].map(|count| count.load(Relaxed));
        let disagreement_rate = (agreed + disagreed > 0).then(|| disagreed as f64 / (agreed + disagreed) as f64);
        AuditStatus { shadow_hits, shadow_tokens, agreed, disagreed, disagreement_rate }
    }
}

impl SemanticCache {
    /// For the policy's share of hits, regenerates the answer through `next` in the background, and evicts the cached
    /// one if the two disagree.
    pub fn audit(&self, hit: SemanticCandidate, answers: &Arc<LocalCache>, call: &Call, next: &impl Handler) {
        if fastrand::f64() >= self.policy.audit.0 {
            return;
        }
        let Ok(permit) = self.auditor.permits.clone().try_acquire_owned() else { return };
        let (semantic, answers, call) = (self.clone(), answers.clone(), audit_call(call));
        let (route, choices) = (call.route, call.scan.choices);
        let request_id = headers::text(&call.headers, &headers::REQUEST_ID).unwrap_or_default().to_owned();
        let reply = next.handle_owned(call);
        tokio::spawn(async move {
            let _permit = permit;
            let fresh = CachedResponse::from_recording(route, choices, &record(reply.await.ok()?).await?)?;
            (!semantic.compare(&hit.entry, &fresh, &request_id).await?).then(|| answers.evict(&hit.key, &hit.entry))
        });
    }

    /// Compares a cached answer with a fresh one, counts the result, and returns whether they agree. `None` if either
    /// has no text, or the embeddings are unavailable.
    pub(super) async fn compare(&self, stored: &CacheEntry, fresh: &CachedResponse, request_id: &str) -> Option<bool> {
        let (old, new) = (stored.response.text()?, fresh.text()?);
        let [old, new] = [&old, &new].map(|text| text[..text.floor_char_boundary(COMPARED_PREFIX_BYTES)].trim());
        let agrees = old == new
            || verifier::may_agree(old, new) && {
                let (a, b) = tokio::join!(
                    self.embedder.embed(old, EmbedPriority::Background),
                    self.embedder.embed(new, EmbedPriority::Background)
                );
                cosine_similarity(&a?, &b?) >= MIN_ANSWER_SIMILARITY
            };
        if !agrees {
            let stored_request_id = stored.question.as_ref().map(|question| &*question.request_id);
            tracing::warn!(request_id, stored_request_id, "a semantic hit disagrees with a fresh answer");
        }
        if agrees { &self.auditor.agreed } else { &self.auditor.disagreed }.fetch_add(1, Relaxed);
        Some(agrees)
    }
}

/// A copy of the call for an audit: at batch priority, with a fresh deadline, and bypassing any upstream cache.
fn audit_call(call: &Call) -> Call {
    let started = Instant::now();
    let deadline = Deadline { at: started + call.target.pool.timeouts.total.0, by_caller: false };
    let mut request = Request { started, ..(*call.request).clone() };
    request.caller.priority = Priority::Batch;
    request.headers.insert(headers::PRIORITY, HeaderValue::from_static(Priority::Batch.name()));
    request.headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    Call {
        request: Arc::new(request),
        deadline,
        purpose: Purpose::Audit,
        timeline: call.timeline.fork(),
        ..call.clone()
    }
}

/// Reads a reply to its end. `None` if it is incomplete or over [`MAX_ANSWER_BYTES`].
async fn record(reply: Reply) -> Option<RecordedReply> {
    let ((head, mut body), (on_end, ended)) = (reply.into_parts(), oneshot::channel());
    body.on_end(|outcome| {
        let is_complete = matches!(outcome.end, End::Complete);
        drop(on_end.send(is_complete.then(|| (outcome.progress.clone(), outcome.served.clone()))));
    });
    let chunks = vec![Limited::new(body, MAX_ANSWER_BYTES).collect().await.ok()?.to_bytes()];
    let (progress, served) = ended.await.ok()??;
    Some(RecordedReply { status: head.status, headers: head.headers, chunks, progress, served })
}
