//! Mistakes in a policy, told with their place and a way out.

use std::{
    fmt::{self, Display},
    path::{Path, PathBuf},
};

/// Why a policy was refused. It displays as `file:line: key: problem`.
#[derive(Debug, Clone)]
pub struct PolicyError {
    file: Option<PathBuf>,
    mistake: ConfigError,
}

impl PolicyError {
    pub(crate) fn new(file: Option<&Path>, mistake: ConfigError) -> Self {
        Self { file: file.map(Path::to_owned), mistake }
    }
}

impl Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.mistake.line) {
            (Some(file), Some(line)) => write!(f, "{}:{line}: ", file.display())?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        self.mistake.fmt(f)
    }
}

impl std::error::Error for PolicyError {}

/// A problem, which gathers its place as it passes out through the tree.
#[derive(Debug, Clone)]
pub struct ConfigError {
    problem: String,
    line: Option<usize>,
    /// Innermost first.
    keys: Vec<String>,
}

impl ConfigError {
    pub fn new(problem: impl Into<String>) -> Self {
        Self { problem: problem.into(), line: None, keys: Vec::new() }
    }

    /// The innermost line is the most exact, so the first one given stays.
    pub fn at(mut self, line: Option<usize>) -> Self {
        self.line = self.line.or(line);
        self
    }

    pub fn under(mut self, key: &str) -> Self {
        self.keys.push(key.escape_debug().to_string());
        self
    }

    /// `found` is not one of `valid`.
    pub fn unknown(what: &str, found: &str, valid: &[&str]) -> Self {
        let spelled = found.to_lowercase();
        let likeness = |name: &str| strsim::jaro_winkler(&spelled, name);
        let nearest = valid.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let found = found.escape_debug();
        Self::new(match nearest {
            Some(name) if likeness(name) > 0.8 => format!("unknown {what} `{found}`; did you mean `{name}`?"),
            _ => format!("unknown {what} `{found}`; expected one of: {}", valid.join(", ")),
        })
    }
}

impl Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, key) in self.keys.iter().enumerate().rev() {
            write!(f, "{key}{}", if depth == 0 { ": " } else { "." })?;
        }
        f.write_str(&self.problem)
    }
}

impl std::error::Error for ConfigError {}

impl serde::de::Error for ConfigError {
    fn custom<T: Display>(problem: T) -> Self {
        Self::new(problem.to_string())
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
