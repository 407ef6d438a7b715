//! The output formats of reports: text, JSON and CSV, and the stylesheet for HTML.

use serde::Serialize;
use serde_json::Value;

/// The stylesheet of the live page and of HTML reports.
pub const STYLE: &str = include_str!("style.css");

/// The value of a command's `--format` flag.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum OutputFormat {
    Text,
    Json,
    Csv,
}

/// A report that can be printed in each [`OutputFormat`].
pub trait Render: Serialize {
    fn text(&self) -> String;

    fn csv(&self) -> String;

    fn render(&self, format: OutputFormat) -> String {
        match format {
            OutputFormat::Text => self.text(),
            OutputFormat::Json => serde_json::to_string_pretty(self).unwrap_or_default(),
            OutputFormat::Csv => self.csv(),
        }
    }
}

/// Formats a JSON value as a table cell: a string has no quotes, and null is empty.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        _ => value.to_string(),
    }
}

/// Writes rows as CSV. To prevent formula injection, a cell that a spreadsheet would evaluate is prefixed with an
/// apostrophe. Reports hold no negative numbers, so no number is affected.
pub fn csv(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let escape =
        |cell: String| if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell };
    let mut table = csv::Writer::from_writer(Vec::new());
    // Writing rows of equal length to a vector cannot fail.
    rows.into_iter().for_each(|row| drop(table.write_record(row.into_iter().map(escape))));
    String::from_utf8_lossy(&table.into_inner().unwrap_or_default()).trim_end().to_owned()
}
