//! The load generator of `sluicegate bench`: measures an OpenAI-compatible endpoint at a series of load levels.

mod agents;
mod calibration;
mod client;
mod conversation;
mod html;
mod load;
mod prompts;
mod report;
pub mod table;
#[cfg(test)]
mod tests;
mod text;

use std::sync::Arc;

use tokio::time::Instant;

use self::report::{EndpointResults, LevelResult};
pub use self::{
    agents::AgentLoad,
    client::{BenchClient, BenchClientState},
    conversation::ConversationShape,
    load::LoadLevel,
    prompts::PromptSource,
    report::BenchReport,
};
use crate::policy::Slo;

const WARM_UP_REQUESTS: usize = 2;
const BASELINE_REQUESTS: usize = 5;

/// The endpoints to measure, and the load levels to measure them at.
pub struct Benchmark {
    /// One client for each endpoint: one, or two for a comparison.
    pub clients: Vec<Arc<BenchClient>>,
    pub loads: Vec<LoadLevel>,
    /// The number of requests at each level. `None` chooses a number from the load.
    pub requests: Option<usize>,
    pub slo: Slo,
}

impl Benchmark {
    /// Runs the benchmark. If `stop` resolves first, reports the levels that have finished.
    ///
    /// The endpoints alternate at each level, so that drift in the host's performance affects both.
    pub async fn run(&self, progress: impl Fn(&str), stop: impl Future) -> Result<BenchReport, String> {
        let mut endpoints = Vec::new();
        let is_complete = tokio::select! {
            measured = self.measure(&mut endpoints, &progress) => measured.map(|()| true)?,
            _ = stop => false,
        };
        BenchReport::new(endpoints, self.slo, is_complete)
            .ok_or_else(|| "stopped before anything was measured".to_owned())
    }

    async fn measure(&self, endpoints: &mut Vec<EndpointResults>, progress: &impl Fn(&str)) -> Result<(), String> {
        let mut agent_runs = 0;
        let mut level = async |client: &Arc<BenchClient>, title: &str, load: LoadLevel, requests: usize| {
            let began = Instant::now();
            if let LoadLevel::Agents(agents) = load {
                agent_runs += 1;
                let results =
                    agents.run(client, requests, agent_runs, |done| progress(&format!("{title}: {done} turns"))).await;
                return LevelResult::of_agents(agents, &results, began.elapsed(), self.slo);
            }
            let responses =
                load.run(client, requests, |done| progress(&format!("{title}: {done} of {requests}"))).await;
            LevelResult::of(load, &responses, began.elapsed(), self.slo)
        };
        for client in &self.clients {
            for (title, requests) in [("warming up", WARM_UP_REQUESTS), ("baseline", BASELINE_REQUESTS)] {
                let single_user = level(client, title, LoadLevel::Concurrency(1), requests).await;
                if let Some(reason) = single_user.total_failure() {
                    return Err(format!("{}: {reason}", client.endpoint));
                }
                endpoints.extend((requests == BASELINE_REQUESTS).then(|| EndpointResults::new(client, single_user)));
            }
        }
        for load in &self.loads {
            for (client, results) in self.clients.iter().zip(&mut *endpoints) {
                results.add(client, level(client, &load.to_string(), *load, load.requests(self.requests)).await);
            }
        }
        Ok(())
    }
}
