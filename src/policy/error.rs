//! Errors in a policy, each with its file, line and key, and a suggested fix where there is one.

use std::{
    fmt::{self, Display},
    path::{Path, PathBuf},
};

/// The Jaro-Winkler similarity above which a name is suggested as the one that was meant.
const MIN_SIMILARITY: f64 = 0.8;

/// Why a policy was rejected. It displays as one line for each mistake: `file:line: key: problem`.
#[derive(Debug, Clone)]
pub struct PolicyError(Vec<(Option<PathBuf>, ConfigError)>);

impl PolicyError {
    pub(crate) fn new(file: Option<&Path>, error: ConfigError) -> Self {
        Self(vec![(file.map(Path::to_owned), error)])
    }

    /// Each mistake with the file that it is in.
    pub(super) fn of_all(mistakes: Vec<(Option<PathBuf>, ConfigError)>) -> Self {
        Self(mistakes)
    }
}

impl Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (file, error)) in self.0.iter().enumerate() {
            if position > 0 {
                f.write_str("\n")?;
            }
            match (file, error.line) {
                (Some(file), Some(line)) => write!(f, "{}:{line}: ", file.display())?,
                (Some(file), None) => write!(f, "{}: ", file.display())?,
                (None, Some(line)) => write!(f, "line {line}: ")?,
                (None, None) => {}
            }
            error.fmt(f)?;
        }
        Ok(())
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
    /// The same path as positions in sections and lists, if the error came from decoding.
    pub(super) positions: Vec<usize>,
    pub(super) subject: ErrorSubject,
}

/// What a decoding error is about, which decides how decoding can get past it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum ErrorSubject {
    Value,
    /// With the key that was probably meant.
    UnknownKey(Option<&'static str>),
    MissingKey(&'static str),
}

impl ConfigError {
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            line: None,
            keys: Vec::new(),
            positions: Vec::new(),
            subject: ErrorSubject::Value,
        }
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

    /// Adds a position in the enclosing section or list to the path.
    pub(super) fn at_position(mut self, position: usize) -> Self {
        self.positions.push(position);
        self
    }

    /// The path of keys to the error, outermost first.
    pub(super) fn path(&self) -> Vec<String> {
        self.keys.iter().rev().cloned().collect()
    }

    pub(super) fn line(&self) -> Option<usize> {
        self.line
    }

    /// The error for a `found` name that is not one of `valid`. Suggests the most similar one, if any is close.
    pub fn unknown(what: &str, found: &str, valid: &[&str]) -> Self {
        let (nearest, found) = (most_similar(found, valid), found.escape_debug());
        Self::new(match nearest {
            Some(name) => format!("unknown {what} `{found}`; did you mean `{name}`?"),
            None => format!("unknown {what} `{found}`; expected one of: {}", valid.join(", ")),
        })
    }
}

/// The name among `valid` that `found` is probably a misspelling of.
pub(super) fn most_similar<'a>(found: &str, valid: &[&'a str]) -> Option<&'a str> {
    let spelled = found.to_lowercase();
    let similarity = |name: &str| strsim::jaro_winkler(&spelled, name);
    valid
        .iter()
        .copied()
        .max_by(|a, b| similarity(a).total_cmp(&similarity(b)))
        .filter(|it| similarity(it) > MIN_SIMILARITY)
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
        let (error, meant) = match found.split_once('.').filter(|(section, _)| valid.contains(section)) {
            Some((section, key)) => {
                (Self::new(format!("keys nest: write `{section}: {{{}: …}}`", key.escape_debug())), None)
            }
            None => (Self::unknown("key", found, valid), most_similar(found, valid)),
        };
        Self { subject: ErrorSubject::UnknownKey(meant), ..error }
    }

    fn missing_field(key: &'static str) -> Self {
        Self { subject: ErrorSubject::MissingKey(key), ..Self::new(format!("`{key}` is missing")) }
    }
}
