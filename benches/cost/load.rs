//! Puts contenders under a load in turn, and compares the CPU that it costs them.

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use crate::{
    backend,
    caller::Caller,
    contender::Contender,
    rig::{Result, quantile},
};

const ROUNDS: usize = 11;
const ROUND: Duration = Duration::from_millis(600);
const CONNECTIONS: u32 = 32;
const STREAMS: u32 = 200;

#[derive(Clone, Copy)]
pub enum Load {
    /// Chat requests of this many bytes, not streamed, back to back on each connection.
    Requests(usize),
    /// The same one each time, which a cache may answer.
    Repeats(usize),
    /// Streams at 50 events a second each. Their requests' cost is counted with the events'.
    Events,
}

impl Load {
    /// Prints each contender's median, and its ratios to the first contender's figure of the same round.
    pub async fn compare(self, title: &str, contenders: &[Contender]) -> Result<()> {
        let mut costs = vec![Vec::new(); contenders.len()];
        for round in 0..=ROUNDS {
            for (contender, costs) in contenders.iter().zip(&mut costs) {
                let cost = self.cost(contender).await.map_err(|error| format!("{}: {error}", contender.name))?;
                // The first round only warms up.
                costs.extend((round > 0).then_some(cost));
            }
        }
        println!("\n{title:20} {:>10} {:>8} {:>7}  range", "µs of CPU", "more", "ratio");
        for (contender, own) in contenders.iter().zip(&costs) {
            let pairs = || own.iter().zip(&costs[0]);
            let [least, ratio, most] = [0.0, 0.5, 1.0].map(|share| quantile(pairs().map(|(a, b)| a / b), share));
            let (cost, more) = (quantile(own.iter().copied(), 0.5), quantile(pairs().map(|(a, b)| a - b), 0.5));
            println!("  {:18} {cost:10.1} {more:8.1} {ratio:6.2}×  {least:.2} to {most:.2}", contender.name);
        }
        Ok(())
    }

    /// Microseconds of CPU for each request or event.
    async fn cost(self, contender: &Contender) -> Result<f64> {
        let (count, bytes) = match self {
            Self::Requests(bytes) | Self::Repeats(bytes) => (CONNECTIONS, bytes),
            Self::Events => (STREAMS, 1000),
        };
        let callers = try_join_all((0..count).map(|_| Caller::connect(contender.server.address, bytes))).await?;
        let (before, until) = (contender.server.cpu()?, Instant::now() + ROUND);
        let tasks = (0..).zip(callers).map(|(index, mut caller)| {
            caller.tenants = contender.tenants;
            tokio::spawn(self.run(caller, backend::GAP * index / count, until))
        });
        let served = try_join_all(tasks).await?.into_iter().sum::<Result<usize>>()?;
        // Spans and log lines leave a little later.
        sleep(Duration::from_millis(250)).await;
        Ok(contender.server.cpu()?.saturating_sub(before).as_secs_f64() * 1e6 / served as f64)
    }

    /// `delay` spreads the streams' events over time, as unrelated callers' would be.
    async fn run(self, mut caller: Caller, delay: Duration, until: Instant) -> Result<usize> {
        if matches!(self, Self::Events) {
            sleep(delay).await;
            return caller.stream().await.map(|_| backend::EVENTS);
        }
        let mut served = 0;
        while Instant::now() < until {
            caller.ask(if matches!(self, Self::Repeats(_)) { 0 } else { fastrand::u64(..) }).await?;
            served += 1;
        }
        Ok(served)
    }
}
