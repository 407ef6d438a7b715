//! A benchmark's report as text and CSV, and the rows and notes that the HTML report shares.

use super::report::{BenchReport, EndpointResults, LevelResult};
use crate::stats::{output, output::Render, with_commas};

const HEADINGS: [&str; 14] = [
    "Times in ms",
    "TTFT p50",
    "p95",
    "p99",
    "Gap p50",
    "p95",
    "p99",
    "Total p50",
    "p95",
    "p99",
    "Tokens/s",
    "Requests/s",
    "Errors",
    "SLO",
];

/// The columns that the `agents` workload adds, before the last of [`HEADINGS`].
const AGENT_HEADINGS: [&str; 3] = ["Turns/min", "Cached", "Refusals"];

impl LevelResult {
    /// The level's table row, in the order of [`EndpointResults::headings`].
    fn cells(&self, name: String, has_agents: bool) -> Vec<String> {
        let times = [self.ttft_ms, self.itl_ms, self.total_ms].into_iter().flat_map(|times| match times {
            Some(times) => times.values().map(|ms| with_commas(ms, usize::from(ms < 1000.0))),
            None => ["-"; 3].map(str::to_owned),
        });
        let verdict = match self.meets_slo {
            Some(true) => "met".to_owned(),
            Some(false) => format!("missed {}", self.missed.join(", ")),
            None => String::new(),
        };
        let rest = [
            with_commas(self.output_tokens_per_s, 1),
            with_commas(self.requests_per_s, 2),
            format!("{}/{}", self.errors, self.requests),
        ];
        let agents = [
            self.agents.map(|agents| with_commas(agents.turns_per_min, 1)),
            self.cached_share.map(|share| format!("{:.1}%", 100.0 * share)),
            self.agents.map(|agents| agents.refusals.to_string()),
        ];
        let agents = agents.into_iter().filter(|_| has_agents).map(|cell| cell.unwrap_or_else(|| "-".to_owned()));
        std::iter::once(name).chain(times).chain(rest).chain(agents).chain([verdict]).collect()
    }
}

impl EndpointResults {
    pub fn title(&self) -> String {
        let tokens = |count: Option<f64>| count.map_or("?".to_owned(), |count| with_commas(count, 0));
        let (input, output) = (tokens(self.baseline.input_tokens), tokens(self.baseline.output_tokens));
        format!(
            "{} at {}{}: {input} tokens in, {output} out",
            self.model,
            self.url,
            if self.simulated { " (simulated)" } else { "" }
        )
    }

    fn labelled_levels(&self) -> impl Iterator<Item = (String, &LevelResult)> {
        let levels = self.levels.iter().map(|level| (level.load.to_string(), level));
        std::iter::once(("one user".to_owned(), &self.baseline)).chain(levels)
    }

    pub fn headings(&self) -> Vec<String> {
        let [common @ .., verdict] = HEADINGS;
        let agents = AGENT_HEADINGS.into_iter().filter(|_| self.has_agents());
        common.into_iter().chain(agents).chain([verdict]).map(str::to_owned).collect()
    }

    pub fn rows(&self) -> impl Iterator<Item = Vec<String>> {
        self.labelled_levels().map(|(name, level)| level.cells(name, self.has_agents()))
    }

    pub fn notes(&self) -> Vec<String> {
        let errors = self.labelled_levels().flat_map(|(name, level)| {
            level.error_reasons.iter().map(move |(reason, count)| format!("At {name}, {count} failed: {reason}"))
        });
        let verdict = self.baseline.meets_slo.map(|_| match self.best() {
            Some(best) => format!("The highest level that meets the SLO at p95 is {}.", best.load),
            None => "No level meets the SLO at p95.".to_owned(),
        });
        let repeats = self
            .prompts_repeated
            .then(|| "The prompts ran out and were sent again, so a prefix cache may have helped.".to_owned());
        let resent = (self.resent > 0).then(|| {
            format!(
                "{} requests were dropped by a keep-alive connection and sent again, and are not counted as errors.",
                self.resent
            )
        });
        let no_tpot = self.baseline.tpot_ms.is_none().then(|| {
            "Each response came in one event, so the time per token is unknown and cannot meet a target.".to_owned()
        });
        let no_cached = (self.has_agents() && self.levels.iter().all(|level| level.cached_share.is_none())).then(|| {
            "The endpoint reported no cached tokens. vLLM needs --enable-prompt-tokens-details for that, and SGLang \
             --enable-cache-report."
                .to_owned()
        });
        errors.chain(resent).chain(no_tpot).chain(no_cached).chain(repeats).chain(verdict).collect()
    }
}

