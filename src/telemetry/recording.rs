//! `telemetry.record`: writes the times, lengths and prefix hashes of the traffic to a file, for `simulate`.
//!
//! The hashes are keyed with a secret that is never stored, so that nobody can test a guess at a prompt against them.
//! Rows go through a [`LogWriter`], so a slow or full disk costs rows and never delays a request.

use std::{
    fs::OpenOptions,
    io::{self, Read, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{LogWriter, finished::Finished};
use crate::policy::RecordConfig;

/// How every row begins.
const ROW_START: &[u8] = br#"{"version":"#;
/// Hashes are cut to this many bits, so that tools which read JSON numbers as floats keep them exact.
const HASH_BITS: u32 = 52;

/// One row of a recording: a request that an engine answered.
#[derive(Debug, Serialize, Deserialize)]
pub struct RecordedRequest {
    pub version: u32,
    /// When it arrived, in milliseconds since 1970.
    pub timestamp: u64,
    pub pool: Arc<str>,
    /// In tokens. `None` if the engine did not count them.
    pub input_length: Option<u64>,
    pub output_length: u64,
    /// For each chunk of the prompt: the offset of its end in bytes, and a hash of the prompt up to there.
    pub chunks: Vec<(u64, u64)>,
}

impl RecordedRequest {
    pub const VERSION: u32 = 1;
}

/// The writer of recordings. It lasts across reloads, so its key and its count of dropped rows do too.
pub struct Recording {
    key: [u8; 32],
    pub writer: LogWriter,
    file: RecordingFile,
}

/// The file that the policy names. It is opened for each write, so an operator may move, remove or empty it.
#[derive(Clone)]
struct RecordingFile(Arc<Mutex<FileState>>);

struct FileState {
    config: RecordConfig,
    /// Why the last write failed, if it did.
    problem: Option<String>,
}

impl Recording {
    pub fn start(config: &RecordConfig) -> io::Result<Self> {
        let mut key = [0; 32];
        getrandom::fill(&mut key).map_err(|error| io::Error::other(error.to_string()))?;
        let file = RecordingFile(Arc::new(Mutex::new(FileState { config: config.clone(), problem: None })));
        Ok(Self { key, writer: LogWriter::start(Box::new(file.clone()))?, file })
    }

    /// Writes to this file from now on. It is tried at once, so that a mistake shows before any request does.
    pub fn set_file(&self, config: &RecordConfig) {
        *self.file.0.lock() = FileState { config: config.clone(), problem: None };
        drop(self.file.clone().write(&[]));
    }

    pub fn problem(&self) -> Option<String> {
        self.file.0.lock().problem.clone()
    }

    pub fn record(&self, finished: &Finished<'_>) {
        let was_answered = finished.record.dispatches().next().is_some() && finished.record.route.generates();
        let (Some(request), Some(output_length)) = (&finished.record.request, finished.progress.output_tokens()) else {
            return;
        };
        if !was_answered || output_length == 0 || request.hints.prefix.chunks.is_empty() {
            return;
        }
        let keyed = |hash: u64| {
            let digest = blake3::keyed_hash(&self.key, &hash.to_le_bytes());
            u64::from_le_bytes(digest.as_bytes().first_chunk().copied().unwrap_or_default()) >> (u64::BITS - HASH_BITS)
        };
        let arrived = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(finished.total());
        let row = RecordedRequest {
            version: RecordedRequest::VERSION,
            timestamp: u64::try_from(arrived.as_millis()).unwrap_or(u64::MAX),
            pool: request.pool.clone(),
            input_length: finished.progress.summary.usage.input,
            output_length,
            chunks: request.hints.prefix.chunks.iter().map(|chunk| (chunk.end as u64, keyed(chunk.hash))).collect(),
        };
        // Serialising these fields into a vector cannot fail.
        let mut line = serde_json::to_vec(&row).unwrap_or_default();
        line.push(b'\n');
        self.writer.push(&line);
    }
}

/// Adds all of `rows` or none, so that the file never ends in half a row.
fn append(config: &RecordConfig, rows: &[u8]) -> io::Result<()> {
    // Opening a pipe could block for ever.
    if config.path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut file = OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(&config.path)?;
    let (length, mut start, mut last) = (file.metadata()?.len(), Vec::new(), *b"\n");
    (&file).take(ROW_START.len() as u64).read_to_end(&mut start)?;
    if !ROW_START.starts_with(&start) {
        return Err(io::Error::other("it exists, and is not a recording"));
    }
    if length + rows.len() as u64 > config.max_size.0 as u64 {
        return Err(io::Error::other("it has reached `max_size`"));
    }
    // A crash may have cut the last row short. It must not spoil the next one too.
    file.read_at(&mut last, length.saturating_sub(1))?;
    let separator: &[u8] = if last == *b"\n" { b"" } else { b"\n" };
    file.write_all(separator).and_then(|()| file.write_all(rows)).inspect_err(|_| drop(file.set_len(length)))
}

impl Write for RecordingFile {
    fn write(&mut self, rows: &[u8]) -> io::Result<usize> {
        // The lock is not held while writing, or a stuck disk would block `/status`.
        let config = self.0.lock().config.clone();
        let result = append(&config, rows);
        let problem = result.as_ref().err().map(|error| format!("cannot write to {}: {error}", config.path.display()));
        if std::mem::replace(&mut self.0.lock().problem, problem.clone()).is_none()
            && let Some(problem) = problem
        {
            tracing::warn!(problem, "requests are being left out of `telemetry.record`");
        }
        result.map(|()| rows.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
