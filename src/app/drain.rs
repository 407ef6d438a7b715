//! Graceful shutdown: leaving service without losing a request.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::App;
use crate::call::drain::Stage;

/// Requests are still taken for this long, since load balancers take a moment to see that the gateway is not ready.
const NOTICE_PERIOD: Duration = Duration::from_secs(3);
/// After `server.drain_timeout`, the time for the last error events to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// Then the time to save the last requests' usage.
const SAVE_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

impl App {
    /// Waits for a drain to begin, and takes it through its stages.
    pub(super) async fn run_drain(&self) {
        let drain = &self.drain;
        drain.reaches(Stage::Leaving).await;
        tracing::info!("draining");
        let began = Instant::now();
        let deadline = began + self.current().policy.server.drain_timeout.0;
        drop(timeout_at(deadline.min(began + NOTICE_PERIOD), drain.reaches(Stage::Finishing)).await);
        drain.advance(Stage::Finishing);
        drain.close_connections();
        if timeout_at(deadline, self.until_idle()).await.is_err() {
            tracing::warn!("ending what is left at `server.drain_timeout`");
            drain.cancel_requests();
            self.idempotency.stop_lingering();
            drop(timeout_at(Instant::now() + FLUSH_TIMEOUT, self.until_idle()).await);
        }
        drop(timeout(SAVE_TIMEOUT, self.settle_accounts()).await);
        self.accounting.log_unsaved(&self.current());
        tracing::info!("drained");
        drain.advance(Stage::Drained);
    }

    async fn settle_accounts(&self) {
        let current = self.current();
        self.background_reservations.charge_all();
        self.accounting.save(&current).await;
        // The last requests' refunds and releases are sent to the store in the background.
        sleep(POLL_INTERVAL).await;
        while current.store.as_ref().is_some_and(|store| store.client.status().is_up && !store.is_settled()) {
            sleep(POLL_INTERVAL).await;
        }
    }

    /// A generation with an idempotency key counts even if its caller has left, since it may be asked for elsewhere.
    async fn until_idle(&self) {
        while self.drain.in_flight() > 0
            || self.drain.has_connections()
            || self.jobs.as_ref().is_some_and(|jobs| jobs.is_working())
            || self.idempotency.status(Instant::now()).running > 0
        {
            sleep(POLL_INTERVAL).await;
        }
    }
}
