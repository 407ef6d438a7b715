//! A benchmark's results. The serialized field names are those of `bench --format json`.

use std::time::Duration;

use indexmap::IndexMap;
use serde::Serialize;

use super::{
    agents::{AgentLoad, AgentResults},
    calibration,
    client::{BenchClient, StreamTimings},
    load::LoadLevel,
};
use crate::{
    planner::measurements::Measurements,
    policy::Slo,
    runtime::clock,
    stats::{Percentiles, mean, printable, round_significant},
};

/// A level meets the SLO only if at most this fraction of its requests fail.
const MAX_ERROR_RATE: f64 = 0.01;
/// Any further distinct error messages are counted together as `others`.
const MAX_ERROR_REASONS: usize = 8;

/// The results of a whole benchmark.
#[derive(Serialize)]
pub struct BenchReport {
    #[serde(flatten)]
    pub first: EndpointResults,
    /// The second endpoint's results, in a comparison.
    pub compared: Option<EndpointResults>,
    /// False if the benchmark was interrupted.
    pub complete: bool,
    pub slo_ms: IndexMap<&'static str, f64>,
    /// When the benchmark ended, in UTC.
    pub date: String,
}

/// The results for one endpoint.
#[derive(Serialize)]
pub struct EndpointResults {
    pub url: String,
    pub model: String,
    pub simulated: bool,
    pub prompts_repeated: bool,
    /// Requests that were sent again because a keep-alive connection failed before responding.
    pub resent: usize,
    /// The results for a single user.
    pub baseline: LevelResult,
    pub levels: Vec<LevelResult>,
    /// The concurrency or rate of the highest level that meets the targets.
    highest_meeting_slo: Option<serde_json::Value>,
    /// The calibration that `plan --from` reads.
    measured: Option<Measurements>,
    #[serde(skip)]
    pub kv_tokens: Option<u64>,
}

/// The results of one endpoint at one load level.
#[derive(Serialize)]
pub struct LevelResult {
    #[serde(skip)]
    pub load: LoadLevel,
    /// The number of users, or in an open loop the measured mean concurrency.
    pub concurrency: serde_json::Value,
    pub rate: Option<f64>,
    pub requests: usize,
    pub errors: usize,
    pub error_reasons: IndexMap<String, usize>,
    seconds: f64,
    pub ttft_ms: Option<Percentiles>,
    /// Inter-token latency: percentiles of all the gaps between token events.
    pub itl_ms: Option<Percentiles>,
    /// Time per output token: percentiles of each response's mean.
    pub tpot_ms: Option<Percentiles>,
    pub total_ms: Option<Percentiles>,
    pub requests_per_s: f64,
    pub output_tokens_per_s: f64,
    pub input_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
    /// The fraction of prompt tokens that came from a prefix cache. `None` if the endpoint never says.
    pub cached_share: Option<f64>,
    #[serde(flatten)]
    pub agents: Option<AgentFigures>,
    pub meets_slo: Option<bool>,
    /// The targets that its p95 misses, and `errors` if too many requests failed.
    pub missed: Vec<&'static str>,
    #[serde(skip)]
    is_simulated: bool,
}

/// The results that only the `agents` workload has.
#[derive(Clone, Copy, Serialize)]
pub struct AgentFigures {
    pub sessions: u32,
    pub turns_per_min: f64,
    pub refusals: usize,
}

impl LevelResult {
    pub fn of_agents(load: AgentLoad, results: &AgentResults, time: Duration, slo: Slo) -> Self {
        let agents = AgentFigures {
            sessions: load.sessions,
            turns_per_min: round_significant(results.turns_per_min),
            refusals: results.refusals,
        };
        Self { agents: Some(agents), ..Self::of(LoadLevel::Agents(load), &results.turns, time, slo) }
    }

