//! Applies the same load to each contender in turn, and compares their CPU time.

use std::{net::SocketAddr, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use crate::{
    backend,
    caller::Caller,
    contender::Contender,
    rig::{Result, quantile},
};

const ROUNDS: usize = 11;
const ROUND_DURATION: Duration = Duration::from_millis(600);
const CONNECTIONS: u32 = 32;
const STREAMS: u32 = 200;

#[derive(Clone, Copy)]
pub enum Load {
    /// Chat requests of this many bytes, not streamed, back to back on each connection.
    Requests(usize),
    /// The same request each time, which a cache may answer.
    Repeats(usize),
    /// A coding agent's turns, back to back. Each connection has its own conversation, and varies only the last message.
    AgentTurns,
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
            let [min, ratio, max] = [0.0, 0.5, 1.0].map(|share| quantile(pairs().map(|(a, b)| a / b), share));
            let (cost, more) = (quantile(own.iter().copied(), 0.5), quantile(pairs().map(|(a, b)| a - b), 0.5));
            println!("  {:18} {cost:10.1} {more:8.1} {ratio:6.2}×  {min:.2} to {max:.2}", contender.name);
        }
        Ok(())
    }

    /// Microseconds of CPU for each request or event.
    async fn cost(self, contender: &Contender) -> Result<f64> {
        let count = if matches!(self, Self::Events) { STREAMS } else { CONNECTIONS };
        let callers = try_join_all((0..count).map(|index| self.connect(contender.server.address, index))).await?;
        let (before, until) = (contender.server.cpu()?, Instant::now() + ROUND_DURATION);
        let tasks = (0..).zip(callers).map(|(index, mut caller)| {
            caller.keys = contender.keys.clone();
            tokio::spawn(self.run(caller, backend::EVENT_INTERVAL * index / count, until))
        });
        let served = try_join_all(tasks).await?.into_iter().sum::<Result<usize>>()?;
        // Spans and log lines are written in the background, and their CPU time counts too.
        sleep(Duration::from_millis(250)).await;
        Ok(contender.server.cpu()?.saturating_sub(before).as_secs_f64() * 1e6 / served as f64)
    }

    async fn connect(self, address: SocketAddr, index: u32) -> Result<Caller> {
        match self {
            Self::Requests(bytes) | Self::Repeats(bytes) => Caller::connect(address, bytes).await,
            Self::AgentTurns => Caller::connect_agent(address, index.into()).await,
            Self::Events => Caller::connect(address, 1000).await,
        }
    }

    /// Returns the number of requests or events served. `delay` spreads the streams' events over time, as unrelated callers' would be.
    async fn run(self, mut caller: Caller, delay: Duration, until: Instant) -> Result<usize> {
        if matches!(self, Self::Events) {
            sleep(delay).await;
            return caller.stream().await.map(|_| backend::EVENTS_PER_STREAM);
        }
        let mut served = 0;
        while Instant::now() < until {
            caller.ask(if matches!(self, Self::Repeats(_)) { 0 } else { fastrand::u64(..) }).await?;
            served += 1;
        }
        Ok(served)
    }
}
