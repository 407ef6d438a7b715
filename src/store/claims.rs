//! Fleet-wide idempotency keys. One gateway holds a key's claim, an expiring lock, while it generates, and then
//! replaces the claim with the answer.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{LuaScript, SharedStore, StoreUnavailable, record, spawn_cleanup, unique_id};
use crate::call::single_flight::RecordedReply;

/// A claim expires after this long unless it is renewed, which frees the keys of a gateway that has died.
const CLAIM_TTL_MS: u64 = 8000;
/// Another gateway counts as waiting for this long after it polled. Waiters poll more often than this.
const WAITER_TTL_MS: u64 = 1000;

/// Acquires the claim if the key is free, and returns a [`ClaimResult`]. Polling a held claim marks it as `wanted`.
static CLAIM: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(
        "local fingerprint, holder, lease = ARGV[1], ARGV[2], ARGV[3]
        local held = redis.call('HMGET', KEYS[1], 'fingerprint', 'holder', 'answer')
        if held[1] and held[1] ~= fingerprint then return {'reused', ''} end
        if held[3] then return {'answered', held[3]} end
        if held[1] and held[2] ~= holder then
          redis.call('HSET', KEYS[1], 'wanted', now)
          return {'running', ''}
        end
        redis.call('HSET', KEYS[1], 'fingerprint', fingerprint, 'holder', holder)
        redis.call('PEXPIRE', KEYS[1], lease)
        return {'ours', ''}",
    )
});

/// Renews a claim, or acquires it again if the store has lost it. Returns whether another gateway is waiting.
static RENEW: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(
        "local fingerprint, holder, lease, recently = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
        local held = redis.call('HMGET', KEYS[1], 'fingerprint', 'holder', 'wanted')
        if held[1] and held[2] ~= holder then return 0 end
        redis.call('HSET', KEYS[1], 'fingerprint', fingerprint, 'holder', holder)
        redis.call('PEXPIRE', KEYS[1], lease)
        return now - (tonumber(held[3]) or 0) < recently and 1 or 0",
    )
});

/// Replaces a claim with its answer, or deletes it if there is none. Does nothing if the key is someone else's.
static SETTLE: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(
        "local fingerprint, holder, ttl, answer = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
        local held = redis.call('HMGET', KEYS[1], 'fingerprint', 'holder')
        if held[1] and held[2] ~= holder then return 0 end
        redis.call('DEL', KEYS[1])
        if not answer then return 1 end
        redis.call('HSET', KEYS[1], 'fingerprint', fingerprint, 'answer', answer)
        return redis.call('PEXPIRE', KEYS[1], ttl)",
    )
});

/// The result of trying to claim an idempotency key.
pub enum ClaimResult {
    Acquired,
    /// Another request holds the claim, and is still generating.
    InProgress,
    Completed(Response<Bytes>),
    /// The key belongs to a request with a different fingerprint.
    KeyReused,
}

/// The JSON line of a stored response. The field names are part of the stored format.
#[derive(Serialize, Deserialize)]
struct ResponseRecordHead {
    status: u16,
    headers: Vec<(String, String)>,
}

/// One request's handle on an idempotency key. Dropping it releases the claim, if it holds that.
pub struct SharedClaim {
    identity: Arc<ClaimIdentity>,
    /// The settlement that the store has not acknowledged yet. `Drop` retries it in the background.
    pending: Mutex<Option<ClaimSettlement>>,
}

/// The arguments of [`SETTLE`]: the encoded answer, if any, and its TTL in milliseconds.
#[derive(Clone)]
struct ClaimSettlement {
    answer: Option<Arc<[u8]>>,
    ttl: String,
}

/// What every script on a claim is given.
struct ClaimIdentity {
    store: Arc<SharedStore>,
    key: String,
    /// The request's fingerprint and this claim's unique id, which are each script's first two arguments.
    fingerprint_and_holder: [String; 2],
}

impl SharedStore {
    /// A handle on `key`. Nothing is sent until [`SharedClaim::try_acquire`].
    pub fn claim(self: &Arc<Self>, key: [u8; 32], fingerprint: [u8; 32]) -> SharedClaim {
        let (key, fingerprint_and_holder) =
            (self.key("idempotency", &hex::encode(key)), [hex::encode(fingerprint), unique_id()]);
        SharedClaim {
            identity: Arc::new(ClaimIdentity { store: self.clone(), key, fingerprint_and_holder }),
            pending: Mutex::default(),
        }
    }
}

