//! The metrics of batches, background responses and webhooks.

use prometheus::Result;

use super::StatusMetrics;
use crate::layers::jobs::JobsStatus;

impl StatusMetrics {
    pub(super) fn add_jobs(&self, jobs: &JobsStatus) -> Result<()> {
        self.gauge("sluicegate_jobs_stored_bytes", "What counts against batches.max_size.", jobs.stored_bytes as f64)?;
        let open = self.gauge_family(
            "sluicegate_jobs_open",
            "Batches and background responses that have not ended.",
            &["kind"],
        )?;
        for (kind, count) in [("batch", jobs.open_batches), ("response", jobs.open_responses)] {
            open.with_label_values(&[kind]).set(count as f64);
        }
        let ended = self.counter_family(
            "sluicegate_jobs_total",
            "Batches and background responses, by how they ended.",
            &["kind", "status"],
        )?;
        for (kind, statuses) in &jobs.counts.ended {
            for (status, count) in statuses {
                ended.with_label_values(&[kind, status.as_str()]).inc_by(*count as f64);
            }
        }
        let pending = self.gauge_family(
            "sluicegate_batch_lines_pending",
            "Lines of batches that have no result yet.",
            &["tenant"],
        )?;
        let lines = self.counter_family(
            "sluicegate_batch_lines_total",
            "Lines of batches, by their result.",
            &["tenant", "result"],
        )?;
        for (tenant, counts) in &jobs.counts.lines {
            pending.with_label_values(&[tenant]).set(0.0);
            lines.with_label_values(&[tenant, "completed"]).inc_by(counts.completed as f64);
            lines.with_label_values(&[tenant, "failed"]).inc_by(counts.failed as f64);
        }
        jobs.pending_lines.iter().for_each(|(tenant, count)| pending.with_label_values(&[tenant]).set(*count as f64));
        let webhooks = &jobs.counts.webhooks;
        self.gauge(
            "sluicegate_webhooks_pending",
            "Events that their webhook has not accepted yet.",
            webhooks.pending.into(),
        )?;
        let results =
            [("delivered", webhooks.delivered), ("failed", webhooks.failed), ("abandoned", webhooks.abandoned)];
        self.counters_by_label("sluicegate_webhook_attempts_total", "Attempts to deliver an event.", "result", results)
    }
}
