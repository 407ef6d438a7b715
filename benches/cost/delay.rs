//! The time that a proxy adds: to a lone request, to streams beside a huge body, and before it is ready.

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpStream},
    process::{Command, Stdio},
    time::Duration,
};

use tempfile::NamedTempFile;
use tokio::time::{Instant, sleep};

use crate::{
    backend,
    caller::Caller,
    contender::{self, Contender, Extras},
    rig::{Result, free_address, quantile},
};

/// The latency that each contender adds to a direct request, with one request in flight at a time.
pub async fn latency(backend: SocketAddr, contenders: &[Contender], bytes: usize, count: usize) -> Result<()> {
    let mut callers = vec![(Caller::connect(backend, bytes).await?, Vec::new())];
    for contender in contenders {
        callers.push((Caller::connect(contender.server.address, bytes).await?, Vec::new()));
    }
    for _ in 0..count / 20 {
        for (caller, times) in &mut callers {
            for _ in 0..20 {
                let sent = Instant::now();
                caller.ask(fastrand::u64(..)).await?;
                times.push(sent.elapsed().as_secs_f64() * 1e6);
            }
        }
    }
    println!("\n{:20} {:>8} {:>8}", format!("µs added to {} KB", bytes / 1000), "p50", "p99");
    for (contender, (_, times)) in contenders.iter().zip(&callers[1..]) {
        let added = |share| quantile(times.iter().copied(), share) - quantile(callers[0].1.iter().copied(), share);
        println!("  {:18} {:8.0} {:8.0}", contender.name, added(0.5), added(0.99));
    }
    Ok(())
}

/// Head-of-line blocking: the worst delay to a stream's events, alone and while 30 MB bodies are sent back to back.
pub async fn stall(contenders: &[Contender]) -> Result<()> {
    println!("\n{:20} {:>8} {:>14}", "ms late, at worst", "alone", "beside 30 MB");
    for contender in contenders {
        let address = contender.server.address;
        let (mut reader, mut sender) =
            (Caller::connect(address, 1000).await?, Caller::connect(address, 30_000_000).await?);
        let (mut alone, mut beside) = (Vec::new(), Vec::new());
        for _ in 0..5 {
            alone.push(reader.stream().await?);
            let flood = async {
                let until = Instant::now() + Duration::from_millis(1500);
                while Instant::now() < until {
                    sender.ask(fastrand::u64(..)).await?;
                }
                Ok(())
            };
            beside.push(tokio::try_join!(reader.stream(), flood)?.0);
        }
        let late = |gaps: &[Duration]| {
            quantile(gaps.iter().map(|gap| gap.saturating_sub(backend::EVENT_INTERVAL).as_secs_f64() * 1e3), 0.5)
        };
        println!("  {:18} {:8.1} {:14.1}", contender.name, late(&alone), late(&beside));
    }
    Ok(())
}

/// The time from starting the process to its first 200 on `/readyz`.
pub async fn start_up(backend: SocketAddr) -> Result<()> {
    println!("\n{:20} {:>8} {:>8}", "ms until ready", "median", "worst");
    for tenants in [0, 100, 10_000] {
        let (mut file, mut times) = (NamedTempFile::new()?, Vec::new());
        file.write_all(Extras { tenants, ..Extras::default() }.policy(backend).as_bytes())?;
        for _ in 0..21 {
            let (admin, began) = (free_address()?, Instant::now());
            let mut serve = Command::new(contender::program());
            serve.args(["serve", "--listen", "0", "--admin", &admin.to_string(), "--policy"]).arg(file.path());
            let mut child = serve.stderr(Stdio::null()).spawn()?;
            while !is_ready(admin).unwrap_or(false) {
                if child.try_wait()?.is_some() || began.elapsed() > Duration::from_secs(10) {
                    return Err(child.kill().map_or_else(Into::into, |()| "the gateway did not become ready".into()));
                }
                sleep(Duration::from_millis(1)).await;
            }
            times.push(began.elapsed().as_secs_f64() * 1e3);
            child.kill().and_then(|()| child.wait())?;
        }
        let [median, worst] = [0.5, 1.0].map(|share| quantile(times.iter().copied(), share));
        println!("  {:18} {median:8.1} {worst:8.1}", format!("{tenants} tenants"));
    }
    Ok(())
}

fn is_ready(admin: SocketAddr) -> io::Result<bool> {
    let mut stream = TcpStream::connect(admin)?;
    stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n")?;
    Ok(io::read_to_string(stream)?.starts_with("HTTP/1.0 200"))
}
