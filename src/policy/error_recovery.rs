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
pub struct ErrorCollector {
    found: Vec<ConfigError>,
    /// The paths of keys whose values were replaced by a placeholder, which stands for any valid value.
    placeholders: Vec<Vec<String>>,
    /// The paths of keys that were emptied or removed, so that the sections around them mean something else.
    damaged: Vec<Vec<String>>,
}

/// Who caused a decoding error. Only the author's are reported.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ErrorOrigin {
    Author,
    /// The value that the last patch put in does not fit either.
    PatchedValue,
    /// A patch removed a key that its section needs.
    RemovedKey,
}

impl ErrorCollector {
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
        // The positions of the value that the last patch put in, if it put in any.
        let mut patched = None;
        for _ in 0..8 * MAX_MISTAKES {
            let error = match decode(root) {
                Ok(decoded) => return Some(decoded),
                Err(error) => error,
            };
            let positions: Vec<_> = error.positions.iter().rev().copied().collect();
            let origin = match error.subject {
                ErrorSubject::UnknownKey(_) => ErrorOrigin::Author,
                ErrorSubject::MissingKey(key) if self.has_removed(key) => ErrorOrigin::RemovedKey,
                _ if patched.as_ref() == Some(&positions) => ErrorOrigin::PatchedValue,
                _ => ErrorOrigin::Author,
            };
            let is_placeholder = descend(root, &positions).is_some_and(|it| matches!(it.value, YamlValue::Unresolved))
                && self.placeholders.contains(&error.path());
            if origin == ErrorOrigin::Author && !is_placeholder {
                self.found.push(error.clone());
            }
            if self.is_full() {
                return None;
            }
            patched = match error.subject {
                ErrorSubject::UnknownKey(meant) => {
                    self.fix_unknown_key(root, error.path(), &positions, meant).map(|()| None)?
                }
                ErrorSubject::MissingKey(key) if origin == ErrorOrigin::Author => {
                    self.add_key(root, error.path(), &positions, key).map(|()| None)?
                }
                _ => self.replace_value(root, error.path(), &positions, origin)?.then_some(positions),
            };
        }
        None
    }

    fn has_removed(&self, key: &str) -> bool {
        self.damaged.last().and_then(|path| path.last()).is_some_and(|last| last == key)
    }

    /// Renames an unknown key to the one that was probably `meant`, or else removes it.
    fn fix_unknown_key(
        &mut self,
        root: &mut YamlNode,
        mut path: Vec<String>,
        at: &[usize],
        meant: Option<&str>,
    ) -> Option<()> {
        let (position, section) = at.split_last()?;
        let YamlValue::Map(entries) = &mut descend(root, section)?.value else { return None };
        let Some(meant) = meant.filter(|meant| entries.iter().all(|entry| entry.key != *meant)) else {
            entries.remove(*position);
            return Some(());
        };
        let YamlEntry { key, node, .. } = entries.get_mut(*position)?;
        meant.clone_into(key);
        // If the guess is wrong, an error about the value could quote a secret. So only a value with keys of its own is checked.
        if !node.any(&|value| matches!(value, YamlValue::Map(_))) {
            node.value = YamlValue::Unresolved;
            path.push(meant.to_owned());
            self.placeholders.push(path);
        }
        Some(())
    }

    fn add_key(&mut self, root: &mut YamlNode, mut path: Vec<String>, at: &[usize], key: &str) -> Option<()> {
        let section = descend(root, at)?;
        section.set(&[key], YamlNode { line: section.line, value: YamlValue::Unresolved });
        path.push(key.to_owned());
        self.placeholders.push(path);
        Some(())
    }

    /// Makes the least damaging patch that is still untried: a placeholder, an empty value, or no value at all. Returns
    /// whether there is still a value.
    fn replace_value(
        &mut self,
        root: &mut YamlNode,
        path: Vec<String>,
        at: &[usize],
        origin: ErrorOrigin,
    ) -> Option<bool> {
        let node = descend(root, at)?;
        match (&node.value, origin) {
            (_, ErrorOrigin::RemovedKey) | (YamlValue::Null, ErrorOrigin::PatchedValue) => {}
            (YamlValue::Unresolved, _) => {
                node.value = YamlValue::Null;
                self.damaged.push(path);
                return Some(true);
            }
            _ => {
                node.value = YamlValue::Unresolved;
                self.placeholders.push(path);
                return Some(true);
            }
        }
        let (position, parent) = at.split_last()?;
        match &mut descend(root, parent)?.value {
            YamlValue::List(items) => drop(items.remove(*position)),
            YamlValue::Map(entries) => drop(entries.remove(*position)),
            _ => return None,
        }
        self.damaged.push(path);
        Some(false)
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
