//! Sends a job's requests down the whole stack, as a client would that has no connection and endless patience.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, header};
use tokio::{
    select,
    sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};
use tower::BoxError;

use super::{Jobs, open_job::OpenJob};
use crate::{
    call::{
        HttpRequest, Peer, ReplyFuture, RequestBody, Upload,
        drain::Stage,
        error::{Code, Error, Fault},
        job::JobTicket,
        reply::{ReadTimeout, Reply},
    },
    policy::Priority,
    protocol::headers,
    store::JobKind,
};

/// How many of a lane's requests may be on their way to an engine. The pool picks among them for the one whose prefix a free
/// backend has cached.
const WINDOW: u32 = 64;
/// A body takes one permit of the window for each of these that it fills.
const BYTES_PER_PERMIT: usize = 64 << 10;
/// A request whose engines keep dying under it is given up after this many rounds of the pool's own retries.
const MAX_ROUNDS: u32 = 3;
const MIN_PAUSE: Duration = Duration::from_millis(10);
const DEFAULT_PAUSE: Duration = Duration::from_secs(1);
/// However far off a budget's reset is, a reload may raise it sooner.
const MAX_PAUSE: Duration = Duration::from_secs(10);

/// The stack, and a bound on the memory for jobs' bodies in it.
#[derive(Clone)]
pub struct JobClient {
    stack: Arc<dyn Fn(HttpRequest) -> ReplyFuture + Send + Sync>,
    /// In KiB.
    batch_memory: Arc<Semaphore>,
    response_memory: Arc<Semaphore>,
    max_kibibytes: u32,
}

/// Requests of one job that are likely to be refused together, since they are for one model.
pub struct Lane {
    client: JobClient,
    jobs: Arc<Jobs>,
    job: Arc<OpenJob>,
    path: String,
    window: Arc<Semaphore>,
    /// Requests that were refused pause one after another, so that they do not all come back at once.
    pausing: Mutex<()>,
    /// Ends a pause early, since a request that has been answered may have given something back to a budget.
    answered: Notify,
}

/// A reply that is not worth sending its request again for.
pub struct Answered {
    pub reply: Reply,
    _memory: OwnedSemaphorePermit,
}

impl JobClient {
    /// The requests of each kind of job take at most a quarter of `max_buffered`, which is `server.max_buffered`.
    pub fn new(stack: impl Fn(HttpRequest) -> ReplyFuture + Send + Sync + 'static, max_buffered: usize) -> Self {
        let max_kibibytes = u32::try_from(max_buffered >> 12).unwrap_or(u32::MAX).max(1);
        let memory = || Arc::new(Semaphore::new(max_kibibytes as usize));
        Self { stack: Arc::new(stack), batch_memory: memory(), response_memory: memory(), max_kibibytes }
    }
}

impl Lane {
    pub fn new(client: &JobClient, jobs: &Arc<Jobs>, job: &Arc<OpenJob>, path: &str) -> Arc<Self> {
        let (window, pausing, answered) = (Arc::new(Semaphore::new(WINDOW as usize)), Mutex::default(), Notify::new());
        Arc::new(Self {
            client: client.clone(),
            jobs: jobs.clone(),
            job: job.clone(),
            path: path.to_owned(),
            window,
            pausing,
            answered,
        })
    }

    /// Waits for room in the window of requests that have not reached an engine.
    pub async fn acquire_window(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let permits = u32::try_from(bytes / BYTES_PER_PERMIT).unwrap_or(WINDOW).clamp(1, WINDOW / 2);
        self.window.clone().acquire_many_owned(permits).await.ok()
    }

