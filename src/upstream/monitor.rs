//! The background task that watches one backend for its pool: health checks, engine detection and metrics scraping.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::Response;

use super::{health, net, net::Network, scrape};
use crate::{
    balance::{BackendHealth, BackendReport, Pool},
    call::backend::Backend,
    policy::Engine,
};

/// Queries one backend and reports to its pool. Each round reads the pool's current policy, so reloads apply to it.
pub struct BackendMonitor {
    pub network: Arc<dyn Network>,
    pub backend: Arc<Backend>,
    pub pool: Arc<Pool>,
}

impl BackendMonitor {
    /// Checks the backend's health and scrapes its metrics, until the future is dropped.
    pub async fn run(self) {
        // A provider is never probed. Only its replies say how it is.
        if self.backend.provider.is_some() {
            self.backend.set_engine(Engine::OpenAi);
            self.report(BackendReport::Health(BackendHealth::Up));
            return std::future::pending().await;
        }
        tokio::join!(health::run(&self), scrape::run(&self));
    }

    pub(super) fn report(&self, report: BackendReport) {
        self.pool.report(self.backend.id, report);
    }

    pub(super) async fn get(&self, path: &str) -> io::Result<Response<Bytes>> {
        net::get_from(&*self.network, &self.backend, path).await
    }
}
