//! A batch's output file and its error file.
//!
//! They are also the only record of which lines are done: each result's `id` ends in its line's offset. So a result and the
//! note of it cannot be parted by a crash. A line that was being written then is cut off, and run again.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufRead, BufReader},
    sync::Arc,
};

use bytes::Bytes;
use http::StatusCode;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::input::LineSpan;
use crate::{
    call::error::Error,
    layers::jobs::storage::{Appender, JobStorage, Part, SizeLimit},
};

const PIECE_BYTES: usize = 64 << 10;

/// One line of either file.
pub struct LineResult {
    is_success: bool,
    text: Vec<u8>,
}

/// The start of the ids of one batch's results.
#[derive(Clone)]
pub struct ResultIds(Arc<str>);

impl ResultIds {
    pub fn of(batch_id: &str) -> Self {
        Self(format!("{{\"id\":\"batch_req_{}_", key_of(batch_id)).into())
    }

    /// The result of a request that was answered, with any status.
    pub fn response(
        &self,
        (line, custom_id): (LineSpan, &str),
        status: StatusCode,
        request_id: &str,
        body: &[u8],
    ) -> LineResult {
        let mut text = self.start(line, custom_id);
        text.extend(
            format!(r#""response":{{"status_code":{},"request_id":{},"body":"#, status.as_u16(), json!(request_id))
                .bytes(),
        );
        if str::from_utf8(body).is_ok_and(|body| serde_json::from_str::<IgnoredAny>(body).is_ok()) {
            // In JSON, a line break can only be white space.
            body.split(|byte| matches!(byte, b'\n' | b'\r')).for_each(|part| text.extend_from_slice(part));
        } else {
            text.extend(Value::from(String::from_utf8_lossy(body)).to_string().bytes());
        }
        text.extend_from_slice(b"},\"error\":null}\n");
        LineResult { is_success: status.is_success(), text }
    }

    /// The result of a request that has no answer.
    pub fn error(&self, (line, custom_id): (LineSpan, &str), code: &str, message: &str) -> LineResult {
        let mut text = self.start(line, custom_id);
        text.extend(format!("\"response\":null,\"error\":{}}}\n", json!({"code": code, "message": message})).bytes());
        LineResult { is_success: false, text }
    }

    fn start(&self, LineSpan { offset, .. }: LineSpan, custom_id: &str) -> Vec<u8> {
        format!("{}{offset}\",\"custom_id\":{},", self.0, json!(custom_id)).into_bytes()
    }

    /// The offset of the line that a whole result is for. After a power cut, a file may end in zeros.
    fn offset_in(&self, result: &[u8]) -> Option<u32> {
        let rest =
            result.strip_prefix(self.0.as_bytes()).filter(|rest| rest.ends_with(b"}\n") && !rest.contains(&0))?;
        str::from_utf8(rest.split(|byte| *byte == b'"').next()?).ok()?.parse().ok()
    }
}

pub struct ResultFiles {
    pub output: ResultFile,
    pub errors: ResultFile,
}

pub struct ResultFile {
    /// The id that it has once the batch has ended.
    pub id: String,
    pub file: Appender,
    pub lines: u32,
}

impl ResultFiles {
    /// Opens or creates them, and returns the offsets of the lines that have a result. It blocks.
    pub fn open(storage: &Arc<JobStorage>, batch_id: &str) -> Result<(Self, HashSet<u32>), Error> {
        let (ids, mut done) = (ResultIds::of(batch_id), HashSet::new());
        let mut open = |name: &str| {
            let (id, before) = (format!("file-{}-{name}", key_of(batch_id)), done.len());
            let file = storage.appender(&id, Part::Content, |file| read_done(file, &ids, &mut done))?;
            Ok::<_, Error>(ResultFile { id, file, lines: u32::try_from(done.len() - before).unwrap_or(u32::MAX) })
        };
        Ok((Self { output: open("output")?, errors: open("errors")? }, done))
    }

    /// Writes `results`, and removes those that it has written.
    pub async fn append(&mut self, results: &mut Vec<LineResult>, limit: SizeLimit) -> Result<(), Error> {
        for (file, is_success) in [(&mut self.output, true), (&mut self.errors, false)] {
            loop {
                // A piece at a time, so that as many are written as there is room for.
                let (mut piece, mut count) = (Vec::new(), 0);
                for result in results.iter().filter(|result| result.is_success == is_success) {
                    if piece.len() >= PIECE_BYTES {
                        break;
                    }
                    piece.extend_from_slice(&result.text);
                    count += 1;
                }
                if count == 0 {
                    break;
                }
                file.file.append(Bytes::from(piece), limit).await?;
                file.lines += count;
                results.extract_if(.., |result| result.is_success == is_success).take(count as usize).for_each(drop);
            }
        }
        Ok(())
    }

    pub async fn sync(&self) -> Result<(), Error> {
        self.output.file.sync().await?;
        self.errors.file.sync().await
    }

    /// The lines that have completed, and those that have failed.
    pub fn counts(&self) -> [u32; 2] {
        [self.output.lines, self.errors.lines]
    }
}

/// Adds a file's whole results to `done`, and returns their length.
fn read_done(file: &File, ids: &ResultIds, done: &mut HashSet<u32>) -> io::Result<u64> {
    let (mut reader, mut result, mut length) = (BufReader::with_capacity(1 << 18, file), Vec::new(), 0);
    while reader.read_until(b'\n', &mut result)? > 0
        && let Some(offset) = ids.offset_in(&result)
    {
        done.insert(offset);
        length += result.len() as u64;
        result.clear();
    }
    Ok(length)
}

fn key_of(batch_id: &str) -> &str {
    batch_id.trim_start_matches("batch_")
}
