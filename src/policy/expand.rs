//! `${NAME}`, `${NAME:-default}` and `${file:path}`. They expand inside values that are already
//! parsed, so what they hold can never become structure.

use std::{env, fs::File, io::Read, path::Path};

use super::{
    mistake::Mistake,
    tree::{Node, Value},
};

const MAX_FILE_BYTES: usize = 16 << 20;

/// What to do about a variable or file that is absent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    Refuse,
    Accept,
}

enum Problem {
    Absent(String),
    Malformed(&'static str),
}

pub fn expand(node: &mut Node, folder: &Path, missing: Missing) -> Result<(), Mistake> {
    match &mut node.value {
        Value::Text(text) => match substitute(text, folder) {
            Ok(expanded) => *text = expanded,
            Err(Problem::Absent(_)) if missing == Missing::Accept => node.value = Value::Unresolved,
            Err(Problem::Absent(problem)) => return Err(Mistake::new(problem).at(node.line)),
            Err(Problem::Malformed(problem)) => return Err(Mistake::new(problem).at(node.line)),
        },
        Value::List(items) => items.iter_mut().try_for_each(|item| expand(item, folder, missing))?,
        Value::Map(entries) => {
            for entry in entries {
                expand(&mut entry.node, folder, missing).map_err(|mistake| mistake.under(&entry.key))?;
            }
        }
        Value::Null | Value::Unresolved => {}
    }
    Ok(())
}

fn substitute(mut text: &str, folder: &Path) -> Result<String, Problem> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            text = after;
            continue;
        }
        let (reference, rest) = after
            .split_once('}')
            .ok_or(Problem::Malformed("`${` has no closing `}`; write `$${` for a literal `${`"))?;
        expanded.extend([before, &resolve(reference, folder)?]);
        text = rest;
    }
    Ok(expanded + text)
}

fn resolve(reference: &str, folder: &Path) -> Result<String, Problem> {
    if reference.contains("${") {
        return Err(Problem::Malformed("`${…}` cannot be nested"));
    }
    if let Some(path) = reference.strip_prefix("file:") {
        let path = folder.join(path.trim());
        let text = read_text(&path)
            .map_err(|problem| Problem::Absent(format!("cannot read {}: {problem}", path.display())))?;
        return Ok(text.trim().to_owned());
    }
    let (name, default) = reference.split_once(":-").map_or((reference, None), |(name, default)| (name, Some(default)));
    let name = name.trim();
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Err(Problem::Malformed("expected `${NAME}`, `${NAME:-default}` or `${file:path}`"));
    }
    match (env::var(name), default) {
        (Ok(value), Some(default)) if value.is_empty() => Ok(default.to_owned()),
        (Ok(value), _) => Ok(value),
        (Err(_), Some(default)) => Ok(default.to_owned()),
        (Err(_), None) => {
            Err(Problem::Absent(format!("the variable {name} is not set; set it, or write `${{{name}:-default}}`")))
        }
    }
}

/// Reads a text file however an editor saved it: UTF-8 or UTF-16, with or without a byte-order mark.
pub fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err("it is larger than 16 MiB".to_owned());
    }
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units = bytes.as_chunks().0.iter().map(|pair| unit(*pair));
        char::decode_utf16(units).collect::<Result<String, _>>().map_err(|_| "it is not valid UTF-16".to_owned())
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, _, ..] => utf16(u16::from_be_bytes)?,
        _ => utf8(&bytes)?,
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// A legacy encoding does no harm in a comment. In a value, any guess could be wrong.
fn utf8(bytes: &[u8]) -> Result<String, String> {
    for (index, line) in bytes.split(|byte| *byte == b'\n').enumerate() {
        if let Err(error) = str::from_utf8(line)
            && !line[..error.valid_up_to()].contains(&b'#')
        {
            return Err(format!("line {} is not UTF-8; save the file as UTF-8", index + 1));
        }
    }
    Ok(String::from_utf8_lossy(bytes).into_owned())
}
