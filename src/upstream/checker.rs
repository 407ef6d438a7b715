//! The means of asking one backend about itself, and of telling its pool.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::Response;

use crate::{
    call::backend::{Backend, Finding, Watcher},
    upstream::{net, net::Network},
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
        net::get_from(&*self.network, &self.backend, path).await
    }
}
