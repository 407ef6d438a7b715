//! Cache fill: runs the generation for a miss in a task of its own, and stores the response.

use std::{future::pending, sync::Arc, time::Duration};

use bytes::Bytes;
use http::header;
use tokio::time::Instant;

use super::{
    Caches,
    coalescing::CacheFlight,
    key::CacheKey,
    local::{CacheEntry, PurgeEpoch},
    response::CachedResponse,
    semantic::SemanticQuery,
    shared::LookupTime,
};
use crate::{
    call,
    call::{
        Call, offload,
        single_flight::RecordedReply,
        tenant::{Owner, SpentTokens},
        timeline::CacheResult,
        usage::UsageMeter,
    },
    protocol::{headers, route::Route},
};

/// The memory that running generations may buffer for their followers, however small `max_size` is.
const MIN_IN_FLIGHT_BYTES: usize = 16 << 20;

/// What is needed of a request to store its response. The request's body is not kept.
pub struct CacheFill {
    caches: Arc<Caches>,
    key: CacheKey,
    epoch: PurgeEpoch,
    lookup_time: Option<LookupTime>,
    query: Option<SemanticQuery>,
    /// False if the request's `Cache-Control` asked for a fresh response.
    may_reuse: bool,
    route: Route,
    choices: u32,
    owner: Owner,
    model: Option<String>,
    started: Instant,
}

impl CacheFill {
    pub fn new(
        caches: Arc<Caches>,
        call: &Call,
        key: CacheKey,
        epoch: PurgeEpoch,
        lookup_time: Option<LookupTime>,
        query: Option<SemanticQuery>,
        may_reuse: bool,
    ) -> Self {
        let (owner, model, started) =
            (call.caller.owner, call.target.model.as_deref().map(str::to_owned), call.started);
        Self {
            caches,
            key,
            epoch,
            lookup_time,
            query,
            may_reuse,
            route: call.route,
            choices: call.scan.choices,
            owner,
            model,
            started,
        }
    }

    /// Records the reply and stores it. Runs until the last reader has left, even after the reply has ended, because a
    /// slow reader keeps the buffered reply alive and its memory must stay counted.
    pub async fn run(self, flight: CacheFlight, meter: Option<Box<UsageMeter>>, answer: call::ReplyFuture) {
        let max_bytes = self.caches.config.max_size.0.max(MIN_IN_FLIGHT_BYTES);
        let on_finish = async |recording: Option<RecordedReply>| {
            if let Some(recording) = recording {
                let joins = flight.broadcast().joins();
                if let Some(meter) = meter.filter(|_| joins > 0) {
                    meter.count_hits(joins, SpentTokens::counted(recording.progress.summary.usage));
                }
                self.store(recording, joins).await;
            }
            // Only after storing, so that an identical request finds either the flight or the entry.
            flight.close();
        };
        let recording = async {
            flight
                .broadcast()
                .record(answer.await, |bytes| flight.try_buffer(bytes, max_bytes, |_| 0), on_finish)
                .await;
            pending::<()>().await;
        };
        tokio::select! {
            () = recording => {}
            () = flight.abandoned() => {}
        }
    }

    /// Stores the response if it is cacheable. `joins` is the number of requests that shared the generation.
    async fn store(self, recording: RecordedReply, joins: u64) -> Option<()> {
        let Self { caches, key, route, choices, .. } = self;
        caches
            .counters
            .add_saved_tokens(CacheResult::Collapsed, recording.progress.total_tokens().saturating_mul(joins));
        // A resumed reply is not cached: with quantized weights, it may differ from what one engine would have said.
        let was_resumed = recording.served.as_ref().is_some_and(|served| served.is_resumed);
        // A semantic hit from a cache behind this one is approximate, and must not be stored as an exact response.
        let statuses = recording.headers.get_all(headers::CACHE_STATUS);
        if was_resumed || statuses.iter().any(|status| status.to_str().is_ok_and(|it| it.contains("detail=semantic"))) {
            return None;
        }
        let age = headers::text(&recording.headers, &header::AGE).and_then(|age| age.parse::<u32>().ok());
        let bytes = recording.chunks.iter().map(Bytes::len).sum();
        let mut response = offload::if_large(bytes, move || CachedResponse::from_recording(route, choices, &recording))
            .await
            .ok()??;

        let (requested_at, existing) = (self.started, caches.local.get(&key));
        if existing.as_ref().is_some_and(|existing| existing.requested_at > requested_at) {
            return None;
        }
        let (mut stored_at, mut initial_age) = (Instant::now(), Duration::from_secs(age.unwrap_or(0).into()));
        // Merge JSON and a stream that do not convert to each other, or they would keep replacing each other.
        if let Some(other) = existing.filter(|_| self.may_reuse)
            && (response.json.is_none() && other.response.stream.is_none()
                || response.stream.is_none() && other.response.json.is_none())
        {
            response.json = response.json.or_else(|| other.response.json.clone());
            response.stream = response.stream.or_else(|| other.response.stream.clone());
            (stored_at, initial_age) = (other.stored_at, other.initial_age);
        }
        let mut entry = CacheEntry {
            response,
            owner: self.owner,
            model: self.model,
            requested_at,
            stored_at,
            initial_age,
            question: None,
        };
        let entry = match caches.semantic.as_ref().zip(self.query) {
            Some((semantic, query)) => {
                let earlier = semantic.shadow_candidate(&query, &caches.local).filter(|_| self.may_reuse);
                entry.question = Some(semantic.index_question(&query, key));
                let entry = Arc::new(entry);
                semantic.follow_up(query, entry.clone(), earlier);
                entry
            }
            None => Arc::new(entry),
        };
        caches.local.put(key, entry.clone(), self.epoch);
        caches.shared.as_ref()?.put(key, &entry, self.lookup_time?, caches.config.ttl.0).await;
        Some(())
    }
}