    /// Sends the body that `load` reads, which has about this many `bytes`, until the gateway stops refusing it. `None` if a
    /// drain came first. The body is not kept during a pause.
    pub async fn send<F: Future<Output = Result<Bytes, Error>>>(
        &self,
        mut permit: OwnedSemaphorePermit,
        bytes: usize,
        load: impl Fn() -> F,
    ) -> Result<Option<Answered>, Error> {
        let (mut rounds, is_batch_line) = (0, self.job.kind == JobKind::Batch);
        let budget = if is_batch_line { &self.client.batch_memory } else { &self.client.response_memory };
        loop {
            let kibibytes = u32::try_from(bytes.div_ceil(1024)).unwrap_or(u32::MAX).min(self.client.max_kibibytes);
            let Some(Ok(memory)) = self.unless_draining(budget.clone().acquire_many_owned(kibibytes)).await else {
                return Ok(None);
            };

            let ticket = Arc::new(JobTicket::new(self.job.id.clone(), self.job.origin.clone(), is_batch_line, permit));
            let mut pending = (self.client.stack)(self.request(&ticket, load().await?)?);
            let reply = match self.unless_draining(&mut pending).await {
                Some(reply) => reply?,
                // A request that an engine is working on is left to finish.
                None if ticket.take_window_permit().is_none() => pending.await?,
                None => return Ok(None),
            };
            let kept_permit = ticket.take_window_permit();
            let Some(error) = reply.body().failure().filter(|error| is_worth_waiting(error, &mut rounds)).cloned()
            else {
                self.job.set_waiting_for(None);
                self.answered.notify_one();
                return Ok(Some(Answered { reply, _memory: memory }));
            };
            drop((reply, memory));
            self.job.set_waiting_for(Some(&error.message));
            let Some(Some(next_permit)) = self.unless_draining(self.pause(&error, kept_permit, bytes)).await else {
                return Ok(None);
            };
            permit = next_permit;
        }
    }

    /// A request keeps its permit while it pauses, so that no new ones are started only to be refused too.
    async fn pause(
        &self,
        error: &Error,
        permit: Option<OwnedSemaphorePermit>,
        bytes: usize,
    ) -> Option<OwnedSemaphorePermit> {
        let permit = match permit {
            Some(permit) => permit,
            None => self.acquire_window(bytes).await?,
        };
        // One that has waited at its pool goes straight back there.
        if error.code != Code::Deferred || error.retry_after.is_some() {
            let _turn = self.pausing.lock().await;
            drop(
                timeout(
                    error.retry_after.unwrap_or(DEFAULT_PAUSE).clamp(MIN_PAUSE, MAX_PAUSE),
                    self.answered.notified(),
                )
                .await,
            );
        }
        Some(permit)
    }

    async fn unless_draining<F: Future>(&self, work: F) -> Option<F::Output> {
        select! {
            biased;
            () = self.jobs.drain.reaches(Stage::Leaving) => None,
            output = work => Some(output),
        }
    }

    fn request(&self, ticket: &Arc<JobTicket>, body: Bytes) -> Result<HttpRequest, Error> {
        let priority = if ticket.is_batch_line { Priority::Batch } else { ticket.origin.priority };
        let mut request = Request::post(&self.path)
            .header(header::CONTENT_TYPE, headers::JSON)
            .header(headers::PRIORITY, priority.name());
        // A batch's lines are not one conversation.
        let kept = ticket.origin.headers.iter().filter(|(name, _)| !ticket.is_batch_line || name != headers::SESSION);
        for (name, value) in
            kept.filter_map(|(name, value)| HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok()))
        {
            request = request.header(name, value);
        }
        let peer = Peer { job: Some(ticket.clone()), ..IpAddr::from(Ipv4Addr::UNSPECIFIED).into() };
        let body = RequestBody::new(StoredBody { peer, started: Instant::now(), bytes: Some(body) });
        request.body(body).map_err(|error| Error::new(Code::Internal, error.to_string()))
    }
}

/// Whether an error says nothing of the request itself. `rounds` counts the times that it was lost with an engine.
pub fn is_worth_waiting(error: &Error, rounds: &mut u32) -> bool {
    match (error.code, error.fault) {
        (Code::Internal | Code::LoopDetected, _) => false,
        // Its tenant may come back into the policy, and the pool's key may be mended.
        (Code::InvalidApiKey, _) | (_, Fault::Refusal | Fault::Busy | Fault::Credential) => true,
        _ if error.was_refused => true,
        (_, fault) if fault == Fault::Gone || error.is_disconnect => {
            *rounds += 1;
            *rounds < MAX_ROUNDS
        }
        _ => false,
    }
}

/// A body that has been read from disk.
struct StoredBody {
    peer: Peer,
    started: Instant,
    bytes: Option<Bytes>,
}

impl Upload for StoredBody {
    fn peer(&self) -> &Peer {
        &self.peer
    }

    fn started(&self) -> Instant {
        self.started
    }

    fn remaining(&self) -> Option<u64> {
        Some(self.bytes.as_ref().map_or(0, Bytes::len) as u64)
    }

    fn poll_chunk(&mut self, _: &mut Context<'_>) -> Poll<Result<Option<Bytes>, BoxError>> {
        Poll::Ready(Ok(self.bytes.take()))
    }

    fn abandon(&mut self) {
        self.bytes = None;
    }

    /// The job always reads its reply.
    fn set_read_timeout(&self, _: ReadTimeout) {}
}
