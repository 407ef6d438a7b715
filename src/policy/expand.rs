//! `${NAME}`, `${NAME:-default}` and `${file:path}`. They expand inside values that are already
//! parsed, so what they hold can never become structure.

use std::{env, path::Path};

use super::{
    error::ConfigError,
    files::WatchedFiles,
    yaml::{YamlNode, YamlValue},
};

/// What to do about a variable or file that is absent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnMissing {
    Reject,
    Accept,
}

enum Problem {
    Absent(String),
    Malformed(&'static str),
}

pub fn expand(
    node: &mut YamlNode,
    folder: &Path,
    missing: OnMissing,
    files: &mut WatchedFiles,
) -> Result<(), ConfigError> {
    match &mut node.value {
        YamlValue::Text(text) => match substitute(text, folder, files) {
            Ok(expanded) => *text = expanded,
            Err(Problem::Absent(_)) if missing == OnMissing::Accept => node.value = YamlValue::Unresolved,
            Err(Problem::Absent(problem)) => return Err(ConfigError::new(problem).at(node.line)),
            Err(Problem::Malformed(problem)) => return Err(ConfigError::new(problem).at(node.line)),
        },
        YamlValue::List(items) => items.iter_mut().try_for_each(|item| expand(item, folder, missing, files))?,
        YamlValue::Map(entries) => {
            for entry in entries {
                expand(&mut entry.node, folder, missing, files).map_err(|mistake| mistake.under(&entry.key))?;
            }
        }
        YamlValue::Null | YamlValue::Unresolved => {}
    }
    Ok(())
}

fn substitute(mut text: &str, folder: &Path, files: &mut WatchedFiles) -> Result<String, Problem> {
    // Taken as it stands, `$KEY` would be a key that anyone could guess.
    let is_name = |name: &str| {
        name.starts_with(char::is_uppercase)
            && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
    };
    if text.strip_prefix('$').is_some_and(is_name) {
        return Err(Problem::Malformed("a variable needs braces, as in `${NAME}`"));
    }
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
        expanded.extend([before, &resolve(reference, folder, files)?]);
        text = rest;
    }
    Ok(expanded + text)
}

fn resolve(reference: &str, folder: &Path, files: &mut WatchedFiles) -> Result<String, Problem> {
    if reference.contains("${") {
        return Err(Problem::Malformed("`${…}` cannot be nested"));
    }
    if let Some(path) = reference.strip_prefix("file:") {
        let path = folder.join(path.trim());
        let text = files
            .read(&path)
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
