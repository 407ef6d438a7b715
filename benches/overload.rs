//! Goodput and fairness under overload, over real HTTP, against simulated engines. It takes five minutes.
//!
//!     [SESSIONS=off] cargo bench --bench overload [-- capacity|fairness]

mod rig;

use std::{net::SocketAddr, time::Duration};

use futures_util::future::try_join_all;
use http::Request;
use serde_json::json;
use tokio::{time::sleep, try_join};

use self::rig::{Ask, Fate, Result, Server, offer, poisson, quantile};

/// Answers have from 11 to 31 tokens, so that one holds its slot for a second on average.
const DECODE_RATE: f64 = 20.0;
const TARGET: f64 = 1.0;
const WINDOW: f64 = 10.0;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let only = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    if "capacity".contains(&only) {
        println!("               at 3×: goodput in 10 s        median     at 0.7×:            throughput");
        println!("seats metrics  first   worst   mean          refusal    refused             against direct");
        for seats in [4, 16, 256] {
            let rows = try_join!(capacity(seats, true), capacity(seats, false))?;
            println!("{}\n{}", rows.0, rows.1);
        }
    }
    if "fairness".contains(&only) {
        let slo = "slo: {ttft: 1s}";
        let rows = try_join!(flood(""), flood(slo), shares(""), shares(slo))?;
        println!("\n{}\n{}\n{}\n{}", rows.0, rows.1, rows.2, rows.3);
    }
    Ok(())
}

async fn capacity(seats: u32, has_metrics: bool) -> Result<String> {
    let (slo, capacity) = ("slo: {ttft: 1s}", f64::from(seats));
    let overloaded = Site::start(seats, has_metrics, slo).await?;
    let fates = chats(overloaded.gateway.address, "", 3.0 * capacity, 30.0, 100).await?;
    // The seats' time that went to requests which met the target, so that the luck of the answers' lengths does not count.
    let goodput = [0.0, WINDOW, 2.0 * WINDOW].map(|from| {
        let good = fates.iter().filter(|fate| fate.is_served && fate.first <= TARGET);
        let within = |fate: &Fate| (fate.sent + fate.total).min(from + WINDOW) - (fate.sent + fate.first).max(from);
        100.0 * good.map(|fate| within(fate).max(0.0)).sum::<f64>() / (capacity * WINDOW)
    });
    let refusal = quantile(fates.iter().filter(|fate| !fate.is_served).map(|fate| fate.first), 0.5);

    let (calm, bare) = (Site::start(seats, has_metrics, slo).await?, Site::start(seats, has_metrics, slo).await?);
    let run = |to| chats(to, "", 0.7 * capacity, 40.0, 100);
    let (through, direct) = try_join!(run(calm.gateway.address), run(bare.engine.address))?;
    Ok(format!(
        "{seats:5} {:7}  {:4.0}%   {:4.0}%  {:4.0}%         {:5.2} ms   {:4} of {:<5}       {:.3}×",
        if has_metrics { "yes" } else { "no" },
        goodput[0],
        quantile(goodput, 0.0),
        goodput.iter().sum::<f64>() / 3.0,
        refusal * 1e3,
        refused(&through),
        through.len(),
        throughput(&through) / throughput(&direct),
    ))
}

async fn flood(slo: &str) -> Result<String> {
    let site = Site::start(16, true, &format!("identity: {{}}, tenants: {{default: {{}}}}, {slo}")).await?;
    let run = |tenant, rate| chats(site.gateway.address, tenant, rate, 60.0, 100);
    let (flood, quiet) = try_join!(run("flood", 80.0), run("quiet", 2.0))?;
    Ok(format!(
        "flood at 5×, {slo:15}: the quiet tenant lost {} of {}, with a p95 TTFT of {:.0} ms; the flood lost {} of {}",
        refused(&quiet),
        quiet.len(),
        1e3 * quantile(quiet.iter().map(|fate| fate.first), 0.95),
        refused(&flood),
        flood.len(),
    ))
}

async fn shares(slo: &str) -> Result<String> {
    const TENANTS: [(&str, f64, usize); 3] = [("a", 1.0, 100), ("b", 2.0, 800), ("c", 4.0, 300)];
    let tenants = TENANTS.map(|(name, weight, _)| format!("{name}: {{weight: {weight}}}")).join(", ");
    let site = Site::start(16, true, &format!("identity: {{}}, tenants: {{{tenants}}}, {slo}")).await?;
    let traffic = TENANTS.map(|(name, _, prompt)| chats(site.gateway.address, name, 32.0, 60.0, prompt));
    let served = |fates: &Vec<Fate>| {
        let backlogged = fates.iter().filter(|fate| (5.0..60.0).contains(&(fate.sent + fate.first)));
        backlogged.map(|fate| fate.tokens("/total_tokens")).sum()
    };
    let tokens: Vec<f64> = try_join_all(traffic).await?.iter().map(served).collect();
    let for_each_weight = tokens.iter().sum::<f64>() / TENANTS.iter().map(|tenant| tenant.1).sum::<f64>();
    let shares: Vec<_> = tokens.iter().map(|tokens| format!("{:.3}", tokens / for_each_weight)).collect();
    Ok(format!("weights 1:2:4, {slo:15}: tokens were shared {}", shares.join(" : ")))
}

/// An engine, and a gateway in front of it.
struct Site {
    engine: Server,
    gateway: Server,
}

impl Site {
    async fn start(seats: u32, has_metrics: bool, sections: &str) -> Result<Self> {
        let metrics = if has_metrics { "" } else { "--no-metrics" };
        let engine =
            Server::engine(&format!("--seats {seats} --prefill-rate 100000 --decode-rate {DECODE_RATE} {metrics}"))?;
        let sessions = std::env::var("SESSIONS").unwrap_or_else(|_| "auto".to_owned());
        let pool = format!("{{backends: '{}', sessions: {sessions}}}", engine.address);
        let gateway = Server::gateway(&format!("{{pools: {{p: {pool}}}, {sections}}}"))?;
        sleep(Duration::from_millis(200)).await;
        Ok(Self { engine, gateway })
    }
}

/// The same arguments give the same traffic. No two prompts share a prefix.
async fn chats(to: SocketAddr, tenant: &str, per_second: f64, seconds: f64, prompt_tokens: usize) -> Result<Vec<Fate>> {
    let mut random = fastrand::Rng::with_seed(twox_hash::XxHash3_64::oneshot(tenant.as_bytes()));
    let times = poisson(per_second, random.u64(..)).take_while(|at| *at < seconds);
    offer(times.map(|at| {
        let text = format!("{:016x}{}", random.u64(..), "word".repeat(prompt_tokens - 9));
        let body = json!({
            "messages": [{"role": "user", "content": text}],
            "max_tokens": random.u32(11..=31),
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let request = Request::post("/v1/chat/completions").header("x-tenant", tenant).body(body.to_string().into())?;
        Ok(Ask { at, to, request })
    }))
    .await
}

fn refused(fates: &[Fate]) -> usize {
    fates.iter().filter(|fate| !fate.is_served).count()
}

fn throughput(fates: &[Fate]) -> f64 {
    let tokens: f64 = fates.iter().map(|fate| fate.tokens("/completion_tokens")).sum();
    tokens / quantile(fates.iter().map(|fate| fate.sent + fate.total), 1.0)
}
