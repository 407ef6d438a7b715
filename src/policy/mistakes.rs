//! Finds all of a policy's mistakes in one reading.
//!
//! Serde stops at the first error. So after each, the tree is patched at that place and decoded again, as a compiler's parser
//! recovers from a syntax error. Errors that only follow from a patch are not reported.

use serde::de::DeserializeOwned;

use super::{
    decode::decode,
    error::{ConfigError, ErrorSubject},
    yaml::{YamlEntry, YamlNode, YamlValue},
};

/// Each costs a few more passes over the tree.
const MAX_MISTAKES: usize = 50;

#[derive(Default)]
pub struct Mistakes {
    found: Vec<ConfigError>,
    /// The paths of keys whose values were replaced by a placeholder, which stands for any valid value.
    placeholders: Vec<Vec<String>>,
    /// The paths of keys that were emptied or removed, so that the sections around them mean something else.
    damaged: Vec<Vec<String>>,
}

impl Mistakes {
    /// Adds errors about values that have been replaced by placeholders.
    pub fn add_replaced(&mut self, errors: Vec<ConfigError>) {
        for error in errors.into_iter().take(MAX_MISTAKES.saturating_sub(self.found.len())) {
            self.placeholders.push(error.path());
            self.found.push(error);
        }
    }

    /// Adds errors of a later stage, but for those that may only follow from an earlier one.
    pub fn add(&mut self, errors: Vec<ConfigError>) {
        for error in errors {
            self.add_one(error);
        }
    }

    fn add_one(&mut self, error: ConfigError) {
        let path = error.path();
        // The first two keys name a pool, a tenant or a section of the server.
        let is_near = |damaged: &Vec<String>| damaged.iter().zip(&path).take(2).all(|(a, b)| a == b);
        let may_follow = self.placeholders.contains(&path) || self.damaged.iter().any(is_near);
        let is_known = || self.found.iter().any(|it| it.line() == error.line() && it.to_string() == error.to_string());
        if !self.is_full() && !may_follow && !is_known() {
            self.found.push(error);
        }
    }

    /// Whether there are so many that looking for more is pointless.
    fn is_full(&self) -> bool {
        self.found.len() >= MAX_MISTAKES
    }

    /// Decodes `root`, patching it until that succeeds. `None` if it cannot be patched.
    pub fn decode<T: DeserializeOwned>(&mut self, root: &mut YamlNode) -> Option<T> {
        // The positions of the last patch. An error there, or around it, is that patch's doing.
        let mut patched: Option<Vec<usize>> = None;
        for _ in 0..8 * MAX_MISTAKES {
            let error = match decode(root) {
                Ok(decoded) => return Some(decoded),
                Err(error) => error,
            };
            let positions: Vec<_> = error.positions.iter().rev().copied().collect();
            let is_retry = error.subject == ErrorSubject::Value && patched.as_ref() == Some(&positions);
            let last_removed = self.damaged.last().and_then(|path| path.last());
            let is_lost_key =
                matches!(error.subject, ErrorSubject::MissingKey(key) if last_removed.is_some_and(|it| it == key));
            let is_placeholder = descend(root, &positions)
                .is_some_and(|node| matches!(node.value, YamlValue::Unresolved))
                && self.placeholders.contains(&error.path());
            if !is_retry && !is_lost_key && !is_placeholder {
                self.found.push(error.clone());
            }
            if self.is_full() {
                return None;
            }
            patched = Some(self.patch(root, &error, positions, (is_retry, is_lost_key))?).filter(|it| !it.is_empty());
        }
        None
    }

    /// Returns the positions of the value that it put in, or none if it put in no value.
    fn patch(
        &mut self,
        root: &mut YamlNode,
        error: &ConfigError,
        mut positions: Vec<usize>,
        (is_retry, is_lost_key): (bool, bool),
    ) -> Option<Vec<usize>> {
        let mut path = error.path();
        match error.subject {
            ErrorSubject::MissingKey(key) if !is_lost_key => {
                let section = descend(root, &positions)?;
                section.set(&[key], YamlNode { line: section.line, value: YamlValue::Unresolved });
                positions.push(section.entries().len().checked_sub(1)?);
                path.push(key.to_owned());
                self.placeholders.push(path);
                return Some(positions);
            }
            ErrorSubject::UnknownKey(meant) => {
                let (position, section) = positions.split_last()?;
                let YamlValue::Map(entries) = &mut descend(root, section)?.value else { return None };
                match meant.filter(|meant| entries.iter().all(|YamlEntry { key, .. }| key != meant)) {
                    Some(meant) => meant.clone_into(&mut entries.get_mut(*position)?.key),
                    None => drop(entries.remove(*position)),
                }
                return Some(Vec::new());
            }
            ErrorSubject::Value | ErrorSubject::MissingKey(_) => {}
        }
        // The least damaging patch that is still untried: a placeholder, an empty value, or no value at all.
        let node = descend(root, &positions)?;
        match node.value {
            _ if is_lost_key => {}
            YamlValue::Null if is_retry => {}
            YamlValue::Unresolved => {
                node.value = YamlValue::Null;
                self.damaged.push(path);
                return Some(positions);
            }
            _ => {
                node.value = YamlValue::Unresolved;
                self.placeholders.push(path);
                return Some(positions);
            }
        }
        let (position, parent) = positions.split_last()?;
        match &mut descend(root, parent)?.value {
            YamlValue::List(items) => drop(items.remove(*position)),
            YamlValue::Map(entries) => drop(entries.remove(*position)),
            _ => return None,
        }
        self.damaged.push(path);
        Some(Vec::new())
    }

    /// `value`, or the mistakes in the order of their lines.
    pub fn into_result<T>(mut self, value: Option<T>) -> Result<T, Vec<ConfigError>> {
        match value {
            Some(value) if self.found.is_empty() => Ok(value),
            _ => {
                self.found.sort_by_key(ConfigError::line);
                if self.is_full() {
                    self.found.truncate(MAX_MISTAKES);
                    self.found.push(ConfigError::new(format!(
                        "these are the first {MAX_MISTAKES} mistakes; there may be more"
                    )));
                }
                Err(self.found)
            }
        }
    }
}

fn descend<'a>(root: &'a mut YamlNode, positions: &[usize]) -> Option<&'a mut YamlNode> {
    positions.iter().try_fold(root, |node, position| match &mut node.value {
        YamlValue::List(items) => items.get_mut(*position),
        YamlValue::Map(entries) => Some(&mut entries.get_mut(*position)?.node),
        _ => None,
    })
}
