//! The store's side of the exact cache: cached answers, and a log of purges.
//!
//! A purge deletes nothing, since keys cannot be scanned cheaply. It records a timestamp, and answers whose generation
//! began before it are no longer served. Each lookup also returns new purges, which the gateway applies to its local
//! cache.

use std::{sync::LazyLock, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{LuaScript, SharedStore, StoreUnavailable, record};

/// A purge is kept for the cache's TTL plus this margin, which covers answers that were still being generated.
const PURGE_RETENTION_MARGIN: Duration = Duration::from_hours(24);

static GET: LazyLock<LuaScript> = LazyLock::new(|| LuaScript::new("return {redis.call('GET', KEYS[1])}"));
static PUT: LazyLock<LuaScript> =
    LazyLock::new(|| LuaScript::new("return redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[1])"));

/// Records a purge of one scope at the current time, and trims those past their retention.
static PURGE: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(
        "local scope, memory = ARGV[1], tonumber(ARGV[2])
        redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - memory)
        redis.call('ZADD', KEYS[1], now, scope)
        return redis.call('PEXPIRE', KEYS[1], memory)",
    )
});

/// Returns the current time, the time of the latest purge of any scope in `ARGV[2..]`, and every purge after the time
/// `ARGV[1]` as a pair of scope and time.
static GET_PURGES: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(
        "local last = 0
        for scope = 2, #ARGV do last = math.max(last, tonumber(redis.call('ZSCORE', KEYS[1], ARGV[scope])) or 0) end
        local since = redis.call('ZRANGEBYSCORE', KEYS[1], '(' .. ARGV[1], '+inf', 'WITHSCORES')
        return {string.format('%.3f', now), string.format('%.3f', last), since}",
    )
});

/// The answers that a purge covers, by owner and model. `None` matches all.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PurgeScope {
    /// The owner's digest, in hexadecimal.
    pub owner: Option<String>,
    pub model: Option<String>,
}

/// A cached answer in the store. The field names are part of the stored format. Times are in milliseconds, by the
/// store's clock.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SharedAnswer {
    /// When generation began, for comparison with purges.
    pub begun: f64,
    /// When generation ended, from which the answer's age counts.
    pub made: f64,
    pub tokens: u64,
    /// The part of `tokens` that is output. Older records lack it.
    #[serde(default)]
    pub output_tokens: u64,
    /// The length of the non-streamed form, after which the streamed form starts in the record.
    whole_bytes: usize,
    /// The non-streamed and the streamed form. A missing form is empty.
    #[serde(skip)]
    pub forms: [Bytes; 2],
}

/// What a lookup learns from the purge log. Times are in milliseconds, by the store's clock.
pub struct PurgeUpdate {
    pub now: f64,
    /// The time of the latest purge that covers the request, or 0.
    pub last: f64,
    /// The purges that this gateway has not seen yet, each with its time.
    pub new: Vec<(PurgeScope, f64)>,
}

impl SharedAnswer {
    pub fn new(begun: f64, made: f64, (tokens, output_tokens): (u64, u64), forms: [Bytes; 2]) -> Self {
        Self { begun, made, tokens, output_tokens, whole_bytes: forms[0].len(), forms }
    }

    fn decode(record: Vec<u8>) -> Option<Self> {
        let (head, mut stream): (Self, _) = record::read(record)?;
        let whole = (head.whole_bytes <= stream.len()).then(|| stream.split_to(head.whole_bytes))?;
        Some(Self { forms: [whole, stream], ..head })
    }
}

impl PurgeScope {
    /// The scope's member name in the sorted set of purges.
    fn name(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

impl SharedStore {
    pub async fn get_answer(&self, key: &[u8]) -> Result<Option<SharedAnswer>, StoreUnavailable> {
        let (record,): (Option<Vec<u8>>,) =
            self.run(&GET, &self.key("answer", &hex::encode(key)), |command| command).await?;
        Ok(record.and_then(SharedAnswer::decode))
    }

    /// Best effort: an answer that is too large, or a failed write, is ignored.
    pub async fn put_answer(&self, key: &[u8], answer: &SharedAnswer, ttl: Duration) {
        let Some(record) = record::write(answer, &answer.forms) else { return };
        let (key, ttl) = (self.key("answer", &hex::encode(key)), ttl.as_millis().max(1).to_string());
        drop(self.run::<()>(&PUT, &key, |command| command.arg(&ttl).arg(&record)).await);
    }

    /// Records a purge. `ttl` is the cache's.
    pub async fn purge(&self, scope: &PurgeScope, ttl: Duration) -> Result<(), StoreUnavailable> {
        let retention = (ttl + PURGE_RETENTION_MARGIN).as_millis().to_string();
        self.run(&PURGE, &self.key("purges", "all"), |command| command.arg(scope.name()).arg(&retention)).await
    }

    /// Reads the purge log for a request with this `owner` and `model`. The gateway has seen all purges up to `since`.
    pub async fn get_purges(
        &self,
        owner: &[u8],
        model: Option<&str>,
        since: f64,
    ) -> Result<PurgeUpdate, StoreUnavailable> {
        let (owners, models) = ([None, Some(hex::encode(owner))], [None, model.map(str::to_owned)]);
        let scopes = owners.iter().flat_map(|owner| {
            models.iter().map(|model| PurgeScope { owner: owner.clone(), model: model.clone() }.name())
        });
        let scopes: Vec<_> = scopes.collect();
        let (now, last, new): (f64, f64, Vec<(String, f64)>) =
            self.run(&GET_PURGES, &self.key("purges", "all"), |command| command.arg(since).arg(&scopes)).await?;
        Ok(PurgeUpdate {
            now,
            last,
            new: new.iter().filter_map(|(scope, at)| Some((serde_json::from_str(scope).ok()?, *at))).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::SharedAnswer;

    #[test]
    fn an_answer_in_version_1_is_read() {
        let record = b"{\"begun\":1.5,\"made\":2.5,\"tokens\":10,\"whole_bytes\":2,\"later\":1}\n{}data: 1\n\n";
        let answer = SharedAnswer::decode(record.to_vec()).unwrap();
        assert_eq!(
            (answer.made - answer.begun, answer.tokens, answer.forms),
            (1.0, 10, ["{}", "data: 1\n\n"].map(Into::into))
        );
        assert!(SharedAnswer::decode(record[..record.len() - 11].to_vec()).is_none());
    }
}
