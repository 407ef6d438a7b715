//! What `/status`, the page and the metrics show of jobs.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use serde::Serialize;

use super::{Jobs, open_job::RequestCounts};
use crate::store::{JobKind, JobRecord, PendingWebhook};

/// `/status` lists no more batches than this.
const MAX_LISTED: usize = 100;

/// The `batches` member of `/status`.
#[derive(Debug, Serialize)]
pub struct JobsStatus {
    pub stored_bytes: u64,
    pub max_size: usize,
    pub open_batches: usize,
    pub open_responses: usize,
    /// The oldest of the open batches.
    pub open: Vec<BatchStatus>,
    /// By listed tenant: the lines of validated batches that have no result yet.
    pub pending_lines: BTreeMap<String, u64>,
    #[serde(flatten)]
    pub counts: JobCounts,
}

#[derive(Debug, Serialize)]
pub struct BatchStatus {
    pub id: Arc<str>,
    pub tenant: Option<Arc<str>>,
    /// False while it waits for its turn.
    pub running: bool,
    #[serde(flatten)]
    pub counts: RequestCounts,
    pub waiting_for: Option<String>,
}

/// Since the start.
#[derive(Debug, Clone, Default, Serialize)]
pub struct JobCounts {
    /// By kind, and then by the status that they ended in.
    pub ended: BTreeMap<&'static str, BTreeMap<String, u64>>,
    /// By listed tenant.
    pub lines: BTreeMap<String, LineCounts>,
    pub webhooks: WebhookStatus,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct LineCounts {
    pub completed: u64,
    pub failed: u64,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct WebhookStatus {
    pub pending: u32,
    pub delivered: u64,
    /// Attempts.
    pub failed: u64,
    /// Events.
    pub abandoned: u64,
    /// The cause of the last failure, while any event is pending.
    pub problem: Option<String>,
}

#[derive(Default)]
pub(super) struct JobCounters(Mutex<JobCounts>);

impl JobCounters {
    pub fn count_ended(&self, record: &JobRecord) {
        let status = record.object["status"].as_str().unwrap_or_default().to_owned();
        *self.0.lock().ended.entry(record.kind.name()).or_default().entry(status).or_default() += 1;
    }

    pub fn count_lines(&self, tenant: &str, completed: u32, failed: u32) {
        let mut counts = self.0.lock();
        let lines = counts.lines.entry(tenant.to_owned()).or_default();
        (lines.completed, lines.failed) = (lines.completed + u64::from(completed), lines.failed + u64::from(failed));
    }

    pub fn count_webhook(&self, event: &PendingWebhook, result: &Result<(), String>) {
        let webhooks = &mut self.0.lock().webhooks;
        let Err(problem) = result else { return webhooks.delivered += 1 };
        let problem = &if event.tenant.is_empty() {
            problem.clone()
        } else {
            format!("for tenant `{}`, {problem}", event.tenant)
        };
        if webhooks.problem.replace(problem.clone()).as_ref() != Some(problem) {
            tracing::warn!(event = event.id, tenant = event.tenant, problem, "a webhook failed");
        }
        webhooks.failed += 1;
    }

    pub fn count_abandoned_webhooks(&self, tenant: &str, events: usize) {
        if events > 0 {
            tracing::error!(tenant, events, "a webhook's oldest events have been given up");
            self.0.lock().webhooks.abandoned += events as u64;
        }
    }

    pub fn set_pending_webhooks(&self, pending: u32) {
        let webhooks = &mut self.0.lock().webhooks;
        webhooks.pending = pending;
        webhooks.problem.take_if(|_| pending == 0);
    }
}

impl Jobs {
    pub fn status(&self) -> JobsStatus {
        let open = self.open.lock();
        let (mut batches, mut pending_lines) = (Vec::new(), BTreeMap::<String, u64>::new());
        for job in open.values().filter(|job| job.kind == JobKind::Batch) {
            let progress = job.progress.borrow();
            let counts @ RequestCounts { total, completed, failed } = progress.counts;
            *pending_lines.entry(job.origin.tenant_label().to_owned()).or_default() +=
                u64::from(total.saturating_sub(completed + failed));
            let tenant = job.origin.tenant.as_ref().map(|name| name.actual.clone());
            let (running, waiting_for) = (progress.is_running, progress.waiting_for.clone());
            batches.push(BatchStatus { id: job.id.clone(), tenant, running, counts, waiting_for });
        }
        JobsStatus {
            stored_bytes: self.storage.used(),
            max_size: self.config().max_size.0,
            open_batches: batches.len(),
            open_responses: open.len() - batches.len(),
            open: batches.into_iter().take(MAX_LISTED).collect(),
            pending_lines,
            counts: self.counters.0.lock().clone(),
        }
    }
}
