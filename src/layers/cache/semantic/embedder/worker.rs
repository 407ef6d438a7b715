//! The dedicated thread that loads the in-process model and runs it, so that inference never blocks a request worker.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, OnceLock,
        mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel},
    },
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{EmbedError, EmbedderState, MAX_PENDING_TEXTS, ModelSource, model::EmbeddingModel};
use crate::layers::cache::semantic::verifier::Vocabulary;

const LOAD_RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// A text, and the channel for its vector.
type EmbedJob = (String, oneshot::Sender<Result<Vec<f32>, EmbedError>>);

/// A handle on the thread, which exits when this is dropped.
pub struct ModelThread {
    jobs: SyncSender<EmbedJob>,
    state: Arc<ModelThreadState>,
}

/// What the thread publishes to its handle.
struct ModelThreadState {
    vocabulary: OnceLock<Vocabulary>,
    /// The state and its cause. `None` once the model is loaded.
    unavailability: Mutex<Option<(EmbedderState, String)>>,
}

impl ModelThread {
    pub fn start(source: ModelSource) -> Self {
        let (jobs, queue) = sync_channel(MAX_PENDING_TEXTS);
        let unavailability = Mutex::new(Some((EmbedderState::Loading, "the model is being loaded".to_owned())));
        let state = Arc::new(ModelThreadState { vocabulary: OnceLock::new(), unavailability });
        let thread_state = state.clone();
        if let Err(error) =
            thread::Builder::new().name("embedding".to_owned()).spawn(move || thread_state.run(&source, &queue))
        {
            *state.unavailability.lock() =
                Some((EmbedderState::Unavailable, format!("cannot start a thread: {error}")));
        }
        Self { jobs, state }
    }

    pub fn vocabulary(&self) -> Option<&Vocabulary> {
        self.state.vocabulary.get()
    }

    pub fn unavailability(&self) -> Option<(EmbedderState, String)> {
        self.state.unavailability.lock().clone()
    }

    pub async fn embed(&self, text: &str) -> Result<Vec<f32>, EmbedError> {
        let (reply, replied) = oneshot::channel();
        let stopped = || EmbedError::Unavailable("the model is busy, or has stopped".to_owned());
        self.jobs.try_send((text.to_owned(), reply)).map_err(|_| stopped())?;
        replied.await.map_err(|_| stopped())?
    }
}

impl ModelThreadState {
    /// Loads the model, retrying until that succeeds, and then serves the queue.
    fn run(&self, source: &ModelSource, queue: &Receiver<EmbedJob>) {
        let mut reported = String::new();
        let model = loop {
            let progress = |progress| *self.unavailability.lock() = Some((EmbedderState::Loading, progress));
            match EmbeddingModel::load(source, &progress) {
                Ok((model, vocabulary)) => {
                    self.vocabulary.get_or_init(|| vocabulary);
                    break model;
                }
                Err(problem) => {
                    if problem != reported {
                        tracing::warn!(model = %source, problem, "the semantic cache has no model, and requests bypass it");
                    }
                    reported.clone_from(&problem);
                    *self.unavailability.lock() = Some((EmbedderState::Unavailable, problem));
                }
            }
            if queue.recv_timeout(LOAD_RETRY_INTERVAL).is_err_and(|error| error == RecvTimeoutError::Disconnected) {
                return;
            }
        };
        *self.unavailability.lock() = None;
        tracing::info!(model = %source, "the embedding model is loaded");
        for (text, reply) in queue.iter().filter(|(_, reply)| !reply.is_closed()) {
            // A panic on one text must not kill the thread that all requests share.
            let vector = catch_unwind(AssertUnwindSafe(|| model.embed(&text)));
            drop(reply.send(
                vector.unwrap_or_else(|_| Err(EmbedError::Unavailable("the model panicked on a text".to_owned()))),
            ));
        }
    }
}
