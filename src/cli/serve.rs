//! `sluicegate serve`: runs the gateway.

use std::path::PathBuf;

use tokio::signal::unix::{SignalKind, signal};

use super::{CommandResult, stop_signal};
use crate::{
    Gateway, Policy,
    policy::{CliOverrides, Endpoint, Listen, OnMissing},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["policy", "backends"]).required(true).multiple(true))]
pub struct ServeArgs {
    /// The policy file, in YAML or JSON. Reloaded when it changes and on SIGHUP. Flags override it
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// An engine's address. Repeat for several engines. Works without a policy
    #[arg(long = "backend", value_name = "URL", value_delimiter = ',')]
    backends: Vec<Endpoint>,
    #[command(flatten)]
    ports: PortArgs,
}

#[derive(clap::Args)]
pub struct PortArgs {
    /// The address to serve the API on [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<Listen>,
    /// The address to serve probes, metrics and status on [default: 127.0.0.1:8081]
    #[arg(long, value_name = "ADDR")]
    pub admin: Option<Listen>,
}

pub async fn run(args: ServeArgs) -> CommandResult {
    let flags = CliOverrides { backends: args.backends, listen: args.ports.listen, admin: args.ports.admin };
    let policy = match &args.policy {
        Some(path) => Policy::load(path, flags, OnMissing::Reject)?,
        None => Policy::from_text("", &flags)?,
    };
    let stop = stop_signal()?;
    let gateway = Gateway::bind(policy)?;
    let (mut hangup, reload) = (signal(SignalKind::hangup())?, gateway.reload_trigger());
    tokio::spawn(async move {
        while hangup.recv().await.is_some() {
            reload.notify_one();
        }
    });
    tracing::info!(listen = %gateway.address(), admin = %gateway.admin_address(), "serving");
    Ok(gateway.run_until(stop).await?)
}
