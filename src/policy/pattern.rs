//! Glob patterns for model names and URL paths.

use std::str::FromStr;

use super::text_value::{invalid, text_value};

/// A name in which `*` stands for any run of characters.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Pattern(String);
text_value!(Pattern, "a name or a pattern with *", "llama-*", ["string", "number"]);

impl Pattern {
    pub fn any() -> Self {
        Self("*".to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_exact(&self) -> bool {
        !self.0.contains('*')
    }

    /// A sort key that is greater for a more specific pattern: an exact name beats a glob, and a longer glob a shorter
    /// one.
    pub fn specificity(&self) -> (bool, usize) {
        (self.is_exact(), self.0.len())
    }

    pub fn matches(&self, name: &str) -> bool {
        matches(&self.0, name)
    }

    /// Like [`matches`](Self::matches), but `base:adapter` also counts as its base, whose pool serves it.
    pub fn matches_or_base(&self, model: &str) -> bool {
        self.matches(model) || model.split_once(':').is_some_and(|(base, _)| self.matches(base))
    }

    /// Whether some name matches both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let ends = |pattern: &'_ Self| {
            Some((pattern.0.split_once('*')?.0.to_owned(), pattern.0.rsplit_once('*')?.1.to_owned()))
        };
        match (ends(self), ends(other)) {
            (Some((start, end)), Some((other_start, other_end))) => {
                (start.starts_with(&other_start) || other_start.starts_with(&start))
                    && (end.ends_with(&other_end) || other_end.ends_with(&end))
            }
            (Some(_), None) => self.matches(&other.0),
            (None, _) => other.matches(&self.0),
        }
    }
}

/// Whether `name` matches the text of a [`Pattern`].
pub(super) fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    name.strip_prefix(first)
        .and_then(|name| name.strip_suffix(last))
        .and_then(|name| middle.split('*').try_fold(name, |name, piece| Some(name.split_once(piece)?.1)))
        .is_some()
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err(invalid::<Self>(text));
        }
        if text.contains(", ") {
            return Err(format!("`{text}` looks like several names; write them as a list: [{text}]"));
        }
        Ok(Self(text.to_owned()))
    }
}

/// A path on a server. In `server.passthrough` it may hold `*`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UrlPath(pub Pattern);
text_value!(UrlPath, "a path", "/tokenize", "string");

impl UrlPath {
    pub fn health() -> Self {
        Self(Pattern("/health".to_owned()))
    }
}

impl FromStr for UrlPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = format!("/{}", text.strip_prefix('/').unwrap_or(text));
        if text.is_empty() || text.contains("://") || path.parse::<http::uri::PathAndQuery>().is_err() {
            return Err(invalid::<Self>(text));
        }
        Ok(Self(Pattern(path)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_match_any_run() {
        let matches = |pattern: &str, name| pattern.parse::<Pattern>().unwrap().matches(name);
        assert!(matches("*", "") && matches("llama-*", "llama-8b") && matches("*/qwen*b*", "org/qwen-7b-chat"));
        assert!(!matches("a*a", "a") && !matches("llama", "llama-8b") && !matches("*a*b*", "ba"));
    }
}
