//! Reads measured latencies as people have them: a list on one line, or a table with one latency in each row.
//!
//! What could be read in two ways is refused, since a wrong reading would look like any other estimate.

mod headings;

use std::str::FromStr;

use self::headings::{is_one_of, latency_column, unit_of};
use super::values::{NonNegative, without_thousands_separators};
use crate::{
    policy::{
        text_value::{invalid, text_value},
        units::TimeOrZero,
    },
    stats::{millis, printable},
};

const MAX_SAMPLES: usize = 100_000;
/// A row that begins with one of these sums up the others.
const SUMMARY_LABELS: [&str; 11] =
    ["total", "sum", "mean", "average", "avg", "median", "min", "max", "p50", "p95", "p99"];

/// Measured latencies in milliseconds.
#[derive(Debug, Clone)]
pub struct LatencySamples(pub Vec<f64>);
text_value!(LatencySamples, "a list of times in milliseconds", "120, 135.5, 180", "string");

impl FromStr for LatencySamples {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // In brackets it is one list, however it is wrapped.
        let joined = text.trim_start().starts_with('[').then(|| text.split_whitespace().collect::<Vec<_>>().join(" "));
        let lines = joined
            .as_deref()
            .unwrap_or(text)
            .split(['\n', '\r'])
            .map(|line| line.trim_matches(['[', ']', ' ']).trim_end_matches(','));
        let lines: Vec<_> = lines.filter(|line| line.contains(char::is_alphanumeric)).collect();
        let (heading, cells) = if let [line] = lines[..] { split_list(line)? } else { split_table(&lines)? };
        reject_points_as_thousands(&cells)?;
        let unit = unit_of(&heading)?.unwrap_or(1.0);
        let times = cells.iter().map(|cell| parse_time(cell, unit)).collect::<Result<Vec<_>, _>>()?;
        match times.len() {
            0 => Err(invalid::<Self>(text)),
            _ if times.iter().all(|time| *time == 0.0) => Err("every sample is 0".to_owned()),
            1..=MAX_SAMPLES => Ok(Self(times)),
            _ => Err(format!("there may be at most {MAX_SAMPLES}")),
        }
    }
}

fn is_number(cell: &str) -> bool {
    cell.trim_start_matches(['"', ' ']).starts_with(|c: char| c.is_ascii_digit() || ".-+".contains(c))
}

fn ambiguous(text: &str) -> String {
    format!(
        "`{:.40}` could be one number or two; write decimals with a point, thousands with no comma or space, and one number in each cell",
        printable(text)
    )
}

/// Beside `950`, `1.200` is more likely to be thousands than a time so much shorter.
fn reject_points_as_thousands(cells: &[String]) -> Result<(), String> {
    let (pointed, whole): (Vec<_>, Vec<_>) = cells.iter().partition(|cell| cell.contains('.'));
    let least_whole = whole.iter().filter_map(|cell| cell.parse().ok()).reduce(f64::min).unwrap_or(0.0);
    let is_suspect = |cell: &&String| {
        cell.split_once('.').is_some_and(|(_, decimals)| decimals.len() == 3)
            && cell.parse().is_ok_and(|time: f64| time >= 1.0 && 10.0 * time < least_whole)
    };
    match pointed.first().filter(|_| pointed.iter().all(is_suspect)) {
        Some(cell) => Err(format!("the point in `{cell}` could set off thousands; write thousands with no point")),
        None => Ok(()),
    }
}

/// The heading and the cells of one line, whose numbers are separated by semicolons, commas or spaces.
fn split_list(line: &str) -> Result<(String, Vec<String>), String> {
    let start = line.match_indices([' ', '\t', ';', ',']).map(|(at, _)| at + 1).find(|at| is_number(&line[*at..]));
    let (heading, list) = line.split_at(if is_number(line) { 0 } else { start.unwrap_or(line.len()) });
    let list = list.replace('"', "").replace(" ms", "ms");
    let list = list.trim();
    let separator = [";", "\t", ", ", " ", ","].into_iter().find(|it| list.contains(it)).unwrap_or(";");
    let cells: Vec<_> =
        list.split(separator).map(|cell| cell.trim_matches([' ', ','])).filter(|it| !it.is_empty()).collect();
    // `1,200` and `1 200 1 350` are far more likely to be thousands than such unlike times.
    let max_digits = match separator {
        "," => 2,
        " " => 1,
        _ => 0,
    };
    let digits = |cell: &str| cell.bytes().take_while(u8::is_ascii_digit).count();
    let is_split_number =
        |pair: &&[&str]| pair[0].len() <= max_digits && digits(pair[0]) == pair[0].len() && digits(pair[1]) == 3;
    match cells.windows(2).find(is_split_number) {
        Some(pair) => Err(ambiguous(&pair.join(separator))),
        None => Ok((heading.to_owned(), cells.into_iter().map(str::to_owned).collect())),
    }
}

