//! The state of a graceful shutdown, and the counts of the work that it waits for. `app::drain` takes it through its stages.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;

use super::error::{Code, Error};
use crate::{
    protocol::headers,
    runtime::cancellation::{CancellationSource, CancellationToken},
};

/// How far a drain has got. The stages follow each other in this order, and there is no way back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Serving,
    /// Not ready, but still taking requests.
    Leaving,
    /// Refusing new requests, and finishing those in flight.
    Finishing,
    Drained,
}

#[derive(Default)]
pub struct Drain {
    stage: watch::Sender<Stage>,
    /// Lets a request read the stage without taking its lock.
    has_begun: AtomicBool,
    workers: Mutex<Vec<Arc<InFlightRequests>>>,
    /// Cancelled when requests are no longer taken.
    connections: Arc<CancellationSource>,
    /// Each [`ConnectionGuard`] holds a clone.
    open: Arc<()>,
}

/// One worker's requests in flight. Each worker has its own, so that a request writes no memory that others use.
#[derive(Default)]
pub struct InFlightRequests {
    count: AtomicUsize,
    /// Cancelled at `server.drain_timeout`.
    cancellation: Arc<CancellationSource>,
}

/// Counts a request as in flight until it is dropped.
pub struct InFlightGuard(Arc<InFlightRequests>);

/// Makes a drain wait for a connection, whose last reply may still have bytes to write.
pub struct ConnectionGuard {
    _open: Arc<()>,
}

impl Drain {
    pub fn stage(&self) -> Stage {
        if self.has_begun.load(Relaxed) { *self.stage.borrow() } else { Stage::Serving }
    }

    /// Moves on to `stage`, unless it is past that.
    pub fn advance(&self, stage: Stage) {
        self.has_begun.store(true, Relaxed);
        self.stage.send_if_modified(|now| std::mem::replace(now, stage.max(*now)) < stage);
    }

    pub async fn reaches(&self, stage: Stage) {
        drop(self.stage.subscribe().wait_for(|now| *now >= stage).await);
    }

    pub fn register_worker(&self) -> Arc<InFlightRequests> {
        let requests = Arc::<InFlightRequests>::default();
        self.workers.lock().push(requests.clone());
        requests
    }

    /// The token tells the connection to close once its requests are over. `None` if requests are no longer taken.
    pub fn register_connection(&self) -> Option<(ConnectionGuard, CancellationToken)> {
        let registered = (ConnectionGuard { _open: self.open.clone() }, self.connections.token());
        (self.stage() < Stage::Finishing).then_some(registered)
    }

    /// The requests between their head's arrival and their reply's end, on all workers.
    pub fn in_flight(&self) -> usize {
        self.workers.lock().iter().map(|requests| requests.count.load(Relaxed)).sum()
    }

    pub fn has_connections(&self) -> bool {
        Arc::strong_count(&self.open) > 1
    }

    pub fn close_connections(&self) {
        self.connections.cancel();
    }

    pub fn cancel_requests(&self) {
        self.workers.lock().iter().for_each(|requests| requests.cancellation.cancel());
    }
}

impl InFlightRequests {
    pub fn begin(self: &Arc<Self>) -> InFlightGuard {
        self.count.fetch_add(1, Relaxed);
        InFlightGuard(self.clone())
    }

    /// Resolves when the drain has run out of time.
    pub fn cancelled(&self) -> CancellationToken {
        self.cancellation.token()
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, Relaxed);
    }
}

/// The error for a request that a drain refuses or ends.
pub fn refusal() -> Error {
    let mut error = Error::new(Code::Draining, "this gateway is shutting down; send the request to another");
    error.headers.insert(http::header::CONNECTION, headers::CLOSE);
    error.retry_in(Duration::from_millis(100))
}
