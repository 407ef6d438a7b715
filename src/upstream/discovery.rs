//! Service discovery: finds a pool's backends by polling DNS or by watching a Kubernetes Service's `EndpointSlice`
//! objects.

mod api;

mod slices;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use self::{api::KubernetesApi, slices::EndpointSlices};
use crate::{
    policy::{DiscoveryConfig, Endpoint, KubernetesService},
    upstream::net::Network,
};

const MAX_BACKENDS: usize = 4096;
const DNS_INTERVAL: Duration = Duration::from_secs(2);
const DNS_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(4);

/// The current backends, or why they could not be determined.
type DiscoveryResult = Result<Vec<Endpoint>, String>;

/// Calls `on_change` whenever the result of discovery changes. Runs until it is dropped.
pub async fn watch_backends(
    source: DiscoveryConfig,
    is_tls: bool,
    network: Arc<dyn Network>,
    on_change: impl Fn(DiscoveryResult) + Send,
) {
    let mut last = None;
    let mut report = move |found: DiscoveryResult| {
        let found = found.map(|mut endpoints| {
            endpoints.sort_by(|a, b| a.authority().cmp(b.authority()));
            endpoints.dedup();
            endpoints.truncate(MAX_BACKENDS);
            endpoints
        });
        if last.as_ref() != Some(&found) {
            match &found {
                Ok(endpoints) => tracing::info!(backends = endpoints.len(), "discovery has found the pool's backends"),
                Err(problem) => tracing::warn!(problem, "discovery is failing, and the last known backends stay"),
            }
            on_change(last.insert(found).clone());
        }
    };
    if let Some(name) = &source.dns {
        loop {
            report(resolve_dns(name, is_tls, &*network).await);
            sleep(DNS_INTERVAL).await;
        }
    }
    let (Some(service), mut backoff) = (&source.kubernetes, MIN_BACKOFF) else { return };
    let mut known = None;
    loop {
        let started = Instant::now();
        if let Err(problem) = watch(service, is_tls, &*network, &mut known, &mut report).await {
            report(Err(problem));
        }
        // Exponential backoff, with jitter so that a fleet of sidecars does not reconnect to a restarted API server at once.
        backoff = if started.elapsed() > 2 * MAX_BACKOFF { MIN_BACKOFF } else { MAX_BACKOFF.min(2 * backoff) };
        sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }
}

async fn resolve_dns(name: &Endpoint, is_tls: bool, network: &dyn Network) -> DiscoveryResult {
    let failed = |problem: &dyn std::fmt::Display| format!("cannot look up `{}`: {problem}", name.host());
    let addresses = timeout(DNS_TIMEOUT, network.resolve(name.host(), name.port())).await;
    let addresses = addresses.map_err(|_| failed(&"no answer"))?;
    let addresses =
        addresses.or_else(|error| if is_nxdomain(&error) { Ok(Vec::new()) } else { Err(failed(&error)) })?;
    // IPv4 is preferred, so that a dual-stack engine is not counted twice.
    let has_v4 = addresses.iter().any(SocketAddr::is_ipv4);
    Ok(addresses
        .into_iter()
        .filter(|address| address.is_ipv4() == has_v4)
        .filter_map(|address| name.resolved(address, is_tls))
        .collect())
}

/// Whether the name has no addresses, which is how DNS reports a headless Service with no Pods. The standard library
/// keeps only the text of `getaddrinfo`'s error, so that is what is matched.
fn is_nxdomain(error: &std::io::Error) -> bool {
    ["not known", "No address associated", "does not resolve"].iter().any(|words| error.to_string().contains(words))
}

/// Applies changes to the `known` slices until the API server ends the watch. They are listed only at first, and when
/// the watch cannot go on from their version, since a list costs the server far more.
async fn watch(
    service: &KubernetesService,
    is_tls: bool,
    network: &dyn Network,
    known: &mut Option<EndpointSlices>,
    report: &mut (impl FnMut(DiscoveryResult) + Send),
) -> Result<(), String> {
    let api = KubernetesApi::load(service)?;
    let slices = match known {
        Some(slices) => slices,
        None => known.insert(EndpointSlices::from_list(&api.list(network).await?)?),
    };
    let Some(mut events) = api.watch(network, &slices.version).await? else {
        *known = None;
        return Ok(());
    };
    loop {
        let addresses = slices.addresses(service.port.as_ref().map(|port| port.0.as_str()));
        report(
            addresses
                .map(|addresses| addresses.into_iter().filter_map(|address| Endpoint::at(address, is_tls)).collect()),
        );
        let Some(event) = events.next().await.transpose() else { return Ok(()) };
        let is_current = event.and_then(|event| slices.apply(&event));
        if is_current != Ok(true) {
            *known = None;
            return is_current.map(drop);
        }
    }
}
