//! One engine: who it is, and what has been learned of it.

use http::HeaderValue;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    policy::{Endpoint, Engine},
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
