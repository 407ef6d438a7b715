//! Prefix hits and time to first token over real HTTP, against eight simulated engines, beside SMG and nginx.
//!
//! `FOLDER` holds `mooncake-conversation.jsonl` and `mooncake-synthetic.jsonl`. `smg` and `nginx` must be on
//! the path. A filter, such as `agents` or `"agents 4"`, picks rows by their workload and sidecars.
//!
//!     cargo bench --bench routing -- FOLDER [FILTER]

mod rig;

use std::{net::SocketAddr, process::Command, time::Duration};

use clap::Parser;
use futures_util::future::try_join_all;
use http::Request;
use serde_json::Value;
use sluicegate::testing::{EngineCapacity, SimulationWorkload, WorkloadArgs};
use tokio::time::sleep;

use self::rig::{Ask, Peer, Result, SLUICEGATE, Server, offer, quantile, serving};

const ENGINES: usize = 8;
const PREFILL_BOUND: &str = "--requests 1900 --load 0.55 --output-tokens 4";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Router {
    Sluicegate,
    SessionsOff,
    LeastLoaded,
    Smg,
    RoundRobin,
}

struct Scenario {
    name: &'static str,
    /// As `sluicegate simulate` takes them.
    traffic: Vec<String>,
    engine: &'static str,
    /// The engines' speed is set so that it takes this long.
    seconds: f64,
    sidecars: &'static [usize],
    routers: &'static [Router],
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    source: WorkloadArgs,
    #[command(flatten)]
    capacity: EngineCapacity,
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

fn scenarios(folder: &str) -> [Scenario; 5] {
    let usual = |name, traffic: &str| Scenario {
        name,
        traffic: words(&format!("{PREFILL_BOUND} {traffic}")),
        engine: "--seats 256 --cache-tokens 512000",
        seconds: 18.0,
        sidecars: &[1, 4, 16],
        routers: &[Router::Sluicegate, Router::SessionsOff, Router::Smg, Router::RoundRobin],
    };
    let traced = |name, file| {
        let mut scenario = usual(name, "--poisson --trace");
        scenario.traffic.push(format!("{folder}/mooncake-{file}.jsonl"));
        scenario
    };
    let routers = &[Router::Sluicegate, Router::LeastLoaded];
    [
        traced("conversation", "conversation"),
        traced("documents", "synthetic"),
        Scenario { engine: "--seats 256 --cache-tokens 153600", ..usual("agents", "--workload agents") },
        Scenario { sidecars: &[1, 4], routers, ..usual("unshared", "--workload unshared") },
        Scenario {
            name: "decode",
            traffic: words("--workload decode --requests 1000 --load 0.8"),
            engine: "--seats 16 --half-speed-at 16",
            seconds: 40.0,
            sidecars: &[1, 4],
            routers,
        },
    ]
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let mut arguments = std::env::args().skip(1).filter(|argument| !argument.starts_with('-'));
    let folder = arguments.next().ok_or("usage: cargo bench --bench routing -- FOLDER [FILTER]")?;
    let only = arguments.next().unwrap_or_default();

    println!(
        "workload, sidecars  router       hits  of pooled  TTFT ms: mean     p99  total ms  refused  hits by `simulate`"
    );
    for scenario in scenarios(&folder) {
        let (engine, workload) = scenario.scaled()?;
        for &sidecars in scenario.sidecars {
            let row = format!("{} {sidecars} ", scenario.name);
            for &router in scenario.routers.iter().filter(|_| row.contains(&only)) {
                let (hits, figures) = run(&engine, &workload, router, sidecars).await?;
                let foreseen =
                    if router == Router::Sluicegate { scenario.simulate(&engine, sidecars)? } else { String::new() };
                let (name, pooled) = (format!("{router:?}"), 100.0 * hits / workload.pooled_hit_rate.max(f64::EPSILON));
                println!("{row:19} {name:11} {:4.1}% {pooled:9.0}% {figures}  {foreseen}", 100.0 * hits);
            }
        }
    }
    Ok(())
}

impl Scenario {
    /// The engines' flags, and the requests.
    fn scaled(&self) -> Result<(String, SimulationWorkload)> {
        let at = |speed: f64| -> Result<_> {
            let (prefill, decode) = (10_000.0 * speed, 50.0 * speed);
            let engine = format!("{} --block-tokens 256 --prefill-rate {prefill} --decode-rate {decode}", self.engine);
            let flags = Flags::try_parse_from([words("bench"), self.traffic.clone(), words(&engine)].concat())?;
            Ok((engine, flags.source.workload(ENGINES, &flags.capacity)?))
        };
        at(at(1.0)?.1.seconds() / self.seconds)
    }

    fn simulate(&self, engine: &str, sidecars: usize) -> Result<String> {
        let flags = words(&format!("simulate --format json --engines {ENGINES} --sidecars {sidecars} {engine}"));
        let report: Value =
            serde_json::from_slice(&Command::new(SLUICEGATE).args(flags).args(&self.traffic).output()?.stdout)?;
        Ok(format!("{:.1}%", 100.0 * report["strategies"][0]["hit_rate"].as_f64().ok_or("no hit rate")?))
    }
}

/// The hit rate, and the other figures as text.
async fn run(engine: &str, workload: &SimulationWorkload, router: Router, sidecars: usize) -> Result<(f64, String)> {
    let engines = (0..ENGINES).map(|_| Server::engine(engine)).collect::<Result<Vec<_>>>()?;
    let backends: Vec<SocketAddr> = engines.iter().map(|engine| engine.address).collect();
    let sidecars = try_join_all((0..sidecars).map(|_| start(router, &backends))).await?;
    try_join_all(sidecars.iter().map(|sidecar| serving(sidecar.address))).await?;
    sleep(Duration::from_secs(if router == Router::Smg { 3 } else { 1 })).await;

    let asks = workload.requests.iter().map(|row| {
        let (path, body) = row.render(workload.block_tokens);
        Ok(Ask {
            at: row.at,
            to: sidecars[row.sidecar % sidecars.len()].address,
            request: Request::post(path).body(body.into())?,
        })
    });
    let fates = offer(asks.collect::<Vec<_>>()).await?;
    let served = || fates.iter().filter(|fate| fate.is_served);
    let sum = |value: fn(&rig::Fate) -> f64| served().map(value).sum::<f64>();
    let count = served().count();
    let figures = format!(
        "{:14.1} {:7.0} {:9.0} {:8}",
        1e3 * sum(|fate| fate.first) / count as f64,
        1e3 * quantile(served().map(|fate| fate.first), 0.99),
        1e3 * sum(|fate| fate.total) / count as f64,
        fates.len() - count,
    );
    let cached = sum(|fate| fate.tokens("/prompt_tokens_details/cached_tokens"));
    Ok((cached / sum(|fate| fate.tokens("/prompt_tokens")), figures))
}

async fn start(router: Router, backends: &[SocketAddr]) -> Result<Server> {
    let list = backends.iter().map(ToString::to_string).collect::<Vec<_>>();
    match router {
        Router::Sluicegate => Server::gateway(&format!("pools: {{p: {{backends: {list:?}}}}}")),
        Router::LeastLoaded => Server::gateway(&format!("pools: {{p: {{backends: {list:?}, routing: least_loaded}}}}")),
        Router::SessionsOff => Server::gateway(&format!("pools: {{p: {{backends: {list:?}, sessions: off}}}}")),
        Router::Smg => Peer::Smg.start(backends).await,
        Router::RoundRobin => Peer::Nginx.start(backends).await,
    }
}
