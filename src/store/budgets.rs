//! Fleet-wide budgets: token buckets for requests and tokens, and expiring leases for the concurrency limit.

use std::{
    ops::Deref,
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::{FutureExt, future::FusedFuture};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{
    BACKGROUND_TIMEOUT, LuaScript, SharedStore, StoreUnavailable,
    settlements::{SETTLEMENT_TTL, Settlement, SettlementId},
    spawn_cleanup, unique_id,
};
use crate::{call::tenant::BucketLevel, policy::BucketConfig};

/// A lease expires after this long unless it is renewed, which frees the slots of a gateway that has died.
pub(super) const LEASE_TTL: Duration = Duration::from_secs(10);
/// A refused lease is retried once after this delay. The caller's previous request may have just ended, with the
/// release of its lease still in flight.
const LEASE_RETRY_DELAY: Duration = Duration::from_millis(5);

/// Refills a token bucket, then deducts `cost` unless the balance is below the optional minimum, `least`. Returns
/// whether it deducted, and the balance. The key expires once the bucket is full, since a missing key means full.
///
/// With a second key, the deduction is a settlement, and is skipped unless its number is above the one in that key.
static SPEND: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(
        "local capacity, per_ms, cost, least = tonumber(ARGV[1]), ARGV[2] / 1000, tonumber(ARGV[3]), tonumber(ARGV[4])
        local held = redis.call('HMGET', KEYS[1], 'balance', 'at')
        local balance = math.min(capacity, (tonumber(held[1]) or capacity) + math.max(0, now - (tonumber(held[2]) or now)) * per_ms)
        if least and balance < least then return {0, tostring(balance)} end
        if KEYS[2] then
            if (tonumber(redis.call('GET', KEYS[2])) or 0) >= tonumber(ARGV[5]) then return {0, tostring(balance)} end
            redis.call('SET', KEYS[2], ARGV[5], 'EX', ARGV[6])
        end
        balance = math.min(capacity, balance - cost)
        redis.call('HSET', KEYS[1], 'balance', balance, 'at', now)
        redis.call('PEXPIRE', KEYS[1], math.ceil(math.min((capacity - balance) / per_ms, 1e12)) + 1000)
        return {1, tostring(balance)}",
    )
});

/// Acquires or renews a lease for `length` ms, unless the optional `limit` is reached. A `length` of 0 releases it.
static LEASE: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(
        "local holder, length, limit = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
        if length == 0 then return redis.call('ZREM', KEYS[1], holder) end
        redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
        if limit and redis.call('ZCARD', KEYS[1]) >= limit then return 0 end
        redis.call('ZADD', KEYS[1], now + length, holder)
        redis.call('PEXPIRE', KEYS[1], length)
        return 1",
    )
});

/// A token bucket whose balance is in the store.
#[derive(Clone)]
pub struct SharedBucket {
    pub(super) store: Arc<SharedStore>,
    key: String,
    pub(super) bucket: BucketConfig,
}

/// One slot under a fleet-wide concurrency limit. A background task renews the lease until this is dropped.
pub struct ConcurrencyLease {
    _release_on_drop: oneshot::Sender<()>,
}

impl SharedStore {
    /// The buckets of one account. `kind` is `requests` or `tokens`. Where there are several, each key ends in its period.
    pub fn buckets(
        self: &Arc<Self>,
        kind: &str,
        account: &str,
        rates: &[impl Deref<Target = BucketConfig>],
    ) -> Vec<SharedBucket> {
        let bucket = |bucket: BucketConfig| {
            let period = if rates.len() > 1 { format!(":{}ms", bucket.rate.period.as_millis()) } else { String::new() };
            SharedBucket { store: self.clone(), key: self.key(kind, account) + &period, bucket }
        };
        rates.iter().map(|rate| bucket(**rate)).collect()
    }

