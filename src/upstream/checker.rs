//! The means of asking one backend about itself, and of telling its pool.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::Response;

use crate::{
    backend::{Backend, Finding, Watcher},
    net::{self, Network},
};

/// Asks by whatever policy the pool has at the time.
pub struct Checker {
    pub network: Arc<dyn Network>,
    pub backend: Arc<Backend>,
    pub pool: Box<dyn Watcher>,
}

impl Checker {
    pub(super) fn tell(&self, finding: Finding) {
        self.pool.tell(self.backend.id, finding);
    }

    pub(super) async fn get(&self, path: &str) -> io::Result<Response<Bytes>> {
        let (endpoint, policy) = (&self.backend.endpoint, self.pool.policy());
        let request = net::get(endpoint, path, policy.api_key.as_ref().map(|key| &key.0));
        net::fetch(&*self.network, endpoint, policy.tls.as_ref(), request).await
    }
}
