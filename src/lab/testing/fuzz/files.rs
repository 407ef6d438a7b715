//! Fuzzes the readers of people's files: a batch's input, a table of prompts, and the planner's inputs and samples.

use std::io::BufReader;

use serde_json::{Value, json};

use super::assert_json;
use crate::{
    lab::bench::table,
    layers::jobs::plan_batch,
    planner::PlanBuilder,
    stats::output::{OutputFormat, Render},
};

pub fn check(input: &[u8]) {
    check_batch(input);
    let Ok(text) = str::from_utf8(input) else { return };
    check_table(text);
    let mut samples = PlanBuilder::default();
    samples.set("samples", text);
    let mut inputs = PlanBuilder::default();
    for (name, value) in text.lines().filter_map(|line| line.split_once('=')) {
        inputs.set(name, value);
    }
    if let Ok(measured) = serde_json::from_str(text.lines().next().unwrap_or_default()) {
        inputs.calibrate(measured);
    }
    for plan in [samples, inputs].iter().filter_map(|builder| builder.estimate().ok()) {
        assert!(!plan.render(OutputFormat::Text).contains("NaN") || text.contains("NaN"));
    }
}

/// Each line that is accepted is whole JSON, however the file arrives in pieces.
fn check_batch(input: &[u8]) {
    let read = |piece| plan_batch(BufReader::with_capacity(piece, input), "/v1/chat/completions", 1024).ok();
    let (whole, in_pieces) = (read(1 << 16), read(3));
    assert_eq!(json!(whole), json!(in_pieces));
    let mut ids = std::collections::HashSet::new();
    for span in whole.into_iter().flatten().flatten().flatten() {
        let line = &input[span.offset as usize..][..span.length as usize];
        assert_json(line);
        let id = serde_json::from_slice::<Value>(line).ok().map(|line| line["custom_id"].to_string());
        assert!(id.is_none_or(|id| ids.insert(id)));
    }
}

/// What a CSV writer writes is read back as it was.
fn check_table(text: &str) {
    for delimiter in *b",\0" {
        assert!(table::rows(text, delimiter).all(|row| row.line <= 1 + text.matches('\n').count() as u64));
    }
    let cells: Vec<Vec<&str>> =
        text.split('\t').map(|row| std::iter::once("id").chain(row.split(';')).collect()).collect();
    let mut writer = csv::WriterBuilder::new().flexible(true).from_writer(Vec::new());
    for row in &cells {
        writer.write_record(row).expect("writing to a vector");
    }
    let written = String::from_utf8(writer.into_inner().expect("a vector")).expect("UTF-8");
    let read: Vec<_> =
        table::rows(&written, b',').inspect(|row| assert!(!row.has_unclosed_quote)).map(|row| row.cells).collect();
    assert_eq!(read, cells);
}
