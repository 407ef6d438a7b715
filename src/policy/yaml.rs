//! Parses YAML into a tree that keeps line numbers, with anchors and merge keys resolved.
//!
//! Scalars stay text until the schema says what they are. So `${PORT}` can become a number, and a model named `3.10` or
//! `no` keeps its name.

use std::{collections::HashMap, fmt::Display};

use saphyr_parser::{Event, Parser, ScalarStyle, ScanError, StrInput};

use super::error::ConfigError;

const MAX_DEPTH: usize = 32;
/// Bounds alias expansion, since nested aliases grow a small file exponentially ("billion laughs").
const MAX_COPIED_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, Default)]
pub struct YamlNode {
    /// `None` for a value from the command line.
    pub line: Option<usize>,
    pub value: YamlValue,
}

#[derive(Debug, Clone, Default)]
pub enum YamlValue {
    #[default]
    Null,
    Text(String),
    /// Text that needs a variable or file which is absent here, but may be present where the gateway runs.
    Unresolved,
    List(Vec<YamlNode>),
    Map(Vec<YamlEntry>),
}

/// A key of a mapping, with its value.
#[derive(Debug, Clone)]
pub struct YamlEntry {
    pub key: String,
    pub line: Option<usize>,
    pub node: YamlNode,
}

impl YamlNode {
    pub fn text(value: impl Display) -> Self {
        Self { line: None, value: YamlValue::Text(value.to_string()) }
    }

    pub fn list(items: impl Iterator<Item = Self>) -> Self {
        Self { line: None, value: YamlValue::List(items.collect()) }
    }

    pub fn entries(&self) -> &[YamlEntry] {
        match &self.value {
            YamlValue::Map(entries) => entries,
            _ => &[],
        }
    }

    /// The items of a list. A single value stands for a list of one.
    pub fn items(&self) -> &[Self] {
        match &self.value {
            YamlValue::List(items) => items,
            YamlValue::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn get(&self, path: &[&str]) -> Option<&Self> {
        path.iter().try_fold(self, |node, key| Some(&node.entries().iter().find(|entry| entry.key == *key)?.node))
    }

    /// An error at `path`. If that key is absent, the line is that of the nearest enclosing section.
    pub fn error_at(&self, path: &[&str], problem: impl Into<String>) -> ConfigError {
        let line = (1..=path.len()).rev().find_map(|depth| {
            let section = self.get(&path[..depth - 1])?;
            section.entries().iter().find(|entry| entry.key == path[depth - 1])?.line
        });
        path.iter().rfold(ConfigError::new(problem).at_line(line), |error, key| error.under_key(key))
    }

    /// Takes the value of one of this section's keys, and leaves it empty.
    pub fn take(&mut self, key: &str) -> Self {
        let YamlValue::Map(entries) = &mut self.value else { return Self::default() };
        entries
            .iter_mut()
            .find(|entry| entry.key == key)
            .map(|entry| std::mem::take(&mut entry.node))
            .unwrap_or_default()
    }

    /// Puts `node` at `path`, creating sections as needed. A scalar or list on the way is left for decoding to report.
    pub fn set(&mut self, path: &[&str], node: Self) {
        let [key, rest @ ..] = path else {
            *self = node;
            return;
        };
        if matches!(self.value, YamlValue::Null) {
            self.value = YamlValue::Map(Vec::new());
        }
        if let YamlValue::Map(entries) = &mut self.value {
            let index = entries.iter().position(|entry| entry.key == *key).unwrap_or_else(|| {
                entries.push(YamlEntry { key: (*key).to_owned(), line: None, node: Self::default() });
                entries.len() - 1
            });
            entries[index].node.set(rest, node);
        }
    }

    /// Whether this node, or any below it, satisfies `test`.
    pub fn any(&self, test: &impl Fn(&YamlValue) -> bool) -> bool {
        test(&self.value)
            || match &self.value {
                YamlValue::List(items) => items.iter().any(|item| item.any(test)),
                _ => self.entries().iter().any(|entry| entry.node.any(test)),
            }
    }

    /// Whether every variable at and below `path` was expanded. Placeholders for the others must not be compared.
    ///
    /// This searches each section entry by entry, so a loop over all tenants should call it last in a condition.
    pub fn is_resolved(&self, path: &[&str]) -> bool {
        !self.get(path).is_some_and(|node| node.any(&|value| matches!(value, YamlValue::Unresolved)))
    }

    /// This subtree's approximate size in bytes, and its depth.
    fn size_and_depth(&self) -> (usize, usize) {
        let add = |(bytes, depth): (usize, usize), (more, below): (usize, usize)| (bytes + more, depth.max(below + 1));
        let own = (size_of::<YamlEntry>(), 0);
        match &self.value {
            YamlValue::Text(text) => (own.0 + text.len(), 0),
            YamlValue::List(items) => items.iter().map(Self::size_and_depth).fold(own, add),
            _ => self
                .entries()
                .iter()
                .fold(own, |sum, entry| add((sum.0 + entry.key.len(), sum.1), entry.node.size_and_depth())),
        }
    }
}

pub fn parse(text: &str) -> Result<YamlNode, ConfigError> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let mut builder =
        TreeBuilder { text, events: Parser::new_from_str(text), anchors: HashMap::new(), copied_bytes: 0 };
    let mut root = YamlNode::default();
    loop {
        match builder.next()? {
            (Event::StreamEnd, _) => break,
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, line) => match builder.node(event, line, 0)? {
                YamlNode { value: YamlValue::Null, .. } => {}
                document if matches!(root.value, YamlValue::Null) => root = document,
                _ => {
                    return Err(
                        ConfigError::new("a second YAML document starts here; a policy is one document").at_line(line)
                    );
                }
            },
        }
    }
    // Editors read `$schema`, and `x-` keys are somewhere to put anchors, as in a Compose file.
    if let YamlValue::Map(entries) = &mut root.value {
        entries.retain(|entry| entry.key != "$schema" && !entry.key.starts_with("x-"));
    }
    Ok(root)
}

