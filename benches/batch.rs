//! How much of a fleet a batch gets, and what that costs interactive traffic. The whole stack runs in virtual time, over
//! in-memory pipes, against simulated engines.
//!
//!     cargo bench --bench batch

#![allow(
    dead_code,
    unused_imports,
    clippy::unwrap_used,
    clippy::float_cmp,
    clippy::wildcard_imports,
    reason = "it borrows the tests' helpers"
)]

#[path = "../tests/gateway"]
mod tests {
    pub mod support;
}

use std::sync::Arc;

use sluicegate::testing::SimulatedEngine;

use self::tests::support::*;

const WARM_UP: u64 = 60;
const MEASURED: u64 = 240;

/// Prompts and answers are from half to one and a half times these lengths.
#[derive(Clone, Copy)]
struct Fleet {
    engines: usize,
    seats: u32,
    flags: &'static str,
    prompt: usize,
    output: u32,
}

#[derive(Clone, Copy, Default)]
struct Measured {
    /// Requests that the engines finished.
    per_second: f64,
    /// The mean share of the seats that were taken.
    busy: f64,
    p95_ttft_ms: f64,
    refused: usize,
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() {
    println!("                             batch alone   beside interactive traffic at half of capacity");
    println!("fleet          prompt/output  throughput   p95 TTFT without, with     seats busy  throughput  refused");
    for fleet in [
        Fleet { engines: 4, seats: 16, flags: "", prompt: 500, output: 200 },
        Fleet { engines: 4, seats: 64, flags: "--half-speed-at 64", prompt: 500, output: 200 },
        Fleet { engines: 4, seats: 32, flags: "--half-speed-at 64", prompt: 2000, output: 100 },
        Fleet { engines: 1, seats: 32, flags: "", prompt: 500, output: 200 },
    ] {
        let capacity = fleet.capacity().await;
        let alone = fleet.run(true, 0.0).await;
        let (without, with) = (fleet.run(false, capacity / 2.0).await, fleet.run(true, capacity / 2.0).await);
        println!(
            "{} × {:2} seats {:10}/{:<4} {:10.0}% {:8.0} ms {:5.0} ms {:+6.0}% {:9.0}% {:10.0}% {:8}",
            fleet.engines,
            fleet.seats,
            fleet.prompt,
            fleet.output,
            100.0 * alone.per_second / capacity,
            without.p95_ttft_ms,
            with.p95_ttft_ms,
            100.0 * (with.p95_ttft_ms / without.p95_ttft_ms - 1.0),
            100.0 * with.busy,
            100.0 * with.per_second / capacity,
            with.refused,
        );
    }
}

impl Fleet {
    fn start(self, net: &Net) -> (Vec<String>, Vec<Arc<SimulatedEngine>>) {
        let names = (0..self.engines).map(|number| format!("e{number}"));
        names.map(|name| (name.clone(), net.engine(&name, &format!("--seats {} {}", self.seats, self.flags)))).unzip()
    }

    fn request(self, random: &mut fastrand::Rng, stream: bool) -> Value {
        let (prompt, output) =
            (random.usize(self.prompt / 2..=self.prompt * 3 / 2), random.u32(self.output / 2..=self.output * 3 / 2));
        sized(random, prompt, output, stream)
    }

    /// The requests a second that the engines finish with no gateway, and with twice their seats always in flight.
    async fn capacity(self) -> f64 {
        let (net, mut callers) = (Net::default(), tokio::task::JoinSet::new());
        let (names, engines) = self.start(&net);
        for (seed, name) in (0..).zip(names.iter().flat_map(|name| std::iter::repeat_n(name, 2 * self.seats as usize)))
        {
            let (net, name, mut random) = (net.clone(), name.clone(), fastrand::Rng::with_seed(seed));
            callers.spawn(async move {
                loop {
                    net.ask(&name, "POST", CHAT).body(self.request(&mut random, false).to_string()).await;
                }
            });
        }
        self.observe(&engines).await.per_second
    }

    async fn run(self, has_batch: bool, interactive_rate: f64) -> Measured {
        let (net, mut random) = (Net::default(), fastrand::Rng::with_seed(1));
        let (names, engines) = self.start(&net);
        let site =
            JobSite::start(&net, json!({"pools": {"p": {"backends": names}}, "telemetry": {"access_log": false}}))
                .await;
        if has_batch {
            site.submit((0..15_000).map(|id| line(id, &self.request(&mut random, false))).collect::<String>()).await;
        }
        let ask =
            move |gate: &Gate, random: &mut _| gate.post(CHAT, &self.request(random, true)).priority("interactive");
        let traffic =
            (interactive_rate > 0.0).then(|| offer(&site.gate, interactive_rate, (WARM_UP + MEASURED) as f64, ask));
        let measured = self.observe(&engines).await;
        let Some(traffic) = traffic else { return measured };
        let fates = traffic.await.unwrap_or_default();
        let counted = fates.iter().filter(|fate| fate.sent >= WARM_UP as f64);
        let refused = counted.clone().filter(|fate| fate.status != 200).count();
        Measured { p95_ttft_ms: 1e3 * quantile(counted.map(|fate| fate.first), 0.95), refused, ..measured }
    }

    async fn observe(self, engines: &[Arc<SimulatedEngine>]) -> Measured {
        sleep(secs(WARM_UP)).await;
        let completed = || engines.iter().map(|engine| engine.counts().completed).sum::<u64>();
        let (before, mut running) = (completed(), 0);
        for _ in 0..10 * MEASURED {
            sleep(ms(100)).await;
            running += engines.iter().map(|engine| engine.counts().running).sum::<u32>();
        }
        let seats = self.engines as f64 * f64::from(self.seats);
        let busy = f64::from(running) / (10 * MEASURED) as f64 / seats;
        Measured { per_second: (completed() - before) as f64 / MEASURED as f64, busy, ..Measured::default() }
    }
}
