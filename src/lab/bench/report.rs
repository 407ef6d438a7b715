//! What a trial found, for people and for programs.

use std::time::Duration;

use indexmap::IndexMap;
use serde::Serialize;

use super::{
    caller::{Answer, Caller},
    load::Load,
};
use crate::{
    figures::{self, Format, Percentiles, grouped, mean, printable, tidy},
    plan::Measured,
    policy::{Slo, units::whole},
};

/// A level meets its targets only if no more than this share of its requests fail.
const MOST_ERRORS: f64 = 0.01;
const MOST_REASONS: usize = 8;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    first: Findings,
    compared: Option<Findings>,
    /// It was not stopped part way.
    complete: bool,
    slo_ms: IndexMap<&'static str, f64>,
}

/// Of one endpoint.
#[derive(Serialize)]
pub struct Findings {
    pub url: String,
    pub model: String,
    simulated: bool,
    prompts_repeated: bool,
    /// Requests that a kept connection dropped unanswered.
    resent: usize,
    pub baseline: Level,
    pub levels: Vec<Level>,
    /// The concurrency or rate of the highest level that meets the targets.
    highest_meeting_slo: Option<serde_json::Value>,
    measured: Option<Measured>,
}

#[derive(Serialize)]
pub struct Level {
    #[serde(skip)]
    pub load: Load,
    /// In an open loop, the mean that came about.
    concurrency: serde_json::Value,
    rate: Option<f64>,
    requests: usize,
    errors: usize,
    error_reasons: IndexMap<String, usize>,
    seconds: f64,
    pub ttft_ms: Option<Percentiles>,
    /// Of all gaps between events that held tokens.
    pub itl_ms: Option<Percentiles>,
    /// Of each answer's mean time per token.
    pub tpot_ms: Option<Percentiles>,
    pub total_ms: Option<Percentiles>,
    requests_per_s: f64,
    pub output_tokens_per_s: f64,
    input_tokens: Option<f64>,
    output_tokens: Option<f64>,
    meets_slo: Option<bool>,
    #[serde(skip)]
    is_simulated: bool,
}

impl Level {
    pub fn of(load: Load, results: &[Result<Answer, String>], time: Duration, slo: Slo) -> Self {
        let (answers, seconds, mut error_reasons) = (|| results.iter().flatten(), time.as_secs_f64(), IndexMap::new());
        for reason in results.iter().filter_map(|result| result.as_ref().err()) {
            let is_listed = error_reasons.len() < MOST_REASONS || error_reasons.contains_key(reason);
            *error_reasons.entry(if is_listed { reason.clone() } else { "others".to_owned() }).or_default() += 1;
        }
        let gaps = answers().flat_map(|answer| {
            let weight = (answer.events - 1) as f64 / answer.gaps.len() as f64;
            answer.gaps.iter().map(move |gap| (f64::from(*gap), weight))
        });
        let (ttft_ms, total_ms) =
            (Percentiles::of(answers().map(|it| it.ttft)), Percentiles::of(answers().map(|it| it.total)));
        let (tpot_ms, errors) =
            (Percentiles::of(answers().filter_map(Answer::time_per_token)), results.len() - answers().count());
        let mut judged = slo.targets().into_iter().zip([ttft_ms, tpot_ms, total_ms]);
        let is_met = judged
            .all(|((_, target), found)| target.is_none_or(|target| found.is_some_and(|found| found.p95 <= target)));
        let (concurrency, rate) = match load {
            Load::Concurrency(users) => (users.into(), None),
            Load::Rate(rate) => {
                (tidy(answers().map(|it| it.total).sum::<f64>().abs() / 1e3 / seconds).into(), Some(rate))
            }
        };
        Self {
            load,
            concurrency,
            rate,
            requests: results.len(),
            errors,
            error_reasons,
            seconds: tidy(seconds),
            ttft_ms,
            itl_ms: Percentiles::weighted(gaps),
            tpot_ms,
            total_ms,
            requests_per_s: tidy(answers().count() as f64 / seconds),
            output_tokens_per_s: tidy(answers().fold(0.0, |sum, it| sum + it.output_tokens as f64) / seconds),
            input_tokens: mean(answers().filter_map(|it| Some(it.input_tokens? as f64))).map(tidy),
            output_tokens: mean(answers().map(|it| it.output_tokens as f64)).map(tidy),
            meets_slo: slo
                .targets()
                .iter()
                .any(|(_, target)| target.is_some())
                .then_some(is_met && errors as f64 <= MOST_ERRORS * results.len() as f64),
            is_simulated: answers().any(|it| it.is_simulated),
        }
    }