    /// `None` if the account already has `limit` requests in flight.
    pub async fn acquire_lease(
        self: &Arc<Self>,
        account: &str,
        limit: u32,
    ) -> Result<Option<ConcurrencyLease>, StoreUnavailable> {
        let (store, key, holder) = (self.clone(), self.key("concurrent", account), unique_id());
        let (was_up, ttl_ms) = (self.client.is_up(), LEASE_TTL.as_secs() * 1000);
        let take = || self.run::<bool>(&LEASE, &key, |command| command.arg(&holder).arg(ttl_ms).arg(limit));
        let mut taken = take().await;
        if matches!(taken, Ok(false)) {
            sleep(LEASE_RETRY_DELAY).await;
            taken = take().await;
        }
        if matches!(taken, Ok(false)) || taken.is_err() && !was_up {
            return taken.map(|_| None);
        }
        // A call that timed out may still have acquired the lease, so the task that releases it starts in that case
        // too.
        let (release, mut released) = oneshot::channel();
        spawn_cleanup(async move {
            while timeout(LEASE_TTL / 3, &mut released).await.is_err() {
                drop(store.run::<()>(&LEASE, &key, |command| command.arg(&holder).arg(ttl_ms)).await);
            }
            store.run_until_answered(&LEASE, &key, |command| command.arg(&holder).arg(0)).await;
        });
        taken.map(|_| Some(ConcurrencyLease { _release_on_drop: release }))
    }
}

impl SharedBucket {
    /// Takes `cost` from the bucket. Returns the remaining level and, if the balance was too low, the time until it
    /// suffices. A cost above the capacity is allowed when the bucket is full, and leaves a negative balance.
    pub async fn take(&self, cost: f64) -> Result<(BucketLevel, Option<Duration>), StoreUnavailable> {
        let (capacity, rate) = (self.bucket.capacity(), self.bucket.rate.per_second());
        let mut spending = Box::pin(self.clone().spend(cost, cost.min(capacity)).fuse());
        let answer = self.store.client.with_timeout(self.store.policy.timeout.0, &mut spending).await;
        if !spending.is_terminated() {
            // The request proceeds without this answer, so refund the cost if the script still deducts it.
            let bucket = self.clone();
            spawn_cleanup(async move {
                if let Ok(Ok((true, _))) = timeout(BACKGROUND_TIMEOUT, spending).await {
                    bucket.refund(cost);
                }
            });
        }
        let (is_taken, remaining) = answer?;
        let time_until = |balance: f64| Duration::from_secs_f64(((balance - remaining) / rate).clamp(0.0, 1e9));
        Ok((
            BucketLevel { period: self.bucket.rate.period, capacity, remaining, full_in: time_until(capacity) },
            (!is_taken).then(|| time_until(cost.min(capacity))),
        ))
    }

    /// Returns `amount` to the bucket in the background. A negative amount is an extra charge.
    pub fn refund(self, amount: f64) {
        if amount != 0.0 {
            let key = self.key.clone();
            Settlement::Refund(self, amount).submit(key);
        }
    }

    /// Deducts `cost`, unless this gateway's settlement with that number, or a later one, has been applied.
    pub(super) async fn spend_once(
        &self,
        cost: f64,
        (gateway, serial): SettlementId<'_>,
    ) -> Result<(), StoreUnavailable> {
        let numbers = [self.bucket.capacity(), self.bucket.rate.per_second(), cost];
        let keys = [self.key.as_str(), &format!("{}:settled:{gateway}", self.key)];
        self.store
            .send_with_keys(&SPEND, &keys, |command| {
                command.arg(&numbers).arg("").arg(serial).arg(SETTLEMENT_TTL.as_secs())
            })
            .await
    }

    async fn spend(self, cost: f64, min_balance: f64) -> Result<(bool, f64), StoreUnavailable> {
        let numbers = [self.bucket.capacity(), self.bucket.rate.per_second(), cost];
        self.store.send(&SPEND, &self.key, |command| command.arg(&numbers).arg(min_balance)).await
    }
}
