//! `telemetry.record`: writes the times, lengths and prefix hashes of the traffic to a file, for `simulate`.
//!
//! The hashes are keyed with a secret that is never stored, so that nobody can test a guess at a prompt against them.
//! Rows go through a [`LogWriter`], so a slow or full disk costs rows and never delays a request.

use std::{
    fs::{File, OpenOptions},
    io::{self, Read, Write},
    os::unix::fs::OpenOptionsExt,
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

/// A recording that is being written.
pub struct Recording {
    pub config: RecordConfig,
    key: [u8; 32],
    pub writer: LogWriter,
    /// Why the last write failed, if it did.
    problem: Arc<Mutex<Option<String>>>,
}

impl Recording {
    /// Opens the file, and adds to what it has. The key is that of `previous`, so that its prefixes are still recognised.
    pub fn start(config: &RecordConfig, previous: Option<&Self>) -> Result<Self, String> {
        let problem = Arc::default();
        let start = || {
            let mut key = [0; 32];
            getrandom::fill(&mut key).map_err(|error| io::Error::other(error.to_string()))?;
            let file =
                BoundedFile { file: open(config)?, max_bytes: config.max_size.0 as u64, problem: Arc::clone(&problem) };
            io::Result::Ok((previous.map_or(key, |previous| previous.key), LogWriter::start(Box::new(file))?))
        };
        let (key, writer) =
            start().map_err(|error| format!("telemetry.record: cannot write to {}: {error}", config.path.display()))?;
        Ok(Self { config: config.clone(), key, writer, problem })
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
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

fn open(config: &RecordConfig) -> io::Result<File> {
    // Opening a pipe could block for ever.
    if config.path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let (file, mut start) =
        (OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(&config.path)?, Vec::new());
    (&file).take(ROW_START.len() as u64).read_to_end(&mut start)?;
    if ROW_START.starts_with(&start) { Ok(file) } else { Err(io::Error::other("it exists, and is not a recording")) }
}

/// A file that takes each write whole or not at all, so that it never ends in half a row.
struct BoundedFile {
    file: File,
    max_bytes: u64,
    problem: Arc<Mutex<Option<String>>>,
}

impl BoundedFile {
    fn append(&mut self, rows: &[u8]) -> io::Result<()> {
        // The length is read each time, since an operator may empty the file.
        let length = self.file.metadata()?.len();
        if length + rows.len() as u64 > self.max_bytes {
            return Err(io::Error::other("it has reached `max_size`"));
        }
        self.file.write_all(rows).inspect_err(|_| drop(self.file.set_len(length)))
    }
}

impl Write for BoundedFile {
    fn write(&mut self, rows: &[u8]) -> io::Result<usize> {
        let result = self.append(rows);
        let problem = result.as_ref().err().map(ToString::to_string);
        if std::mem::replace(&mut *self.problem.lock(), problem.clone()).is_none()
            && let Some(problem) = problem
        {
            tracing::warn!(problem, "requests are being left out of the recording");
        }
        result.map(|()| rows.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
