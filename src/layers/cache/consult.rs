//! The layer that answers from the caches.

use std::sync::Arc;

use http::{HeaderValue, header};
use tokio::time::Instant;

use super::{
    Caches, fill::CacheFill, flights::Boarding, key, key::CacheKey, local::CacheEntry, response::ResponseFormat,
};
use crate::{
    call::{
        Call, Handler,
        error::Error,
        offload,
        reply::Reply,
        timeline::{Cached, Timeline},
    },
    layers::Middleware,
    protocol::{cache_control::CacheControl, headers, route::Dialect},
};

#[derive(Clone)]
pub struct ResponseCache {
    /// `None` if the policy has no cache.
    pub caches: Option<Arc<Caches>>,
}

impl Middleware for ResponseCache {
    async fn call(&self, call: Call, next: &impl Handler) -> Result<Reply, Error> {
        let Some(caches) = self.caches.as_ref().filter(|_| call.route.is_parsed()) else {
            return next.handle(call).await;
        };
        let (mut reply, result) = Box::pin(caches.answer(call, next)).await?;
        reply.headers_mut().append(headers::CACHE_STATUS, status(result));
        Ok(reply)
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
    async fn answer(self: &Arc<Self>, call: Call, next: &impl Handler) -> Result<(Reply, Cached), Error> {
        let (directives, timeline) = (CacheControl::parse(&call.headers), call.timeline.clone());
        let Some(key) = self.key(&call, directives).await else {
            let result = self.note(&timeline, if directives.no_store { Cached::Declined } else { Cached::Bypass });
            return Ok((next.handle(call).await?, result));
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
            let result = self.note(&timeline, Cached::Bypass);
            return Ok((next.handle(call).await?, result));
        }
        if let Some((semantic, query)) = self.semantic.as_ref().zip(query.as_ref())
            && let Some(found) = Box::pin(semantic.look_up(query, &self.local, suits)).await
            && let Some(reply) = self.hit(&found.entry, &call, Cached::SemanticHit)
        {
            semantic.audit(found, &self.local, &call, next);
            return Ok(reply);
        }

        let (dialect, epoch) =
            (Dialect::of(call.uri.path()), self.local.epoch(call.caller.owner, call.target.model.as_deref()));
        let (flight, ticket) = if self.is_exact && may_reuse {
            let id = (key, format, call.caller.priority, epoch);
            match self
                .flights
                .board(id, dialect, (call.started, call.deadline.at), || self.hit(&*exact()?, &call, Cached::Hit))
            {
                Boarding::Lead(flight, ticket) => (flight, ticket),
                Boarding::Landed(reply) => return Ok(reply),
                Boarding::Follow(ticket) => {
                    let result = self.note(&timeline, Cached::Collapsed);
                    let deadline = call.deadline.at;
                    drop(call);
                    return Ok((ticket.follow(deadline).await?, result));
                }
            }
        } else {
            self.flights.solo(dialect)
        };
        let result = self.note(&timeline, if may_reuse { Cached::Miss } else { Cached::Declined });
        let fill = CacheFill::new(self.clone(), &call, key, (epoch, lookup_time), query, may_reuse);
        tokio::spawn(fill.run(flight, next.handle_owned(call)));
        Ok((ticket.reply().await?, result))
    }

    /// `None` if the request is to pass the caches by.
    async fn key(&self, call: &Call, directives: CacheControl) -> Option<CacheKey> {
        if directives.no_store || !key::is_cacheable(call, self.config.when) {
            return None;
        }
        call.timeline.cache_consulted(Instant::now());
        let (bytes, call) = (call.body.len(), call.clone());
        offload::if_large(bytes, move || CacheKey::of(&call, None)).await.ok()?
    }

    fn hit(&self, entry: &CacheEntry, call: &Call, result: Cached) -> Option<(Reply, Cached)> {
        let mut reply = entry.response.to_reply(ResponseFormat::of(call))?;
        reply.headers_mut().insert(header::AGE, entry.age().as_secs().into());
        self.note(&call.timeline, result);
        self.counters.add_saved_tokens(result, entry.response.tokens);
        Some((reply, result))
    }

    fn note(&self, timeline: &Timeline, result: Cached) -> Cached {
        timeline.cache_result(result);
        self.counters.count(result);
        result
    }
}
