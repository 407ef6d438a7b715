//! The forms that a report can take.

use serde::Serialize;
use serde_json::Value;

/// The look of the live page, and of reports in HTML.
pub const STYLE: &str = include_str!("style.css");

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Csv,
}

/// A report for people and for programs.
pub trait Render: Serialize {
    fn text(&self) -> String;

    fn csv(&self) -> String;

    fn render(&self, format: Format) -> String {
        match format {
            Format::Text => self.text(),
            Format::Json => serde_json::to_string_pretty(self).unwrap_or_default(),
            Format::Csv => self.csv(),
        }
    }
}

/// A single value of JSON, as a table shows it.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        _ => value.to_string(),
    }
}

/// Text that a spreadsheet would take for a formula gets an apostrophe before it. No figure here is negative.
pub fn csv(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let inert =
        |cell: String| if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell };
    let mut table = csv::Writer::from_writer(Vec::new());
    // Rows of one length cannot fail to go into a vector.
    rows.into_iter().for_each(|row| drop(table.write_record(row.into_iter().map(inert))));
    String::from_utf8_lossy(&table.into_inner().unwrap_or_default()).trim_end().to_owned()
}