/// The heading and the cells of a table's column of latencies. Titles may come before the header row.
fn split_table(lines: &[&str]) -> Result<(String, Vec<String>), String> {
    let delimiter = ['\t', ';', ','].into_iter().find(|it| lines.iter().rev().take(2).any(|line| line.contains(*it)));
    let delimiter = delimiter.unwrap_or(';');
    let (top, rows) = lines.split_at(lines.iter().take_while(|line| !line.split(delimiter).any(is_number)).count());
    let cells_of = |line: &str| -> Vec<String> {
        let mut reader = csv::ReaderBuilder::new();
        let mut reader = reader.delimiter(delimiter as u8).has_headers(false).from_reader(line.as_bytes());
        reader.records().flatten().next().iter().flatten().map(|cell| cell.trim().to_owned()).collect()
    };
    if rows.len() > MAX_SAMPLES {
        return Err(format!("there may be at most {MAX_SAMPLES}"));
    }
    let headings = top.last().map(|line| cells_of(line)).unwrap_or_default();
    let width = |cells: &[String]| cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
    let column = if width(&headings) > 1 { latency_column(&headings)? } else { 0 };
    let unit_column = headings.iter().position(|heading| is_one_of(heading, &["unit", "units"]));
    let cell = |row: &&str| {
        let cells = cells_of(row);
        if cells.first().is_some_and(|label| is_one_of(label, &SUMMARY_LABELS)) {
            Ok(None)
        } else if width(&cells) <= width(&headings).max(1) {
            let unit = unit_column.and_then(|at| cells.get(at)).map_or("", String::as_str);
            Ok(cells.get(column).filter(|cell| !cell.is_empty()).map(|cell| format!("{cell}{unit}")))
        } else if delimiter == ',' {
            Err(ambiguous(row) + ", or give each column a heading")
        } else {
            Err(format!(
                "`{:.40}` has several columns; keep only the latencies, or head them `latency_ms`",
                printable(row)
            ))
        }
    };
    let cells = rows.iter().map(cell).filter_map(Result::transpose).collect::<Result<_, _>>()?;
    let heading = match top {
        [titles @ .., _] if width(&headings) > 1 && unit_of(&headings[column])?.is_none() => titles.join(" "),
        _ if width(&headings) > 1 => headings[column].clone(),
        _ => top.join(" "),
    };
    Ok((heading, cells))
}

/// A number in the heading's `unit`, or a time with a unit of its own.
fn parse_time(cell: &str, unit: f64) -> Result<f64, String> {
    let plain = without_thousands_separators(cell, &[]).unwrap_or_else(|| cell.to_owned()).replace(['µ', 'μ'], "u");
    if plain.split([' ', ',']).skip(1).any(is_number) {
        return Err(ambiguous(cell));
    }
    let bare =
        plain.parse().ok().filter(|_| !plain.ends_with(char::is_alphabetic)).map(|NonNegative(time)| time * unit);
    bare.or_else(|| plain.parse().ok().map(|TimeOrZero(time)| millis(time)))
        .ok_or_else(|| invalid::<LatencySamples>(cell))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_tables_are_read_as_they_were_meant() {
        for text in [
            "1200 950",
            "1200,950",
            "[1200, 950]",
            "[\n  1200,\n  950\n]",
            "1.2s;950 ms",
            "latency_s;1.2;0.95",
            "Latency (ms)\r\n\"1200\"\r\n950 ms\r\n\r\n",
            "Tuesday's run\nlatency\n1\u{a0}200\n950",
            "id;latency\n1;1200\n2;950\n3;",
            "Results\t\nrequest\tDuration (s)\nreq-a\t1.2\nreq-b\t0.95",
            "start_ms,\"note, if any\",latencyMs\n17,\"a, b\",1200\n18,,950",
            "latency (µs)\n1200000\n950\u{202f}000",
            "latency_us\n1200000\n950000",
            "Time in Microseconds\n1200000\n950000",
            "durationNs\n1.2e9\n950000000",
            "[1200,\n 950]",
            "Latency in US east\n1200\n950",
            "id,tokens/s,end_to_end_ms\n1,90,1200\n2,80,950",
            "time / s\n1.2\n0.95",
            "id,tokens_per_s,e2e\n1,90,1200\n2,80,950",
            "id,latency\n1,1200\n2,950\nTotal,2150\nMean:,1075",
            "latency,unit\n1.2,s\n950,ms",
            "Latencies in seconds\nid,latency\n1,1.200\n2,0.950",
        ] {
            let LatencySamples(times) = text.parse().unwrap_or_else(|error| panic!("{text:?}: {error}"));
            assert_eq!(times.iter().map(|time| time.round()).collect::<Vec<_>>(), [1200.0, 950.0], "{text:?}");
        }
    }

    #[test]
    fn what_could_be_misread_is_refused_with_its_cause() {
        for (text, cause) in [
            ("1;1200\n2;950", "`1;1200` has several columns"),
            ("1\t1200\n2\t950", "several columns"),
            ("latency\n1;1200\n2;950", "several columns"),
            ("1,1200\n2,950", "give each column a heading"),
            ("id;value\n1;1200", "which of the columns `id`, `value`"),
            ("ttft_ms;total_ms\n1;1200", "which of the columns"),
            ("latency\n1 200\n950", "`1 200` could be one number or two"),
            ("1 1200\n2 950", "one number or two"),
            ("1 200 1 350", "`1 200` could be"),
            ("1 200; 1 350", "`1 200` could be"),
            ("1,200", "`1,200` could be"),
            ("latency\n1,200\n950", "one number or two"),
            ("id;latency\n1;1,5", "`1,5` could be"),
            ("id,end_to_end_ms,ttft_ms\n1,1200,5", "which of the columns"),
            ("id,tokens/s\n1,90", "which of the columns"),
            ("id,ttft_ms,total\n1,5,1200", "which of the columns"),
            ("latency\n1.200\n950", "`1.200` could set off thousands"),
            ("ms or seconds\n1\n2", "two units"),
        ] {
            let error = text.parse::<LatencySamples>().unwrap_err();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }
}