impl BenchReport {
    /// When it was measured, and against which targets.
    pub fn conditions(&self) -> String {
        let date = self.date.replace('T', " at ").replace('Z', " UTC");
        let targets: Vec<_> = self.slo_ms.iter().map(|(name, ms)| format!("{name} {ms} ms")).collect();
        if targets.is_empty() {
            return format!("Measured on {date}, with no targets.");
        }
        format!("Measured on {date}. Targets at p95: {}, with at most 1% errors.", targets.join(", "))
    }

    /// Notes on the benchmark as a whole: how the endpoints compare, and whether it was interrupted.
    pub fn notes(&self) -> Vec<String> {
        let ratio = |a: Option<f64>, b: Option<f64>| {
            a.zip(b).filter(|(a, _)| *a > 0.0).map_or("-".to_owned(), |(a, b)| format!("{:.2}×", b / a))
        };
        let compare = |(a, b): (&LevelResult, &LevelResult)| {
            let [ttft, per_token, total] = [(a.ttft_ms, b.ttft_ms), (a.tpot_ms, b.tpot_ms), (a.total_ms, b.total_ms)]
                .map(|(a, b)| ratio(a.map(|it| it.p50), b.map(|it| it.p50)));
            let throughput = ratio(Some(a.output_tokens_per_s), Some(b.output_tokens_per_s));
            format!(
                "At {}, the second has {ttft} the first's median TTFT, {per_token} its time per token, {total} its total and {throughput} its throughput.",
                a.load
            )
        };
        let compared =
            self.first.levels.iter().zip(self.compared.iter().flat_map(|second| &second.levels)).map(compare);
        compared.chain((!self.complete).then(|| "The benchmark was interrupted.".to_owned())).collect()
    }
}

impl Render for BenchReport {
    fn text(&self) -> String {
        let mut parts = Vec::new();
        for results in self.endpoints() {
            let rows: Vec<_> = std::iter::once(results.headings()).chain(results.rows()).collect();
            let columns = rows[0].len() - usize::from(self.slo_ms.is_empty());
            let width = |at: usize| rows.iter().map(|row| row[at].len()).max().unwrap_or(0);
            let line = |row: &Vec<String>| {
                (1..columns)
                    .fold(format!("{:1$}", row[0], width(0)), |line, at| format!("{line}  {:>1$}", row[at], width(at)))
            };
            parts.extend([
                results.title(),
                rows.iter().map(line).collect::<Vec<_>>().join("\n"),
                results.notes().join("\n"),
            ]);
        }
        parts.extend([self.notes().join("\n"), self.conditions()]);
        parts.retain(|part| !part.is_empty());
        parts.join("\n\n")
    }

    fn csv(&self) -> String {
        let times = ["ttft", "itl", "tpot", "total"]
            .into_iter()
            .flat_map(|name| ["p50", "p95", "p99"].map(|at| format!("{name}_{at}_ms")));
        let names = "url model simulated concurrency rate requests errors requests_per_s output_tokens_per_s meets_slo";
        let agent_names =
            ["sessions", "turns_per_min", "cached_share", "refusals"].into_iter().filter(|_| self.first.has_agents());
        let row = |results: &EndpointResults, level: &LevelResult| {
            let cells = serde_json::json!([
                results.url,
                results.model,
                results.simulated,
                level.concurrency,
                level.rate,
                level.requests,
                level.errors,
                level.requests_per_s,
                level.output_tokens_per_s,
                level.meets_slo
            ]);
            let times = [level.ttft_ms, level.itl_ms, level.tpot_ms, level.total_ms]
                .map(|times| times.map(|it| it.values().map(|ms| ms.to_string())));
            let agents = level.agents.map(|agents| {
                let share = level.cached_share.map(|share| share.to_string()).unwrap_or_default();
                [agents.sessions.to_string(), agents.turns_per_min.to_string(), share, agents.refusals.to_string()]
            });
            cells
                .as_array()
                .into_iter()
                .flatten()
                .map(output::cell)
                .chain(times.into_iter().flat_map(Option::unwrap_or_default))
                .chain(agents.into_iter().flatten())
                .collect()
        };
        let rows = self.endpoints().flat_map(|results| results.levels.iter().map(|level| row(results, level)));
        let header = names.split(' ').map(str::to_owned).chain(times).chain(agent_names.map(str::to_owned));
        output::csv(std::iter::once(header.collect()).chain(rows))
    }
}