    /// Why, if no request was answered.
    pub fn total_failure(&self) -> Option<&String> {
        self.error_reasons.keys().next().filter(|_| self.errors == self.requests)
    }

    fn height(&self) -> f64 {
        self.rate.or(self.concurrency.as_f64()).unwrap_or(0.0)
    }

    /// Under [`HEADINGS`].
    pub fn cells(&self, name: String) -> Vec<String> {
        let times = [self.ttft_ms, self.itl_ms, self.total_ms].into_iter().flat_map(|times| match times {
            Some(times) => times.values().map(|ms| grouped(ms, usize::from(ms < 1000.0))),
            None => ["-"; 3].map(str::to_owned),
        });
        let verdict = self.meets_slo.map_or("", |is_met| if is_met { "met" } else { "missed" });
        let rest = [
            grouped(self.output_tokens_per_s, 1),
            grouped(self.requests_per_s, 2),
            format!("{}/{}", self.errors, self.requests),
            verdict.to_owned(),
        ];
        std::iter::once(name).chain(times).chain(rest).collect()
    }
}

pub const HEADINGS: [&str; 14] = [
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

impl Findings {
    pub fn new(caller: &Caller, baseline: Level) -> Self {
        let (url, model, simulated) = (caller.endpoint.to_string(), printable(&caller.model), baseline.is_simulated);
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
        }
    }

    pub fn add(&mut self, caller: &Caller, level: Level) {
        (self.prompts_repeated, self.resent) = (caller.has_repeated(), caller.resent());
        self.levels.push(level);
        self.highest_meeting_slo = self.best().map(|best| best.rate.map_or(best.concurrency.clone(), Into::into));
    }

    fn best(&self) -> Option<&Level> {
        self.levels
            .iter()
            .filter(|level| level.meets_slo == Some(true))
            .max_by(|a, b| a.height().total_cmp(&b.height()))
    }

    /// Prefill is as for one user. Decoding is as at the most throughput, and the slots are those that were then busy.
    fn measure(&self, slo: Slo) -> Option<Measured> {
        let busiest = self
            .levels
            .iter()
            .chain([&self.baseline])
            .max_by(|a, b| a.output_tokens_per_s.total_cmp(&b.output_tokens_per_s))?;
        let (prefill_ms, per_token, output) =
            (self.baseline.ttft_ms?.p50, busiest.tpot_ms?.p50, busiest.output_tokens?);
        Some(Measured {
            input_tokens: busiest.input_tokens,
            output_tokens: Some(output),
            prefill_rate: self.baseline.input_tokens.map(|tokens| tidy(1e3 * tokens / prefill_ms)),
            decode_rate: Some(tidy(1e3 / per_token)),
            slots: Some(whole(busiest.requests_per_s * (prefill_ms + per_token * output) / 1e3).max(1)),
            ..Measured::under(slo)
        })
    }

    pub fn title(&self) -> String {
        let tokens = |count: Option<f64>| count.map_or("?".to_owned(), |count| grouped(count, 0));
        let (input, output) = (tokens(self.baseline.input_tokens), tokens(self.baseline.output_tokens));
        format!(
            "{} at {}{}: {input} tokens in, {output} out",
            self.model,
            self.url,
            if self.simulated { " (simulated)" } else { "" }
        )
    }

    fn named(&self) -> impl Iterator<Item = (String, &Level)> {
        let levels = self.levels.iter().map(|level| (level.load.to_string(), level));
        std::iter::once(("one user".to_owned(), &self.baseline)).chain(levels)
    }

    pub fn rows(&self) -> impl Iterator<Item = Vec<String>> {
        self.named().map(|(name, level)| level.cells(name))
    }

    pub fn notes(&self) -> Vec<String> {
        let errors = self.named().flat_map(|(name, level)| {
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
                "{} requests were dropped by a kept connection and sent again, and are not counted as errors.",
                self.resent
            )
        });
        let unseen = self.baseline.tpot_ms.is_none().then(|| {
            "Each answer came in one event, so its time per token is not known, and meets no target.".to_owned()
        });
        errors.chain(resent).chain(unseen).chain(repeats).chain(verdict).collect()
    }
}

