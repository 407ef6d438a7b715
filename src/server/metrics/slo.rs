//! The requests that have missed a target and are still open. The counter of misses has them only once they end.

use prometheus::Result;
use tokio::time::Instant;

use super::StatusMetrics;
use crate::{app::App, telemetry::finished::SloResult};

impl StatusMetrics {
    pub(super) fn add_overdue(&self, app: &App) -> Result<()> {
        let overdue = self.gauge_family(
            "sluicegate_slo_overdue_requests",
            "Requests that are still open, and have already missed a target.",
            &["pool", "target"],
        )?;
        for (name, pool) in &app.current().policy.pools {
            for (target, _) in pool.slo.targets().into_iter().filter(|(_, ms)| ms.is_some()) {
                overdue.with_label_values(&[name, target]).set(0.0);
            }
        }
        app.telemetry.visit_open_requests(Instant::now(), |request| {
            for (target, result) in request.slo_results() {
                if result == Some(SloResult::Missed) {
                    overdue.with_label_values(&[request.pool_label(), target]).inc();
                }
            }
        });
        Ok(())
    }
}
