//! State that outlives a process. The shared store, Valkey or Redis, has the budgets, usage, cached answers and idempotency
//! keys of a fleet. The [`DataFolder`] has the budgets, usage and jobs of one gateway.
//!
//! In the shared store, every change is one Lua script on one hash slot, so it is atomic and keys can spread over a cluster.
//! Scripts read the store's clock, and a gateway's only names calendar periods. Every key has a TTL, and the version of its
//! format in its name.

mod answers;
mod budgets;
mod claims;
mod client;
mod cluster;
mod cost;
mod data_folder;
mod debit;
mod node;
mod prepaid;
mod record;
mod settlements;
mod usage;

use std::{sync::Arc, time::Duration};

use redis::{Cmd, FromRedisValue};
use tokio::time::{sleep, timeout};

pub use self::{
    answers::{PurgeScope, SharedAnswer},
    budgets::{ConcurrencyLease, SharedBucket},
    claims::{ClaimResult, SharedClaim},
    client::{StoreClient, StoreStatus},
    data_folder::{DataFolder, JobKind, JobQuery, JobRecord, PendingWebhook},
    debit::Debit,
    usage::UsageBatch,
};
use crate::{
    call::error::{Code, Error},
    policy,
    policy::{Money, OnFailure, SharedFeature},
    runtime::random,
    upstream::net::Network,
};

const FORMAT_VERSION: &str = "v1";
/// The largest answer that is shared. A larger one would block the other commands on the multiplexed connection.
const MAX_VALUE_BYTES: usize = 4 << 20;
/// The time limit for operations that no request waits for, such as refunds and releases.
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(10);

/// Lua has only doubles, so an amount of money is a pair of whole numbers: units and trillionths, as in [`Money::parts`].
const MONEY_FUNCTIONS: &str = "
    local function parse(text)
        local units, picos = string.match(text or '', '(%d+) (%d+)$')
        return {tonumber(units) or 0, tonumber(picos) or 0}
    end
    local function read(key) return parse(redis.call('GET', key)) end
    local function text(money) return string.format('%.0f %.0f', money[1], money[2]) end
    local function add(a, b)
        local carry = math.floor((a[2] + b[2]) / 1e12)
        return {a[1] + b[1] + carry, a[2] + b[2] - carry * 1e12}
    end";

fn money_text(money: Money) -> String {
    let [units, picos] = money.parts();
    format!("{units} {picos}")
}

/// The store's operations, configured by one policy snapshot.
pub struct SharedStore {
    policy: policy::StoreConfig,
    pub client: Arc<StoreClient>,
}

/// The store was down, timed out or returned an error. [`StoreClient::status`] has the cause.
#[derive(Debug)]
pub struct StoreUnavailable;

/// A Lua script and its SHA-1 digest, for `EVALSHA`. A prelude sets `now` to the store's time in milliseconds.
struct LuaScript {
    source: String,
    digest: String,
}

impl LuaScript {
    fn new(body: &str) -> Self {
        let source = format!("local time = redis.call('TIME')\nlocal now = time[1] * 1000 + time[2] / 1000\n{body}");
        Self { digest: redis::Script::new(&source).get_hash().to_owned(), source }
    }
}

impl SharedStore {
    /// Reuses the client of the `previous` snapshot, and so its connections, if the URL is unchanged.
    pub fn new(policy: &policy::StoreConfig, previous: Option<&Self>, network: &Arc<dyn Network>) -> Arc<Self> {
        let reused =
            previous.filter(|previous| previous.policy.url == policy.url).map(|previous| previous.client.clone());
        let client = reused.unwrap_or_else(|| Arc::new(StoreClient::new(policy, network.clone())));
        client.reconfigure(policy);
        Arc::new(Self { policy: policy.clone(), client })
    }

    pub fn shares(&self, what: SharedFeature) -> bool {
        self.policy.share.contains(&what)
    }

    /// Whether the first connection attempt has ended, in success or failure. Readiness waits for that.
    pub fn has_been_probed(&self) -> bool {
        self.client.has_been_probed()
    }

