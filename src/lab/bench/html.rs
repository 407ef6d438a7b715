//! A trial's report as one page, with plots, no script and no outside request.

use super::{
    report::{Level, Report},
    text::HEADINGS,
};
use crate::stats::{Percentiles, output::STYLE, round_significant};

const LEFT: f64 = 52.0;
const WIDTH: f64 = 460.0;
const BOTTOM: f64 = 160.0;
const HEIGHT: f64 = 148.0;

/// A level's median, and its p95 if it has one.
type Measure = fn(&Level) -> [Option<f64>; 2];

impl Report {
    pub fn html(&self) -> String {
        fn both(times: Option<Percentiles>) -> [Option<f64>; 2] {
            [times.map(|it| it.p50), times.map(|it| it.p95)]
        }
        let plots: [(&str, &str, Measure); 4] = [
            ("Time to first token, ms", "ttft", |level| both(level.ttft_ms)),
            ("Time per token, ms", "itl", |level| both(level.tpot_ms)),
            ("Total time, ms", "total", |level| both(level.total_ms)),
            ("Output tokens a second", "", |level| [Some(level.output_tokens_per_s), None]),
        ];
        let plots = plots
            .map(|(title, target, measure)| {
                format!("<section><h2>{title}</h2>{}</section>", self.plot(title, self.target(target), measure))
            })
            .concat();
        let keys = all(self.endpoints().enumerate(), |(at, findings)| {
            format!(r#"<span class="key series-{at}">{}</span>"#, escape(&findings.url))
        });
        let tables = all(self.endpoints(), |findings| {
            let rows = all(findings.rows(), |row| format!("<tr>{}</tr>", tagged("td", row)));
            let table = format!(
                r#"<div class="scroll"><table class="numbers"><tr>{}</tr>{rows}</table></div>"#,
                tagged("th", HEADINGS)
            );
            format!("<section>{}{table}{}</section>", tagged("h2", [findings.title()]), tagged("p", findings.notes()))
        });
        let notes = Some(tagged("p", self.notes()))
            .filter(|notes| !notes.is_empty())
            .map(|notes| format!("<section>{notes}</section>"));
        format!(
            r#"<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Sluicegate bench</title><style>{STYLE}</style><header><h1>Sluicegate bench</h1></header>
<main>{tables}{}<p class="legend">{keys}<span>Solid lines are medians, and dashed ones p95.</span></p><div class="halves">{plots}</div></main></html>"#,
            notes.unwrap_or_default()
        )
    }

    fn plot(&self, title: &str, target: Option<f64>, measure: Measure) -> String {
        let values = self.endpoints().flat_map(|findings| &findings.levels).flat_map(measure).flatten();
        let highest = values.fold(1e-3, f64::max);
        // A target that is far above would flatten the lines.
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
            |at: usize| LEFT + WIDTH * (at as f64 + 0.5) / levels.len() as f64,
            |value: f64| BOTTOM - HEIGHT * value / (4.0 * step),
        );
        let rule = |class: &str, value: f64| format!(r#"<path class="{class}" d="M{LEFT} {:.1}h{WIDTH}"/>"#, y(value));

        let grid = all((0..=4).map(|line| round_significant(f64::from(line) * step)), |value| {
            rule("grid", value)
                + &format!(r#"<text x="{}" y="{:.1}" text-anchor="end">{value}</text>"#, LEFT - 6.0, y(value) + 4.0)
        });
        let labels = all(levels.iter().enumerate(), |(at, level)| {
            let label = level.load.to_string().replace("concurrency ", "×");
            format!(r#"<text x="{:.1}" y="{}" text-anchor="middle">{label}</text>"#, x(at), BOTTOM + 16.0)
        });
        let lines = all(
            self.endpoints().enumerate().flat_map(|series| [(series, 0), (series, 1)]),
            |((series, findings), line)| {
                let points = || {
                    findings.levels.iter().enumerate().filter_map(|(at, level)| Some((x(at), y(measure(level)[line]?))))
                };
                let (path, class) = (all(points(), |(x, y)| format!("{x:.1},{y:.1} ")), ["line", "line dashed"][line]);
                let dots = all(points(), |(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="2.5"/>"#));
                format!(r#"<g class="series-{series}"><polyline class="{class}" points="{path}"/>{dots}</g>"#)
            },
        );
        let target = all(target, |ms| {
            rule("target", ms) + &format!(r#"<text class="bad" x="{}" y="{:.1}">SLO</text>"#, LEFT + 4.0, y(ms) - 4.0)
        });
        format!(
            r#"<svg class="chart" viewBox="0 0 520 184" role="img" aria-label="{title}">{grid}{labels}{target}{lines}</svg>"#
        )
    }
}

fn all<T>(items: impl IntoIterator<Item = T>, markup: impl FnMut(T) -> String) -> String {
    items.into_iter().map(markup).collect()
}

fn tagged(tag: &str, texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    all(texts, |text| format!("<{tag}>{}</{tag}>", escape(text.as_ref())))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
