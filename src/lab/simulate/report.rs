//! The report of a simulation, as text, JSON or CSV.

use serde::Serialize;

use super::{Simulation, fleet::RequestResult};
use crate::{
    lab::workload::{SimulationWorkload, WorkloadRequest},
    policy::{PoolConfig, Routing},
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
    /// The policy's strategy again, on the same engines with some set aside for prefill.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    splits: Vec<StrategyResult>,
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
    /// Each request's mean time from one output token to the next.
    time_per_token_ms: LatencySummary,
    prefill_engines: usize,
    /// The fraction of the served requests that a prefill engine prefilled.
    handed_off: f64,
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
        runs: &[(&PoolConfig, Vec<RequestResult>)],
    ) -> Self {
        let strategy = |(pool, results): &(&PoolConfig, Vec<RequestResult>)| {
            let served = || results.iter().zip(&workload.requests).filter(|(result, _)| result.total.is_some());
            let input: f64 = served().map(|(_, row)| workload.input_tokens(row)).sum();
            let time_per_token = |(result, row): (&RequestResult, &WorkloadRequest)| {
                (row.output_tokens > 1)
                    .then_some((result.total? - result.first_token?) / (f64::from(row.output_tokens) - 1.0))
            };
            let handed_off = served().filter(|(result, _)| result.is_handed_off).count();
            StrategyResult {
                routing: pool.routing,
                in_policy: pool.routing == simulation.pool.routing && pool.prefill.is_none(),
                time_per_token_ms: LatencySummary::of(served().filter_map(time_per_token)),
                prefill_engines: pool.prefill.as_ref().map_or(0, |prefill| prefill.backends.len()),
                handed_off: rounded(handed_off as f64 / served().count().max(1) as f64, 4),
                hit_rate: rounded(served().map(|(result, _)| result.cached_tokens).sum::<f64>() / input.max(1.0), 4),
                refused: results.len() - served().count(),
                ttft_ms: LatencySummary::of(results.iter().filter_map(|result| result.first_token)),
                total_ms: LatencySummary::of(results.iter().filter_map(|result| result.total)),
            }
        };
        let (strategies, splits) = runs.iter().map(strategy).partition(|result| result.prefill_engines == 0);
        Self {
            simulated: true,
            requests: workload.requests.len(),
            seconds: rounded(workload.seconds(), 3),
            engines: simulation.pool.backends.len(),
            sidecars: simulation.sidecars,
            load: workload.load.map(|load| rounded(load, 3)),
            pooled_hit_rate: rounded(workload.pooled_hit_rate, 4),
            strategies,
            splits,
        }
    }

    /// A table of the unified fleet, under the policy's strategy, and of each split. Empty if there is none.
    fn splits_text(&self) -> String {
        if self.splits.is_empty() {
            return String::new();
        }
        let header = format!(
            "\n\n{:17} {:>10} {:>6} {:>8}  TTFT ms: p50 {:>8}  ms per token: p50 {:>8}",
            "prefill + decode", "handed off", "hits", "refused", "p99", "p99"
        );
        let rows = self.strategies.iter().filter(|strategy| strategy.in_policy).chain(&self.splits).map(|result| {
            let StrategyResult { prefill_engines, refused, ttft_ms: ttft, time_per_token_ms: per_token, .. } = result;
            let fleet = match prefill_engines {
                0 => format!("unified {}", self.engines),
                _ => format!("{prefill_engines} + {}", self.engines - prefill_engines),
            };
            let (handed_off, hits) = (100.0 * result.handed_off, 100.0 * result.hit_rate);
            format!(
                "\n{fleet:17} {handed_off:9.1}% {hits:5.1}% {refused:8} {:13.0} {:8.0} {:18.1} {:8.1}",
                ttft.p50, ttft.p99, per_token.p50, per_token.p99
            )
        });
        std::iter::once(header).chain(rows).collect()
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
        lines.join("\n")
            + &self.splits_text()
            + "\n\n* marks the policy's strategy. Times cover only the requests that were served."
    }

    fn csv(&self) -> String {
        let header = "routing,in_policy,hit_rate,pooled_hit_rate,requests,refused,\
            ttft_mean_ms,ttft_p50_ms,ttft_p95_ms,ttft_p99_ms,total_mean_ms,total_p50_ms,total_p95_ms,total_p99_ms,\
                      per_token_mean_ms,per_token_p50_ms,per_token_p95_ms,per_token_p99_ms,prefill_engines,handed_off";
        let rows = self.strategies.iter().chain(&self.splits).map(|result| {
            let StrategyResult { routing, in_policy, hit_rate, refused, prefill_engines, handed_off, .. } = result;
            let times = [&result.ttft_ms, &result.total_ms, &result.time_per_token_ms]
                .map(|summary| summary.values().map(|value| value.to_string()).join(","))
                .join(",");
            format!(
                "\n{},{in_policy},{hit_rate},{},{},{refused},{times},{prefill_engines},{handed_off}",
                routing.name(),
                self.pooled_hit_rate,
                self.requests
            )
        });
        std::iter::once(header.to_owned()).chain(rows).collect()
    }
}
