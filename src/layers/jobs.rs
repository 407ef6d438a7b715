//! Background jobs: OpenAI's Files and Batch APIs, and `background: true` on `/v1/responses`.
//!
//! A job is written to the data folder before its caller is answered. The [`runner`] then sends its requests down the whole
//! stack, as that caller. What a job has done is on disk, so after a restart it runs again and finds less to do.
//!
//! ```text
//! caller --> ServeJobs ---- files, batches, lookups ----> storage <-- runner --> the stack --> engines
//!        --> AcceptBackground ---- a new response ---------^            '--> webhooks
//! ```

mod api;
mod batch;
mod client;
mod files;
mod open_job;
mod response;
mod runner;
mod status;
mod storage;
mod webhooks;

use std::sync::Arc;

use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

#[cfg(feature = "testing")]
pub use self::batch::input::plan as plan_batch;
pub use self::{
    api::ServeJobs,
    client::JobClient,
    response::{AcceptBackground, ResolvePrevious},
    status::JobsStatus,
};
use self::{open_job::OpenJob, status::JobCounters, storage::JobStorage};
use crate::{
    call::{
        drain::Drain,
        error::{Code, Error},
        job::JobOrigin,
        tenant::Caller,
    },
    policy::{BatchesConfig, Settings},
    protocol::headers,
    runtime::clock,
    store::{DataFolder, JobKind, JobRecord},
};

const MAX_OPEN_JOBS: usize = 10_000;
const MAX_OPEN_JOBS_PER_OWNER: usize = 2000;
/// Longer headers are not kept for routing.
const MAX_HEADER_BYTES: usize = 256;
const MAX_HEADERS: usize = 16;

/// All of a gateway's jobs. It outlives reloads.
pub struct Jobs {
    storage: Arc<JobStorage>,
    drain: Arc<Drain>,
    /// The newest policy that has `batches`.
    policy: Mutex<Arc<Settings>>,
    /// The batches and responses that have not ended, oldest first.
    open: Mutex<IndexMap<Arc<str>, Arc<OpenJob>>>,
    job_added: Notify,
    webhook_added: Notify,
    /// Each job that is using the stack or the disk holds a clone.
    working: Arc<()>,
    counters: JobCounters,
    turns: runner::Turns,
    /// One file is validated at a time, since that takes a core, and keeps all its ids and prefixes in memory.
    validating: Arc<tokio::sync::Mutex<()>>,
}

impl Jobs {
    /// Takes up the jobs in `folder`. It blocks.
    pub fn open(folder: Arc<DataFolder>, policy: Arc<Settings>, drain: Arc<Drain>) -> Result<Arc<Self>, String> {
        let problem = |error: Error| format!("cannot read the jobs in `server.data_dir`: {}", error.message);
        let (storage, records) = JobStorage::open(folder).map_err(problem)?;
        let (open, job_added, webhook_added, working, counters, validating, turns) = Default::default();
        let jobs = Self {
            storage,
            drain,
            policy: Mutex::new(policy),
            open,
            job_added,
            webhook_added,
            working,
            counters,
            validating,
            turns,
        };
        for record in &records {
            jobs.add(record);
        }
        Ok(Arc::new(jobs))
    }

    /// A policy without `batches` takes no new jobs, and those that are open go on as they were.
    pub fn reconfigure(&self, policy: &Arc<Settings>) {
        if policy.batches.is_some() {
            *self.policy.lock() = policy.clone();
        }
    }

    /// Whether a drain must still wait for a job to finish its requests and save their results.
    pub fn is_working(&self) -> bool {
        Arc::strong_count(&self.working) > 1
    }

    fn config(&self) -> BatchesConfig {
        self.policy.lock().batches.clone().unwrap_or_default()
    }

    /// When something that is finished now expires. `asked` is the seconds that its caller wants it kept for.
    fn expiry(&self, asked: Option<i64>) -> i64 {
        let retention = i64::try_from(self.config().retention.0.as_secs()).unwrap_or(i64::MAX).max(1);
        now() + asked.map_or(retention, |asked| asked.min(retention))
    }

    /// The record of something that `caller` is submitting. No caller can see it yet.
    fn new_record(&self, kind: JobKind, caller: &Caller, sent: &http::HeaderMap) -> JobRecord {
        let policy = self.policy.lock().clone();
        let is_routed_by = |name: &http::HeaderName| {
            name == headers::SESSION
                || policy
                    .routes
                    .iter()
                    .any(|route| route.when.headers.keys().any(|key| key.0 == *name && !key.holds_credentials()))
        };
        let kept = sent.iter().filter(|(name, value)| is_routed_by(name) && value.len() <= MAX_HEADER_BYTES);
        let origin = JobOrigin {
            owner: caller.owner,
            tenant: caller.tenant.name.clone(),
            credential: caller.credential.clone(),
            priority: caller.priority,
            headers: kept
                .filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.to_owned())))
                .take(MAX_HEADERS)
                .collect(),
        };
        let prefix = match kind {
            JobKind::File => "file-",
            JobKind::Batch => "batch_",
            JobKind::Response => response::ID_PREFIX,
        };
        let (deadline, object, output_retention, first_event, engine_id) = Default::default();
        JobRecord {
            id: storage::new_id(prefix),
            kind,
            origin,
            is_open: true,
            expires: 0,
            deadline,
            object,
            output_retention,
            first_event,
            engine_id,
        }
    }

    fn check_room_for_job(&self, caller: &Caller) -> Result<(), Error> {
        let open = self.open.lock();
        let own = open.values().filter(|job| job.origin.owner == caller.owner).count();
        let message = match (own >= MAX_OPEN_JOBS_PER_OWNER, open.len() >= MAX_OPEN_JOBS) {
            (true, _) => {
                format!("this caller has {own} batches and background responses that have not ended; wait for some")
            }
            (_, true) => "the gateway has as many unfinished batches and background responses as it may".to_owned(),
            _ => return Ok(()),
        };
        Err(Error::new(Code::TooManyConcurrent, message).retry_soon())
    }

    /// Hands a job that has been saved to the runner.
    fn add(&self, record: &JobRecord) {
        let mut open = self.open.lock();
        let job = OpenJob::new(record, open.values());
        open.insert(job.id.clone(), job);
        self.job_added.notify_one();
    }

    fn open_job(&self, id: &str) -> Option<Arc<OpenJob>> {
        self.open.lock().get(id).cloned()
    }

    /// Saves a job that has ended, together with `more` records and with its webhook's event. It blocks.
    fn close(&self, record: &mut JobRecord, more: &[JobRecord]) -> Result<(), Error> {
        (record.is_open, record.expires) = (false, self.expiry(None));
        let has_webhook = self.policy.lock().webhook_of(record.origin.tenant_label()).is_some();
        let event = has_webhook.then(|| webhooks::event_of(record));
        self.storage.folder.save_jobs(&more.iter().chain([&*record]).collect::<Vec<_>>(), event.as_slice())?;
        self.counters.count_ended(record);
        self.webhook_added.notify_one();
        Ok(())
    }
}

/// In Unix seconds, as the API's times are.
fn now() -> i64 {
    clock::now().as_second()
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(Code::InvalidRequest, message.into())
}
