//! The CPU that a request and a streamed event cost in Sluicegate and in nginx, in one run.
//!
//! The proxy has the first core to itself, and the load and the backend share the second. The
//! contenders alternate, because absolute figures drift more between runs than ratios do within one.
//! It needs Linux, two cores, `taskset` and `nginx`.
//!
//!     cargo bench --bench cost

mod backend;
mod load;
mod proxy;

use std::{error::Error, process::Command, time::Duration};

use self::{load::Load, proxy::Proxy};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_secs(2);
const LOADS: [(&str, Load); 3] = [
    ("1 KB request", Load::Requests { bytes: 1000 }),
    ("64 KB request", Load::Requests { bytes: 64_000 }),
    ("streamed event", Load::Events),
];

const CACHED: [(&str, Load); 3] = [
    ("1 KB cache hit", Load::Repeats { bytes: 1000 }),
    ("64 KB cache hit", Load::Repeats { bytes: 64_000 }),
    ("1 KB cache miss", Load::Requests { bytes: 1000 }),
];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let pinned = Command::new("taskset").args(["-apc", "1", &std::process::id().to_string()]).output()?;
    if !pinned.status.success() {
        return Err("the benchmark needs two cores".into());
    }
    let backend = backend::start().await?;
    let (nginx, sluicegate) = (Proxy::nginx(backend).await?, Proxy::sluicegate(backend, "{}").await?);
    let caching = Proxy::sluicegate(backend, "{exact: {}}").await?;
    let only = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();

    println!("CPU in µs: the median of {ROUNDS} rounds, and the range of the rounds' ratios\n");
    println!("{:16} {:>8} {:>11} {:>7}", "", "nginx", "sluicegate", "ratio");
    for (name, load) in LOADS.into_iter().filter(|(name, _)| name.contains(&only)) {
        compare(name, load, &nginx, &sluicegate).await?;
    }
    println!("\n{:16} {:>8} {:>11} {:>7}", "", "no cache", "exact cache", "ratio");
    for (name, load) in CACHED.into_iter().filter(|(name, _)| name.contains(&only)) {
        compare(name, load, &sluicegate, &caching).await?;
    }
    Ok(())
}

async fn compare(name: &str, load: Load, first: &Proxy, second: &Proxy) -> Result<()> {
    let (mut theirs, mut ours, mut ratios) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..=ROUNDS {
        let pair = (cost(first, load).await?, cost(second, load).await?);
        // The first round only warms up.
        if round > 0 {
            theirs.push(pair.0);
            ours.push(pair.1);
            ratios.push(pair.1 / pair.0);
        }
    }
    let (theirs, ours, ratio) = (median(&mut theirs), median(&mut ours), median(&mut ratios));
    println!("{name:16} {theirs:8.1} {ours:11.1} {ratio:6.2}×  ({:.2} to {:.2})", ratios[0], ratios[ROUNDS - 1]);
    Ok(())
}

/// Microseconds of the proxy's CPU for each unit of `load`.
async fn cost(proxy: &Proxy, load: Load) -> Result<f64> {
    let before = proxy.cpu()?;
    let units = load.run(proxy.address, ROUND).await?;
    Ok(proxy.cpu()?.saturating_sub(before).as_secs_f64() * 1e6 / units as f64)
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