impl Report {
    pub(super) fn new(found: Vec<Findings>, slo: Slo, complete: bool) -> Option<Self> {
        let mut found = found.into_iter().map(|findings| Findings { measured: findings.measure(slo), ..findings });
        let slo_ms = slo.targets().into_iter().filter_map(|(name, target)| Some((name, target?))).collect();
        Some(Self { first: found.next()?, compared: found.next(), complete, slo_ms })
    }

    pub(super) fn endpoints(&self) -> impl Iterator<Item = &Findings> + Clone {
        std::iter::once(&self.first).chain(&self.compared)
    }

    pub(super) fn target(&self, name: &str) -> Option<f64> {
        self.slo_ms.get(name).copied()
    }

    /// What is said of the trial as a whole.
    pub(super) fn notes(&self) -> Vec<String> {
        let ratio = |a: Option<f64>, b: Option<f64>| {
            a.zip(b).filter(|(a, _)| *a > 0.0).map_or("-".to_owned(), |(a, b)| format!("{:.2}×", b / a))
        };
        let compare = |(a, b): (&Level, &Level)| {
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
        compared.chain((!self.complete).then(|| "The trial was stopped part way.".to_owned())).collect()
    }

    pub fn render(&self, format: Format) -> String {
        match format {
            Format::Text => self.text(),
            Format::Json => serde_json::to_string_pretty(self).unwrap_or_default(),
            Format::Csv => self.csv(),
        }
    }

    fn text(&self) -> String {
        let mut parts = Vec::new();
        for findings in self.endpoints() {
            let rows: Vec<_> = std::iter::once(HEADINGS.map(str::to_owned).to_vec()).chain(findings.rows()).collect();
            let columns = HEADINGS.len() - usize::from(self.slo_ms.is_empty());
            let width = |at: usize| rows.iter().map(|row| row[at].len()).max().unwrap_or(0);
            let line = |row: &Vec<String>| {
                (1..columns)
                    .fold(format!("{:1$}", row[0], width(0)), |line, at| format!("{line}  {:>1$}", row[at], width(at)))
            };
            parts.extend([
                findings.title(),
                rows.iter().map(line).collect::<Vec<_>>().join("\n"),
                findings.notes().join("\n"),
            ]);
        }
        parts.push(self.notes().join("\n"));
        parts.retain(|part| !part.is_empty());
        parts.join("\n\n")
    }

    fn csv(&self) -> String {
        let times = ["ttft", "itl", "tpot", "total"]
            .into_iter()
            .flat_map(|name| ["p50", "p95", "p99"].map(|at| format!("{name}_{at}_ms")));
        let names = "url model simulated concurrency rate requests errors requests_per_s output_tokens_per_s meets_slo";
        let row = |findings: &Findings, level: &Level| {
            let cells = serde_json::json!([
                findings.url,
                findings.model,
                findings.simulated,
                level.concurrency,
                level.rate,
                level.requests,
                level.errors,
                level.requests_per_s,
                level.output_tokens_per_s,
                level.meets_slo
            ]);
            let cell = |value: &serde_json::Value| {
                value.as_str().map_or_else(|| value.to_string().replace("null", ""), str::to_owned)
            };
            let times = [level.ttft_ms, level.itl_ms, level.tpot_ms, level.total_ms]
                .map(|times| times.map(|it| it.values().map(|ms| ms.to_string())));
            cells
                .as_array()
                .into_iter()
                .flatten()
                .map(cell)
                .chain(times.into_iter().flat_map(Option::unwrap_or_default))
                .collect()
        };
        let rows = self.endpoints().flat_map(|findings| findings.levels.iter().map(|level| row(findings, level)));
        figures::csv(std::iter::once(names.split(' ').map(str::to_owned).chain(times).collect()).chain(rows))
    }
}
