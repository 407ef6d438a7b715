//! The proxies under test, each pinned to the first core and in front of the mock backend.

use std::{net::SocketAddr, process::Command, sync::Arc, time::Duration};

use tokio::time::sleep;

use crate::{
    caller::{Caller, api_keys},
    rig::{Peer, Result, SLUICEGATE, Server},
};

pub struct Contender {
    pub name: String,
    pub server: Server,
    /// One key or token for each tenant.
    pub keys: Arc<[String]>,
}

/// Optional features to turn on. Request and token budgets, prefix routing, the circuit breaker, resumable streams and
/// metrics are always on.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub access_log: bool,
    pub tracing: bool,
    pub cache: bool,
    pub tenants: usize,
    pub workers: Option<usize>,
    /// A fixed concurrency limit, so that a run with thousands of streams need not wait for the adaptive one to grow.
    pub concurrency: Option<usize>,
}

impl Extras {
    pub fn policy(self, backend: SocketAddr) -> String {
        const LIMITS: &str = "limits: {requests: 10M/s, tokens: 1000M/s}";
        let tenants = (0..self.tenants).map(|index| format!("\n  t{index}: {{api_keys: key-{index}, {LIMITS}}}"));
        let concurrency = self.concurrency.map_or("auto".to_owned(), |count| count.to_string());
        let collector = if self.tracing { format!("otlp_endpoint: 'http://{backend}'") } else { String::new() };
        [
            format!("server: {{workers: {}}}", self.workers.unwrap_or(1)),
            format!("pools: {{bench: {{backends: '{backend}', engine: vllm, concurrency: {concurrency}}}}}"),
            format!("telemetry: {{access_log: {}, {collector}}}", self.access_log),
            LIMITS.to_owned(),
            if self.cache { "cache: {exact: {}}".to_owned() } else { String::new() },
            if self.tenants > 0 { format!("tenants:{}", tenants.collect::<String>()) } else { String::new() },
        ]
        .join("\n")
    }
}

impl Contender {
    /// Starts the peers that are installed and `wanted`, a bare proxy, the build that `BASELINE` names, and this one.
    pub async fn all(backend: SocketAddr, extras: Extras, wanted: &[Peer]) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for peer in wanted {
            match peer.program() {
                Some(_) => all.push(Self::ready(peer.name(), peer.start(&[backend]).await?, api_keys(1)).await?),
                None => println!("{} is skipped, as it is not installed", peer.name()),
            }
        }
        let bare = Server::start(Command::new(std::env::current_exe()?).env("BARE_PROXY_TO", backend.to_string()))?;
        all.push(Self::ready("bare hyper", bare, api_keys(1)).await?);
        if let Ok(program) = std::env::var("BASELINE") {
            all.push(
                Self::ready("baseline", Server::gateway_of(&program, &extras.policy(backend))?, api_keys(1)).await?,
            );
        }
        all.push(Self::sluicegate("sluicegate", backend, extras).await?);
        Ok(all)
    }

    pub async fn sluicegate(name: &str, backend: SocketAddr, extras: Extras) -> Result<Self> {
        Self::ready(name, Server::gateway_of(&program(), &extras.policy(backend))?, api_keys(extras.tenants.max(1)))
            .await
    }

    /// Waits until the proxy answers, since some routers take a while to accept their backend.
    pub async fn ready(name: &str, server: Server, keys: Arc<[String]>) -> Result<Self> {
        for _ in 0..300 {
            let mut caller = Caller::connect(server.address, 1000).await?;
            caller.keys = keys.clone();
            if caller.ask(0).await.is_ok() {
                return Ok(Self { name: name.to_owned(), server: server.pinned("0")?, keys });
            }
            sleep(Duration::from_millis(100)).await;
        }
        Err(format!("{name} does not answer").into())
    }
}

/// The binary that is measured.
pub fn program() -> String {
    std::env::var("SLUICEGATE").unwrap_or_else(|_| SLUICEGATE.to_owned())
}
