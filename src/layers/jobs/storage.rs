//! Where jobs are kept: their records in the data folder's database, and their content in files beside it, within `max_size`.
//!
//! A record is saved before any of its content, and deleted after it, so a crash leaves no file that nothing refers to.
//! Every file's name is an id that the gateway made, and an extension.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use tokio::{sync::Mutex, task::spawn_blocking};

use super::now;
use crate::{
    call::{
        error::{Code, Error},
        tenant::Owner,
    },
    policy::BatchesConfig,
    runtime::{clock, random},
    store::{DataFolder, JobKind, JobRecord},
};

/// A kind of file that a record may have.
#[derive(Debug, Clone, Copy)]
pub enum Part {
    /// A file's content, or a response's request.
    Content,
    /// A batch's input in UTF-8, if it came in UTF-16.
    Transcoded,
    /// The order in which a batch's lines are run.
    Plan,
    /// A response's events, one on each line.
    Events,
    /// A response as it ended.
    Answer,
}

impl Part {
    const ALL: [Self; 5] = [Self::Content, Self::Transcoded, Self::Plan, Self::Events, Self::Answer];

    fn extension(self) -> &'static str {
        match self {
            Self::Content => "data",
            Self::Transcoded => "utf8",
            Self::Plan => "plan",
            Self::Events => "events",
            Self::Answer => "answer",
        }
    }
}

/// How much may be stored in all, by what is being written.
#[derive(Debug, Clone, Copy)]
pub struct SizeLimit(u64);

impl SizeLimit {
    /// For what ends a job, and for a response that is being generated, which cannot wait.
    pub const NONE: Self = Self(u64::MAX);

    fn exceeded(self) -> Error {
        storage_full(format!(
            "there is no room for this in the {} bytes that `batches.max_size` allows it, for all files together; delete some, or raise that",
            self.0
        ))
    }

    /// New work leaves a fifth of `max_size`, so that it cannot stop the jobs that have been accepted.
    pub fn for_submissions(config: &BatchesConfig) -> Self {
        Self(config.max_size.0 as u64 / 5 * 4)
    }

    pub fn for_results(config: &BatchesConfig) -> Self {
        Self(config.max_size.0 as u64)
    }
}

pub struct JobStorage {
    pub folder: Arc<DataFolder>,
    /// The bytes that count against `max_size`.
    used: AtomicU64,
    /// Held for each [`exclusively`](Self::exclusively).
    turn: Arc<Mutex<()>>,
}

impl JobStorage {
    /// Also returns the jobs that are open. What was still being submitted is discarded.
    pub fn open(folder: Arc<DataFolder>) -> Result<(Arc<Self>, Vec<JobRecord>), Error> {
        let storage = Self { folder, used: AtomicU64::new(0), turn: Arc::default() };
        let (open, partial): (Vec<_>, Vec<_>) =
            storage.folder.open_jobs()?.into_iter().partition(|record| record.expires > 0);
        // On a full disk this may fail, and is tried again at the next start.
        for record in &partial {
            drop(storage.delete(&[&record.id]));
        }
        storage.recount()?;
        Ok((Arc::new(storage), open))
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// Sets the count of bytes from what is there. It blocks.
    pub fn recount(&self) -> Result<(), Error> {
        let entries = fs::read_dir(self.folder.path.join("jobs")).into_iter().flatten();
        let content: u64 = entries.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum();
        self.used.store(content + self.folder.record_bytes()?, Relaxed);
        Ok(())
    }

    /// Runs `work` on a blocking thread, while no other such work runs. So it can read a record, decide and write it back.
    /// It runs to its end even if the future is dropped.
    pub async fn exclusively<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (turn, storage) = (self.turn.clone().lock_owned().await, self.clone());
        blocking(move || {
            let _turn = turn;
            work(&storage)
        })
        .await
    }

    /// A record that `owner` may see. Another's is not told from one that does not exist.
    pub async fn find(self: &Arc<Self>, owner: Owner, kind: JobKind, id: &str) -> Result<JobRecord, Error> {
        let id = id.to_owned();
        self.exclusively(move |storage| storage.find_now(owner, kind, &id)).await
    }

