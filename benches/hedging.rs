//! Hedging, over real HTTP, against ten simulated engines of which one prefills twenty times more slowly.
//!
//!     cargo bench --bench hedging

mod rig;

use std::time::Duration;

use futures_util::future::try_join_all;
use http::Request;
use serde_json::json;
use tokio::time::sleep;

use self::rig::{Ask, Result, Server, offer, poisson, quantile};

const REQUESTS: usize = 1500;
/// Shows what hedging does alone.
const KEPT: &str = "breaker: {slow_factor: 0}";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let settings = [
        KEPT.to_owned(),
        format!("{KEPT}, retry: {{hedge_after: 150ms}}"),
        String::new(),
        "retry: {hedge_after: 150ms}".to_owned(),
        "retry: {hedge_after: p95}".to_owned(),
    ];
    println!("{:56} TTFT ms: p50     p99   engine calls for each request", "");
    for row in try_join_all(settings.iter().map(|settings| run(settings))).await? {
        println!("{row}");
    }
    Ok(())
}

async fn run(settings: &str) -> Result<String> {
    let engine = |index| Server::engine(if index == 0 { "--prefill-rate 500" } else { "--prefill-rate 10000" });
    let engines = (0..10).map(engine).collect::<Result<Vec<_>>>()?;
    let backends: Vec<_> = engines.iter().map(|engine| engine.address.to_string()).collect();
    let gateway = Server::gateway(&format!("pools: {{p: {{backends: {backends:?}, {settings}}}}}"))?;
    sleep(Duration::from_secs(1)).await;

    let mut random = fastrand::Rng::with_seed(1);
    let asks = poisson(15.0, 1).take(REQUESTS).map(|at| {
        let prompt = format!("{:016x}{}", random.u64(..), "word".repeat(random.usize(300..700)));
        let body = json!({"prompt": prompt, "max_tokens": 10, "stream": true}).to_string();
        Ok(Ask { at, to: gateway.address, request: Request::post("/v1/completions").body(body.into())? })
    });
    let fates = offer(asks).await?;
    if !fates.iter().all(|fate| fate.is_served) {
        return Err("a request was refused".into());
    }
    let calls: f64 = engines.iter().map(|engine| engine.metric("simulated:requests_total")).sum::<Result<_>>()?;
    let [p50, p99] = [0.5, 0.99].map(|share| 1e3 * quantile(fates.iter().map(|fate| fate.first), share));
    let name = if settings.is_empty() { "the defaults" } else { settings };
    Ok(format!("{name:56} {p50:12.0} {p99:7.0}   {:.3}", calls / REQUESTS as f64))
}
