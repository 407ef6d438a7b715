//! A benchmark's report as one self-contained HTML page, with SVG plots and no scripts.

use super::report::{BenchReport, LevelResult};
use crate::stats::{Percentiles, output::STYLE, round_significant};

const PLOT_LEFT: f64 = 52.0;
const PLOT_WIDTH: f64 = 460.0;
const PLOT_BOTTOM: f64 = 160.0;
const PLOT_HEIGHT: f64 = 148.0;

/// Extracts the plotted values of a level: the solid line's (the median) and the dashed line's (p95), if any.
type PlotMetric = fn(&LevelResult) -> [Option<f64>; 2];

impl BenchReport {
    pub fn html(&self) -> String {
        fn p50_and_p95(times: Option<Percentiles>) -> [Option<f64>; 2] {
            [times.map(|it| it.p50), times.map(|it| it.p95)]
        }
        let plots: [(&str, &str, PlotMetric); 4] = [
            ("Time to first token, ms", "ttft", |level| p50_and_p95(level.ttft_ms)),
            ("Time per token, ms", "itl", |level| p50_and_p95(level.tpot_ms)),
            ("Total time, ms", "total", |level| p50_and_p95(level.total_ms)),
            ("Output tokens a second", "", |level| [Some(level.output_tokens_per_s), None]),
        ];
        let agent_plots: [(&str, &str, PlotMetric); 2] = [
            ("Turns a minute", "", |level| [level.agents.map(|agents| agents.turns_per_min), None]),
            ("Cached prompt tokens, %", "", |level| [level.cached_share.map(|share| 100.0 * share), None]),
        ];
        let plots = plots.into_iter().chain(agent_plots.into_iter().filter(|_| self.first.has_agents()));
        let plots = concat_map(plots, |(title, target, metric)| {
            format!("<section><h2>{title}</h2>{}</section>", self.plot(title, self.target(target), metric))
        });
        let keys = concat_map(self.endpoints().enumerate(), |(at, results)| {
            format!(r#"<span class="key series-{at}">{}</span>"#, escape(&results.url))
        });
        let tables = concat_map(self.endpoints(), |results| {
            let rows = concat_map(results.rows(), |row| format!("<tr>{}</tr>", elements("td", row)));
            let table = format!(
                r#"<div class="scroll"><table class="numbers"><tr>{}</tr>{rows}</table></div>"#,
                elements("th", results.headings())
            );
            format!("<section>{}{table}{}</section>", elements("h2", [results.title()]), elements("p", results.notes()))
        });
        let notes = Some(elements("p", self.notes()))
            .filter(|notes| !notes.is_empty())
            .map(|notes| format!("<section>{notes}</section>"));
        format!(
            r#"<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Sluicegate bench</title><style>{STYLE}</style><header><h1>Sluicegate bench</h1><span class="faint">{}</span></header>
<main>{tables}{}<p class="legend">{keys}<span>Solid lines are medians, and dashed ones p95.</span></p><div class="halves">{plots}</div></main></html>"#,
            escape(&self.conditions()),
            notes.unwrap_or_default()
        )
    }

    /// Draws one metric against the load levels as SVG, with a line for the SLO `target`.
    fn plot(&self, title: &str, target: Option<f64>, metric: PlotMetric) -> String {
        let values = self.endpoints().flat_map(|results| &results.levels).flat_map(metric).flatten();
        let highest = values.fold(1e-3, f64::max);
        // Omit a target far above the data, which would flatten the lines.
        let target = target.filter(|target| *target <= 4.0 * highest);
        let highest = highest.max(target.unwrap_or(0.0));
        let unit = 10f64.powf((highest / 4.0).log10().floor());
        let step = [1.0, 2.0, 2.5, 5.0]
            .into_iter()
            .map(|step| step * unit)
            .find(|step| 4.0 * step >= highest)
            .unwrap_or(10.0 * unit);
        let levels = self.endpoints().next().map_or(&[][..], |first| &first.levels);
        let (x, y) = (
            |at: usize| PLOT_LEFT + PLOT_WIDTH * (at as f64 + 0.5) / levels.len() as f64,
            |value: f64| PLOT_BOTTOM - PLOT_HEIGHT * value / (4.0 * step),
        );
        let rule = |class: &str, value: f64| {
            format!(r#"<path class="{class}" d="M{PLOT_LEFT} {:.1}h{PLOT_WIDTH}"/>"#, y(value))
        };

        let grid = concat_map((0..=4).map(|line| round_significant(f64::from(line) * step)), |value| {
            rule("grid", value)
                + &format!(
                    r#"<text x="{}" y="{:.1}" text-anchor="end">{value}</text>"#,
                    PLOT_LEFT - 6.0,
                    y(value) + 4.0
                )
        });
        let labels = concat_map(levels.iter().enumerate(), |(at, level)| {
            let label = level.load.to_string().replace("concurrency ", "×").replace("sessions ", "×");
            format!(r#"<text x="{:.1}" y="{}" text-anchor="middle">{label}</text>"#, x(at), PLOT_BOTTOM + 16.0)
        });
        let lines = concat_map(
            self.endpoints().enumerate().flat_map(|series| [(series, 0), (series, 1)]),
            |((series, results), line)| {
                let points = || {
                    results.levels.iter().enumerate().filter_map(|(at, level)| Some((x(at), y(metric(level)[line]?))))
                };
                let (path, class) =
                    (concat_map(points(), |(x, y)| format!("{x:.1},{y:.1} ")), ["line", "line dashed"][line]);
                let dots = concat_map(points(), |(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="2.5"/>"#));
                format!(r#"<g class="series-{series}"><polyline class="{class}" points="{path}"/>{dots}</g>"#)
            },
        );
        let target = concat_map(target, |ms| {
            rule("target", ms)
                + &format!(r#"<text class="bad" x="{}" y="{:.1}">SLO</text>"#, PLOT_LEFT + 4.0, y(ms) - 4.0)
        });
        format!(
            r#"<svg class="chart" viewBox="0 0 520 184" role="img" aria-label="{title}">{grid}{labels}{target}{lines}</svg>"#
        )
    }
}

fn concat_map<T>(items: impl IntoIterator<Item = T>, markup: impl FnMut(T) -> String) -> String {
    items.into_iter().map(markup).collect()
}

/// Escapes each text and wraps it in a `tag` element.
fn elements(tag: &str, texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    concat_map(texts, |text| format!("<{tag}>{}</{tag}>", escape(text.as_ref())))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
