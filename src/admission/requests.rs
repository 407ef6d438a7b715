//! The request token bucket. It refuses before the body is read, so a refusal costs next to nothing.

use std::{
    future::ready,
    num::NonZeroU32,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::StateInformationMiddleware,
    state::{InMemoryState, NotKeyed},
};
use http::{HeaderMap, HeaderName};
use tokio::time::Instant;
use tower::Service;

use crate::{
    call::{Answer, Identified},
    error::{Code, Error},
    policy::Bucket,
    reply::Reply,
    wire::headers,
};

#[derive(Clone)]
pub struct LimitRequests<S> {
    inner: S,
    bucket: Option<Arc<RequestBucket>>,
}

impl<S> LimitRequests<S> {
    pub fn new(inner: S, bucket: Option<Arc<RequestBucket>>) -> Self {
        Self { inner, bucket }
    }
}

impl<S> Service<Identified> for LimitRequests<S>
where
    S: Service<Identified, Response = Reply, Error = Error, Future = Answer>,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Identified) -> Answer {
        let level = match self.bucket.as_deref().map(RequestBucket::take) {
            None => return self.inner.call(request),
            Some(Err(refusal)) => return Box::pin(ready(Err(refusal))),
            Some(Ok(level)) => level,
        };
        let answer = self.inner.call(request);
        Box::pin(async move {
            let mut answer = answer.await;
            level.write(match &mut answer {
                Ok(reply) => reply.headers_mut(),
                Err(error) => &mut error.headers,
            });
            answer
        })
    }
}

pub struct RequestBucket(RateLimiter<NotKeyed, InMemoryState, TokioClock, StateInformationMiddleware>);

impl RequestBucket {
    pub fn new(bucket: Bucket) -> Self {
        // governor counts in 64 bits of nanoseconds, which a bucket must not take longer to fill.
        const MAX_FILL_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;
        let burst = bucket.burst.and_then(|burst| NonZeroU32::new(burst.0)).unwrap_or(bucket.rate.allowance());
        let interval = bucket.rate.per_second().recip().min(MAX_FILL_SECONDS / f64::from(burst.get()));
        let quota = Quota::with_period(Duration::from_secs_f64(interval)).unwrap_or(Quota::per_second(NonZeroU32::MAX));
        Self(RateLimiter::direct_with_clock(quota.allow_burst(burst), TokioClock(Instant::now())).with_middleware())
    }

    fn take(&self) -> Result<Level, Error> {
        match self.0.check() {
            Ok(state) => {
                let (quota, remaining) = (state.quota(), state.remaining_burst_capacity());
                let limit = quota.burst_size().get();
                Ok(Level { limit, remaining, full_in: quota.replenish_interval() * (limit - remaining) })
            }
            Err(refusal) => {
                let (quota, wait) = (refusal.quota(), refusal.wait_time_from(self.0.clock().now()));
                let limit = quota.burst_size().get();
                let message = format!("too many requests (`limits.requests`); the next is allowed in {}", reset(wait));
                let mut error = Error::new(Code::RateLimited, message).retry_in(wait);
                Level { limit, remaining: 0, full_in: wait + quota.replenish_interval() * (limit - 1) }
                    .write(&mut error.headers);
                Err(error)
            }
        }
    }
}

/// tokio's clock, so that tests can run the bucket in virtual time.
struct TokioClock(Instant);

impl Clock for TokioClock {
    type Instant = Duration;

    fn now(&self) -> Duration {
        self.0.elapsed()
    }
}

/// How full a bucket is.
struct Level {
    limit: u32,
    remaining: u32,
    full_in: Duration,
}

impl Level {
    fn write(&self, headers: &mut HeaderMap) {
        headers.insert(HeaderName::from_static("x-ratelimit-limit-requests"), self.limit.into());
        headers.insert(HeaderName::from_static("x-ratelimit-remaining-requests"), self.remaining.into());
        headers.insert(HeaderName::from_static("x-ratelimit-reset-requests"), headers::value(reset(self.full_in)));
    }
}

/// A duration as OpenAI writes one: `12ms`, `1.5s`, `6m0s`.
fn reset(duration: Duration) -> String {
    let millis = duration.as_nanos().div_ceil(1_000_000);
    let (hours, minutes, seconds) = (millis / 3_600_000, millis / 60_000 % 60, (millis % 60_000) as f64 / 1e3);
    match millis {
        ..1000 => format!("{millis}ms"),
        1000..60_000 => format!("{seconds}s"),
        60_000..3_600_000 => format!("{minutes}m{seconds}s"),
        _ => format!("{hours}h{minutes}m{seconds}s"),
    }
}
