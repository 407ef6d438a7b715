//! Reads a policy's files, and detects changes to them for hot reload.
//!
//! Changes are detected by content hash. Kubernetes updates a `ConfigMap` by swapping a symlink, which neither
//! modification times nor a watch on the file would show.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use super::yaml;
use crate::runtime::{descriptors, hash::xxh3_64};

const MAX_POLICY_MIB: usize = 16;

/// What a policy was read from.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WatchedFiles {
    /// Each file, with its content hash, or `None` if it could not be read.
    hashes: BTreeMap<PathBuf, Option<u64>>,
    /// Each glob pattern, with the files that it matched.
    listings: BTreeMap<String, Vec<PathBuf>>,
}

impl WatchedFiles {
    pub(super) fn read(&mut self, path: &Path) -> Result<String, String> {
        decode(&self.read_and_hash(path).map_err(|error| error.to_string())?)
    }

    /// The files that `pattern` matches, from `folder`, in order of their names. A plain path is returned whether or not it exists.
    pub(super) fn list(&mut self, folder: &Path, pattern: &str) -> Result<Vec<PathBuf>, String> {
        if !pattern.contains(['*', '?', '[']) {
            return Ok(vec![folder.join(pattern)]);
        }
        let pattern = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
        self.list_matches(&pattern.to_string_lossy())
    }

    fn list_matches(&mut self, pattern: &str) -> Result<Vec<PathBuf>, String> {
        // Editors keep their working copies in hidden files, and Kubernetes the versions of a `ConfigMap`.
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let listing = self.listings.entry(pattern.to_owned()).or_default();
        let matches =
            glob::glob_with(pattern, options).map_err(|error| format!("is not a valid pattern: {}", error.msg))?;
        *listing = matches.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
        listing.retain(|path| !path.is_dir());
        Ok(listing.clone())
    }

    fn read_and_hash(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let bytes = read_bytes(path, MAX_POLICY_MIB);
        self.hashes.insert(path.to_owned(), bytes.as_deref().ok().map(xxh3_64));
        bytes
    }

    /// Whether every file that is in both sets has the same hash in each.
    pub fn is_consistent_with(&self, other: &Self) -> bool {
        self.hashes.iter().all(|(path, hash)| other.hashes.get(path).is_none_or(|other| other == hash))
    }

    /// Hashes the same files again. `None` if the process is out of file descriptors, which must not look like a
    /// change.
    pub fn reread(&self) -> Option<Self> {
        let mut files = Self::default();
        let is_out_of_descriptors = self
            .hashes
            .keys()
            .any(|path| files.read_and_hash(path).is_err_and(|error| descriptors::are_exhausted(&error)));
        self.listings.keys().for_each(|pattern| drop(files.list_matches(pattern)));
        (!is_out_of_descriptors).then_some(files)
    }

    /// Whether all are regular files. A pipe can be read only once, so it cannot be watched.
    pub fn are_regular(&self) -> bool {
        self.hashes.keys().all(|path| path.is_file())
    }
}

/// Reads a text file however an editor saved it: UTF-8 or UTF-16, with or without a byte-order mark.
pub fn read_text(path: &Path, max_mib: usize) -> Result<String, String> {
    decode(&read_bytes(path, max_mib).map_err(|error| error.to_string())?)
}

fn read_bytes(path: &Path, max_mib: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take((max_mib << 20) as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > max_mib << 20 {
        return Err(io::Error::other(format!("it is larger than {max_mib} MiB")));
    }
    Ok(bytes)
}

/// Detects the encoding, strips a byte-order mark and normalizes line endings.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units = bytes.as_chunks().0.iter().map(|pair| unit(*pair));
        char::decode_utf16(units).collect::<Result<String, _>>().map_err(|_| "it is not valid UTF-16".to_owned())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, _, ..] => utf16(u16::from_be_bytes)?,
        _ => utf8(bytes)?,
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// Tolerates invalid UTF-8 in YAML comments, where it is harmless. In a value, any guess at the encoding could be wrong.
fn utf8(bytes: &[u8]) -> Result<String, String> {
    let text = String::from_utf8_lossy(bytes);
    let lines = (1..).zip(bytes.split(|byte| *byte == b'\n'));
    let mut invalid = lines.filter(|(_, line)| str::from_utf8(line).is_err()).map(|(number, _)| number);
    let from =
        if matches!(text, Cow::Owned(_)) { yaml::first_line_with(&text, char::REPLACEMENT_CHARACTER) } else { None };
    match from.and_then(|from| invalid.find(|number| *number >= from)) {
        Some(number) => Err(format!("line {number} is not UTF-8; save the file as UTF-8")),
        None => Ok(text.into_owned()),
    }
}
