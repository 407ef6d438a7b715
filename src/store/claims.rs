//! Idempotency keys for a whole fleet. One gateway holds a key's claim while it generates, and then leaves the answer.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{Script, SharedStore, StoreUnavailable, in_background, record, unique};
use crate::call::reply::Recording;

/// The claim of a gateway that has died ends after this long.
const LEASE_MS: u64 = 8000;
/// Those who wait for an answer ask more often than this.
const WANTED_WITHIN_MS: u64 = 1000;

static CLAIM: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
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

/// Renews a claim, or takes it again if the store has lost it. Says whether another gateway is waiting.
static RENEW: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local fingerprint, holder, lease, recently = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
        local held = redis.call('HMGET', KEYS[1], 'fingerprint', 'holder', 'wanted')
        if held[1] and held[2] ~= holder then return 0 end
        redis.call('HSET', KEYS[1], 'fingerprint', fingerprint, 'holder', holder)
        redis.call('PEXPIRE', KEYS[1], lease)
        return now - (tonumber(held[3]) or 0) < recently and 1 or 0",
    )
});

/// Leaves an answer, or with none frees the key. Either way, only if the key is not another's.
static SETTLE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local fingerprint, holder, ttl, answer = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
        local held = redis.call('HMGET', KEYS[1], 'fingerprint', 'holder')
        if held[1] and held[2] ~= holder then return 0 end
        redis.call('DEL', KEYS[1])
        if not answer then return 1 end
        redis.call('HSET', KEYS[1], 'fingerprint', fingerprint, 'answer', answer)
        return redis.call('PEXPIRE', KEYS[1], ttl)",
    )
});

pub enum ClaimResult {
    Acquired,
    InProgress,
    Completed(Response<Bytes>),
    /// For another request.
    KeyReused,
}

#[derive(Serialize, Deserialize)]
struct Head {
    status: u16,
    headers: Vec<(String, String)>,
}

/// One request's dealings with a key. Dropping it frees the key, if it has that.
pub struct SharedClaim {
    terms: Arc<Terms>,
    /// What the store has still to be told.
    owed: Mutex<Option<Settlement>>,
}

#[derive(Clone)]
struct Settlement {
    answer: Option<Arc<[u8]>>,
    ttl: String,
}

struct Terms {
    store: Arc<SharedStore>,
    key: String,
    /// The request's fingerprint, and this claim's own name.
    names: [String; 2],
}

impl SharedStore {
    pub fn claim(self: &Arc<Self>, key: [u8; 32], fingerprint: [u8; 32]) -> SharedClaim {
        let (key, names) = (self.key("idempotency", &hex::encode(key)), [hex::encode(fingerprint), unique()]);
        SharedClaim { terms: Arc::new(Terms { store: self.clone(), key, names }), owed: Mutex::default() }
    }
}

impl SharedClaim {
    pub fn store(&self) -> &SharedStore {
        &self.terms.store
    }

    pub async fn try_acquire(&self) -> Result<ClaimResult, StoreUnavailable> {
        let Terms { store, key, names } = &*self.terms;
        self.may_hold();
        let (state, answer): (String, Vec<u8>) =
            store.run(&CLAIM, key, |command| command.arg(names).arg(LEASE_MS)).await?;
        if state != "ours" {
            *self.owed.lock() = None;
        }
        Ok(match state.as_str() {
            "ours" => ClaimResult::Acquired,
            "running" => ClaimResult::InProgress,
            "reused" => ClaimResult::KeyReused,
            _ => ClaimResult::Completed(decode(answer).ok_or(StoreUnavailable)?),
        })
    }

    /// It never returns.
    pub async fn keep_renewing(&self) {
        loop {
            sleep(Duration::from_millis(LEASE_MS / 4)).await;
            self.has_waiters().await;
        }
    }

    /// Whether a caller at another gateway is waiting for the answer. Only the claim's holder may ask.
    pub async fn has_waiters(&self) -> bool {
        let Terms { store, key, names } = &*self.terms;
        self.may_hold();
        store.run(&RENEW, key, |command| command.arg(names).arg(&[LEASE_MS, WANTED_WITHIN_MS])).await.unwrap_or(false)
    }

    /// With no `recording`, the key is free for another try.
    pub async fn settle(&self, recording: Option<&Recording>, ttl: Duration) {
        let Terms { store, key, names } = &*self.terms;
        let owed = Settlement::new(recording.and_then(encode), ttl);
        if self.owed.lock().as_mut().map(|before| *before = owed.clone()).is_some()
            && store
                .run::<()>(&SETTLE, key, |command| command.arg(names).arg(&owed.ttl).arg(owed.answer.as_deref()))
                .await
                .is_ok()
        {
            *self.owed.lock() = None;
        }
    }

    /// Called before the claim is asked for, since the store may grant it and the answer be lost.
    fn may_hold(&self) {
        if self.terms.store.client.is_up() {
            self.owed.lock().get_or_insert_with(|| Settlement::new(None, Duration::ZERO));
        }
    }
}

impl Settlement {
    fn new(answer: Option<Vec<u8>>, ttl: Duration) -> Self {
        Self { answer: answer.map(Arc::from), ttl: ttl.as_millis().max(1).to_string() }
    }
}

impl Drop for SharedClaim {
    fn drop(&mut self) {
        let (Some(Settlement { ttl, answer }), terms) = (self.owed.get_mut().take(), self.terms.clone()) else {
            return;
        };
        in_background(async move {
            let Terms { store, key, names } = &*terms;
            store.insist(&SETTLE, key, |command| command.arg(names).arg(&ttl).arg(answer.as_deref())).await;
        });
    }
}

fn encode(recording: &Recording) -> Option<Vec<u8>> {
    let headers =
        recording.headers.iter().filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.to_owned())));
    record::write(&Head { status: recording.status.as_u16(), headers: headers.collect() }, &recording.chunks)
}

fn decode(answer: Vec<u8>) -> Option<Response<Bytes>> {
    let (Head { status, headers }, body) = record::read(answer)?;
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