/// The line at which the first key or value that holds `character` begins. Text that is not YAML counts as one value.
pub(super) fn first_line_with(text: &str, character: char) -> Option<usize> {
    Parser::new_from_str(text).find_map(|event| match event {
        Ok((Event::Scalar(value, ..), span)) => value.contains(character).then(|| span.start.line()),
        Ok(_) => None,
        Err(_) => Some(1),
    })
}

/// Builds the tree from the parser's events.
struct TreeBuilder<'a> {
    text: &'a str,
    events: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, YamlNode>,
    /// The bytes that aliases have copied so far.
    copied_bytes: usize,
}

impl<'a> TreeBuilder<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Option<usize>), ConfigError> {
        match self.events.next_event() {
            Some(Ok((event, span))) => Ok((event, Some(span.start.line()))),
            Some(Err(error)) => Err(self.syntax_error(&error)),
            None => Ok((Event::StreamEnd, None)),
        }
    }

    fn syntax_error(&self, error: &ScanError) -> ConfigError {
        let line = error.marker().line();
        let source = self.text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
        let hint = if source.trim_start_matches(' ').starts_with('\t') {
            "; indent with spaces, not tabs"
        } else if source.contains("${") {
            "; inside [ ] or { }, put \"${NAME}\" in quotes"
        } else if source.contains('*') {
            "; a pattern that starts with * needs quotes"
        } else {
            ""
        };
        ConfigError::new(format!("not valid YAML: {}{hint}", error.info())).at_line(Some(line))
    }

    fn node(&mut self, event: Event<'a>, line: Option<usize>, depth: usize) -> Result<YamlNode, ConfigError> {
        let fail = |problem| Err(ConfigError::new(problem).at_line(line));
        if depth > MAX_DEPTH {
            return fail("nested too deep");
        }
        let (value, anchor) = match event {
            Event::Scalar(text, ScalarStyle::Plain, anchor, _)
                if matches!(&*text, "" | "~" | "null" | "Null" | "NULL") =>
            {
                (YamlValue::Null, anchor)
            }
            Event::Scalar(text, _, anchor, _) => (YamlValue::Text(text.into_owned()), anchor),
            Event::SequenceStart(anchor, _) => (YamlValue::List(self.items(depth)?), anchor),
            Event::MappingStart(anchor, _) => (YamlValue::Map(self.entries(depth)?), anchor),
            Event::Alias(anchor) => {
                let Some(original) = self.anchors.get(&anchor) else {
                    return fail("an alias may not refer to the section that holds it");
                };
                let (bytes, below) = original.size_and_depth();
                self.copied_bytes += bytes;
                if self.copied_bytes > MAX_COPIED_BYTES || depth + below > MAX_DEPTH {
                    return fail("aliases make the policy too large");
                }
                return Ok(original.clone());
            }
            _ => return fail("not valid YAML: the text ends too soon"),
        };
        let node = YamlNode { line, value };
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn items(&mut self, depth: usize) -> Result<Vec<YamlNode>, ConfigError> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(items),
                (event, line) => items.push(self.node(event, line, depth + 1)?),
            }
        }
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<YamlEntry>, ConfigError> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        let mut lines = HashMap::new();
        loop {
            let (key, line) = match self.next()? {
                (Event::MappingEnd, _) => break,
                (Event::Scalar(key, ..), line) => (key.into_owned(), line),
                (_, line) => return Err(ConfigError::new("a key must be plain text").at_line(line)),
            };
            let (event, value_line) = self.next()?;
            let mut node = self.node(event, value_line, depth + 1)?;
            if matches!(node.value, YamlValue::Null) {
                node.line = line;
            }
            if key == "<<" {
                merged.extend(merge_sources(node)?);
            } else if let Some(Some(first)) = lines.insert(key.clone(), line) {
                return Err(
                    ConfigError::new(format!("`{}` is already set on line {first}", key.escape_debug())).at_line(line)
                );
            } else {
                entries.push(YamlEntry { key, line, node });
            }
        }
        // A section's own keys beat merged ones, and earlier merges beat later ones.
        entries.extend(merged.into_iter().filter(|entry: &YamlEntry| lines.insert(entry.key.clone(), None).is_none()));
        Ok(entries)
    }
}

fn merge_sources(node: YamlNode) -> Result<Vec<YamlEntry>, ConfigError> {
    match node.value {
        YamlValue::Map(entries) => Ok(entries),
        YamlValue::List(items) => Ok(items.into_iter().map(merge_sources).collect::<Result<Vec<_>, _>>()?.concat()),
        _ => Err(ConfigError::new("`<<` merges a section, or a list of sections").at_line(node.line)),
    }
}
