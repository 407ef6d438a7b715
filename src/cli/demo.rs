//! `sluicegate demo`

use std::net::TcpListener;

use clap::Parser;
use serde_json::json;

use super::{Outcome, engine, print, serve::Ports, stop_signal};
use crate::{
    Gateway,
    drain::Stage,
    lab::{engine::Config, traffic},
    policy::Listen,
};

const ENGINES: usize = 3;
const USERS: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ports: Ports,
}

pub async fn run(args: Args) -> Outcome {
    let config = Config::try_parse_from(["engine"])?;
    let engines =
        (0..ENGINES).map(|_| engine::start(Listen::loopback(0), config.clone())).collect::<Result<Vec<_>, _>>()?;
    let policy = json!({
        "server": {"listen": or_free(args.ports.listen, 8080).0, "admin": or_free(args.ports.admin, 8081).0},
        "pools": {"demo": {"backends": engines}},
        "telemetry": {"access_log": false},
    });
    let stop = stop_signal()?;
    let gateway = Gateway::bind(policy.to_string().parse()?)?;

    let (address, admin, model) = (gateway.address(), gateway.admin_address(), config.model);
    let mut users = tokio::task::JoinSet::new();
    for _ in 0..USERS {
        users.spawn(traffic::chat_forever(address.to_string().parse()?, model.clone()));
    }
    print(&format!(
        r#"Sluicegate is running in front of {ENGINES} simulated engines, with a little simulated traffic.

Ask it something:

  curl -iN http://{address}/v1/chat/completions -H 'content-type: application/json' -d '{{"model":"{model}","stream":true,"messages":[{{"role":"user","content":"Hello"}}]}}'

See what it is doing:

  http://{admin}/status
  http://{admin}/metrics

Ctrl-C stops it.
"#
    ))?;
    let stop = async move {
        stop.await;
        drop(users);
        Stage::Finishing
    };
    Ok(gateway.run_until(stop).await?)
}

/// The address that was asked for; or the usual port, unless it is taken.
fn or_free(asked: Option<Listen>, usual: u16) -> Listen {
    let usual = Some(Listen::loopback(usual)).filter(|usual| TcpListener::bind(usual.0).is_ok());
    asked.or(usual).unwrap_or(Listen::loopback(0))
}
