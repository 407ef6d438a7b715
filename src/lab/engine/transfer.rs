//! The simulated transfer of a KV cache from a prefill engine to a decoder, in vLLM's NIXL protocol and in SGLang's.
//!
//! The decoder fetches a hash of the prompt from the prefill engine's own port, and fails if it is not that of its own
//! prompt. So a handoff to the wrong engine, rank or room, or of another body, shows.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::config::TransferMode;
use crate::{
    policy::Endpoint,
    upstream::net::{self, Network},
};

pub const PATH_PREFIX: &str = "/simulated/kv/";
/// How long a NIXL prefill engine keeps a KV cache that nobody fetches.
const NIXL_LEASE: Duration = Duration::from_secs(30);
/// How long either of SGLang's legs waits for the other.
const BOOTSTRAP_TIMEOUT: Duration = Duration::from_mins(5);

/// A request's part in a handoff.
#[derive(Debug, Clone)]
pub enum TransferLeg {
    NixlPrefill,
    SglangPrefill { room: u64 },
    Decode { source: Endpoint, key: u64, rank: Option<u64> },
}

impl TransferLeg {
    /// `None` for a plain request. Like the real ones, an engine with no mode ignores the members of a handoff.
    pub fn parse(mode: Option<TransferMode>, body: &Value) -> Result<Option<Self>, String> {
        let decode = |host: &Value, port: &Value, key: &Value| {
            let host = host.as_str()?;
            let address = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
            let rank = body["disagg_prefill_dp_rank"].as_u64();
            Some(Self::Decode { source: address.parse().ok()?, key: key.as_u64()?, rank })
        };
        let first = |name: &str| body[name].get(0).unwrap_or(&body[name]);
        let params = &body["kv_transfer_params"];
        let leg = match mode {
            Some(TransferMode::Nixl) if params["do_remote_decode"] == true => Some(Self::NixlPrefill),
            Some(TransferMode::Nixl) if params["do_remote_prefill"] == true => {
                decode(&params["remote_host"], &params["remote_port"], &params["remote_block_ids"][0])
            }
            Some(TransferMode::Nixl) | None => return Ok(None),
            Some(TransferMode::SglangPrefill) => {
                first("bootstrap_room").as_u64().map(|room| Self::SglangPrefill { room })
            }
            Some(TransferMode::SglangDecode) => {
                decode(first("bootstrap_host"), first("bootstrap_port"), first("bootstrap_room"))
            }
        };
        leg.map(Some).ok_or_else(|| {
            "Disaggregated request received without bootstrap room id, or transfer parameters".to_owned()
        })
    }
}

/// What stands for a prompt's KV cache.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct PromptKv {
    pub hash: u64,
    pub rank: usize,
    pub cached_tokens: usize,
}

/// One engine's transfers, in both directions.
pub struct KvTransfers {
    network: Arc<dyn Network>,
    /// The KV caches that no decoder has fetched yet, and when each expires.
    exports: watch::Sender<HashMap<u64, (PromptKv, Instant)>>,
    /// Each fetch that is under way holds a copy.
    importing: Arc<()>,
    imported: AtomicU64,
}

impl KvTransfers {
    pub fn new(network: Arc<dyn Network>) -> Self {
        Self { network, exports: watch::Sender::default(), importing: Arc::default(), imported: 0.into() }
    }

    /// The imports that have succeeded, and the transfers that are under way.
    pub fn counts(&self) -> (u64, usize) {
        let exports = self.exports.borrow().values().filter(|(_, expiry)| *expiry > Instant::now()).count();
        (self.imported.load(Relaxed), exports + Arc::strong_count(&self.importing) - 1)
    }

    /// Keeps `kv` for a NIXL decoder, and returns the `kv_transfer_params` with which to fetch it from `own`.
    pub fn lease(&self, kv: PromptKv, own: &Endpoint) -> Value {
        let key = fastrand::u64(..);
        self.export(key, kv, NIXL_LEASE);
        json!({"do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": [key], "remote_host": own.host(), "remote_port": own.port()})
    }

    /// Offers `kv` in a bootstrap room until a decoder has fetched it. Dropping the future withdraws it.
    pub async fn hand_over(&self, room: u64, kv: PromptKv) -> Result<(), String> {
        struct Offer<'a>(&'a KvTransfers, u64);
        impl Drop for Offer<'_> {
            fn drop(&mut self) {
                self.0.take(self.1);
            }
        }
        self.export(room, kv, BOOTSTRAP_TIMEOUT);
        let (_offer, mut exports) = (Offer(self, room), self.exports.subscribe());
        let fetched = timeout(BOOTSTRAP_TIMEOUT, exports.wait_for(|exports| !exports.contains_key(&room))).await;
        fetched.map(drop).map_err(|_| "no decoder came to the bootstrap room".to_owned())
    }

    /// Answers a decoder's fetch. In a bootstrap room, the decoder may be the first to arrive.
    pub async fn serve(&self, key: u64, is_room: bool) -> Option<PromptKv> {
        if is_room {
            let mut exports = self.exports.subscribe();
            timeout(BOOTSTRAP_TIMEOUT, exports.wait_for(|exports| exports.contains_key(&key))).await.ok()?.ok()?;
        }
        self.take(key)
    }

    /// Fetches a KV cache from the prefill engine at `source`, which takes `duration` once that has it.
    pub async fn import(&self, source: &Endpoint, key: u64, duration: Duration) -> Option<PromptKv> {
        let (_importing, request) = (self.importing.clone(), net::get(source, &format!("{PATH_PREFIX}{key}"), None));
        let kv = serde_json::from_slice(net::fetch(&*self.network, source, None, request).await.ok()?.body()).ok()?;
        sleep(duration).await;
        self.imported.fetch_add(1, Relaxed);
        Some(kv)
    }

    fn export(&self, key: u64, kv: PromptKv, lifetime: Duration) {
        let now = Instant::now();
        self.exports.send_modify(|exports| {
            exports.retain(|_, (_, expiry)| *expiry > now);
            exports.insert(key, (kv, now + lifetime));
        });
    }

    fn take(&self, key: u64) -> Option<PromptKv> {
        let mut taken = None;
        self.exports.send_modify(|exports| taken = exports.remove(&key));
        taken.filter(|(_, expiry)| *expiry > Instant::now()).map(|(kv, _)| kv)
    }
}
