//! `sluicegate engine`

use std::{io, net::SocketAddr};

use super::{Outcome, stop_signal};
use crate::{
    lab::{
        engine,
        engine::{Config, Machine},
    },
    policy::Listen,
    server::listener::Listener,
};

#[derive(clap::Args)]
pub struct Args {
    /// Where it listens
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8000")]
    listen: Listen,
    #[command(flatten)]
    config: Config,
}

pub async fn run(args: Args) -> Outcome {
    let stop = stop_signal()?;
    let listen = start(args.listen, args.config)?;
    tracing::info!(%listen, "serving a simulated engine, which runs no model");
    stop.await;
    Ok(())
}

/// It serves for as long as the runtime lives.
pub fn start(listen: Listen, config: Config) -> io::Result<SocketAddr> {
    let (listener, machine) = (Listener::bind(listen.0, "`--listen`")?, Machine::new(config));
    let address = listener.address;
    tokio::spawn(listener.accept(move |stream, _| drop(tokio::spawn(engine::serve(stream, machine.clone())))));
    Ok(address)
}