    /// Like [`find`](Self::find), but it blocks.
    pub fn find_now(&self, owner: Owner, kind: JobKind, id: &str) -> Result<JobRecord, Error> {
        let record =
            self.folder.job(id)?.filter(|it| it.origin.owner == owner && it.kind == kind && it.expires > now());
        let code = if kind == JobKind::Response { Code::ResponseNotFound } else { Code::NotFound };
        record.ok_or_else(|| {
            Error::new(code, format!("this caller has no {} `{id:.80}`; it may have expired", kind.name()))
        })
    }

    /// Changes the record of a job that is open, and returns it.
    pub async fn update(
        self: &Arc<Self>,
        id: &str,
        change: impl FnOnce(&mut JobRecord) + Send + 'static,
    ) -> Result<JobRecord, Error> {
        let id = id.to_owned();
        self.exclusively(move |storage| {
            let mut record = storage.record(&id)?;
            change(&mut record);
            storage.folder.save_jobs(&[&record], &[])?;
            Ok(record)
        })
        .await
    }

    /// It blocks.
    pub fn record(&self, id: &str) -> Result<JobRecord, Error> {
        self.folder
            .job(id)?
            .ok_or_else(|| Error::new(Code::NotFound, "the job's record is missing from `server.data_dir`"))
    }

    /// Saves a new record, if there is room for that and for `content_bytes` more. It blocks.
    pub fn insert(&self, record: &JobRecord, content_bytes: u64, limit: SizeLimit) -> Result<(), Error> {
        let bytes = record.stored_bytes();
        self.reserve(bytes.saturating_add(content_bytes), limit)?;
        self.release(content_bytes);
        Ok(self.folder.save_jobs(&[record], &[]).inspect_err(|_| self.release(bytes))?)
    }

    /// Counts what has been saved of records other than by [`insert`](Self::insert).
    pub fn count_records(&self, bytes: u64) {
        self.used.fetch_add(bytes, Relaxed);
    }

    /// Deletes records, and first their content, which makes room for that on a full disk. It blocks.
    pub fn delete(&self, ids: &[&str]) -> Result<(), Error> {
        ids.iter().try_for_each(|id| self.remove(id, &Part::ALL))?;
        self.release(self.folder.delete_jobs(ids)?);
        Ok(())
    }

    /// It blocks.
    pub fn remove(&self, id: &str, parts: &[Part]) -> Result<(), Error> {
        for path in parts.iter().map(|part| self.path(id, *part)) {
            if let Ok(metadata) = path.metadata() {
                fs::remove_file(path)?;
                self.release(metadata.len());
            }
        }
        Ok(())
    }

    pub fn path(&self, id: &str, part: Part) -> PathBuf {
        self.folder.path.join("jobs").join(id).with_extension(part.extension())
    }

    /// Opens a file to append to, or creates it. `keep` is given the file, and says how much of it to keep. It blocks.
    pub fn appender(
        self: &Arc<Self>,
        id: &str,
        part: Part,
        keep: impl FnOnce(&File) -> io::Result<u64>,
    ) -> Result<Appender, Error> {
        let folder = self.folder.path.join("jobs");
        fs::create_dir_all(&folder)?;
        let file = File::options().read(true).write(true).create(true).truncate(false).open(self.path(id, part))?;
        let (before, len) = (file.metadata()?.len(), keep(&file)?);
        file.set_len(len)?;
        self.release(before.saturating_sub(len));
        File::open(folder)?.sync_all()?;
        Ok(Appender { storage: self.clone(), file: Arc::new(file), len })
    }

    /// Replaces a file, durably.
    pub async fn write(self: &Arc<Self>, id: &str, part: Part, content: Bytes, limit: SizeLimit) -> Result<(), Error> {
        let (storage, id) = (self.clone(), id.to_owned());
        let mut file = blocking(move || storage.appender(&id, part, |_| Ok(0))).await?;
        file.append(content, limit).await?;
        file.sync().await
    }

    pub async fn read(&self, id: &str, part: Part) -> Result<Vec<u8>, Error> {
        let path = self.path(id, part);
        blocking(move || Ok(fs::read(path)?)).await
    }