impl SharedClaim {
    pub fn store(&self) -> &SharedStore {
        &self.identity.store
    }

    pub async fn try_acquire(&self) -> Result<ClaimResult, StoreUnavailable> {
        let ClaimIdentity { store, key, fingerprint_and_holder } = &*self.identity;
        self.arm_release();
        let (state, answer): (String, Vec<u8>) =
            store.run(&CLAIM, key, |command| command.arg(fingerprint_and_holder).arg(CLAIM_TTL_MS)).await?;
        if state != "ours" {
            *self.pending.lock() = None;
        }
        Ok(match state.as_str() {
            "ours" => ClaimResult::Acquired,
            "running" => ClaimResult::InProgress,
            "reused" => ClaimResult::KeyReused,
            _ => ClaimResult::Completed(decode(answer).ok_or(StoreUnavailable)?),
        })
    }

    /// Renews the claim periodically. Never returns.
    pub async fn keep_renewing(&self) {
        loop {
            sleep(Duration::from_millis(CLAIM_TTL_MS / 4)).await;
            self.has_waiters().await;
        }
    }

    /// Renews the claim, and returns whether a caller at another gateway is waiting for the answer. Only the claim's
    /// holder may call this.
    pub async fn has_waiters(&self) -> bool {
        let ClaimIdentity { store, key, fingerprint_and_holder } = &*self.identity;
        self.arm_release();
        store
            .run(&RENEW, key, |command| command.arg(fingerprint_and_holder).arg(&[CLAIM_TTL_MS, WAITER_TTL_MS]))
            .await
            .unwrap_or(false)
    }

    /// Stores the answer for `ttl`. With no `recording`, releases the key for a retry instead.
    pub async fn settle(&self, recording: Option<&RecordedReply>, ttl: Duration) {
        let ClaimIdentity { store, key, fingerprint_and_holder } = &*self.identity;
        let pending = ClaimSettlement::new(recording.and_then(encode), ttl);
        if self.pending.lock().as_mut().map(|previous| *previous = pending.clone()).is_some()
            && store
                .run::<()>(&SETTLE, key, |command| {
                    command.arg(fingerprint_and_holder).arg(&pending.ttl).arg(pending.answer.as_deref())
                })
                .await
                .is_ok()
        {
            *self.pending.lock() = None;
        }
    }

    /// Makes `Drop` release the claim. Called before each request for it, since the store may grant the claim even
    /// though its reply is lost.
    fn arm_release(&self) {
        if self.identity.store.client.is_up() {
            self.pending.lock().get_or_insert_with(|| ClaimSettlement::new(None, Duration::ZERO));
        }
    }
}

impl ClaimSettlement {
    fn new(answer: Option<Vec<u8>>, ttl: Duration) -> Self {
        Self { answer: answer.map(Arc::from), ttl: ttl.as_millis().max(1).to_string() }
    }
}

impl Drop for SharedClaim {
    fn drop(&mut self) {
        let (Some(ClaimSettlement { ttl, answer }), identity) = (self.pending.get_mut().take(), self.identity.clone())
        else {
            return;
        };
        spawn_cleanup(async move {
            let ClaimIdentity { store, key, fingerprint_and_holder } = &*identity;
            store
                .run_until_answered(&SETTLE, key, |command| {
                    command.arg(fingerprint_and_holder).arg(&ttl).arg(answer.as_deref())
                })
                .await;
        });
    }
}

fn encode(recording: &RecordedReply) -> Option<Vec<u8>> {
    let headers =
        recording.headers.iter().filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.to_owned())));
    record::write(
        &ResponseRecordHead { status: recording.status.as_u16(), headers: headers.collect() },
        &recording.chunks,
    )
}

fn decode(answer: Vec<u8>) -> Option<Response<Bytes>> {
    let (ResponseRecordHead { status, headers }, body) = record::read(answer)?;
    let mut response = Response::builder().status(status).body(body).ok()?;
    for (name, value) in headers {
        response.headers_mut().append(HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?);
    }
    Some(response)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_answer_in_version_1_is_read() {
        let answer =
            super::decode(b"{\"status\":200,\"headers\":[[\"content-type\",\"a/b\"]],\"later\":1}\n{}\n".to_vec())
                .unwrap();
        assert!(answer.status() == 200 && answer.headers()["content-type"] == "a/b" && answer.body() == "{}\n");
    }
}
