//! The events of a background response that is streamed. They are a file with one on each line, so a line's number is its
//! event's `sequence_number`, and any number of callers can follow it from any point. The last event is not in the file.
//! It is made from the saved answer, so that no caller sees an end that a crash could undo.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    os::unix::fs::FileExt,
    sync::Arc,
};

use bytes::Bytes;
use futures_util::stream;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{select, time::Instant};

use crate::{
    call::{
        drain::{self, Stage},
        error::Error,
        reply::{KeepAliveTimer, Reply},
    },
    layers::jobs::{
        Jobs,
        api::streamed_reply,
        open_job::OpenJob,
        storage::{Appender, Part, SizeLimit, blocking},
    },
    protocol::headers,
    store::JobRecord,
};

/// The events that a caller is sent at once, so that it has the id however long the response waits.
pub const OPENING_EVENTS: u64 = 2;
const PIECE_BYTES: u64 = 64 << 10;

pub fn opening(response: &Value) -> Bytes {
    let event = |(number, kind): (u64, &str)| {
        json!({"type": kind, "sequence_number": number, "response": response}).to_string() + "\n"
    };
    (0..).zip(["response.created", "response.queued"]).map(event).collect::<String>().into()
}

pub struct EventLog {
    file: Appender,
    /// The sequence number of the next event.
    pub next: u64,
}

impl EventLog {
    /// An event that was being written at a crash is cut off. No caller had been sent it.
    pub async fn open(jobs: &Jobs, job: &OpenJob) -> Result<Self, Error> {
        let (storage, id) = (jobs.storage.clone(), job.id.clone());
        let log = blocking(move || {
            let mut next = 0;
            let file = storage.appender(&id, Part::Events, |file| {
                let (mut reader, mut line, mut length) = (BufReader::new(file), Vec::new(), 0);
                while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"}\n") && !line.contains(&0) {
                    (next, length) = (next + 1, length + line.len() as u64);
                    line.clear();
                }
                Ok(length)
            })?;
            Ok(Self { file, next })
        });
        log.await
    }

    /// Numbers `events`, which must be objects, writes them, and wakes their readers.
    pub async fn append(&mut self, job: &OpenJob, events: &mut [Value], limit: SizeLimit) -> Result<(), Error> {
        (self.next..).zip(&mut *events).for_each(|(number, event)| event["sequence_number"] = number.into());
        self.file.append(events.iter().map(|event| event.to_string() + "\n").collect::<String>().into(), limit).await?;
        self.next += events.len() as u64;
        job.progress.send_modify(|_| ());
        Ok(())
    }

    pub async fn sync(&self) -> Result<(), Error> {
        self.file.sync().await
    }
}

/// A stream of the events from the sequence number `first`, which goes on until the response has ended.
pub async fn read(jobs: &Arc<Jobs>, record: &JobRecord, first: u64) -> Result<Reply, Error> {
    let path = jobs.storage.path(&record.id, Part::Events);
    let file = Arc::new(blocking(move || Ok(File::open(path)?)).await?);
    let reader = EventReader {
        jobs: jobs.clone(),
        id: record.id.clone(),
        job: jobs.open_job(&record.id),
        file,
        offset: 0,
        number: 0,
        first,
        is_done: false,
    };
    let mut reply =
        streamed_reply(stream::try_unfold(reader, async |mut reader| Ok(reader.next().await?.zip(Some(reader)))), None);
    if let Some(interval) = jobs.policy.lock().server.keep_alive.0 {
        reply.body_mut().keep_alive(KeepAliveTimer::new(interval, Instant::now()));
    }
    reply.headers_mut().extend(headers::EVENT_STREAM);
    Ok(reply)
}

struct EventReader {
    jobs: Arc<Jobs>,
    id: String,
    /// `None` if the response had ended already.
    job: Option<Arc<OpenJob>>,
    file: Arc<File>,
    /// Where the next event begins.
    offset: u64,
    /// The sequence number of that event, and of the first that is wanted.
    number: u64,
    first: u64,
    is_done: bool,
}

impl EventReader {
    /// The next whole events, as server-sent events. `None` after the last.
    async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        while !self.is_done {
            // These are read before the file, so that nothing which is written in between is missed.
            let mut changes = self.job.as_ref().map(|job| job.progress.subscribe());
            let progress = changes.as_mut().map(|changes| changes.borrow_and_update().clone());
            let (file, offset) = (self.file.clone(), self.offset);
            let lines = blocking(move || whole_lines(&file, offset)).await?;
            self.offset += lines.len() as u64;
            let mut events = Vec::new();
            for line in lines.split_inclusive(|byte| *byte == b'\n') {
                if self.number >= self.first {
                    events.extend(frame(line));
                }
                self.number += 1;
            }
            match changes.zip(progress).filter(|(_, progress)| !progress.has_ended) {
                _ if !events.is_empty() => return Ok(Some(events.into())),
                _ if !lines.is_empty() => {}
                None => return self.last_event().await,
                Some((mut changes, progress)) => select! {
                _ = changes.changed() => {}
                // It goes on after the restart, and can be read again then.
                () = self.jobs.drain.reaches(Stage::Finishing), if !progress.is_running => return Err(drain::refusal()), },
            }
        }
        Ok(None)
    }

    async fn last_event(&mut self) -> Result<Option<Bytes>, Error> {
        self.is_done = true;
        let response: Value =
            serde_json::from_slice(&self.jobs.storage.read(&self.id, Part::Answer).await?).unwrap_or_default();
        let kind = format!("response.{}", response["status"].as_str().unwrap_or("failed"));
        let line = json!({"type": kind, "sequence_number": self.number, "response": response}).to_string() + "\n";
        Ok((self.number >= self.first).then(|| frame(line.as_bytes()).into()))
    }
}

/// At least one whole line from `offset`, if there is one. It blocks.
fn whole_lines(file: &File, offset: u64) -> Result<Vec<u8>, Error> {
    let mut wanted = PIECE_BYTES;
    loop {
        let mut bytes =
            vec![0; usize::try_from(wanted.min(file.metadata()?.len().saturating_sub(offset))).unwrap_or(0)];
        let read = file.read_at(&mut bytes, offset)?;
        match memchr::memrchr(b'\n', &bytes[..read]) {
            None if read as u64 == wanted => wanted *= 4,
            end => {
                bytes.truncate(end.map_or(0, |end| end + 1));
                return Ok(bytes);
            }
        }
    }
}

fn frame(line: &[u8]) -> Vec<u8> {
    #[derive(Deserialize)]
    struct TypedEvent {
        r#type: String,
    }
    let kind = serde_json::from_slice(line)
        .map(|event: TypedEvent| event.r#type.replace(char::is_control, ""))
        .unwrap_or_default();
    [b"event: ", kind.as_bytes(), b"\ndata: ", line, b"\n"].concat()
}
