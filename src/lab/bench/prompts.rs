//! A benchmark's prompts: synthetic, or read from a text, JSON Lines or CSV file.

use std::path::Path;

use serde_json::{Value, json};

use super::table::{self, Row};
use crate::{policy::read_text, stats::printable};

const MAX_FILE_MIB: usize = 256;
/// The column or member names that may hold a prompt, in order of preference.
const PROMPT_KEYS: [&str; 10] =
    ["messages", "prompt", "prompts", "question", "query", "instruction", "input", "text", "content", "message"];
const DELIMITERS: [u8; 4] = *b",;\t|";
/// How many rows are searched for the header row, since a title may precede it.
const MAX_TITLE_ROWS: usize = 10;
/// The vocabulary of synthetic prompts. With its space, each word is four bytes, and one token for most models.
const WORDS: &str = "the and for you not are all can one our out day get has his how man new now old see two way who its let put say she too use run";

/// Where a benchmark's prompts come from.
pub enum PromptSource {
    /// Random prompts of about this many tokens. They share no prefix, so that prefix caching does not help.
    Synthetic(u32),
    /// Each prompt's `messages` array, in file order.
    FromFile(Vec<Value>),
}

impl PromptSource {
    /// Reads prompts from a file. `column` names the CSV column or JSON member that holds them.
    pub fn read(path: &Path, column: Option<&str>) -> Result<Self, String> {
        let failed = |problem: String| format!("{}: {problem}", path.display());
        let text = read_text(path, MAX_FILE_MIB).map_err(failed)?;
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let first = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
        let prompts = match &*extension {
            "csv" | "tsv" => parse_table(&text, column),
            "json" | "jsonl" | "ndjson" => parse_json(&text, column),
            _ if serde_json::from_str::<Value>(first).is_ok_and(|first| first.is_object()) => parse_json(&text, column),
            _ if column.is_some() => parse_table(&text, column),
            _ => Ok(text.lines().filter_map(from_text).collect()),
        };
        Some(prompts.map_err(failed)?)
            .filter(|prompts| !prompts.is_empty())
            .map(Self::FromFile)
            .ok_or_else(|| failed("the file holds no prompt".to_owned()))
    }

    /// The number of distinct prompts. `None` if it is unlimited.
    pub(super) fn count(&self) -> Option<usize> {
        if let Self::FromFile(prompts) = self { Some(prompts.len()) } else { None }
    }

    /// The `messages` array of the nth request. Prompts from a file repeat when they run out.
    pub(super) fn messages(&self, number: usize) -> Value {
        match self {
            Self::FromFile(prompts) => prompts[number % prompts.len()].clone(),
            Self::Synthetic(tokens) => from_text(&random_text(*tokens, &mut fastrand::Rng::new())).unwrap_or_default(),
        }
    }
}

/// Random words, about `tokens` tokens long.
pub(super) fn random_text(tokens: u32, random: &mut fastrand::Rng) -> String {
    let words: Vec<_> = WORDS.split(' ').collect();
    (0..tokens).map(|_| words[random.usize(..words.len())]).collect::<Vec<_>>().join(" ")
}

/// Wraps text as a single user message. `None` if it is blank.
fn from_text(text: &str) -> Option<Value> {
    (!text.trim().is_empty()).then(|| json!([{"role": "user", "content": text.trim()}]))
}

fn is_chat(values: &[Value]) -> bool {
    values.iter().all(|message| message["role"].is_string())
}

/// The index in `names` of the column or member that holds the prompt.
fn prompt_index<'a>(names: &(impl Iterator<Item = &'a str> + Clone), column: Option<&str>) -> Option<usize> {
    let wanted = column.as_ref().map_or(&PROMPT_KEYS[..], std::slice::from_ref);
    wanted.iter().find_map(|wanted| names.clone().position(|name| name.trim().eq_ignore_ascii_case(wanted.trim())))
}

fn not_found<'a>(names: impl Iterator<Item = &'a str>, column: Option<&str>) -> String {
    let names = printable(&names.collect::<Vec<_>>().join(", "));
    format!(
        "no column or member is named `{}`; choose with --column from: {names}. A table needs a header row",
        column.unwrap_or("prompt")
    )
}

