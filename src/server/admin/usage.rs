//! `GET /usage`: the totals of a range of days, grouped as the caller asks.

use std::{collections::BTreeMap, sync::Arc};

use clap::ValueEnum;
use http::{StatusCode, Uri};
use indexmap::IndexMap;
use jiff::civil::Date;
use serde::Serialize;

use super::{AdminError, JSON, TEXT};
use crate::{
    app::App,
    call::usage::{UsageKey, UsageTotals, day_of},
    runtime::clock,
    stats::{
        output::{self, OutputFormat, Render},
        printable,
    },
};

const FIELDS: [&str; 6] = ["month", "day", "tenant", "key", "model", "pool"];
const DEFAULT_FIELDS: [&str; 2] = ["tenant", "model"];
const TOTALS: [&str; 8] =
    ["requests", "input_tokens", "cached_tokens", "output_tokens", "cost", "cache_hits", "saved_tokens", "saved_cost"];
const MAX_ROWS: usize = 200_000;

/// Field names are its JSON members.
#[derive(Serialize)]
struct UsageReport {
    /// The first and the last day, in UTC.
    from: Date,
    to: Date,
    by: Vec<&'static str>,
    /// The only tenant whose usage is included.
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<String>,
    kept_in: &'static str,
    rows: Vec<UsageRow>,
    total: UsageTotals,
}

#[derive(Serialize)]
struct UsageRow {
    /// The fields of `by`. One that does not apply, such as the name of a key that has none, is `None`.
    #[serde(flatten)]
    names: IndexMap<&'static str, Option<Arc<str>>>,
    #[serde(flatten)]
    totals: UsageTotals,
}

/// Returns the content type and the body.
pub async fn get(app: &App, uri: &Uri) -> Result<(&'static str, String), AdminError> {
    let current = app.current();
    let not_counted = "usage is not counted; it needs `prices` or `server.data_dir` in the policy";
    let status = app.accounting.status(&current).ok_or((StatusCode::CONFLICT, not_counted.to_owned()))?;
    let (mut report, format) =
        parse_query(uri, status.kept_in).map_err(|problem| (StatusCode::BAD_REQUEST, problem))?;
    let mut groups = BTreeMap::<Vec<Arc<str>>, UsageTotals>::new();
    let add = |rows: Vec<(UsageKey, UsageTotals)>| {
        for (key, totals) in
            rows.into_iter().filter(|(key, _)| report.tenant.as_deref().is_none_or(|only| *key.tenant == *only))
        {
            groups.entry(report.by.iter().map(|field| name_in(&key, field)).collect()).or_default().add(&totals);
            report.total.add(&totals);
        }
        let too_many = || format!("there are more than {MAX_ROWS} rows; ask for fewer days, or fewer fields in `by`");
        (groups.len() <= MAX_ROWS).then_some(()).ok_or_else(too_many)
    };
    let read = app.accounting.read_usage(&current, (report.from, report.to), add).await;
    let status = if groups.len() > MAX_ROWS { StatusCode::BAD_REQUEST } else { StatusCode::SERVICE_UNAVAILABLE };
    read.map_err(|problem| (status, problem))?;
    let body = super::page::run_blocking(move || {
        let names = |names: Vec<Arc<str>>| {
            report.by.iter().copied().zip(names.into_iter().map(|it| Some(it).filter(|it| !it.is_empty())))
        };
        report.rows =
            groups.into_iter().map(|(group, totals)| UsageRow { names: names(group).collect(), totals }).collect();
        report.render(format) + "\n"
    });
    let content_type = match format {
        OutputFormat::Json => JSON,
        OutputFormat::Csv => "text/csv; charset=utf-8",
        OutputFormat::Text => TEXT,
    };
    Ok((content_type, body.await?))
}

fn name_in(key: &UsageKey, field: &str) -> Arc<str> {
    match field {
        "month" => key.day.strftime("%Y-%m").to_string().into(),
        "day" => key.day.to_string().into(),
        "tenant" => key.tenant.clone(),
        "key" => key.key.clone(),
        "model" => key.model.clone(),
        _ => key.pool.clone(),
    }
}

