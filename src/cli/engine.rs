//! `sluicegate engine`: runs one simulated engine.

use std::{io, net::SocketAddr};

use super::{CommandResult, stop_signal};
use crate::{
    lab::{
        engine,
        engine::{EngineConfig, SimulatedEngine},
    },
    policy::Listen,
    server::listener::Listener,
};

#[derive(clap::Args)]
pub struct EngineArgs {
    /// The address to listen on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8000")]
    listen: Listen,
    #[command(flatten)]
    config: EngineConfig,
}

pub async fn run(args: EngineArgs) -> CommandResult {
    let stop = stop_signal()?;
    let listen = start(args.listen, args.config)?;
    tracing::info!(%listen, "serving a simulated engine, which runs no model");
    stop.await;
    Ok(())
}

/// Starts a simulated engine, which serves until the runtime shuts down. Returns the bound address.
pub fn start(listen: Listen, config: EngineConfig) -> io::Result<SocketAddr> {
    let (listener, simulated) = (Listener::bind(listen.0, "`--listen`")?, SimulatedEngine::new(config));
    let address = listener.address;
    tokio::spawn(listener.accept(move |stream, _| drop(tokio::spawn(engine::serve(stream, simulated.clone())))));
    Ok(address)
}
