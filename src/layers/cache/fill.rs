//! Runs a generation apart from its callers, and stores its answer.

use std::{future::pending, sync::Arc, time::Duration};

use bytes::Bytes;
use http::header;
use tokio::time::Instant;

use super::{
    Caches,
    answer::Answer,
    commons::Stamp,
    flights::Flight,
    key::Key,
    semantic::SemanticQuery,
    shelf::{Entry, Epoch},
};
use crate::{
    call,
    call::{
        Call, offload,
        reply::Recording,
        tenant::Owner,
        timeline::{Cached, Purpose, Timeline},
    },
    protocol::{headers, route::Route},
};

/// However small the cache, this much may be held for requests to share.
const LEAST_IN_FLIGHT: usize = 16 << 20;

/// What is needed of a request once its answer is over. It does not hold the request's body.
pub struct Fill {
    caches: Arc<Caches>,
    key: Key,
    epoch: Epoch,
    stamp: Option<Stamp>,
    inquiry: Option<SemanticQuery>,
    may_reuse: bool,
    route: Route,
    choices: u32,
    owner: Owner,
    model: Option<String>,
    timeline: Timeline,
}

impl Fill {
    pub fn new(
        caches: Arc<Caches>,
        call: &Call,
        key: Key,
        (epoch, stamp): (Epoch, Option<Stamp>),
        inquiry: Option<SemanticQuery>,
        may_reuse: bool,
    ) -> Self {
        let (owner, model, timeline) = (call.caller.owner, call.model.clone(), call.timeline.clone());
        Self {
            caches,
            key,
            epoch,
            stamp,
            inquiry,
            may_reuse,
            route: call.route,
            choices: call.scan.choices,
            owner,
            model,
            timeline,
        }
    }

    /// Until its last reader has left. A slow one keeps the transcript after the reply is over, so that still counts.
    pub async fn run(self, flight: Flight, answer: call::Answer) {
        let most = self.caches.rules.max_size.0.max(LEAST_IN_FLIGHT);
        let settle = async |recording: Option<Recording>| {
            if let Some(recording) = recording {
                self.store(recording, flight.joins()).await;
            }
            flight.close();
        };
        let recording = async {
            flight.transcript.record(answer.await, |bytes| flight.cover(bytes, most), settle).await;
            pending::<()>().await;
        };
        tokio::select! {
            () = recording => {}
            () = flight.deserted() => {}
        }
    }

    async fn store(self, recording: Recording, joins: u64) -> Option<()> {
        let Self { caches, key, route, choices, .. } = self;
        caches.tally.save(Cached::Collapsed, recording.progress.total_tokens().saturating_mul(joins));
        // With quantized weights, a continuation need not be what the first engine would have said.
        let was_resumed = self.timeline.record().calls().any(|purpose| purpose == Purpose::Resume);
        // What a cache behind this one only guessed at must not be kept here as certain.
        let statuses = recording.headers.get_all(headers::CACHE_STATUS);
        if was_resumed || statuses.iter().any(|status| status.to_str().is_ok_and(|it| it.contains("detail=semantic"))) {
            return None;
        }
        let age = headers::text(&recording.headers, &header::AGE).and_then(|age| age.parse::<u32>().ok());
        let bytes = recording.chunks.iter().map(Bytes::len).sum();
        let mut answer = offload::if_large(bytes, move || Answer::of(route, choices, &recording)).await.ok()??;

        let (begun, held) = (self.timeline.record().started, caches.shelf.get(&key));
        if held.as_ref().is_some_and(|held| held.begun > begun) {
            return None;
        }
        let (mut stored, mut age_on_arrival) = (Instant::now(), Duration::from_secs(age.unwrap_or(0).into()));
        // Two forms that cannot be made from each other would otherwise take turns to miss.
        if let Some(other) = held.filter(|_| self.may_reuse)
            && (answer.whole.is_none() && other.answer.stream.is_none()
                || answer.stream.is_none() && other.answer.whole.is_none())
        {
            answer.whole = answer.whole.or_else(|| other.answer.whole.clone());
            answer.stream = answer.stream.or_else(|| other.answer.stream.clone());
            (stored, age_on_arrival) = (other.stored, other.age_on_arrival);
        }
        let mut entry =
            Entry { answer, owner: self.owner, model: self.model, begun, stored, age_on_arrival, question: None };
        let entry = match caches.semantic.as_ref().zip(self.inquiry) {
            Some((semantic, inquiry)) => {
                let earlier = semantic.shadow_candidate(&inquiry, &caches.shelf).filter(|_| self.may_reuse);
                entry.question = Some(semantic.index_question(&inquiry, key));
                let entry = Arc::new(entry);
                semantic.follow_up(inquiry, entry.clone(), earlier);
                entry
            }
            None => Arc::new(entry),
        };
        caches.shelf.put(key, entry.clone(), self.epoch);
        caches.commons.as_ref()?.put(key, &entry, self.stamp?, caches.rules.ttl.0).await;
        Some(())
    }
}
