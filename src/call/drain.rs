//! Leaving service without losing a request.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use serde::Serialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};
use tower::Service;

use crate::{
    call::{
        Answer, Inbound,
        error::{Code, Error},
        reply::Reply,
    },
    protocol::{headers, route::Dialect},
    runtime::cancellation::{CancellationSource, CancellationToken},
};

/// Those who send here take a moment to hear that they should not.
const NOTICE: Duration = Duration::from_secs(3);
/// For the last error events to get out.
const LAST_WORDS: Duration = Duration::from_secs(1);
const LOOK: Duration = Duration::from_millis(20);

/// In the order in which they follow each other. There is no way back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Serving,
    /// Unready, but still taking requests.
    Leaving,
    /// Refusing new requests.
    Finishing,
    Drained,
}

#[derive(Default)]
pub struct Drain {
    stage: watch::Sender<Stage>,
    /// Spares each request the stage's lock.
    has_begun: AtomicBool,
    /// Pulled at the timeout.
    requests: Arc<CancellationSource>,
    /// Pulled when requests are no longer taken.
    connections: Arc<CancellationSource>,
    open: Arc<()>,
}

/// A drain waits for the connection that holds this, since a reply that has ended may have bytes still to get out.
pub struct Presence {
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

    /// Takes it through its stages, once it has begun. `end_others` ends the work that no request is waiting for.
    pub async fn run(&self, limit: impl Fn() -> Duration, is_idle: impl Fn() -> bool, end_others: impl Fn()) {
        self.reaches(Stage::Leaving).await;
        tracing::info!("draining");
        let (began, deadline) = (Instant::now(), Instant::now() + limit());
        drop(timeout_at(deadline.min(began + NOTICE), self.reaches(Stage::Finishing)).await);
        self.advance(Stage::Finishing);
        self.connections.cancel();
        let idle = async || {
            while !is_idle() || Arc::strong_count(&self.open) > 1 {
                sleep(LOOK).await;
            }
        };
        if timeout_at(deadline, idle()).await.is_err() {
            tracing::warn!("ending what is left at `server.drain_timeout`");
            self.requests.cancel();
            end_others();
            drop(timeout_at(Instant::now() + LAST_WORDS, idle()).await);
        }
        // For what the last requests give back to the store.
        sleep(LOOK).await;
        tracing::info!("drained");
        self.advance(Stage::Drained);
    }

    /// With what tells the connection to close once its requests are over. `None` if it is too late for any.
    pub fn enrol(&self) -> Option<(Presence, CancellationToken)> {
        let enrolled = (Presence { _open: self.open.clone() }, self.connections.token());
        (self.stage() < Stage::Finishing).then_some(enrolled)
    }
}

/// Refuses requests once it is too late for them, and ends those that outlast the drain.
#[derive(Clone)]
pub struct DrainGate<S> {
    inner: S,
    drain: Arc<Drain>,
}

impl<S> DrainGate<S> {
    pub fn new(inner: S, drain: Arc<Drain>) -> Self {
        Self { inner, drain }
    }
}

impl<S> Service<Inbound> for DrainGate<S>
where
    S: Service<Inbound, Response = Reply, Error = Error, Future = Answer>,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, inbound: Inbound) -> Answer {
        if self.drain.stage() >= Stage::Finishing {
            return Box::pin(std::future::ready(Err(refusal())));
        }
        let (drain, mut cord, dialect) =
            (self.drain.clone(), self.drain.requests.token(), Dialect::of(inbound.head.uri.path()));
        let answer = self.inner.call(inbound);
        Box::pin(async move {
            let mut reply = tokio::select! {
                biased;
                answer = answer => answer?,
                () = &mut cord => return Err(refusal()),
            };
            let dialect = headers::is_event_stream(reply.headers()).then_some(dialect);
            reply.body_mut().cut_by(cord, dialect, refusal);
            if drain.stage() > Stage::Serving {
                reply.headers_mut().entry(http::header::CONNECTION).or_insert(headers::CLOSE);
            }
            Ok(reply)
        })
    }
}

pub fn refusal() -> Error {
    let mut error = Error::new(Code::Draining, "this gateway is shutting down; send the request to another");
    error.headers.insert(http::header::CONNECTION, headers::CLOSE);
    error.retry_in(Duration::from_millis(100))
}
