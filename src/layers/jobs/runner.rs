//! Runs each open job in a task of its own, and deletes what has expired.

use std::{sync::Arc, time::Duration};

use tokio::{
    select,
    sync::{Semaphore, SemaphorePermit},
    task::{JoinError, JoinSet},
    time::{Instant, sleep},
};

use super::{JobClient, Jobs, batch, now, open_job::OpenJob, response, storage::blocking};
use crate::{
    call::{drain::Stage, error::Error},
    store::JobKind,
    upstream::net::Network,
};

/// How many jobs run at once, of all owners. A running batch keeps the offset of each of its lines in memory.
const MAX_RUNNING_BATCHES: usize = 64;
const MAX_RUNNING_RESPONSES: usize = 2048;
/// The pause before a job that could not use the disk is run again.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const RECOUNT_INTERVAL: Duration = Duration::from_hours(1);

pub(super) struct Turns {
    batches: Semaphore,
    responses: Semaphore,
}

impl Default for Turns {
    fn default() -> Self {
        Self { batches: Semaphore::new(MAX_RUNNING_BATCHES), responses: Semaphore::new(MAX_RUNNING_RESPONSES) }
    }
}

/// How one run of a job came out.
#[derive(PartialEq, Eq)]
pub enum RunOutcome {
    Ended,
    /// The gateway is draining. The job goes on at the next start.
    Suspended,
}

impl Jobs {
    /// Never returns. A panic in a job is passed on, for the supervisor to see.
    pub async fn run(self: Arc<Self>, client: JobClient, network: Arc<dyn Network>) {
        tokio::join!(self.start_jobs(client), self.deliver_webhooks(&*network), self.sweep());
    }

    async fn start_jobs(self: &Arc<Self>, client: JobClient) {
        let mut tasks = JoinSet::new();
        loop {
            let mut new: Vec<_> =
                self.open.lock().values().rev().take_while(|job| !job.progress.borrow().is_taken).cloned().collect();
            while let Some(job) = new.pop() {
                job.progress.send_modify(|progress| progress.is_taken = true);

                tasks.spawn(self.clone().run_job(job, client.clone()));
            }
            select! {
                () = self.job_added.notified() => {}
                Some(ended) = tasks.join_next() => if let Err(Ok(panic)) = ended.map_err(JoinError::try_into_panic) { std::panic::resume_unwind(panic) },
            }
        }
    }

    async fn run_job(self: Arc<Self>, job: Arc<OpenJob>, client: JobClient) {
        let _working = self.working.clone();

        let mut outcome = RunOutcome::Suspended;
        while self.drain.stage() == Stage::Serving {
            let result = match job.kind {
                JobKind::Batch => Box::pin(batch::run(&self, &job, &client)).await,
                _ => Box::pin(response::run(&self, &job, &client)).await,
            };
            match result {
                Ok(result) => {
                    outcome = result;
                    break;
                }
                Err(error) => self.wait_for_disk(&job, &error).await,
            }
        }
        if outcome == RunOutcome::Ended {
            self.open.lock().shift_remove(&job.id);
        }
        job.progress
            .send_modify(|progress| (progress.is_running, progress.has_ended) = (false, outcome == RunOutcome::Ended));
    }

    /// Waits until the job may run. `None` if it has to end or to stop first, which needs no turn.
    pub(super) async fn turn<'a>(&'a self, job: &'a OpenJob) -> Option<[SemaphorePermit<'a>; 2]> {
        let all = if job.kind == JobKind::Batch { &self.turns.batches } else { &self.turns.responses };
        let turn = select! {
        biased;
        _ = job.until_early_end() => None,
        () = self.drain.reaches(Stage::Leaving) => None,
        turn = async { Some([job.owner_turns.acquire().await.ok()?, all.acquire().await.ok()?]) } => turn,
        };
        turn.inspect(|_| job.progress.send_modify(|progress| progress.is_running = true))
    }

    /// Reports a job's failure to use the disk, and pauses.
    pub(super) async fn wait_for_disk(&self, job: &OpenJob, error: &Error) {
        if job.progress.borrow().waiting_for.as_deref() != Some(&error.message) {
            tracing::error!(job = &*job.id, problem = &*error.message, "a job is waiting for the disk");
        }
        job.set_waiting_for(Some(&error.message));
        sleep(RETRY_INTERVAL).await;
    }

    /// Deletes what expires, even while no job is run. Never returns.
    pub async fn expire_leftovers(&self) {
        if self.storage.used() > 0 {
            self.sweep().await;
        }
        std::future::pending::<()>().await;
    }

    /// A failure here is left for the next round.
    async fn sweep(&self) {
        let mut next_recount = Instant::now() + RECOUNT_INTERVAL;
        loop {
            let delete_some = self.storage.exclusively(|storage| {
                let expired = storage.folder.expired_jobs(now())?;
                let ids: Vec<&str> = expired.iter().map(|record| &*record.id).collect();
                Ok(!ids.is_empty() && storage.delete(&ids).is_ok())
            });
            if !delete_some.await.unwrap_or(false) {
                sleep(SWEEP_INTERVAL).await;
            }
            // A write that was under way when its file was deleted stays counted until this.
            if next_recount <= Instant::now() {
                let storage = self.storage.clone();
                drop(blocking(move || storage.recount()).await);
                next_recount += RECOUNT_INTERVAL;
            }
        }
    }
}
