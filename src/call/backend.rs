//! A backend's identity: its address, credential and TLS settings, and the kind of engine that was detected there.

use http::HeaderValue;
use parking_lot::Mutex;

pub use crate::protocol::metrics::{BackendLoad, EngineGauges, ModelId};
use crate::{
    policy,
    policy::{ClientTls, Endpoint, Engine},
    protocol::{headers, model_list::ModelEntry},
    runtime::hash::xxh3_64,
};

/// The hash of a backend's address. Every gateway computes the same one, so their rendezvous hashing agrees.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BackendId(pub u64);

/// Identifies a backend's address together with the TLS identity that it is reached under. Only connections with the
/// same key may stand in for each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionKey([u8; 32]);

/// An engine's address, with the credential and TLS settings that the policy gave for it.
///
/// Those three never change, so no request, health check or listing can pair one policy's address with another's
/// key. A reload that changes either replaces the whole `Backend`.
#[derive(Debug)]
pub struct Backend {
    pub id: BackendId,
    pub endpoint: Endpoint,
    /// The `Authorization` header that replaces the caller's.
    pub credential: Option<HeaderValue>,
    pub tls: Option<ClientTls>,
    pub connection_key: ConnectionKey,
    pub url: String,
    /// `url`, as the value of `x-sluicegate-backend`.
    pub label: HeaderValue,
    /// The value of `Host`.
    pub host: HeaderValue,
    engine: Mutex<Engine>,
    /// The LoRA adapters among the models that it lists. Other backends of the pool may lack them.
    pub adapters: Mutex<Vec<ModelEntry>>,
}

impl Backend {
    pub fn new(endpoint: Endpoint, pool: &policy::PoolConfig) -> Self {
        let url = endpoint.to_string();
        Self {
            id: BackendId(xxh3_64(url.as_bytes())),
            credential: pool.api_key.as_ref().map(|key| key.0.clone()),
            tls: pool.tls.clone(),
            connection_key: ConnectionKey(
                blake3::keyed_hash(&pool.tls.as_ref().map_or([0; 32], |tls| tls.fingerprint), url.as_bytes()).into(),
            ),
            label: headers::value(url.clone()),
            host: headers::value(endpoint.authority().to_owned()),
            engine: Mutex::new(pool.engine),
            adapters: Mutex::default(),
            url,
            endpoint,
        }
    }

    /// The same engine under the credential and TLS settings of `pool`, or `None` if it has those already.
    pub fn reconfigured(&self, pool: &policy::PoolConfig) -> Option<Self> {
        let new = Self::new(self.endpoint.clone(), pool);
        (new.credential != self.credential || new.connection_key != self.connection_key).then(|| Self {
            engine: Mutex::new(self.engine()),
            adapters: Mutex::new(self.adapters.lock().clone()),
            ..new
        })
    }

    /// The kind of engine: `Auto` until it has been detected.
    pub fn engine(&self) -> Engine {
        *self.engine.lock()
    }

    pub fn set_engine(&self, engine: Engine) {
        *self.engine.lock() = engine;
    }
}
