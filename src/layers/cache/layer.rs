//! The cache layer. It tries the exact cache, then the semantic cache, then an identical running request, and only then
//! starts a generation.

use std::sync::Arc;

use http::{HeaderValue, header};
use tokio::time::Instant;

use super::{
    Caches, coalescing::TimeLimit, fill::CacheFill, key, key::CacheKey, local::CacheEntry, response::ResponseFormat,
};
use crate::{
    call::{
        Call, Handler,
        error::Error,
        offload,
        reply::Reply,
        single_flight::JoinResult,
        timeline::{CacheResult, Timeline},
        usage::{UsageLedger, UsageMeter},
    },
    layers::Middleware,
    policy::Settings,
    protocol::{cache_control::CacheControl, headers, route::Dialect},
};

#[derive(Clone)]
pub struct ResponseCache {
    /// `None` if the policy has no cache.
    pub caches: Option<Arc<Caches>>,
    pub policy: Arc<Settings>,
    /// `None` unless usage is counted.
    pub ledger: Option<Arc<UsageLedger>>,
}

impl Middleware for ResponseCache {
    async fn call(&self, call: Call, next: &impl Handler) -> Result<Reply, Error> {
        let Some(caches) = self.caches.as_ref().filter(|_| call.route.is_parsed()) else {
            return next.handle(call).await;
        };
        let meter = self.ledger.as_ref().map(|ledger| Box::new(UsageMeter::new(ledger, &self.policy, &call)));
        let (mut reply, result) = Box::pin(caches.respond(call, meter, next)).await?;
        reply.headers_mut().append(headers::CACHE_STATUS, status(result));
        Ok(reply)
    }
}

/// The value of the `Cache-Status` header (RFC 9211).
fn status(result: CacheResult) -> HeaderValue {
    HeaderValue::from_static(match result {
        CacheResult::Hit => "sluicegate; hit",
        CacheResult::SemanticHit => "sluicegate; hit; detail=semantic",
        CacheResult::Collapsed => "sluicegate; fwd=miss; collapsed",
        CacheResult::Miss => "sluicegate; fwd=miss",
        CacheResult::Declined => "sluicegate; fwd=request",
        CacheResult::Bypass => "sluicegate; fwd=bypass",
    })
}

impl Caches {
    /// Returns the reply, and how the cache took part in it.
    async fn respond(
        self: &Arc<Self>,
        call: Call,
        meter: Option<Box<UsageMeter>>,
        next: &impl Handler,
    ) -> Result<(Reply, CacheResult), Error> {
        let (cache_control, timeline) = (CacheControl::parse(&call.headers), call.timeline.clone());
        let Some(key) = self.key(&call, cache_control).await else {
            let result = self.record_result(
                &timeline,
                if cache_control.no_store { CacheResult::Declined } else { CacheResult::Bypass },
            );
            return Ok((next.handle(call).await?, result));
        };
        let (format, may_reuse) = (ResponseFormat::of(&call), cache_control.may_reuse());
        let is_usable = |entry: &CacheEntry| {
            may_reuse
                && entry.response.has_format(format)
                && cache_control.max_age.is_none_or(|max_age| entry.age() <= max_age)
        };
        let hit = |entry: &CacheEntry, result| self.hit(entry, &call, meter.as_deref(), result);
        let exact = || self.local.get(&key).filter(|entry| self.is_exact && is_usable(entry));
        let lookup_time = match &self.shared {
            Some(shared) => Box::pin(shared.sync(key, &call, may_reuse && exact().is_none())).await,
            None => None,
        };
        if let Some(reply) = exact().and_then(|entry| hit(&entry, CacheResult::Hit)) {
            return Ok(reply);
        }

        let query = self.semantic.as_ref().and_then(|semantic| semantic.query(&call));
        if !self.is_exact && query.is_none() {
            let result = self.record_result(&timeline, CacheResult::Bypass);
            return Ok((next.handle(call).await?, result));
        }
        if let Some((semantic, query)) = self.semantic.as_ref().zip(query.as_ref())
            && let Some(found) = Box::pin(semantic.look_up(query, &self.local, is_usable)).await
            && let Some(reply) = hit(&found.entry, CacheResult::SemanticHit)
        {
            semantic.audit(found, &self.local, &call, next);
            return Ok(reply);
        }

        let (dialect, epoch) =
            (Dialect::of(call.uri.path()), self.local.epoch(call.caller.owner, call.target.model.as_deref()));
        let (flight, subscription) = if self.is_exact && may_reuse {
            let time_limit = TimeLimit::new(call.started, call.deadline.at);
            match self.flights.join((key, format, call.caller.priority, epoch), |leader| time_limit.may_follow(*leader))
            {
                // A flight may have stored its response and closed since the lookup above.
                JoinResult::Vacant(vacancy) => match exact().and_then(|entry| hit(&entry, CacheResult::Hit)) {
                    Some(hit) => return Ok(hit),
                    None => vacancy.lead(time_limit, dialect),
                },
                JoinResult::Follower(subscription) => {
                    let result = self.record_result(&timeline, CacheResult::Collapsed);
                    let deadline = call.deadline.at;
                    drop(call);
                    return Ok((subscription.follow(deadline).await?, result));
                }
            }
        } else {
            self.flights.lead_private(dialect)
        };
        let result = self.record_result(&timeline, if may_reuse { CacheResult::Miss } else { CacheResult::Declined });
        let fill = CacheFill::new(self.clone(), &call, key, epoch, lookup_time, query, may_reuse);
        tokio::spawn(fill.run(flight, meter, next.handle_owned(call)));
        Ok((subscription.reply().await?, result))
    }

    /// `None` if the request bypasses the cache.
    async fn key(&self, call: &Call, cache_control: CacheControl) -> Option<CacheKey> {
        if cache_control.no_store || !key::is_cacheable(call, self.config.when) {
            return None;
        }
        call.timeline.cache_consulted(Instant::now());
        let (bytes, call) = (call.body.len(), call.clone());
        offload::if_large(bytes, move || CacheKey::of(&call, None)).await.ok()?
    }

    /// Builds the reply for a hit, and counts it. `None` if the entry lacks the format that the request wants.
    fn hit(
        &self,
        entry: &CacheEntry,
        call: &Call,
        meter: Option<&UsageMeter>,
        result: CacheResult,
    ) -> Option<(Reply, CacheResult)> {
        let mut reply = entry.response.to_reply(ResponseFormat::of(call))?;
        reply.headers_mut().insert(header::AGE, entry.age().as_secs().into());
        self.record_result(&call.timeline, result);
        self.counters.add_saved_tokens(result, entry.response.tokens);
        if let Some(meter) = meter {
            meter.clone().count_hits(1, entry.response.saved_tokens());
        }
        Some((reply, result))
    }

    fn record_result(&self, timeline: &Timeline, result: CacheResult) -> CacheResult {
        timeline.cache_result(result);
        self.counters.count(result);
        result
    }
}