/// Returns a report with no rows yet. An unknown or repeated parameter is an error, so that a typo cannot bill the wrong days.
fn parse_query(uri: &Uri, kept_in: &'static str) -> Result<(UsageReport, OutputFormat), String> {
    let (mut from, mut to, mut by, mut tenant, mut format) = (None, None, Vec::new(), None, None);
    for (name, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
        match (&*name, value.trim()) {
            ("from" | "to" | "by" | "tenant" | "format", "") => {}
            ("tenant", name) if tenant.is_none() => tenant = Some(name.to_owned()),
            ("from", text) if from.is_none() => {
                from = Some(days_in(text).map_err(|problem| format!("`from`: {problem}"))?.0);
            }
            ("to", text) if to.is_none() => to = Some(days_in(text).map_err(|problem| format!("`to`: {problem}"))?.1),
            ("format", text) if format.is_none() => {
                format = Some(OutputFormat::from_str(text, true).map_err(|_| "`format` is `json`, `csv` or `text`")?);
            }
            ("by", fields) => {
                for field in fields.split(',').map(str::trim).filter(|field| !field.is_empty()) {
                    let known = FIELDS.into_iter().find(|known| known.eq_ignore_ascii_case(field));
                    let known = known
                        .ok_or_else(|| format!("`by` takes {}, and not `{}`", FIELDS.join(", "), printable(field)))?;
                    by.extend(Some(known).filter(|known| !by.contains(known)));
                }
            }
            _ => {
                return Err(format!(
                    "`{}` is unknown or repeated; the parameters are from, to, tenant, by and format",
                    printable(&name)
                ));
            }
        }
    }
    let today = day_of(clock::now());
    let to = to.unwrap_or_else(|| from.map_or(today, |from: Date| from.max(today)).last_of_month());
    let from = from.unwrap_or(to.first_of_month());
    if from > to {
        return Err(format!("`from` ({from}) is after `to` ({to})"));
    }
    let by = if by.is_empty() { DEFAULT_FIELDS.into() } else { by };
    Ok((
        UsageReport { from, to, by, tenant, kept_in, rows: Vec::new(), total: UsageTotals::default() },
        format.unwrap_or(OutputFormat::Json),
    ))
}

/// The first and the last day of a day or a month.
fn days_in(text: &str) -> Result<(Date, Date), String> {
    let parse = |text: &str| Date::strptime("%Y-%m-%d", text).ok().filter(|day| day.year() >= 1970);
    let month = || parse(&format!("{text}-01")).map(|first| (first, first.last_of_month()));
    let problem = || format!("`{}` is not a day such as 2027-01-31, or a month such as 2027-01", printable(text));
    parse(text).map(|day| (day, day)).or_else(month).ok_or_else(problem)
}

impl UsageReport {
    /// The headings, and then each row.
    fn cells(&self) -> impl Iterator<Item = Vec<String>> {
        let headings = self.by.iter().chain(&TOTALS).map(ToString::to_string).collect();
        let row = |row: &UsageRow| {
            row.names
                .values()
                .map(|it| it.as_deref().unwrap_or_default().to_owned())
                .chain(numbers(&row.totals))
                .collect()
        };
        std::iter::once(headings).chain(self.rows.iter().map(row))
    }
}

/// In the order of `TOTALS`.
fn numbers(totals: &UsageTotals) -> [String; 8] {
    let [requests, input, cached, output, hits, saved] = totals.counts().map(|count| count.to_string());
    [requests, input, cached, output, totals.cost.to_string(), hits, saved, totals.saved_cost.to_string()]
}

impl Render for UsageReport {
    fn text(&self) -> String {
        let total = (0..self.by.len()).map(|column| if column == 0 { "total".to_owned() } else { String::new() });
        let rows = self.cells().chain([total.chain(numbers(&self.total)).collect()]);
        let rows: Vec<Vec<_>> = rows.map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
        let pad = |(column, (cell, &width)): (usize, (&String, &usize))| {
            if column < self.by.len() { format!("{cell:width$}") } else { format!("{cell:>width$}") }
        };
        let lines = rows.iter().map(|row| row.iter().zip(&widths).enumerate().map(pad).collect::<Vec<_>>().join("  "));
        let caveat = if self.kept_in == "memory" { ", since this gateway started" } else { "" };
        format!("Usage from {} to {}, in UTC{caveat}\n\n{}", self.from, self.to, lines.collect::<Vec<_>>().join("\n"))
    }

    fn csv(&self) -> String {
        output::csv(self.cells())
    }
}
