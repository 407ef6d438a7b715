//! Variable interpolation: `${NAME}`, `${NAME:-default}` and `${file:path}`.
//!
//! Variables expand inside values that are already parsed, so their contents can never inject YAML structure.

use std::{env, path::Path};

use super::{
    error::ConfigError,
    files::WatchedFiles,
    yaml::{YamlEntry, YamlNode, YamlValue},
};

/// What to do about an unset variable or an absent file. `check --no-env` accepts them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnMissing {
    Reject,
    Accept,
}

enum ExpansionError {
    Absent(String),
    Malformed(&'static str),
}

/// Expands every variable in and below `node`. Relative paths start at `folder`. A value that cannot be expanded is left
/// unresolved, and has one of the errors that are returned.
#[must_use]
pub fn expand(node: &mut YamlNode, folder: &Path, missing: OnMissing, files: &mut WatchedFiles) -> Vec<ConfigError> {
    match &mut node.value {
        YamlValue::Text(text) => {
            let problem = match substitute(text, folder, files) {
                Ok(expanded) => {
                    *text = expanded;
                    return Vec::new();
                }
                Err(ExpansionError::Absent(problem)) => (missing == OnMissing::Reject).then_some(problem),
                Err(ExpansionError::Malformed(problem)) => Some(problem.to_owned()),
            };
            node.value = YamlValue::Unresolved;
            problem.map(|problem| ConfigError::new(problem).at_line(node.line)).into_iter().collect()
        }
        YamlValue::List(items) => items.iter_mut().flat_map(|item| expand(item, folder, missing, files)).collect(),
        YamlValue::Map(entries) => {
            let mut errors = Vec::new();
            for YamlEntry { key, node, .. } in entries {
                errors.extend(expand(node, folder, missing, files).into_iter().map(|error| error.under_key(key)));
            }
            errors
        }
        YamlValue::Null | YamlValue::Unresolved => Vec::new(),
    }
}

fn substitute(mut text: &str, folder: &Path, files: &mut WatchedFiles) -> Result<String, ExpansionError> {
    // Without this check, `$KEY` would silently become a literal API key that anyone could guess.
    let is_name = |name: &str| {
        name.starts_with(char::is_uppercase)
            && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
    };
    if text.strip_prefix('$').is_some_and(is_name) {
        return Err(ExpansionError::Malformed("a variable needs braces, as in `${NAME}`"));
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
            .ok_or(ExpansionError::Malformed("`${` has no closing `}`; write `$${` for a literal `${`"))?;
        expanded.extend([before, &resolve(reference, folder, files)?]);
        text = rest;
    }
    Ok(expanded + text)
}

fn resolve(reference: &str, folder: &Path, files: &mut WatchedFiles) -> Result<String, ExpansionError> {
    if reference.contains("${") {
        return Err(ExpansionError::Malformed("`${…}` cannot be nested"));
    }
    if let Some(path) = reference.strip_prefix("file:") {
        let path = folder.join(path.trim());
        let text = files
            .read(&path)
            .map_err(|problem| ExpansionError::Absent(format!("cannot read {}: {problem}", path.display())))?;
        return Ok(text.trim().to_owned());
    }
    let (name, default) = reference.split_once(":-").map_or((reference, None), |(name, default)| (name, Some(default)));
    let name = name.trim();
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Err(ExpansionError::Malformed("expected `${NAME}`, `${NAME:-default}` or `${file:path}`"));
    }
    match (env::var(name), default) {
        (Ok(value), Some(default)) if value.is_empty() => Ok(default.to_owned()),
        (Ok(value), _) => Ok(value),
        (Err(_), Some(default)) => Ok(default.to_owned()),
        (Err(_), None) => Err(ExpansionError::Absent(format!(
            "the variable {name} is not set; set it, or write `${{{name}:-default}}`"
        ))),
    }
}