    /// Whether the store has every refund, debt and charge that has arisen here.
    pub fn is_settled(&self) -> bool {
        self.client.settlements.are_all_applied()
    }

    /// Applies `store.on_failure` to a failed operation: an error under `refuse`, and under `local` a `None`, which
    /// tells the caller to fall back on this process's state.
    pub fn or_local<T>(&self, result: Result<T, StoreUnavailable>) -> Result<Option<T>, Error> {
        if result.is_err() && self.policy.on_failure == OnFailure::Refuse {
            let message = "the shared store is unavailable (`store.on_failure`); the admin port's /status says why";
            return Err(Error::new(Code::StoreUnavailable, message).retry_soon());
        }
        Ok(result.ok())
    }

    /// `PREFIX:v1:KIND:{NAME}`. The braces make `name` the hash tag that picks the key's cluster slot.
    fn key(&self, kind: &str, name: &str) -> String {
        format!("{}:{FORMAT_VERSION}:{kind}:{{{name}}}", self.policy.prefix.0)
    }

    /// Runs a script within `store.timeout`.
    async fn run<T: FromRedisValue>(
        &self,
        script: &LuaScript,
        key: &str,
        arguments: impl Fn(&mut Cmd) -> &mut Cmd,
    ) -> Result<T, StoreUnavailable> {
        self.run_with_keys(script, &[key], arguments).await
    }

    async fn run_with_keys<T: FromRedisValue>(
        &self,
        script: &LuaScript,
        keys: &[impl AsRef<str>],
        arguments: impl Fn(&mut Cmd) -> &mut Cmd,
    ) -> Result<T, StoreUnavailable> {
        self.client.with_timeout(self.policy.timeout.0, self.send_with_keys(script, keys, arguments)).await
    }

    /// Retries a script until it succeeds, or until [`BACKGROUND_TIMEOUT`], by when the lease or claim that it releases
    /// has expired anyway. The script must be idempotent.
    async fn run_until_answered(&self, script: &LuaScript, key: &str, arguments: impl Fn(&mut Cmd) -> &mut Cmd) {
        let retries = async {
            while self.send::<()>(script, key, &arguments).await.is_err() {
                sleep(node::RECONNECT_INTERVAL).await;
            }
        };
        drop(timeout(BACKGROUND_TIMEOUT, retries).await);
    }

    /// Runs a script with no timeout. The caller must apply one.
    async fn send<T: FromRedisValue>(
        &self,
        script: &LuaScript,
        key: &str,
        arguments: impl Fn(&mut Cmd) -> &mut Cmd,
    ) -> Result<T, StoreUnavailable> {
        self.send_with_keys(script, &[key], arguments).await
    }

    /// Like [`send`](Self::send), for a script with several `keys`. They must have one hash tag.
    async fn send_with_keys<T: FromRedisValue>(
        &self,
        script: &LuaScript,
        keys: &[impl AsRef<str>],
        arguments: impl Fn(&mut Cmd) -> &mut Cmd,
    ) -> Result<T, StoreUnavailable> {
        let keys: Vec<&str> = keys.iter().map(AsRef::as_ref).collect();
        let command = |name: &str, script: &str| {
            let mut command = redis::cmd(name);
            arguments(command.arg(script).arg(keys.len()).arg(&keys));
            command
        };
        self.client.query(keys[0], command("EVALSHA", &script.digest), || command("EVAL", &script.source)).await
    }
}

/// Runs `work` in its own task, so that it completes even if the caller is cancelled, and releases whatever it acquired
/// in the store.
pub async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    tokio::spawn(work)
        .await
        .unwrap_or_else(|_| Err(Error::new(Code::Internal, "a store operation panicked or was cancelled")))
}

/// Spawns `work` if there is a runtime: `Drop` may run after shutdown. Whatever is then not released expires.
fn spawn_cleanup(work: impl Future<Output = ()> + Send + 'static) {
    drop(tokio::runtime::Handle::try_current().map(|runtime| runtime.spawn(work)));
}

/// A random 128-bit id, which identifies the holder of a lease or claim among all gateways.
fn unique_id() -> String {
    format!("{:016x}{:016x}", random::u64(), random::u64())
}
