//! A batch or a background response that has not ended, as the API and the runner share it.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};

use crate::{
    call::job::JobOrigin,
    runtime::clock,
    store::{JobKind, JobRecord},
};

/// How many of one owner's jobs run at once. The others wait their turn.
const BATCHES_PER_OWNER: usize = 4;
const RESPONSES_PER_OWNER: usize = 256;

pub struct OpenJob {
    pub id: Arc<str>,
    pub kind: JobKind,
    pub origin: Arc<JobOrigin>,
    deadline: Timestamp,
    /// Shared by the owner's jobs of this kind.
    pub owner_turns: Arc<Semaphore>,
    is_cancelled: watch::Sender<bool>,
    /// It also counts as changed when a streamed response has new events.
    pub progress: watch::Sender<JobProgress>,
}

#[derive(Debug, Clone, Default)]
pub struct JobProgress {
    /// The runner has been given it.
    pub is_taken: bool,
    pub is_running: bool,
    pub has_ended: bool,
    pub counts: RequestCounts,
    /// Why it last had to wait, unless a request has been answered since.
    pub waiting_for: Option<String>,
}

/// A batch's `request_counts`.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct RequestCounts {
    pub total: u32,
    pub completed: u32,
    pub failed: u32,
}

/// Why a job ends before its work is done.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EarlyEnd {
    Cancelled,
    Expired,
}

impl OpenJob {
    pub fn new<'a>(record: &JobRecord, mut others: impl Iterator<Item = &'a Arc<Self>>) -> Arc<Self> {
        let sibling = others.find(|other| other.kind == record.kind && other.origin.owner == record.origin.owner);
        let turns = if record.kind == JobKind::Batch { BATCHES_PER_OWNER } else { RESPONSES_PER_OWNER };
        let counts = RequestCounts::deserialize(&record.object["request_counts"]).unwrap_or_default();
        Arc::new(Self {
            id: record.id.as_str().into(),
            kind: record.kind,
            origin: Arc::new(record.origin.clone()),
            deadline: Timestamp::from_second(record.deadline).unwrap_or(Timestamp::MAX),
            owner_turns: sibling.map_or_else(|| Arc::new(Semaphore::new(turns)), |sibling| sibling.owner_turns.clone()),
            is_cancelled: watch::Sender::new(record.object["status"] == "cancelling"),
            progress: watch::Sender::new(JobProgress { counts, ..JobProgress::default() }),
        })
    }

    pub fn cancel(&self) {
        self.is_cancelled.send_replace(true);
    }

    pub fn early_end(&self) -> Option<EarlyEnd> {
        let expired = || (self.deadline <= clock::now()).then_some(EarlyEnd::Expired);
        self.is_cancelled.borrow().then_some(EarlyEnd::Cancelled).or_else(expired)
    }

    /// Resolves when it is cancelled, or its time is up.
    pub async fn until_early_end(&self) -> EarlyEnd {
        let mut is_cancelled = self.is_cancelled.subscribe();
        loop {
            if let Some(end) = self.early_end() {
                return end;
            }
            let left = Duration::try_from(clock::now().duration_until(self.deadline)).unwrap_or_default();
            drop(timeout(left, is_cancelled.changed()).await);
        }
    }

    pub fn set_waiting_for(&self, cause: Option<&str>) {
        // Nobody is woken: readers of events have no use for it.
        self.progress.send_if_modified(|progress| {
            progress.waiting_for = cause.map(str::to_owned);
            false
        });
    }
}
