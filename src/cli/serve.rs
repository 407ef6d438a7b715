//! `sluicegate serve`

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
    /// The policy, in YAML or JSON. It is read again when it changes, and on SIGHUP. Flags beat it
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// An engine's address. Repeat it for more. It needs no policy
    #[arg(long = "backend", value_name = "URL", value_delimiter = ',')]
    backends: Vec<Endpoint>,
    #[command(flatten)]
    ports: PortArgs,
}

#[derive(clap::Args)]
pub struct PortArgs {
    /// Where callers connect [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<Listen>,
    /// Where probes, metrics and status are served [default: 127.0.0.1:8081]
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
