//! Cache warm-up (`warmup.prefixes`): sends the hottest shared prefixes to a backend that has come up, before it takes
//! callers' requests.

use std::{io, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use http::Response;
use tokio::time::timeout;

use super::{detect, monitor::BackendMonitor};
use crate::{
    balance::{BackendReport, WarmupRequest},
    call::backend::Backend,
    protocol::{headers, server_info::DisaggregationMode},
    upstream::net,
};

/// After this long, the backend's capacity is worth more than the remaining prefixes.
const WARMUP_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn warm_up(monitor: &BackendMonitor) {
    let requests = monitor.pool.warmup_requests(monitor.backend.id);
    if !requests.is_empty() {
        drop(timeout(WARMUP_TIMEOUT, send_all(monitor, requests)).await);
    }
}

async fn send_all(monitor: &BackendMonitor, requests: Vec<Arc<WarmupRequest>>) -> io::Result<()> {
    let Backend { id, endpoint, credential, tls, .. } = &*monitor.backend;
    // Each rank has a cache of its own, so they must be known first.
    detect::probe(monitor, monitor.pool.policy().engine).await;
    // Such an engine serves no plain request.
    if monitor
        .backend
        .server_info
        .lock()
        .is_some_and(|info| info.disaggregation_mode == Some(DisaggregationMode::Decode))
    {
        return Ok(());
    }
    for warmup in requests {
        let sends = monitor.pool.rank_names(*id).into_iter().map(|rank| {
            let mut request = net::post(endpoint, &warmup.path, credential.as_ref(), warmup.body.clone());
            request.headers_mut().extend(rank.map(|rank| (headers::DATA_PARALLEL_RANK, rank.into())));
            net::fetch(&*monitor.network, endpoint, tls.as_ref(), request)
        });
        match try_join_all(sends).await?.iter().map(Response::status).find(|status| !status.is_success()) {
            None => monitor.report(BackendReport::WarmedUp(warmup)),
            Some(status) => {
                tracing::warn!(backend = monitor.backend.url, %status, "the backend refused a warm-up request");
            }
        }
    }
    Ok(())
}
