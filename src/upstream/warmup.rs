//! Cache warm-up (`warmup.prefixes`): sends the hottest shared prefixes to a backend that has come up, before it takes
//! callers' requests.

use std::time::Duration;

use tokio::time::timeout;

use super::monitor::BackendMonitor;
use crate::{balance::BackendReport, call::backend::Backend, upstream::net};

/// After this long, the backend's capacity is worth more than the remaining prefixes.
const WARMUP_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn warm_up(monitor: &BackendMonitor) {
    let Backend { endpoint, credential, tls, .. } = &*monitor.backend;
    let send_all = async {
        for warmup in monitor.pool.warmup_requests(monitor.backend.id) {
            let request = net::post(endpoint, &warmup.path, credential.as_ref(), warmup.body.clone());
            match net::fetch(&*monitor.network, endpoint, tls.as_ref(), request).await.map(|response| response.status())
            {
                Ok(status) if status.is_success() => monitor.report(BackendReport::WarmedUp(warmup)),
                Ok(status) => {
                    tracing::warn!(backend = monitor.backend.url, %status, "the backend refused a warm-up request");
                }
                Err(_) => return,
            }
        }
    };
    drop(timeout(WARMUP_TIMEOUT, send_all).await);
}
