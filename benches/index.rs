//! What prefix routing costs: the time of a decision, and the memory after a million distinct prompts.
//!
//!     cargo bench --bench index

mod rig;

use std::{collections::HashSet, net::SocketAddr, time::Instant};

use futures_util::future::try_join_all;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use sluicegate::testing::{PoolScheduler, ScannedPrompt};
use tokio::net::TcpStream;

use self::rig::{Result, Server, quantile};

const BACKENDS: usize = 256;
const TOKENS: usize = 100_000;
const CALLERS: usize = 16;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    println!("A prompt of {TOKENS} tokens over {BACKENDS} backends, in µs: the median and the 99th percentile");
    decisions("never seen", |number| format!("{number:08}{}", "word".repeat(TOKENS - 2)))?;
    decisions("held by one", |number| format!("{:08}{}", number / 2, "word".repeat(TOKENS - 2)))?;
    decisions("held by all", |number| format!("{}{number:08}", "word".repeat(TOKENS - 2)))?;
    memory().await
}

fn decisions(name: &str, text: impl Fn(usize) -> String) -> Result<()> {
    let backends: Vec<_> = (0..BACKENDS).map(|index| format!("gpu-{index}")).collect();
    let mut scheduler =
        PoolScheduler::new(&format!("pools: {{p: {{backends: {backends:?}, concurrency: 1000}}}}").parse()?);
    let (mut reading, mut deciding, mut used) = (Vec::new(), Vec::new(), HashSet::new());
    for number in 0..8000 {
        let body = format!(r#"{{"prompt":"{}"}}"#, text(number));
        let started = Instant::now();
        let prompt = ScannedPrompt::read("/v1/completions", &body)?;
        let read = Instant::now();
        let backend = scheduler.route(&prompt, TOKENS as f64);
        // By then the index is full, and every backend is in use.
        if used.len() == BACKENDS && number >= 6000 {
            reading.push((read - started).as_secs_f64() * 1e6);
            deciding.push(read.elapsed().as_secs_f64() * 1e6);
        }
        used.insert(backend.ok_or("a request was not routed")?);
    }
    let spread = |times: &[f64]| [0.5, 0.99].map(|share| format!("{:4.0}", quantile(times.to_vec(), share))).join(" ");
    println!("{name:12} the decision {}    reading and hashing the body {}", spread(&deciding), spread(&reading));
    Ok(())
}

async fn memory() -> Result<()> {
    let engines = (0..8)
        .map(|_| Server::engine("--prefill-rate inf --cache-tokens 0 --seats 256"))
        .collect::<Result<Vec<_>>>()?;
    let backends: Vec<_> = engines.iter().map(|engine| engine.address.to_string()).collect();
    let gateway = Server::gateway(&format!("pools: {{p: {{backends: {backends:?}}}}}"))?;
    println!("\nDistinct prompts of 1 KB over 8 backends, and the gateway's resident memory");
    for step in 0..=10 {
        println!("{:9} {:5.1} MiB", step * 100_000, gateway.resident_memory()?);
        if step < 10 {
            try_join_all((0..CALLERS).map(|_| ask(gateway.address, 100_000 / CALLERS))).await?;
        }
    }
    Ok(())
}

async fn ask(address: SocketAddr, count: usize) -> Result<()> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    for _ in 0..count {
        let body = format!(r#"{{"max_tokens":1,"prompt":"{:032x}{}"}}"#, fastrand::u128(..), "word".repeat(242));
        sender.ready().await?;
        let request =
            Request::post("/v1/completions").header("host", "bench").body(Full::<bytes::Bytes>::from(body))?;
        let response = sender.send_request(request).await?;
        if response.status() != 200 {
            return Err(format!("a request was answered {}", response.status()).into());
        }
        response.into_body().collect().await?;
    }
    Ok(())
}
