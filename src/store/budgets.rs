//! Budgets for a whole fleet: buckets of requests and of tokens, and leases on concurrency.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{Script, Store, Unavailable, in_background, unique};
use crate::{policy::Bucket, tenant::Level};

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
    store: Arc<Store>,
    key: String,
    bucket: Bucket,
}

/// A request that counts as under way until this is dropped.
pub struct Lease {
    _held: oneshot::Sender<()>,
}

impl Store {
    /// `kind` is `requests` or `tokens`.
    pub fn bucket(self: &Arc<Self>, kind: &str, account: &str, bucket: Bucket) -> SharedBucket {
        SharedBucket { store: self.clone(), key: self.key(kind, account), bucket }
    }

    /// `None` if `limit` are under way.
    pub async fn lease(self: &Arc<Self>, account: &str, limit: u32) -> Result<Option<Lease>, Unavailable> {
        let (store, key, holder) = (self.clone(), self.key("concurrent", account), unique());
        let hold = async move |length: Duration, limit: Option<u32>| {
            store.run::<bool>(&HOLD, &key, |command| command.arg(&holder).arg(length.as_secs() * 1000).arg(limit)).await
        };
        let mut taken = hold(LEASE, Some(limit)).await;
        if matches!(taken, Ok(false)) {
            sleep(RELEASE_LAG).await;
            taken = hold(LEASE, Some(limit)).await;
        }
        if matches!(taken, Ok(false)) {
            return Ok(None);
        }
        // One whose answer was late may have been taken all the same, so it is given back too.
        let (keeper, mut released) = oneshot::channel();
        in_background(async move {
            while timeout(LEASE / 3, &mut released).await.is_err() {
                drop(hold(LEASE, None).await);
            }
            drop(hold(Duration::ZERO, None).await);
        });
        taken.map(|_| Some(Lease { _held: keeper }))
    }
}

impl SharedBucket {
    /// The level that is left, and the wait if there was too little. More than it holds passes when it is full, into debt.
    pub async fn take(&self, cost: f64) -> Result<(Level, Option<Duration>), Unavailable> {
        let (capacity, rate) = (self.bucket.capacity(), self.bucket.rate.per_second());
        let (is_taken, remaining) = self.spend(cost, Some(cost.min(capacity))).await?;
        let time_to = |balance: f64| Duration::from_secs_f64(((balance - remaining) / rate).clamp(0.0, 1e9));
        Ok((
            Level { capacity, remaining, full_in: time_to(capacity) },
            (!is_taken).then(|| time_to(cost.min(capacity))),
        ))
    }

    /// Takes more, if the amount is negative.
    pub fn give_back(self, amount: f64) {
        if amount != 0.0 {
            in_background(async move { drop(self.spend(-amount, None).await) });
        }
    }

    async fn spend(&self, cost: f64, least: Option<f64>) -> Result<(bool, f64), Unavailable> {
        let numbers = [self.bucket.capacity(), self.bucket.rate.per_second(), cost];
        self.store.run(&SPEND, &self.key, |command| command.arg(&numbers).arg(least)).await
    }
}
