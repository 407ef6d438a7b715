//! What gateways share through Valkey or Redis.
//!
//! Every change is one script on one key, so it is atomic, and keys spread over a cluster. Scripts read the store's
//! clock and no gateway's. Every key expires, and has the version of its format in its name.

mod answers;
mod budgets;
mod claims;
mod client;
mod node;
pub mod prepaid;
mod record;

use std::{sync::Arc, time::Duration};

use redis::{Cmd, FromRedisValue};
use tokio::time::{sleep, timeout};

pub use self::{
    answers::{PurgeScope, SharedAnswer},
    budgets::{ConcurrencyLease, SharedBucket},
    claims::{ClaimResult, SharedClaim},
    client::{StoreClient, StoreStatus},
};
use crate::{
    call::error::{Code, Error},
    policy,
    policy::{OnFailure, SharedFeature},
    upstream::net::Network,
};

const FORMAT: &str = "v1";
/// A larger answer would hold up everything else on the connection, and stays with the gateway that made it.
const MAX_VALUE: usize = 4 << 20;
/// How long work that no request waits for may take.
const PERSISTENCE: Duration = Duration::from_secs(10);

/// The store, under one policy.
pub struct SharedStore {
    policy: policy::StoreConfig,
    pub client: Arc<StoreClient>,
}

/// The store was slow or away. [`StoreClient::status`] says why.
#[derive(Debug)]
pub struct StoreUnavailable;

/// Lua, which finds the store's time in milliseconds in `now`.
struct Script {
    source: String,
    digest: String,
}

impl Script {
    fn new(body: &str) -> Self {
        let source = format!("local time = redis.call('TIME')\nlocal now = time[1] * 1000 + time[2] / 1000\n{body}");
        Self { digest: redis::Script::new(&source).get_hash().to_owned(), source }
    }
}

impl SharedStore {
    /// The connection of `before` is kept, if it is to the same place.
    pub fn new(policy: &policy::StoreConfig, before: Option<&Self>, network: &Arc<dyn Network>) -> Arc<Self> {
        let kept = before.filter(|before| before.policy.url == policy.url).map(|before| before.client.clone());
        let client = kept.unwrap_or_else(|| Arc::new(StoreClient::new(policy, network.clone())));
        client.reconfigure(policy);
        Arc::new(Self { policy: policy.clone(), client })
    }

    pub fn shares(&self, what: SharedFeature) -> bool {
        self.policy.share.contains(&what)
    }

    pub fn has_been_probed(&self) -> bool {
        self.client.has_been_probed()
    }

    /// `None` if the request is to go on by what this process knows.
    pub fn or_local<T>(&self, result: Result<T, StoreUnavailable>) -> Result<Option<T>, Error> {
        if result.is_err() && self.policy.on_failure == OnFailure::Refuse {
            let message =
                "the store that gateways share cannot be used (`store.on_failure`); the admin port's /status says why";
            return Err(Error::new(Code::StoreUnavailable, message).retry_soon());
        }
        Ok(result.ok())
    }

    fn key(&self, kind: &str, name: &str) -> String {
        format!("{}:{FORMAT}:{kind}:{{{name}}}", self.policy.prefix.0)
    }

    async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        key: &str,
        arguments: impl Fn(&mut Cmd) -> &mut Cmd,
    ) -> Result<T, StoreUnavailable> {
        self.client.within(self.policy.timeout.0, self.send(script, key, arguments)).await
    }

    /// Tries until the store has answered, or what was to be undone has expired. It must be safe to run twice.
    async fn insist(&self, script: &Script, key: &str, arguments: impl Fn(&mut Cmd) -> &mut Cmd) {
        let trying = async {
            while self.send::<()>(script, key, &arguments).await.is_err() {
                sleep(node::RETRY).await;
            }
        };
        drop(timeout(PERSISTENCE, trying).await);
    }

    /// The caller bounds the time.
    async fn send<T: FromRedisValue>(
        &self,
        script: &Script,
        key: &str,
        arguments: impl Fn(&mut Cmd) -> &mut Cmd,
    ) -> Result<T, StoreUnavailable> {
        let command = |name: &str, script: &str| {
            let mut command = redis::cmd(name);
            arguments(command.arg(script).arg(1).arg(key));
            command
        };
        self.client.query(key, command("EVALSHA", &script.digest), || command("EVAL", &script.source)).await
    }
}

/// Runs `work` to its end even if nobody waits for it, so that whatever it takes in the store is given back.
pub async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    tokio::spawn(work).await.unwrap_or_else(|_| Err(Error::new(Code::Internal, "a call to the store was lost")))
}

/// For `Drop`, which may run when the runtime is gone. What is not done then expires.
fn in_background(work: impl Future<Output = ()> + Send + 'static) {
    drop(tokio::runtime::Handle::try_current().map(|runtime| runtime.spawn(work)));
}

/// A name that no other gateway will choose.
fn unique() -> String {
    use std::hash::{BuildHasher, RandomState};
    format!("{:016x}{:016x}", RandomState::new().hash_one(0), fastrand::u64(..))
}
