//! What a request and a streamed event cost in Sluicegate and in its peers, in one run.
//!
//! The proxy has the first core to itself, and the load and the backend share the second. The
//! contenders alternate, because absolute figures drift more between runs than ratios do within one.
//! It needs Linux, two cores and `taskset`.
//!
//!     cargo bench --bench cost -- [PART]... [PEER]...

mod agent;
mod backend;
mod bare;
mod caller;
mod contender;
mod delay;
mod load;
#[path = "../rig/mod.rs"]
mod rig;
#[expect(clippy::unwrap_used, reason = "it is one of the tests' helpers")]
#[path = "../../tests/gateway/support/issuer.rs"]
mod signing;
mod teams;

use std::net::SocketAddr;

use futures_util::future::try_join_all;

use self::{
    caller::Caller,
    contender::{Contender, Extras},
    load::Load,
    rig::{Peer, Result, pin},
};

/// The gateway's allocator, so that the bare proxy is a fair baseline.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PARTS: [&str; 14] = [
    "1kb",
    "64kb",
    "1mb",
    "agent",
    "events",
    "latency",
    "memory",
    "stall",
    "start",
    "telemetry",
    "tenants",
    "teams",
    "cache",
    "workers",
];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if let Ok(backend) = std::env::var("BARE_PROXY_TO") {
        return bare::serve(backend.parse()?).await;
    }
    let words: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let known = [&PARTS[..], &Peer::ALL.map(Peer::name)].concat();
    if let Some(word) = words.iter().find(|word| !known.contains(&word.as_str())) {
        return Err(format!("`{word}` is none of {}", known.join(", ")).into());
    }
    pin(std::process::id(), "1")?;
    rlimit::increase_nofile_limit(u64::MAX)?;
    let (backend, peers) = (backend::start()?, select(&Peer::ALL, Peer::name, &words));
    for part in select(&PARTS, |part| part, &words) {
        run(part, backend, &peers).await?;
    }
    Ok(())
}

/// The items of `all` that `words` name, or every item if they name none.
fn select<T: Copy>(all: &[T], name: impl Fn(T) -> &'static str, words: &[String]) -> Vec<T> {
    let some: Vec<T> = all.iter().copied().filter(|one| words.iter().any(|word| word == name(*one))).collect();
    if some.is_empty() { all.to_vec() } else { some }
}

async fn run(part: &str, backend: SocketAddr, peers: &[Peer]) -> Result<()> {
    let plain = Extras::default();
    let everyone = || Contender::all(backend, plain, peers);
    let ours = |list: Vec<(&'static str, Extras)>| {
        try_join_all(list.into_iter().map(|(name, extras)| Contender::sluicegate(name, backend, extras)))
    };
    match part {
        "1kb" => Load::Requests(1000).compare("1 KB request", &everyone().await?).await,
        "64kb" => Load::Requests(64_000).compare("64 KB request", &everyone().await?).await,
        "1mb" => Load::Requests(1_000_000).compare("1 MB request", &everyone().await?).await,
        "agent" => Load::AgentTurns.compare("400 KB agent turn", &everyone().await?).await,
        "events" => Load::Events.compare("Streamed event", &everyone().await?).await,
        "latency" => {
            for (bytes, count) in [(1000, 4000), (64_000, 2000), (1_000_000, 400)] {
                delay::latency(backend, &everyone().await?, bytes, count).await?;
            }
            Ok(())
        }
        "memory" => memory(Contender::all(backend, Extras { concurrency: Some(2000), ..plain }, peers).await?).await,
        "stall" => delay::stall(&Contender::all(backend, plain, &[Peer::Nginx]).await?).await,
        "start" => delay::start_up(backend).await,
        "telemetry" => {
            let (log, tracing) = (Extras { access_log: true, ..plain }, Extras { tracing: true, ..plain });
            let all = ours(vec![("neither", plain), ("access log", log), ("tracing", tracing)]).await?;
            Load::Requests(1000).compare("1 KB request", &all).await
        }
        "tenants" => {
            let [few, many] = [10, 10_000].map(|tenants| Extras { tenants, ..plain });
            let all = ours(vec![("10 tenants", few), ("10,000 tenants", many)]).await?;
            Load::Requests(1000).compare("1 KB request", &all).await
        }
        "teams" => {
            let keys = Contender::sluicegate("plain keys", backend, Extras { tenants: teams::COUNT, ..plain }).await?;
            let folder = tempfile::tempdir()?;
            Load::Requests(1000).compare("1 KB request", &[keys, teams::contender(backend, folder.path()).await?]).await
        }
        "cache" => {
            let all = ours(vec![("no cache", plain), ("exact cache", Extras { cache: true, ..plain })]).await?;
            Load::Repeats(1000).compare("1 KB hit", &all).await?;
            Load::Repeats(64_000).compare("64 KB hit", &all).await?;
            Load::Requests(1000).compare("1 KB miss", &all).await
        }
        _ => {
            let all = ours(vec![("1 worker", plain), ("2 workers", Extras { workers: Some(2), ..plain })]).await?;
            let spread = all.into_iter().map(|one| Ok(Contender { server: one.server.pinned("0,1")?, ..one }));
            Load::Requests(1000).compare("1 KB, on both cores", &spread.collect::<Result<Vec<_>>>()?).await
        }
    }
}

async fn memory(contenders: Vec<Contender>) -> Result<()> {
    println!("\n{:20} {:>8} {:>14}", "MiB resident", "idle", "2,000 streams");
    for Contender { name, server, .. } in contenders {
        let idle = server.resident_memory()?;
        let hold = async |_| {
            let mut caller = Caller::connect(server.address, 1000).await?;
            caller.open_slow_stream().await.map(|stream| (caller, stream))
        };
        let mut streams = Vec::new();
        for _ in 0..4 {
            streams.extend(try_join_all((0..500).map(hold)).await.map_err(|error| format!("{name}: {error}"))?);
        }
        println!("  {name:18} {idle:8.1} {:14.1}", server.resident_memory()?);
    }
    Ok(())
}
