//! Finds a pool's backends, and follows them as they come and go.

mod api;
mod kubeconfig;
mod slices;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use self::{api::Api, slices::Slices};
use crate::{
    policy::{DiscoveryConfig, Endpoint, KubernetesService},
    upstream::net::Network,
};

const MOST_BACKENDS: usize = 4096;
const DNS_INTERVAL: Duration = Duration::from_secs(2);
const DNS_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

type Found = Result<Vec<Endpoint>, String>;

/// Gives `tell` each change: the backends, or why they are not known. It never returns.
pub async fn watch_backends(
    source: DiscoveryConfig,
    is_tls: bool,
    network: Arc<dyn Network>,
    tell: impl Fn(Found) + Send,
) {
    let mut last = None;
    let mut report = move |found: Found| {
        let found = found.map(|mut endpoints| {
            endpoints.sort_by(|a, b| a.authority().cmp(b.authority()));
            endpoints.dedup();
            endpoints.truncate(MOST_BACKENDS);
            endpoints
        });
        if last.as_ref() != Some(&found) {
            match &found {
                Ok(endpoints) => tracing::info!(backends = endpoints.len(), "discovery has found the pool's backends"),
                Err(problem) => tracing::warn!(problem, "discovery is failing, and the last known backends stay"),
            }
            tell(last.insert(found).clone());
        }
    };
    if let Some(name) = &source.dns {
        loop {
            report(look_up(name, is_tls, &*network).await);
            sleep(DNS_INTERVAL).await;
        }
    }
    let (Some(service), mut pause) = (&source.kubernetes, FIRST_PAUSE) else { return };
    loop {
        let began = Instant::now();
        if let Err(problem) = watch(service, is_tls, &*network, &mut report).await {
            report(Err(problem));
        }
        // Jitter keeps a fleet of sidecars from coming back to a restarted API server all at once.
        pause = if began.elapsed() > 2 * LONGEST_PAUSE { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
        sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }
}

async fn look_up(name: &Endpoint, is_tls: bool, network: &dyn Network) -> Found {
    let failed = |problem: &dyn std::fmt::Display| format!("cannot look up `{}`: {problem}", name.host());
    let addresses = timeout(DNS_TIMEOUT, network.resolve(name.host(), name.port())).await;
    let addresses = addresses.map_err(|_| failed(&"no answer"))?;
    let addresses =
        addresses.or_else(|error| if is_no_such_name(&error) { Ok(Vec::new()) } else { Err(failed(&error)) })?;
    // An engine with an address of each kind would be counted twice.
    let has_v4 = addresses.iter().any(SocketAddr::is_ipv4);
    Ok(addresses
        .into_iter()
        .filter(|address| address.is_ipv4() == has_v4)
        .filter_map(|address| name.resolved(address, is_tls))
        .collect())
}

/// That is how a headless Service says that it has no Pods. The standard library keeps only the C library's words for it.
fn is_no_such_name(error: &std::io::Error) -> bool {
    ["not known", "No address associated", "does not resolve"].iter().any(|words| error.to_string().contains(words))
}

/// Lists the Service's slices, and then follows them until the API server ends the watch.
async fn watch(
    service: &KubernetesService,
    is_tls: bool,
    network: &dyn Network,
    report: &mut (impl FnMut(Found) + Send),
) -> Result<(), String> {
    let api = Api::find(service)?;
    let (mut slices, version) = Slices::from_list(&api.list(network).await?)?;
    let mut events = api.watch(network, &version).await?;
    loop {
        let addresses = slices.addresses(service.port.as_ref().map(|port| port.0.as_str()));
        report(
            addresses
                .map(|addresses| addresses.into_iter().filter_map(|address| Endpoint::at(address, is_tls)).collect()),
        );
        match events.next().await? {
            Some(event) if slices.apply(&event)? => {}
            _ => return Ok(()),
        }
    }
}
