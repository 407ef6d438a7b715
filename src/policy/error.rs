//! Errors in a policy, each with its file, line and key, and a suggested fix where there is one.

use std::{
    fmt::{self, Display},
    path::{Path, PathBuf},
};

/// The Jaro-Winkler similarity above which a name is suggested as the one that was meant.
const MIN_SIMILARITY: f64 = 0.8;

/// Why a policy was rejected. It displays as `file:line: key: problem`.
#[derive(Debug, Clone)]
pub struct PolicyError {
    file: Option<PathBuf>,
    error: ConfigError,
}

impl PolicyError {
    pub(crate) fn new(file: Option<&Path>, error: ConfigError) -> Self {
        Self { file: file.map(Path::to_owned), error }
    }
}

impl Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.error.line) {
            (Some(file), Some(line)) => write!(f, "{}:{line}: ", file.display())?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        self.error.fmt(f)
    }
}

impl std::error::Error for PolicyError {}

/// An error in a YAML document. Its line and key path are added as it propagates up the tree.
#[derive(Debug, Clone)]
pub struct ConfigError {
    message: String,
    line: Option<usize>,
    /// The path of keys to the error, innermost first.
    keys: Vec<String>,
}

impl ConfigError {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), line: None, keys: Vec::new() }
    }

    /// Sets the line unless one is set already, since the innermost is the most precise.
    pub fn at_line(mut self, line: Option<usize>) -> Self {
        self.line = self.line.or(line);
        self
    }

    pub(super) fn line_mut(&mut self) -> &mut Option<usize> {
        &mut self.line
    }

    /// Adds the enclosing key to the path.
    pub fn under_key(mut self, key: &str) -> Self {
        self.keys.push(key.escape_debug().to_string());
        self
    }

    /// The error for a `found` name that is not one of `valid`. Suggests the most similar one, if any is close.
    pub fn unknown(what: &str, found: &str, valid: &[&str]) -> Self {
        let spelled = found.to_lowercase();
        let similarity = |name: &str| strsim::jaro_winkler(&spelled, name);
        let nearest = valid.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
        let found = found.escape_debug();
        Self::new(match nearest {
            Some(name) if similarity(name) > MIN_SIMILARITY => {
                format!("unknown {what} `{found}`; did you mean `{name}`?")
            }
            _ => format!("unknown {what} `{found}`; expected one of: {}", valid.join(", ")),
        })
    }
}

impl Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, key) in self.keys.iter().enumerate().rev() {
            write!(f, "{key}{}", if depth == 0 { ": " } else { "." })?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for ConfigError {}

impl serde::de::Error for ConfigError {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message.to_string())
    }

    fn unknown_field(found: &str, valid: &'static [&'static str]) -> Self {
        match found.split_once('.').filter(|(section, _)| valid.contains(section)) {
            Some((section, key)) => Self::new(format!("keys nest: write `{section}: {{{}: …}}`", key.escape_debug())),
            None => Self::unknown("key", found, valid),
        }
    }

    fn missing_field(key: &'static str) -> Self {
        Self::new(format!("`{key}` is missing"))
    }
}
