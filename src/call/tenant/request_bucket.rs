//! The rate limit on requests: governor's GCRA (generic cell rate algorithm), with a state store of our own so that a
//! request can be refunded and the bucket's level read.

use std::{
    num::NonZeroU32,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    nanos::Nanos,
    state::{NotKeyed, StateStore},
};
use tokio::time::Instant;

use super::BucketLevel;
use crate::policy::{BucketConfig, units::round_to_u64};

/// The longest that a bucket may take to fill, so that governor's 64 bits of nanoseconds do not overflow.
const MAX_FILL_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;

#[derive(Debug)]
pub struct RequestBucket {
    limiter: RateLimiter<NotKeyed, FullAt, TokioClock, NoOpMiddleware<Nanos>>,
    full_at: FullAt,
    quota: Quota,
    period: Duration,
}

impl RequestBucket {
    /// `before` is the level of the bucket that this one replaces.
    pub fn new(bucket: BucketConfig, before: Option<BucketLevel>) -> Self {
        let burst = NonZeroU32::new(u32::try_from(round_to_u64(bucket.capacity())).unwrap_or(u32::MAX))
            .unwrap_or(NonZeroU32::MIN);
        let capacity = f64::from(burst.get());
        let interval = Duration::from_secs_f64(bucket.rate.per_second().recip().min(MAX_FILL_SECONDS / capacity));
        let quota = Quota::with_period(interval).unwrap_or(Quota::per_second(NonZeroU32::MAX)).allow_burst(burst);
        let full_at = FullAt::default();
        full_at.set(interval.mul_f64(before.map_or(0.0, |level| capacity - level.remaining_after_resize(capacity))));
        Self {
            limiter: RateLimiter::new(quota, full_at.clone(), TokioClock::default()),
            full_at,
            quota,
            period: bucket.rate.period,
        }
    }

    /// Takes one request. `Err` holds the wait until the next is allowed.
    pub fn take(&mut self) -> Result<(), Duration> {
        self.limiter.check().map_err(|refusal| refusal.wait_time_from(self.limiter.clock().now()))
    }

    pub fn refund(&mut self) {
        self.full_at.set(self.full_at.get().saturating_sub(self.quota.replenish_interval()));
    }

    pub fn level(&self) -> BucketLevel {
        let capacity = f64::from(self.quota.burst_size().get());
        let full_in = self.full_at.get().saturating_sub(self.limiter.clock().now().into());
        BucketLevel {
            period: self.period,
            capacity,
            remaining: capacity - full_in.div_duration_f64(self.quota.replenish_interval()),
            full_in,
        }
    }
}

/// tokio's clock, which tests can pause. It counts from its first reading, because governor measures `FullAt` from the
/// reading that it takes when the limiter is built, and does not expose that reading.
#[derive(Debug, Default)]
struct TokioClock {
    origin: OnceLock<Instant>,
}

impl Clock for TokioClock {
    type Instant = Nanos;

    fn now(&self) -> Nanos {
        let now = Instant::now();
        (now - *self.origin.get_or_init(|| now)).into()
    }
}

/// GCRA's theoretical arrival time: when the bucket will be full again, by the `TokioClock`. The account's lock guards
/// it, so it needs no compare-and-swap.
#[derive(Debug, Clone, Default)]
struct FullAt(Arc<AtomicU64>);

impl FullAt {
    fn get(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }

    fn set(&self, time: Duration) {
        self.0.store(u64::try_from(time.as_nanos()).unwrap_or(u64::MAX), Relaxed);
    }
}

impl StateStore for FullAt {
    type Key = NotKeyed;

    fn measure_and_replace<T, F, E>(&self, _: &NotKeyed, decide: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        let (allowed, full_at) = decide(Some(self.get().into()))?;
        self.set(full_at.into());
        Ok(allowed)
    }
}
