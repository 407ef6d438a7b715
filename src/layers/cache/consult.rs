//! The layer that answers from the caches.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::{HeaderValue, header};
use tokio::time::Instant;
use tower::{Service, ServiceExt};

use super::{
    Caches, fill::CacheFill, flights::Boarding, key, key::CacheKey, local::CacheEntry, response::ResponseFormat,
};
use crate::{
    call::{
        Answer, Call,
        error::Error,
        offload,
        reply::Reply,
        timeline::{Cached, Timeline},
    },
    protocol::{cache_control::CacheControl, headers, route::Dialect},
};

#[derive(Clone)]
pub struct ResponseCache<S> {
    inner: S,
    caches: Option<Arc<Caches>>,
}

impl<S> ResponseCache<S> {
    pub fn new(inner: S, caches: Option<Arc<Caches>>) -> Self {
        Self { inner, caches }
    }
}

impl<S> Service<Call> for ResponseCache<S>
where
    S: Service<Call, Response = Reply, Error = Error, Future = Answer> + Clone + Send + 'static,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, call: Call) -> Answer {
        let Some(caches) = self.caches.clone().filter(|_| call.route.is_parsed()) else {
            return self.inner.call(call);
        };
        let (inner, timeline) = (self.inner.clone(), call.timeline.clone());
        Box::pin(async move {
            let mut reply = caches.answer(call, inner).await?;
            if let Some(result) = timeline.record().cached {
                reply.headers_mut().append(headers::CACHE_STATUS, status(result));
            }
            Ok(reply)
        })
    }
}

/// RFC 9211
fn status(result: Cached) -> HeaderValue {
    HeaderValue::from_static(match result {
        Cached::Hit => "sluicegate; hit",
        Cached::SemanticHit => "sluicegate; hit; detail=semantic",
        Cached::Collapsed => "sluicegate; fwd=miss; collapsed",
        Cached::Miss => "sluicegate; fwd=miss",
        Cached::Declined => "sluicegate; fwd=request",
        Cached::Bypass => "sluicegate; fwd=bypass",
    })
}

impl Caches {
    async fn answer<S>(self: Arc<Self>, call: Call, inner: S) -> Result<Reply, Error>
    where
        S: Service<Call, Response = Reply, Error = Error, Future = Answer> + Send + 'static,
    {
        let (directives, timeline) = (CacheControl::parse(&call.headers), call.timeline.clone());
        let Some(key) = self.key(&call, directives).await else {
            self.note(&timeline, if directives.no_store { Cached::Declined } else { Cached::Bypass });
            return inner.oneshot(call).await;
        };
        let (format, may_reuse) = (ResponseFormat::of(&call), directives.may_reuse());
        let suits = |entry: &CacheEntry| {
            may_reuse && entry.response.has_format(format) && directives.max_age.is_none_or(|most| entry.age() <= most)
        };
        let exact = || self.local.get(&key).filter(|entry| self.is_exact && suits(entry));
        let lookup_time = match &self.shared {
            Some(shared) => Box::pin(shared.sync(key, &call, may_reuse && exact().is_none())).await,
            None => None,
        };
        if let Some(reply) = exact().and_then(|entry| self.hit(&entry, &call, Cached::Hit)) {
            return Ok(reply);
        }

        let query = self.semantic.as_ref().and_then(|semantic| semantic.query(&call));
        if !self.is_exact && query.is_none() {
            self.note(&timeline, Cached::Bypass);
            return inner.oneshot(call).await;
        }
        if let Some((semantic, query)) = self.semantic.as_ref().zip(query.as_ref())
            && let Some(found) = Box::pin(semantic.look_up(query, &self.local, suits)).await
            && let Some(reply) = self.hit(&found.entry, &call, Cached::SemanticHit)
        {
            semantic.audit(found, &self.local, &call, inner);
            return Ok(reply);
        }

        let (dialect, epoch) =
            (Dialect::of(call.uri.path()), self.local.epoch(call.caller.owner, call.model.as_deref()));
        let (flight, ticket) = if self.is_exact && may_reuse {
            let id = (key, format, call.caller.priority, epoch);
            match self
                .flights
                .board(id, dialect, (call.started, call.deadline.at), || self.hit(&*exact()?, &call, Cached::Hit))
            {
                Boarding::Lead(flight, ticket) => (flight, ticket),
                Boarding::Landed(reply) => return Ok(reply),
                Boarding::Follow(ticket) => {
                    self.note(&timeline, Cached::Collapsed);
                    let deadline = call.deadline.at;
                    drop(call);
                    return ticket.follow(deadline).await;
                }
            }
        } else {
            self.flights.solo(dialect)
        };
        self.note(&timeline, if may_reuse { Cached::Miss } else { Cached::Declined });
        let fill = CacheFill::new(self, &call, key, (epoch, lookup_time), query, may_reuse);
        tokio::spawn(fill.run(flight, Box::pin(inner.oneshot(call))));
        ticket.reply().await
    }

    /// `None` if the request is to pass the caches by.
    async fn key(&self, call: &Call, directives: CacheControl) -> Option<CacheKey> {
        if directives.no_store || !key::is_cacheable(call, self.config.when) {
            return None;
        }
        call.timeline.record().consulted = Some(Instant::now());
        let request = call.request.clone();
        offload::if_large(call.body.len(), move || CacheKey::of(&request, None)).await.ok()?
    }

    fn hit(&self, entry: &CacheEntry, call: &Call, result: Cached) -> Option<Reply> {
        let mut reply = entry.response.to_reply(ResponseFormat::of(call))?;
        reply.headers_mut().insert(header::AGE, entry.age().as_secs().into());
        self.note(&call.timeline, result);
        self.counters.add_saved_tokens(result, entry.response.tokens);
        Some(reply)
    }

    fn note(&self, timeline: &Timeline, result: Cached) {
        timeline.record().cached = Some(result);
        self.counters.count(result);
    }
}