    fn reserve(&self, bytes: u64, limit: SizeLimit) -> Result<(), Error> {
        let grown = |used: u64| used.checked_add(bytes).filter(|used| *used <= limit.0);
        self.used.fetch_update(Relaxed, Relaxed, grown).map(drop).map_err(|_| limit.exceeded())
    }

    fn release(&self, bytes: u64) {
        _ = self.used.fetch_update(Relaxed, Relaxed, |used| Some(used.saturating_sub(bytes)));
    }
}

/// A file that only grows. An append that fails leaves it as it was.
#[derive(Clone)]
pub struct Appender {
    storage: Arc<JobStorage>,
    file: Arc<File>,
    pub len: u64,
}

impl Appender {
    /// Once it returns, the bytes survive a crash of the process. [`sync`](Self::sync) makes them survive that of the machine.
    pub async fn append(&mut self, bytes: Bytes, limit: SizeLimit) -> Result<(), Error> {
        let mut this = self.clone();
        self.len = blocking(move || this.append_now(&bytes, limit).map(|()| this.len)).await?;
        Ok(())
    }

    /// It blocks.
    pub fn append_now(&mut self, bytes: &[u8], limit: SizeLimit) -> Result<(), Error> {
        self.storage.reserve(bytes.len() as u64, limit)?;
        self.file.write_all_at(bytes, self.len).inspect_err(|_| {
            drop(self.file.set_len(self.len));
            self.storage.release(bytes.len() as u64);
        })?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    pub async fn sync(&self) -> Result<(), Error> {
        let file = self.file.clone();
        blocking(move || Ok(file.sync_data()?)).await
    }
}

/// Content that is being submitted. Unless it is [kept](Self::keep), dropping this deletes it and its record.
pub struct Draft {
    storage: Arc<JobStorage>,
    id: Option<String>,
}

impl Draft {
    /// `record` must not be visible yet. `bytes` is how much content it is expected to have.
    pub async fn begin(
        storage: &Arc<JobStorage>,
        record: &JobRecord,
        bytes: u64,
        limit: SizeLimit,
    ) -> Result<Self, Error> {
        let (draft, record) = (Self { storage: storage.clone(), id: Some(record.id.clone()) }, record.clone());
        storage.exclusively(move |storage| storage.insert(&record, bytes, limit).map(|()| draft)).await
    }

    /// Saves its `record`, which may now be visible. It blocks.
    pub fn keep(mut self, record: &JobRecord) -> Result<(), Error> {
        self.storage.folder.save_jobs(&[record], &[])?;
        self.id = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some((id, runtime)) = self.id.take().zip(tokio::runtime::Handle::try_current().ok()) {
            let storage = self.storage.clone();
            runtime.spawn(async move { drop(storage.exclusively(move |storage| storage.delete(&[&id])).await) });
        }
    }
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    spawn_blocking(clock::carry(work))
        .await
        .map_err(|_| Error::new(Code::Internal, "a disk operation panicked or was cancelled"))?
}

/// The time and then random digits, so that ids sort by age and cannot be guessed.
pub fn new_id(prefix: &str) -> String {
    static LAST: AtomicI64 = AtomicI64::new(0);
    let time = clock::now().as_microsecond();
    let next = |last: i64| time.max(last + 1);
    let time = next(LAST.fetch_update(Relaxed, Relaxed, |last| Some(next(last))).unwrap_or_default());
    format!("{prefix}{time:014x}{:016x}", random::u64())
}

/// Clients are told not to retry, since that would send the whole file again.
fn storage_full(message: impl Into<std::borrow::Cow<'static, str>>) -> Error {
    let mut error = Error::new(Code::StorageFull, message);
    error.retries_spent = true;
    error
}

const DISK_FULL: &str = "the disk of `server.data_dir` is full; delete some files";

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
                storage_full(DISK_FULL)
            }
            io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof => {
                Error::new(Code::NotFound, "its content is missing from `server.data_dir`, or is cut short")
            }
            _ => Error::new(Code::Internal, format!("`server.data_dir`: {error}")),
        }
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(rusqlite::ErrorCode::DiskFull) => storage_full(DISK_FULL),
            _ => Error::new(Code::Internal, format!("`server.data_dir`: {error}")),
        }
    }
}
