//! The request bucket: governor's, on a store of our own so that a request can be given back.

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use governor::{
    Quota, RateLimiter,
    clock::{Clock, FakeRelativeClock},
    middleware::NoOpMiddleware,
    nanos::Nanos,
    state::{NotKeyed, StateStore},
};
use tokio::time::Instant;

use super::Level;
use crate::policy::{BucketConfig, units::round_to_u64};

/// governor counts in 64 bits of nanoseconds, which a bucket must not take longer to fill.
const MAX_FILL_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;

#[derive(Debug)]
pub struct RequestBucket {
    limiter: RateLimiter<NotKeyed, FullAt, FakeRelativeClock, NoOpMiddleware<Nanos>>,
    full_at: FullAt,
    quota: Quota,
    /// The last time that the limiter's clock was told.
    told: Instant,
}

impl RequestBucket {
    /// `before` is the level of the bucket that this one replaces.
    pub fn new(bucket: BucketConfig, before: Option<Level>, now: Instant) -> Self {
        let burst = NonZeroU32::new(u32::try_from(round_to_u64(bucket.capacity())).unwrap_or(u32::MAX))
            .unwrap_or(NonZeroU32::MIN);
        let capacity = f64::from(burst.get());
        let interval = Duration::from_secs_f64(bucket.rate.per_second().recip().min(MAX_FILL_SECONDS / capacity));
        let quota = Quota::with_period(interval).unwrap_or(Quota::per_second(NonZeroU32::MAX)).allow_burst(burst);
        let full_at = FullAt::default();
        full_at.set(interval.mul_f64(before.map_or(0.0, |level| capacity - level.carried_to(capacity))));
        Self {
            limiter: RateLimiter::new(quota, full_at.clone(), FakeRelativeClock::default()),
            full_at,
            quota,
            told: now,
        }
    }

    /// `Err` holds the wait for the next one.
    pub fn take(&mut self, now: Instant) -> Result<(), Duration> {
        let age = self.age(now);
        self.limiter.check().map_err(|refusal| refusal.wait_time_from(age.into()))
    }

    pub fn give_back(&mut self) {
        self.full_at.set(self.full_at.get().saturating_sub(self.quota.replenish_interval()));
    }

    pub fn level(&mut self, now: Instant) -> Level {
        let (capacity, full_in) =
            (f64::from(self.quota.burst_size().get()), self.full_at.get().saturating_sub(self.age(now)));
        Level { capacity, remaining: capacity - full_in.div_duration_f64(self.quota.replenish_interval()), full_in }
    }

    fn age(&mut self, now: Instant) -> Duration {
        self.limiter.clock().advance(now - self.told);
        self.told = self.told.max(now);
        self.limiter.clock().now().into()
    }
}

/// All of governor's state: the age at which the bucket is full again. The account's lock guards it.
#[derive(Debug, Clone, Default)]
struct FullAt(Arc<AtomicU64>);

impl FullAt {
    fn get(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }

    fn set(&self, age: Duration) {
        self.0.store(u64::try_from(age.as_nanos()).unwrap_or(u64::MAX), Relaxed);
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
