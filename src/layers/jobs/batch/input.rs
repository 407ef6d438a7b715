//! Reads a batch's input file once, to find its mistakes and to put its lines in the order in which they are run.
//!
//! Lines are sorted by the hashes of their prompts' chunks, which puts those with a common prefix next to each other. They
//! then reach an engine while that prefix is still cached.

use std::{
    collections::HashMap,
    io::{self, BufRead, Read},
};

use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};

use crate::protocol::{json::strip_bom, request, route::Route};

const MAX_LINES: usize = 50_000;
const MAX_MISTAKES: usize = 100;
const MAX_CUSTOM_ID_BYTES: usize = 512;
/// What a line may have besides its `body`.
const MAX_ENVELOPE_BYTES: usize = 4096;
/// Each model has a lane of its own, so that one whose pool is down holds up no other. Further models share the last.
const MAX_LANES: usize = 8;

/// Where a line is in the input, in bytes. The offset also identifies it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LineSpan {
    pub offset: u32,
    pub length: u32,
}

/// The lines of each lane, in order. As JSON, it is part of the data folder's format.
pub type LineOrder = Vec<Vec<LineSpan>>;

/// An entry of a batch's `errors.data`.
#[derive(Debug, Serialize)]
pub struct BatchInputError {
    pub code: &'static str,
    pub message: String,
    pub param: Option<&'static str>,
    /// From 1, counting blank lines, as an editor does.
    pub line: Option<usize>,
}

pub struct InputLine<'a> {
    pub custom_id: String,
    method: Value,
    url: Value,
    pub body: &'a RawValue,
}

/// A line's members, of any type, so that a wrong one can be named.
#[derive(Deserialize)]
struct LineMembers<'a> {
    #[serde(default)]
    custom_id: Value,
    #[serde(default)]
    method: Value,
    #[serde(default)]
    url: Value,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
}

impl BatchInputError {
    pub fn new(code: &'static str, param: Option<&'static str>, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), param, line: None }
    }
}

/// `max_body` is `server.max_body`. It blocks.
pub fn plan(
    mut input: impl BufRead,
    endpoint: &str,
    max_body: usize,
) -> io::Result<Result<LineOrder, Vec<BatchInputError>>> {
    let (mut planner, mut mistakes) = (LinePlanner { endpoint, ..LinePlanner::default() }, Vec::new());
    let (mut line, mut offset, max_bytes) = (Vec::new(), 0, max_body.saturating_add(MAX_ENVELOPE_BYTES));
    for number in 1.. {
        let consumed = read_line(&mut input, &mut line, max_bytes)?;
        let text = strip_bom(&line);
        let [start, length] =
            [offset + line.len() - text.len(), text.len()].map(|number| u32::try_from(number).unwrap_or(u32::MAX));
        let result = match text {
            _ if consumed == 0 || mistakes.len() == MAX_MISTAKES => break,
            _ if line.len() > max_bytes => Err(BatchInputError::new(
                "line_too_long",
                Some("body"),
                format!("the line is longer than {max_body} bytes (`server.max_body`)"),
            )),
            text if text.trim_ascii().is_empty() => Ok(()),
            _ if planner.lines.len() == MAX_LINES => {
                let mistake = BatchInputError::new(
                    "too_many_lines",
                    None,
                    "a batch may have at most 50,000 lines; split the file",
                );
                mistakes.push(BatchInputError { line: Some(number), ..mistake });
                break;
            }
            text => planner.add(text, number, LineSpan { offset: start, length }),
        };
        mistakes.extend(result.err().map(|mistake| BatchInputError { line: Some(number), ..mistake }));
        offset += consumed;
    }
    if mistakes.is_empty() && planner.lines.is_empty() {
        mistakes.push(BatchInputError::new("empty_file", None, "the file has no lines"));
    }
    Ok(if mistakes.is_empty() { Ok(planner.finish()) } else { Err(mistakes) })
}

/// Reads up to an LF, a CRLF or a CR, and returns the bytes consumed. `line` gets at most one byte more than `max_bytes`.
fn read_line(input: &mut impl BufRead, line: &mut Vec<u8>, max_bytes: usize) -> io::Result<usize> {
    line.clear();
    let mut consumed = 0;
    loop {
        let buffer = input.fill_buf()?;
        let end = memchr::memchr2(b'\n', b'\r', buffer);
        let (text, ending) = (&buffer[..end.unwrap_or(buffer.len())], end.map(|end| buffer[end]));
        line.extend_from_slice(&text[..text.len().min(max_bytes + 1 - line.len())]);
        let taken = text.len() + usize::from(ending.is_some());
        input.consume(taken);
        consumed += taken;
        if ending == Some(b'\r') && input.fill_buf()?.first() == Some(&b'\n') {
            input.consume(1);
            consumed += 1;
        }
        if ending.is_some() || taken == 0 {
            return Ok(consumed);
        }
    }
}

#[derive(Default)]
struct LinePlanner<'a> {
    endpoint: &'a str,
    /// The number of the line that has each `custom_id`, by its digest.
    ids: HashMap<blake3::Hash, usize>,
    models: Vec<Option<String>>,
    /// Each line's lane, the low bits of its chunks' hashes, and its span.
    lines: Vec<(usize, Box<[u16]>, LineSpan)>,
}

