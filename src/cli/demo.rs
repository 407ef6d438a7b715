//! `sluicegate demo`: runs a gateway, simulated engines and simulated users in one process.

use std::{net::TcpListener, sync::Arc};

use clap::Parser;
use serde_json::json;

use super::{CommandResult, engine, print, serve::PortArgs, stop_signal};
use crate::{
    Gateway, Policy,
    call::drain::Stage,
    lab::{demo_traffic::DemoUser, engine::EngineConfig},
    policy::Listen,
};

const MODEL: &str = "simulated";
const LONG_MODEL: &str = "simulated-long";
const CODER_MODEL: &str = "simulated-coder";
/// Each engine's model and extra flags.
const ENGINES: [(&str, &str); 5] = [
    (MODEL, ""),
    (MODEL, ""),
    (MODEL, "--fault reset,after=10,every=25"),
    (LONG_MODEL, "--prefill-rate 6000 --fault status=500,every=20"),
    (CODER_MODEL, "--prefill-rate 20000 --cache-tokens 48k"),
];
/// Each kind of user, the model that it requests, and how many there are.
const USERS: [(DemoUser, &str, usize); 4] = [
    (DemoUser::Chat, MODEL, 14),
    (DemoUser::Help, MODEL, 2),
    (DemoUser::Reports, LONG_MODEL, 4),
    (DemoUser::Agent, CODER_MODEL, 6),
];

#[derive(clap::Args)]
pub struct DemoArgs {
    #[command(flatten)]
    ports: PortArgs,
}

pub async fn run(args: DemoArgs) -> CommandResult {
    let mut engines = Vec::new();
    for (model, flags) in ENGINES {
        let config = EngineConfig::try_parse_from(
            format!("engine --model {model} --half-speed-at 24 {flags}").split_whitespace(),
        )?;
        engines.push(engine::start(Listen::loopback(0), config)?);
    }
    let policy = json!({
        "server": {"listen": address_or_free_port(args.ports.listen, 8080).0, "admin": address_or_free_port(args.ports.admin, 8081).0},
        "pools": {
            "chat": {"backends": engines[..3]},
            "documents": {"backends": engines[3], "models": LONG_MODEL, "concurrency": 2, "retry": {"attempts": 1}},
            "coder": {"backends": engines[4], "models": CODER_MODEL, "queue": {"max_wait": "2m"}, "slo": {"ttft": "30s", "itl": "80ms", "total": "1m"}},
        },
        "identity": {"trusted_from": ["0.0.0.0/0", "::/0"]},
        "tenants": {
            DemoUser::Chat.tenant(): {"priority": "interactive", "limits": {"tokens": "2M/min"}},
            DemoUser::Help.tenant(): {"limits": {"requests": "10/s"}},
            DemoUser::Reports.tenant(): {"limits": {"cost": "1000/day"}},
            DemoUser::Agent.tenant(): {"limits": {"cost": "20000/month"}},
            "default": {"priority": "interactive"},
        },
        "prices": {
            "*": {"input": 0.2, "cached_input": 0.02, "output": 0.8},
            "simulated-*": {"input": 0.6, "cached_input": 0.06, "output": 2.4},
        },
        "limits": {"requests": "1000/s", "tokens": "10M/min"},
        "cache": {"exact": {"ttl": "30s"}},
        "slo": {"ttft": "4s", "itl": "40ms", "total": "8s"},
        "telemetry": {"access_log": false},
    });
    let stop = stop_signal()?;
    let mut policy: Policy = policy.to_string().parse()?;
    Arc::get_mut(&mut policy.settings).ok_or("the policy is shared")?.guest_tenant = Some("default");
    let gateway = Gateway::bind(policy)?;

    let (address, admin) = (gateway.address(), gateway.admin_address());
    let mut users = tokio::task::JoinSet::new();
    for (user, model) in USERS.into_iter().flat_map(|(user, model, count)| std::iter::repeat_n((user, model), count)) {
        users.spawn(user.run(address.to_string().parse()?, model));
    }
    print(&format!(
        r#"Sluicegate is running in front of five simulated engines, with simulated traffic from four tenants, at made-up prices.
Two engines fail now and then, and the coding agents do not all fit in KV memory.

Ask it something:

  curl -iN http://{address}/v1/chat/completions -H 'content-type: application/json' -d '{{"model":"{MODEL}","stream":true,"messages":[{{"role":"user","content":"Hello"}}]}}'

See where its time goes:

  http://{admin}/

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

/// The requested address; otherwise the default port on loopback, or any free port if that one is taken.
fn address_or_free_port(requested: Option<Listen>, default: u16) -> Listen {
    let default = Some(Listen::loopback(default)).filter(|default| TcpListener::bind(default.0).is_ok());
    requested.or(default).unwrap_or(Listen::loopback(0))
}
