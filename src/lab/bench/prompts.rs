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
    let prompt = |record: &Value| {
        // In Alpaca's format, the prompt is `instruction` followed by `input`.
        if let (None, Some(instruction), Some(input)) =
            (column, record["instruction"].as_str(), record["input"].as_str())
        {
            return Ok(from_text(&format!("{instruction}\n\n{input}")));
        }
        // A line of an OpenAI batch file has its request in `body`.
        let value = match record.get("body").filter(|body| body.is_object()).unwrap_or(record) {
            Value::Object(members) => {
                let names = members.keys().map(String::as_str);
                prompt_index(&names, column)
                    .and_then(|at| members.values().nth(at))
                    .ok_or_else(|| not_found(names, column))?
            }
            other => other,
        };
        match value {
            Value::String(text) => Ok(from_text(text)),
            Value::Array(messages) if is_chat(messages) => {
                // Drop a recorded chat's trailing assistant messages, which the model is to generate.
                let asked = messages.iter().rposition(|message| message["role"] != "assistant");
                Ok(asked.map(|last| messages[..=last].into()))
            }
            Value::Null => Ok(None),
            _ => Err("the prompt is neither text nor a list of messages".to_owned()),
        }
    };
    let numbered = |(at, record)| prompt(record).map_err(|problem| format!("record {}: {problem}", at + 1)).transpose();
    records.iter().enumerate().filter_map(numbered).collect()
}

/// Parses a CSV table. The delimiter is the candidate that gives the widest header row with a prompt column.
fn parse_table(text: &str, column: Option<&str>) -> Result<Vec<Value>, String> {
    let header = |delimiter| {
        let place =
            |(at, row): (usize, Row)| Some((delimiter, at, row.cells.len(), prompt_index(&row.names(), column)?));
        table::rows(text, delimiter).take(MAX_TITLE_ROWS).enumerate().find_map(place)
    };
    let Some((delimiter, at, width, column)) = DELIMITERS.into_iter().filter_map(header).max_by_key(|found| found.2)
    else {
        let first =
            DELIMITERS.into_iter().filter_map(|it| table::rows(text, it).next()).max_by_key(|row| row.cells.len());
        return first.map_or(Ok(Vec::new()), |first| Err(not_found(first.names(), column)));
    };
    let prompt = |Row { line, cells, has_unclosed_quote }| {
        if has_unclosed_quote {
            return Some(Err(format!(
                "line {line} opens a quote that is never closed; in a cell that is in double quotes, write a quote twice"
            )));
        }
        if cells.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
            return Some(Err(format!(
                "line {line} has more cells than the header row; put its prompt in double quotes"
            )));
        }
        from_text(cells.get(column)?).map(Ok)
    };
    // With one column there is no delimiter, and a comma is part of the prompt.
    table::rows(text, if width == 1 { b'\0' } else { delimiter }).skip(at + 1).filter_map(prompt).collect()
}