    pub fn of(load: LoadLevel, results: &[Result<StreamTimings, String>], time: Duration, slo: Slo) -> Self {
        let (responses, seconds, mut error_reasons) =
            (|| results.iter().flatten(), time.as_secs_f64(), IndexMap::new());
        for reason in results.iter().filter_map(|result| result.as_ref().err()) {
            let is_listed = error_reasons.len() < MAX_ERROR_REASONS || error_reasons.contains_key(reason);
            *error_reasons.entry(if is_listed { reason.clone() } else { "others".to_owned() }).or_default() += 1;
        }
        let gaps = responses().flat_map(|timings| {
            let weight = (timings.events - 1) as f64 / timings.gaps.len() as f64;
            timings.gaps.iter().map(move |gap| (f64::from(*gap), weight))
        });
        let (ttft_ms, total_ms) =
            (Percentiles::of(responses().map(|it| it.ttft)), Percentiles::of(responses().map(|it| it.total)));
        let (tpot_ms, errors) = (
            Percentiles::of(responses().filter_map(StreamTimings::time_per_token)),
            results.len() - responses().count(),
        );
        let judged = slo.targets().into_iter().zip([ttft_ms, tpot_ms, total_ms]);
        let late =
            judged.filter(|((_, target), found)| target.is_some_and(|target| found.is_none_or(|it| it.p95 > target)));
        let has_targets = slo.targets().iter().any(|(_, target)| target.is_some());
        let is_failing = has_targets && errors as f64 > MAX_ERROR_RATE * results.len() as f64;
        let missed: Vec<_> = late.map(|((name, _), _)| name).chain(is_failing.then_some("errors")).collect();
        let (concurrency, rate) = match load {
            LoadLevel::Concurrency(users) | LoadLevel::Agents(AgentLoad { sessions: users, .. }) => {
                (users.into(), None)
            }
            LoadLevel::Rate(rate) => (
                round_significant(responses().map(|it| it.total).sum::<f64>().abs() / 1e3 / seconds).into(),
                Some(rate),
            ),
        };
        Self {
            load,
            concurrency,
            rate,
            requests: results.len(),
            errors,
            error_reasons,
            seconds: round_significant(seconds),
            ttft_ms,
            itl_ms: Percentiles::weighted(gaps),
            tpot_ms,
            total_ms,
            requests_per_s: round_significant(responses().count() as f64 / seconds),
            output_tokens_per_s: round_significant(
                responses().fold(0.0, |sum, it| sum + it.output_tokens as f64) / seconds,
            ),
            input_tokens: mean(responses().filter_map(|it| Some(it.input_tokens? as f64))).map(round_significant),
            output_tokens: mean(responses().map(|it| it.output_tokens as f64)).map(round_significant),
            cached_share: cached_share(results),
            agents: None,
            meets_slo: has_targets.then_some(missed.is_empty()),
            missed,
            is_simulated: responses().any(|it| it.is_simulated),
        }
    }

    /// The first error message, if every request failed.
    pub fn total_failure(&self) -> Option<&String> {
        self.error_reasons.keys().next().filter(|_| self.errors == self.requests)
    }

    /// The rate or the concurrency, for ordering levels.
    fn load_value(&self) -> f64 {
        self.rate.or(self.concurrency.as_f64()).unwrap_or(0.0)
    }
}

/// vLLM leaves out the count of cached tokens when it is zero, so a response without one counts as a miss.
fn cached_share(results: &[Result<StreamTimings, String>]) -> Option<f64> {
    let counts = || results.iter().flatten().filter_map(|it| Some((it.cached_tokens, it.input_tokens?)));
    let cached = counts().filter_map(|(cached, input)| Some(cached?.min(input) as f64)).reduce(|a, b| a + b)?;
    Some(round_significant(cached / counts().map(|(_, input)| input as f64).sum::<f64>()))
}

impl EndpointResults {
    pub fn new(client: &BenchClient, baseline: LevelResult) -> Self {
        let (url, model, simulated) = (client.endpoint.to_string(), printable(&client.model), baseline.is_simulated);
        Self {
            url,
            model,
            simulated,
            prompts_repeated: false,
            resent: 0,
            baseline,
            levels: Vec::new(),
            highest_meeting_slo: None,
            measured: None,
            kv_tokens: client.state.kv_tokens,
        }
    }

    pub fn add(&mut self, client: &BenchClient, level: LevelResult) {
        (self.prompts_repeated, self.resent) = (client.has_repeated(), client.resent());
        self.levels.push(level);
        self.highest_meeting_slo = self.best().map(|best| best.rate.map_or(best.concurrency.clone(), Into::into));
    }

    /// Whether the levels are those of the `agents` workload.
    pub fn has_agents(&self) -> bool {
        self.levels.iter().any(|level| level.agents.is_some())
    }

    /// The highest level that meets the SLO.
    pub fn best(&self) -> Option<&LevelResult> {
        self.levels
            .iter()
            .filter(|level| level.meets_slo == Some(true))
            .max_by(|a, b| a.load_value().total_cmp(&b.load_value()))
    }
}

impl BenchReport {
    /// Returns `None` if no endpoint was measured.
    pub fn new(found: Vec<EndpointResults>, slo: Slo, complete: bool) -> Option<Self> {
        let mut found = found
            .into_iter()
            .map(|results| EndpointResults { measured: calibration::measure(&results, slo), ..results });
        let slo_ms = slo.targets().into_iter().filter_map(|(name, target)| Some((name, target?))).collect();
        Some(Self {
            first: found.next()?,
            compared: found.next(),
            complete,
            slo_ms,
            date: format!("{:.0}", clock::now()),
        })
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &EndpointResults> + Clone {
        std::iter::once(&self.first).chain(&self.compared)
    }

    /// The SLO target with this name, in milliseconds.
    pub fn target(&self, name: &str) -> Option<f64> {
        self.slo_ms.get(name).copied()
    }
}
