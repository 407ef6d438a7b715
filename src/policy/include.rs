//! `include`: merges other files into a policy, so that each team can have its own.
//!
//! The merged tree is checked as one. To trace an error back, each included file has a range of line numbers of its own, as a
//! compiler's source map gives each file a range of offsets.

use std::path::{Path, PathBuf};

use super::{
    error::{ConfigError, PolicyError},
    error_recovery::ErrorCollector,
    expand::{self, OnMissing},
    files::WatchedFiles,
    yaml::{self, YamlEntry, YamlNode, YamlValue},
};

/// The size of each range. No file that is read has more bytes, and so none has more lines.
const LINES_PER_FILE: usize = 1 << 25;
const MAX_FILES: usize = 10_000;
/// The sections that an included file may have. `routes` is a list, and the others are merged by name.
const SECTIONS: [&str; 4] = ["tenants", "pools", "aliases", "routes"];

/// The files that have been included, in order.
#[derive(Default)]
pub struct Includes(Vec<PathBuf>);

impl Includes {
    /// Reads the files that `root` includes, and merges them into it.
    pub fn merge_into(
        &mut self,
        root: &mut YamlNode,
        folder: &Path,
        missing: OnMissing,
        files: &mut WatchedFiles,
        mistakes: &mut ErrorCollector,
    ) -> Result<(), ConfigError> {
        let patterns: Vec<_> = root.get(&["include"]).map(YamlNode::items).unwrap_or_default().to_vec();
        let mut has_empty_pattern = false;
        for pattern in patterns {
            let YamlValue::Text(text) = &pattern.value else { continue };
            let fail = |problem: String| ConfigError::new(problem).at_line(pattern.line).under_key("include");
            let paths = files.list(folder, text.trim()).map_err(fail)?;
            let mut is_empty = true;
            for path in paths {
                if self.0.contains(&path) {
                    is_empty = false;
                    continue;
                }
                if self.0.len() == MAX_FILES {
                    return Err(fail(format!("may have at most {MAX_FILES} files")));
                }
                let text = match files.read(&path) {
                    Err(_) if missing == OnMissing::Accept && !path.exists() => continue,
                    text => text.map_err(|problem| fail(format!("cannot read {}: {problem}", path.display())))?,
                };
                let folder = path.parent().unwrap_or(Path::new("")).to_owned();
                self.0.push(path);
                let mut part = self.parse_last(&text)?;
                mistakes.add_replaced(expand::expand(&mut part, &folder, missing, files));
                is_empty &= part.entries().is_empty();
                for section in part.entries() {
                    mistakes.add(self.merge_section(root, section));
                }
            }
            has_empty_pattern |= is_empty;
        }
        if has_empty_pattern && root.get(&["tenants"]).is_none() && missing == OnMissing::Reject {
            let problem = "has a pattern that finds nothing, and with no `tenants` anyone may call; add `tenants: {}`, or remove it";
            return Err(root.error_at(&["include"], problem));
        }
        Ok(())
    }

    /// Gives each error the file that its line is in. `main` is the file that includes the others.
    pub fn locate(&self, main: Option<&Path>, errors: Vec<ConfigError>) -> PolicyError {
        let locate = |mut error: ConfigError| {
            let file = error.line().and_then(|line| self.file_of(line));
            *error.line_mut() = error.line().map(|line| line % LINES_PER_FILE);
            (file.or(main).map(Path::to_owned), error)
        };
        PolicyError::of_all(errors.into_iter().map(locate).collect())
    }

    fn file_of(&self, line: usize) -> Option<&Path> {
        self.0.get((line / LINES_PER_FILE).checked_sub(1)?).map(PathBuf::as_path)
    }

    /// Parses the `text` of the last file, with its lines in that file's range.
    fn parse_last(&self, text: &str) -> Result<YamlNode, ConfigError> {
        let offset = self.0.len() * LINES_PER_FILE;
        let mut part = yaml::parse(text).map_err(|mut error| {
            *error.line_mut() = Some(offset + error.line_mut().unwrap_or(1));
            error
        })?;
        shift_lines(&mut part, offset);
        if !matches!(part.value, YamlValue::Map(_) | YamlValue::Null) {
            return Err(
                ConfigError::new(format!("expected a section with any of: {}", SECTIONS.join(", "))).at_line(part.line)
            );
        }
        Ok(part)
    }

    fn merge_section(&self, root: &mut YamlNode, YamlEntry { key, line, node }: &YamlEntry) -> Vec<ConfigError> {
        let fail = |problem: String| vec![ConfigError::new(problem).at_line(*line).under_key(key)];
        if key == "version"
            && matches!(&node.value, YamlValue::Text(text) if text.parse::<super::values::PolicyVersion>().is_ok())
        {
            return Vec::new();
        }
        if !SECTIONS.contains(&key.as_str()) {
            return fail(format!(
                "belongs in the main file, or under one of the sections that an included file may have: {}",
                SECTIONS.join(", ")
            ));
        }
        let (own, mut errors) = (root.take(key), Vec::new());
        let value = match (key.as_str(), own.value, &node.value) {
            ("routes", own_routes, _) => {
                YamlValue::List([YamlNode { line: own.line, value: own_routes }.items(), node.items()].concat())
            }
            (_, YamlValue::Null, YamlValue::Map(_) | YamlValue::Null) => node.value.clone(),
            (_, YamlValue::Map(mut entries), YamlValue::Map(_) | YamlValue::Null) => {
                for entry in node.entries() {
                    if let Some(first) = entries.iter().find(|first| first.key == entry.key) {
                        let file = first.line.and_then(|line| self.file_of(line));
                        let file = file.map_or_else(|| "the main file".to_owned(), |file| file.display().to_string());
                        let problem = format!("`{}` is already set in {file}", entry.key.escape_debug());
                        errors.push(ConfigError::new(problem).at_line(entry.line).under_key(key));
                    } else {
                        entries.push(entry.clone());
                    }
                }
                YamlValue::Map(entries)
            }
            (_, unmerged, _) => {
                errors = fail("expected a section of `name: value` lines, here and in the main file".to_owned());
                unmerged
            }
        };
        root.set(&[key], YamlNode { line: own.line.or(node.line), value });
        errors
    }
}

fn shift_lines(node: &mut YamlNode, offset: usize) {
    node.line = node.line.map(|line| line + offset);
    match &mut node.value {
        YamlValue::List(items) => items.iter_mut().for_each(|item| shift_lines(item, offset)),
        YamlValue::Map(entries) => {
            for entry in entries {
                entry.line = entry.line.map(|line| line + offset);
                shift_lines(&mut entry.node, offset);
            }
        }
        YamlValue::Null | YamlValue::Text(_) | YamlValue::Unresolved => {}
    }
}
