//! The exact cache for a whole fleet.
//!
//! A purge deletes nothing, since keys cannot be searched cheaply. It notes its time, and answers that were begun before
//! that are no longer served. Each lookup also learns of new purges, so that a gateway can apply them to its own memory.

use std::{sync::LazyLock, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Script, SharedStore, StoreUnavailable, record};

/// A purge is remembered for this long beyond the life of an answer, for those that were under way.
const PURGE_MARGIN: Duration = Duration::from_hours(24);

static GET: LazyLock<Script> = LazyLock::new(|| Script::new("return {redis.call('GET', KEYS[1])}"));
static PUT: LazyLock<Script> =
    LazyLock::new(|| Script::new("return redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[1])"));

static PURGE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local scope, memory = ARGV[1], tonumber(ARGV[2])
        redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - memory)
        redis.call('ZADD', KEYS[1], now, scope)
        return redis.call('PEXPIRE', KEYS[1], memory)",
    )
});

/// The time; the last purge of any of the scopes; and the purges since a given time, each with its own.
static PURGES: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local last = 0
        for scope = 2, #ARGV do last = math.max(last, tonumber(redis.call('ZSCORE', KEYS[1], ARGV[scope])) or 0) end
        local since = redis.call('ZRANGEBYSCORE', KEYS[1], '(' .. ARGV[1], '+inf', 'WITHSCORES')
        return {string.format('%.3f', now), string.format('%.3f', last), since}",
    )
});

/// Whose answers, and which model's. `None` stands for all.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PurgeScope {
    /// In hexadecimal.
    pub owner: Option<String>,
    pub model: Option<String>,
}

/// Times are in milliseconds, by the store's clock.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SharedAnswer {
    pub begun: f64,
    pub made: f64,
    pub tokens: u64,
    /// The length of the whole form, which the stream's follows. A form that it lacks is empty.
    whole_bytes: usize,
    #[serde(skip)]
    pub forms: [Bytes; 2],
}

/// What a lookup has learned of purges.
pub struct Purges {
    pub now: f64,
    /// The last that applies to the request.
    pub last: f64,
    pub new: Vec<(PurgeScope, f64)>,
}

impl SharedAnswer {
    pub fn new(begun: f64, made: f64, tokens: u64, forms: [Bytes; 2]) -> Self {
        Self { begun, made, tokens, whole_bytes: forms[0].len(), forms }
    }

    fn decode(record: Vec<u8>) -> Option<Self> {
        let (head, mut stream): (Self, _) = record::read(record)?;
        let whole = (head.whole_bytes <= stream.len()).then(|| stream.split_to(head.whole_bytes))?;
        Some(Self { forms: [whole, stream], ..head })
    }
}

impl PurgeScope {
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

    pub async fn put_answer(&self, key: &[u8], answer: &SharedAnswer, ttl: Duration) {
        let Some(record) = record::write(answer, &answer.forms) else { return };
        let (key, ttl) = (self.key("answer", &hex::encode(key)), ttl.as_millis().max(1).to_string());
        drop(self.run::<()>(&PUT, &key, |command| command.arg(&ttl).arg(&record)).await);
    }

    pub async fn purge(&self, scope: &PurgeScope, ttl: Duration) -> Result<(), StoreUnavailable> {
        let memory = (ttl + PURGE_MARGIN).as_millis().to_string();
        self.run(&PURGE, &self.key("purges", "all"), |command| command.arg(scope.name()).arg(&memory)).await
    }

    /// For a request with this `owner` and `model`, at a gateway that has heard of all purges up to `since`.
    pub async fn get_purges(&self, owner: &[u8], model: Option<&str>, since: f64) -> Result<Purges, StoreUnavailable> {
        let (owners, models) = ([None, Some(hex::encode(owner))], [None, model.map(str::to_owned)]);
        let scopes = owners.iter().flat_map(|owner| {
            models.iter().map(|model| PurgeScope { owner: owner.clone(), model: model.clone() }.name())
        });
        let scopes: Vec<_> = scopes.collect();
        let (now, last, new): (f64, f64, Vec<(String, f64)>) =
            self.run(&PURGES, &self.key("purges", "all"), |command| command.arg(since).arg(&scopes)).await?;
        Ok(Purges {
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
