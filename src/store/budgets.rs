//! Budgets for a whole fleet: buckets of requests and of tokens, and leases on concurrency.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::{FutureExt, future::FusedFuture};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{PERSISTENCE, Script, SharedStore, StoreUnavailable, in_background, unique};
use crate::{call::tenant::BucketLevel, policy::BucketConfig};

/// The lease of a gateway that has died ends after this long.
const LEASE: Duration = Duration::from_secs(10);
/// A caller's last request may have ended a moment ago, with its lease not yet given back.
const RELEASE_LAG: Duration = Duration::from_millis(5);

/// Takes `cost` if the balance is at least `least`. A full bucket needs no key.
static SPEND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local capacity, per_ms, cost, least = tonumber(ARGV[1]), ARGV[2] / 1000, tonumber(ARGV[3]), tonumber(ARGV[4])
        local held = redis.call('HMGET', KEYS[1], 'balance', 'at')
        local balance = math.min(capacity, (tonumber(held[1]) or capacity) + math.max(0, now - (tonumber(held[2]) or now)) * per_ms)
        if least and balance < least then return {0, tostring(balance)} end
        balance = math.min(capacity, balance - cost)
        redis.call('HSET', KEYS[1], 'balance', balance, 'at', now)
        redis.call('PEXPIRE', KEYS[1], math.ceil(math.min((capacity - balance) / per_ms, 1e12)) + 1000)
        return {1, tostring(balance)}",
    )
});

/// Takes or renews a lease, unless `limit` others are held. A length of 0 gives it back.
static HOLD: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local holder, length, limit = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
        if length == 0 then return redis.call('ZREM', KEYS[1], holder) end
        redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
        if limit and redis.call('ZCARD', KEYS[1]) >= limit then return 0 end
        redis.call('ZADD', KEYS[1], now + length, holder)
        redis.call('PEXPIRE', KEYS[1], length)
        return 1",
    )
});

#[derive(Clone)]
pub struct SharedBucket {
    store: Arc<SharedStore>,
    key: String,
    bucket: BucketConfig,
}

/// A request that counts as under way until this is dropped.
pub struct ConcurrencyLease {
    _held: oneshot::Sender<()>,
}

impl SharedStore {
    /// `kind` is `requests` or `tokens`.
    pub fn bucket(self: &Arc<Self>, kind: &str, account: &str, bucket: BucketConfig) -> SharedBucket {
        SharedBucket { store: self.clone(), key: self.key(kind, account), bucket }
    }

    /// `None` if `limit` are under way.
    pub async fn acquire_lease(
        self: &Arc<Self>,
        account: &str,
        limit: u32,
    ) -> Result<Option<ConcurrencyLease>, StoreUnavailable> {
        let (store, key, holder) = (self.clone(), self.key("concurrent", account), unique());
        let (was_up, length) = (self.client.is_up(), LEASE.as_secs() * 1000);
        let take = || self.run::<bool>(&HOLD, &key, |command| command.arg(&holder).arg(length).arg(limit));
        let mut taken = take().await;
        if matches!(taken, Ok(false)) {
            sleep(RELEASE_LAG).await;
            taken = take().await;
        }
        if matches!(taken, Ok(false)) || taken.is_err() && !was_up {
            return taken.map(|_| None);
        }
        // One whose answer was late may have been taken all the same, so it is given back too.
        let (keeper, mut released) = oneshot::channel();
        in_background(async move {
            while timeout(LEASE / 3, &mut released).await.is_err() {
                drop(store.run::<()>(&HOLD, &key, |command| command.arg(&holder).arg(length)).await);
            }
            store.insist(&HOLD, &key, |command| command.arg(&holder).arg(0)).await;
        });
        taken.map(|_| Some(ConcurrencyLease { _held: keeper }))
    }
}

impl SharedBucket {
    /// The level that is left, and the wait if there was too little. More than it holds passes when it is full, into debt.
    pub async fn take(&self, cost: f64) -> Result<(BucketLevel, Option<Duration>), StoreUnavailable> {
        let (capacity, rate) = (self.bucket.capacity(), self.bucket.rate.per_second());
        let mut spending = Box::pin(self.clone().spend(cost, Some(cost.min(capacity))).fuse());
        let answer = self.store.client.within(self.store.policy.timeout.0, &mut spending).await;
        if !spending.is_terminated() {
            // The request goes on without it, so what it takes is nobody's.
            let bucket = self.clone();
            in_background(async move {
                if let Ok(Ok((true, _))) = timeout(PERSISTENCE, spending).await {
                    bucket.refund(cost);
                }
            });
        }
        let (is_taken, remaining) = answer?;
        let time_to = |balance: f64| Duration::from_secs_f64(((balance - remaining) / rate).clamp(0.0, 1e9));
        Ok((
            BucketLevel { capacity, remaining, full_in: time_to(capacity) },
            (!is_taken).then(|| time_to(cost.min(capacity))),
        ))
    }

    /// Takes more, if the amount is negative.
    pub fn refund(self, amount: f64) {
        if amount != 0.0 {
            in_background(async move { drop(timeout(PERSISTENCE, self.spend(-amount, None)).await) });
        }
    }

    async fn spend(self, cost: f64, least: Option<f64>) -> Result<(bool, f64), StoreUnavailable> {
        let numbers = [self.bucket.capacity(), self.bucket.rate.per_second(), cost];
        self.store.send(&SPEND, &self.key, |command| command.arg(&numbers).arg(least)).await
    }
}
