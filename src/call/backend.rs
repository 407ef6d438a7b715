//! A backend's identity: its address, credential and TLS settings, and the kind of engine that was detected there.

pub mod activity;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use http::HeaderValue;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::activity::BackendActivity;
pub use crate::protocol::metrics::{BackendLoad, EngineGauges, LoadReport, ModelId};
use crate::{
    policy,
    policy::{ClientTls, Endpoint, Engine, HandoffProtocol, PrefillConfig, ProviderConfig},
    protocol::{
        engine::EngineProfile,
        headers,
        model_list::ModelEntry,
        server_info::{DisaggregationMode, ServerInfo},
        stream_options::UsageRequest,
    },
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
    /// Set if it is a hosted API. Its headers are credentials too, so they never change either.
    pub provider: Option<Arc<ProviderConfig>>,
    pub connection_key: ConnectionKey,
    pub url: String,
    /// `url`, as the value of `x-sluicegate-backend`.
    pub label: HeaderValue,
    /// The value of `Host`.
    pub host: HeaderValue,
    engine: Mutex<Engine>,
    /// The models that it listed when it was last asked. Other backends of the pool may list others.
    pub models: Mutex<Vec<ModelEntry>>,
    /// The flags that it was started with, if it is SGLang and has said.
    pub server_info: Mutex<Option<ServerInfo>>,
    /// How many data-parallel ranks it has said that it has, or zero. The policy may give another number.
    pub reported_ranks: AtomicU32,
    /// Whether it is itself a gateway, which times its own attempts.
    is_gateway: AtomicBool,
    /// What it has been seen to accept in `stream_options`, and when. This overrides its profile.
    accepted_usage: Mutex<Option<(UsageRequest, Instant)>>,
    pub activity: Arc<BackendActivity>,
}

impl Backend {
    pub fn new(endpoint: Endpoint, pool: &policy::PoolConfig) -> Self {
        let url = endpoint.to_string();
        Self {
            id: BackendId(xxh3_64(url.as_bytes())),
            credential: pool.api_key.as_ref().map(|key| key.0.clone()),
            tls: pool.tls.clone(),
            provider: pool.provider.clone(),
            connection_key: ConnectionKey(
                blake3::keyed_hash(&pool.tls.as_ref().map_or([0; 32], |tls| tls.fingerprint), url.as_bytes()).into(),
            ),
            label: headers::value(url.clone()),
            host: headers::value(endpoint.authority().to_owned()),
            engine: Mutex::new(pool.engine),
            models: Mutex::default(),
            server_info: Mutex::default(),
            reported_ranks: 0.into(),
            is_gateway: false.into(),
            accepted_usage: Mutex::default(),
            activity: Arc::new(BackendActivity::new(Instant::now())),
            url,
            endpoint,
        }
    }

    /// The same engine under the credential and TLS settings of `pool`, or `None` if it has those already.
    pub fn reconfigured(&self, pool: &policy::PoolConfig) -> Option<Self> {
        let new = Self::new(self.endpoint.clone(), pool);
        (new.credential != self.credential
            || new.provider != self.provider
            || new.connection_key != self.connection_key)
            .then(|| Self {
                engine: Mutex::new(self.engine()),
                models: Mutex::new(self.models.lock().clone()),
                server_info: Mutex::new(*self.server_info.lock()),
                is_gateway: self.is_gateway().into(),
                activity: self.activity.clone(),
                ..new
            })
    }

    pub fn is_gateway(&self) -> bool {
        self.is_gateway.load(Relaxed)
    }

    pub fn mark_as_gateway(&self) {
        self.is_gateway.store(true, Relaxed);
    }

    /// The kind of engine: `Auto` until it has been detected.
    pub fn engine(&self) -> Engine {
        *self.engine.lock()
    }

    pub fn set_engine(&self, engine: Engine) {
        if std::mem::replace(&mut *self.engine.lock(), engine) != engine {
            *self.accepted_usage.lock() = None;
        }
    }

    pub fn profile(&self) -> &'static EngineProfile {
        EngineProfile::of(self.engine())
    }

    /// How it takes a handoff, as a decoder. `None` if it takes none.
    pub fn handoff_protocol(&self, config: &PrefillConfig) -> Option<HandoffProtocol> {
        let mode = self.server_info.lock().and_then(|info| info.disaggregation_mode);
        let configured = Some(config.protocol).filter(|protocol| *protocol != HandoffProtocol::Auto);
        configured.or(self.profile().handoff).filter(|_| mode != Some(DisaggregationMode::Unified))
    }

    /// The most that it accepts in `stream_options`. `None` until that is known.
    pub fn accepted_usage(&self) -> Option<UsageRequest> {
        /// A refusal may have had another cause, or the server may have been upgraded.
        const REFUSAL_TTL: Duration = Duration::from_mins(10);
        let seen = self
            .accepted_usage
            .lock()
            .filter(|(usage, at)| *usage != UsageRequest::AsSent || at.elapsed() < REFUSAL_TTL);
        seen.map(|(usage, _)| usage).or(self.profile().usage.accepts)
    }

    pub fn set_accepted_usage(&self, usage: UsageRequest) {
        *self.accepted_usage.lock() = Some((usage, Instant::now()));
    }
}
