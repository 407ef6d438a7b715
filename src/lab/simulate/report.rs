//! The report of a simulation, as text, JSON or CSV.

use serde::Serialize;

use super::{Simulation, fleet::RequestResult};
use crate::{
    lab::workload::SimulationWorkload,
    policy::Routing,
    stats::{Percentiles, mean, output::Render, rounded},
};

/// The workload's summary, and the results of each routing strategy. Field names are the JSON output's.
#[derive(Debug, Serialize)]
pub struct SimulationReport {
    simulated: bool,
    requests: usize,
    seconds: f64,
    engines: usize,
    sidecars: usize,
    load: Option<f64>,
    pooled_hit_rate: f64,
    strategies: Vec<StrategyResult>,
}

#[derive(Debug, Serialize)]
struct StrategyResult {
    routing: Routing,
    /// Whether this is the strategy that the policy selects.
    in_policy: bool,
    /// The fraction of the served requests' prompt tokens that hit a prefix cache.
    hit_rate: f64,
    refused: usize,
    ttft_ms: LatencySummary,
    total_ms: LatencySummary,
}

/// The mean and percentiles of a latency, in milliseconds.
#[derive(Debug, Serialize)]
struct LatencySummary {
    mean: f64,
    p50: f64,
    p95: f64,
    p99: f64,
}

impl LatencySummary {
    fn of(seconds: impl Iterator<Item = f64>) -> Self {
        let millis: Vec<f64> = seconds.map(|seconds| seconds * 1e3).collect();
        let [p50, p95, p99] = Percentiles::of(millis.iter().copied())
            .map(Percentiles::values)
            .unwrap_or_default()
            .map(|ms| rounded(ms, 1));
        Self { mean: rounded(mean(millis.into_iter()).unwrap_or(0.0), 1), p50, p95, p99 }
    }

    fn values(&self) -> [f64; 4] {
        [self.mean, self.p50, self.p95, self.p99]
    }
}

impl SimulationReport {
    pub(super) fn new(
        simulation: &Simulation,
        workload: &SimulationWorkload,
        runs: &[(Routing, Vec<RequestResult>)],
    ) -> Self {
        let strategy = |(routing, results): &(Routing, Vec<RequestResult>)| {
            let served = || results.iter().zip(&workload.requests).filter(|(result, _)| result.total.is_some());
            let input: f64 = served().map(|(_, row)| workload.input_tokens(row)).sum();
            StrategyResult {
                routing: *routing,
                in_policy: *routing == simulation.pool.routing,
                hit_rate: rounded(served().map(|(result, _)| result.cached_tokens).sum::<f64>() / input.max(1.0), 4),
                refused: results.len() - served().count(),
                ttft_ms: LatencySummary::of(results.iter().filter_map(|result| result.first_token)),
                total_ms: LatencySummary::of(results.iter().filter_map(|result| result.total)),
            }
        };
        Self {
            simulated: true,
            requests: workload.requests.len(),
            seconds: rounded(workload.seconds(), 3),
            engines: simulation.pool.backends.len(),
            sidecars: simulation.sidecars,
            load: workload.load.map(|load| rounded(load, 3)),
            pooled_hit_rate: rounded(workload.pooled_hit_rate, 4),
            strategies: runs.iter().map(strategy).collect(),
        }
    }
}

impl Render for SimulationReport {
    fn text(&self) -> String {
        let Self { requests, seconds, engines, sidecars, .. } = self;
        let load = self.load.map(|load| format!(", load {load:.2}")).unwrap_or_default();
        let mut lines = vec![
            format!("Simulated: requests {requests} over {seconds:.0} s, engines {engines}, sidecars {sidecars}{load}"),
            format!("One pooled cache would hit {:.1}% of prompt tokens.\n", 100.0 * self.pooled_hit_rate),
            format!(
                "{:17} {:>6} {:>8}  TTFT ms: mean {:>8} {:>8} {:>8}  total ms: mean",
                "routing", "hits", "refused", "p50", "p95", "p99"
            ),
        ];
        lines.extend(self.strategies.iter().map(|strategy| {
            let (name, [mean, p50, p95, p99]) = (strategy.routing.name(), strategy.ttft_ms.values());
            let (mark, hits) = (if strategy.in_policy { '*' } else { ' ' }, 100.0 * strategy.hit_rate);
            let (refused, total) = (strategy.refused, strategy.total_ms.mean);
            format!("{name:15} {mark} {hits:5.1}% {refused:8} {mean:14.0} {p50:8.0} {p95:8.0} {p99:8.0} {total:15.0}")
        }));
        lines.join("\n") + "\n\n* marks the policy's strategy. Times cover only the requests that were served."
    }

    fn csv(&self) -> String {
        let header = "routing,in_policy,hit_rate,pooled_hit_rate,requests,refused,\
            ttft_mean_ms,ttft_p50_ms,ttft_p95_ms,ttft_p99_ms,total_mean_ms,total_p50_ms,total_p95_ms,total_p99_ms";
        let rows = self.strategies.iter().map(
            |StrategyResult { routing, in_policy, hit_rate, refused, ttft_ms, total_ms }| {
                let times = [ttft_ms, total_ms]
                    .map(|summary| summary.values().map(|value| value.to_string()).join(","))
                    .join(",");
                format!(
                    "\n{},{in_policy},{hit_rate},{},{},{refused},{times}",
                    routing.name(),
                    self.pooled_hit_rate,
                    self.requests
                )
            },
        );
        std::iter::once(header.to_owned()).chain(rows).collect()
    }
}
