//! Variable interpolation: `${NAME}`, `${NAME:-default}` and `${file:path}`.
//!
//! Variables expand inside values that are already parsed, so their contents can never inject YAML structure.

use std::{env, path::Path};

use super::{
    error::ConfigError,
    files::WatchedFiles,
    yaml::{YamlNode, YamlValue},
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

/// Expands every variable in and below `node`. Relative paths start at `folder`.
pub fn expand(
    node: &mut YamlNode,
    folder: &Path,
    missing: OnMissing,
    files: &mut WatchedFiles,
) -> Result<(), ConfigError> {
    match &mut node.value {
        YamlValue::Text(text) => match substitute(text, folder, files) {
            Ok(expanded) => *text = expanded,
            Err(ExpansionError::Absent(_)) if missing == OnMissing::Accept => node.value = YamlValue::Unresolved,
            Err(ExpansionError::Absent(problem)) => return Err(ConfigError::new(problem).at_line(node.line)),
            Err(ExpansionError::Malformed(problem)) => return Err(ConfigError::new(problem).at_line(node.line)),
        },
        YamlValue::List(items) => items.iter_mut().try_for_each(|item| expand(item, folder, missing, files))?,
        YamlValue::Map(entries) => {
            for entry in entries {
                expand(&mut entry.node, folder, missing, files).map_err(|error| error.under_key(&entry.key))?;
            }
        }
        YamlValue::Null | YamlValue::Unresolved => {}
    }
    Ok(())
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
