//! The files that a policy is read from, and whether they have changed since.
//!
//! Change is judged by content. Kubernetes updates a `ConfigMap` by swapping a symlink, which neither
//! times nor watches on the file would show.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::xxh3_64;

use crate::runtime::descriptors;

const MAX_POLICY_MIB: usize = 16;

/// Each file that was asked for, with the hash of its bytes if it could be read.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WatchedFiles(BTreeMap<PathBuf, Option<u64>>);

impl WatchedFiles {
    pub(super) fn read(&mut self, path: &Path) -> Result<String, String> {
        decode(&self.note(path).map_err(|error| error.to_string())?)
    }

    fn note(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let bytes = read_bytes(path, MAX_POLICY_MIB);
        self.0.insert(path.to_owned(), bytes.as_deref().ok().map(xxh3_64));
        bytes
    }

    /// Whether the files that both know were the same.
    pub fn is_consistent_with(&self, other: &Self) -> bool {
        self.0.iter().all(|(path, hash)| other.0.get(path).is_none_or(|other| other == hash))
    }

    /// The same files as they are now, unless there is no descriptor to read them with.
    pub fn reread(&self) -> Option<Self> {
        let mut files = Self::default();
        let is_starved = self.0.keys().any(|path| files.note(path).is_err_and(|error| descriptors::ran_out(&error)));
        (!is_starved).then_some(files)
    }

    /// A pipe can be read only once.
    pub fn are_regular(&self) -> bool {
        self.0.keys().all(|path| path.is_file())
    }
}

/// Reads a text file however an editor saved it: UTF-8 or UTF-16, with or without a byte-order mark.
pub fn read_text(path: &Path, most_mib: usize) -> Result<String, String> {
    decode(&read_bytes(path, most_mib).map_err(|error| error.to_string())?)
}

fn read_bytes(path: &Path, most_mib: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take((most_mib << 20) as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > most_mib << 20 {
        return Err(io::Error::other(format!("it is larger than {most_mib} MiB")));
    }
    Ok(bytes)
}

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

/// A legacy encoding does no harm in a comment. In a value, any guess could be wrong.
fn utf8(bytes: &[u8]) -> Result<String, String> {
    if let Ok(text) = str::from_utf8(bytes) {
        return Ok(text.to_owned());
    }
    for (index, line) in bytes.split(|byte| *byte == b'\n').enumerate() {
        if let Err(error) = str::from_utf8(line)
            && !line[..error.valid_up_to()].contains(&b'#')
        {
            return Err(format!("line {} is not UTF-8; save the file as UTF-8", index + 1));
        }
    }
    Ok(String::from_utf8_lossy(bytes).into_owned())
}