impl LinePlanner<'_> {
    fn add(&mut self, text: &[u8], number: usize, span: LineSpan) -> Result<(), BatchInputError> {
        let line = parse(text)?;
        let mistake = |code, param, message: String| Err(BatchInputError::new(code, Some(param), message));
        if !(1..=MAX_CUSTOM_ID_BYTES).contains(&line.custom_id.len()) {
            return mistake(
                "invalid_custom_id",
                "custom_id",
                format!("`custom_id` must have from 1 to {MAX_CUSTOM_ID_BYTES} bytes"),
            );
        }
        let first = *self.ids.entry(blake3::hash(line.custom_id.as_bytes())).or_insert(number);
        if first != number {
            return mistake(
                "duplicate_custom_id",
                "custom_id",
                format!("line {first} has the `custom_id` `{:.80}` too", line.custom_id),
            );
        }
        if !line.method.is_null() && !line.method.as_str().is_some_and(|method| method.eq_ignore_ascii_case("post")) {
            return mistake("invalid_method", "method", "`method` must be POST".to_owned());
        }
        if line.url != self.endpoint {
            return mistake(
                "mismatched_url",
                "url",
                format!("`url` is {:.80}, and the batch's `endpoint` is \"{}\"", line.url.to_string(), self.endpoint),
            );
        }
        let body = request::scan(Route::of(&Method::POST, self.endpoint), "", line.body.get().as_bytes())
            .map_err(|problem| BatchInputError::new("invalid_body", Some("body"), format!("{problem:.200}")))?;
        if body.stream || body.is_background {
            return mistake(
                "invalid_body",
                "body",
                "a line of a batch may not have `stream` or `background`".to_owned(),
            );
        }
        let model = body.model.map(|model| model.name);
        if !self.models.contains(&model) && self.models.len() < MAX_LANES {
            self.models.push(model.clone());
        }
        let position = self.models.iter().position(|known| *known == model).unwrap_or(MAX_LANES - 1);
        let low_bits = |hash: u64| u16::try_from(hash & 0xffff).unwrap_or_default();
        self.lines.push((position, body.prefix.chunks.iter().map(|chunk| low_bits(chunk.hash)).collect(), span));
        Ok(())
    }

    fn finish(mut self) -> LineOrder {
        self.lines.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
        self.lines.chunk_by(|a, b| a.0 == b.0).map(|lane| lane.iter().map(|line| line.2).collect()).collect()
    }
}

pub fn parse(text: &[u8]) -> Result<InputLine<'_>, BatchInputError> {
    const SHAPE: &str = "each line must be one JSON object on one line, with `custom_id`, `method`, `url` and `body`";
    let malformed = |problem: String| BatchInputError::new("invalid_json_line", None, problem);
    let text = str::from_utf8(text)
        .map_err(|_| malformed("the line is not UTF-8; the file must be JSON Lines, and not compressed".to_owned()))?;
    if !text.trim_start().starts_with('{') {
        return Err(malformed(SHAPE.to_owned()));
    }
    let LineMembers { custom_id, method, url, body } = serde_json::from_str(text).map_err(|error| {
        if error.is_eof() {
            return malformed(format!("the object does not end; {SHAPE}"));
        }
        let near = &text[text.floor_char_boundary(error.column().saturating_sub(1))..];
        malformed(format!("it is not JSON at column {}, near `{near:.20}`; {SHAPE}", error.column()))
    })?;
    match (custom_id, body) {
        (Value::String(custom_id), Some(body)) => Ok(InputLine { custom_id, method, url, body }),
        (Value::Null, _) | (_, None) => Err(malformed(SHAPE.to_owned())),
        _ => {
            Err(BatchInputError::new("invalid_custom_id", Some("custom_id"), "`custom_id` must be a string, in quotes"))
        }
    }
}

/// If `input` begins with the byte-order mark of UTF-16, as PowerShell writes, passes `write` its text in UTF-8 and returns
/// true. What is not text becomes a NUL, which no line of JSON may have.
pub fn transcode<E: From<io::Error>>(
    mut input: impl Read,
    mut write: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<bool, E> {
    let mut bytes = Vec::new();
    input.by_ref().take(2).read_to_end(&mut bytes)?;
    let decode = match bytes[..] {
        [0xff, 0xfe] => u16::from_le_bytes,
        [0xfe, 0xff] => u16::from_be_bytes,
        _ => return Ok(false),
    };
    let mut units: Vec<u16> = Vec::new();
    loop {
        bytes.clear();
        let is_last = input.by_ref().take(1 << 18).read_to_end(&mut bytes)? == 0;
        units.extend(bytes.as_chunks().0.iter().copied().map(decode));
        // The other half of a surrogate pair may be in the next piece.
        let held_back = units.pop_if(|unit| !is_last && (0xd800..0xdc00).contains(unit));
        write(char::decode_utf16(units.drain(..)).map(|c| c.unwrap_or('\0')).collect::<String>().as_bytes())?;
        units.extend(held_back);
        if is_last {
            return Ok(true);
        }
    }
}
