//! One engine: who it is, and what has been learned of it.

use std::sync::Arc;

use http::HeaderValue;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    policy::{self, Endpoint, Engine},
    wire::headers,
};

/// The hash of a backend's address. Every gateway computes the same one, so they agree on homes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BackendId(pub u64);

#[derive(Debug)]
pub struct Backend {
    pub id: BackendId,
    pub endpoint: Endpoint,
    pub url: String,
    /// `url` and the `Host` header, ready to send.
    pub label: HeaderValue,
    pub host: HeaderValue,
    engine: Mutex<Engine>,
}

impl Backend {
    pub fn new(endpoint: Endpoint, engine: Engine) -> Self {
        let url = endpoint.to_string();
        Self {
            id: BackendId(xxh3_64(url.as_bytes())),
            label: headers::value(url.clone()),
            host: headers::value(endpoint.authority().to_owned()),
            engine: Mutex::new(engine),
            url,
            endpoint,
        }
    }

    /// `Auto` until it has been detected.
    pub fn engine(&self) -> Engine {
        *self.engine.lock()
    }

    pub fn set_engine(&self, engine: Engine) {
        *self.engine.lock() = engine;
    }
}

/// What the health checks say of a backend.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Health {
    /// Not checked yet, and given the benefit of the doubt.
    Unknown,
    Up,
    Down(String),
}

/// What an engine's metrics say of its load, from all its callers.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Gauges {
    pub running: u32,
    pub waiting: u32,
    /// The share of its KV cache that running requests hold.
    pub kv_use: f64,
}

/// What this gateway has on a backend.
#[derive(Debug, Clone, Copy)]
pub struct Load {
    pub in_flight: u32,
    pub limit: u32,
}

/// The pool on whose behalf backends are checked.
pub trait Watcher: Send + Sync {
    fn policy(&self) -> Arc<policy::Pool>;
    /// `None` if the backend's gauges are of no use at present.
    fn load(&self, backend: BackendId) -> Option<Load>;
    fn set_health(&self, backend: BackendId, health: Health);
    fn set_slots(&self, backend: BackendId, slots: Option<u32>);
    fn set_gauges(&self, backend: BackendId, gauges: Gauges, asked_at: Load);
}