/// The messages of one JSON record, or of one row. `None` if its prompt is blank.
fn from_record(record: &Value, column: Option<&str>) -> Result<Option<Value>, String> {
    // A line of an OpenAI batch file has its request in `body`.
    let record = record.get("body").filter(|body| body.is_object()).unwrap_or(record);
    let value = match record {
        Value::Object(members) => {
            let names = members.keys().map(String::as_str);
            let found = prompt_index(&names, column).and_then(|at| members.values().nth(at));
            found.ok_or_else(|| not_found(names, column))?
        }
        other => other,
    };
    match value {
        Value::String(text) => {
            // Alpaca's format has `input` beside `instruction`, and Dolly's has `context`.
            let part =
                |name: &str| record[name].as_str().filter(|it| column.is_none() && *it != text && !it.is_empty());
            let parts: Vec<_> = [Some(text.as_str()), part("input"), part("context")].into_iter().flatten().collect();
            let system = part("system").map(|system| json!({"role": "system", "content": system}));
            Ok(from_text(&parts.join("\n\n")).map(|mut chat| system.into_iter().chain([chat[0].take()]).collect()))
        }
        Value::Array(messages) if is_chat(messages) => {
            // Drop a recorded chat's trailing assistant messages, which the model is to generate.
            let asked = messages.iter().rposition(|message| message["role"] != "assistant");
            Ok(asked.map(|last| messages[..=last].into()))
        }
        Value::Null => Ok(None),
        _ => Err("the prompt is neither text nor a list of messages".to_owned()),
    }
}

/// Parses a sequence of JSON records, or a single array of them.
fn parse_json(text: &str, column: Option<&str>) -> Result<Vec<Value>, String> {
    let mut records = serde_json::Deserializer::from_str(text)
        .into_iter()
        .collect::<Result<Vec<Value>, _>>()
        .map_err(|error| format!("invalid JSON: {error}"))?;
    if let [only] = &records[..]
        && let Some(all) = only.get("prompts").unwrap_or(only).as_array().filter(|all| !is_chat(all))
    {
        records = all.clone();
    }
    let numbered = |(at, record)| {
        from_record(record, column).map_err(|problem| format!("record {}: {problem}", at + 1)).transpose()
    };
    records.iter().enumerate().filter_map(numbered).collect()
}

/// Parses a CSV table. The delimiter is the candidate that gives the widest header row with a prompt column.
fn parse_table(text: &str, column: Option<&str>) -> Result<Vec<Value>, String> {
    let header = |delimiter| {
        let has_prompt = |(_, row): &(usize, Row)| prompt_index(&row.names(), column).is_some();
        let (at, row) = table::rows(text, delimiter).take(MAX_TITLE_ROWS).enumerate().find(has_prompt)?;
        Some((delimiter, at, row.names().map(|name| name.trim().to_ascii_lowercase()).collect::<Vec<_>>()))
    };
    let Some((delimiter, at, names)) = DELIMITERS.into_iter().filter_map(header).max_by_key(|found| found.2.len())
    else {
        let first =
            DELIMITERS.into_iter().filter_map(|it| table::rows(text, it).next()).max_by_key(|row| row.cells.len());
        return first.map_or(Ok(Vec::new()), |first| Err(not_found(first.names(), column)));
    };
    let width = names.len();
    // Tab-separated files are often written with no quoting, so two stray quotes can enclose whole rows.
    let holds_rows = |cell: &String| {
        let [breaks, tabs] = ['\n', '\t'].map(|it| cell.matches(it).count());
        delimiter == b'\t' && tabs > 0 && tabs == breaks * (width - 1)
    };
    let prompt = |Row { line, cells, has_unclosed_quote }| {
        if has_unclosed_quote || cells.iter().any(holds_rows) {
            return Err(format!(
                "line {line} opens a quote that it does not close; in a cell that is in double quotes, write a quote twice"
            ));
        }
        if cells.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
            return Err(format!("line {line} has more cells than the header row; put its prompt in double quotes"));
        }
        let values = cells.into_iter().map(from_cell).chain(std::iter::repeat(Value::Null));
        from_record(&Value::Object(names.iter().cloned().zip(values).collect()), column)
    };
    // With one column there is no delimiter, and a comma is part of the prompt.
    let rows = table::rows(text, if width == 1 { b'\0' } else { delimiter }).skip(at + 1);
    rows.map(prompt).filter_map(Result::transpose).collect()
}

/// A cell is text, unless it is a chat in JSON.
fn from_cell(cell: String) -> Value {
    let chat =
        serde_json::from_str::<Vec<Value>>(&cell).ok().filter(|messages| !messages.is_empty() && is_chat(messages));
    chat.map_or(Value::String(cell), Value::Array)
}
