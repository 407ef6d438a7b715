//! The thread that loads a model and runs it.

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

use super::{AT_ONCE, Failure, Source, State, model::Model};
use crate::layers::cache::semantic::verifier::Vocabulary;

const RETRY: Duration = Duration::from_secs(30);

type Job = (String, oneshot::Sender<Result<Vec<f32>, Failure>>);

/// Dropping it ends the thread.
pub struct Worker {
    jobs: SyncSender<Job>,
    shared: Arc<Shared>,
}

struct Shared {
    vocabulary: OnceLock<Vocabulary>,
    /// The state and its reason, while there is no model.
    absence: Mutex<Option<(State, String)>>,
}

impl Worker {
    pub fn start(source: Source) -> Self {
        let (jobs, queue) = sync_channel(AT_ONCE);
        let absence = Mutex::new(Some((State::Loading, "the model is being loaded".to_owned())));
        let shared = Arc::new(Shared { vocabulary: OnceLock::new(), absence });
        let theirs = shared.clone();
        if let Err(error) =
            thread::Builder::new().name("embedding".to_owned()).spawn(move || theirs.run(&source, &queue))
        {
            *shared.absence.lock() = Some((State::Unavailable, format!("cannot start a thread: {error}")));
        }
        Self { jobs, shared }
    }

    pub fn vocabulary(&self) -> Option<&Vocabulary> {
        self.shared.vocabulary.get()
    }

    pub fn absence(&self) -> Option<(State, String)> {
        self.shared.absence.lock().clone()
    }

    pub async fn embed(&self, text: &str) -> Result<Vec<f32>, Failure> {
        let (reply, replied) = oneshot::channel();
        let gone = || Failure::Unavailable("the model is busy, or has stopped".to_owned());
        self.jobs.try_send((text.to_owned(), reply)).map_err(|_| gone())?;
        replied.await.map_err(|_| gone())?
    }
}

impl Shared {
    fn run(&self, source: &Source, queue: &Receiver<Job>) {
        let mut reported = String::new();
        let model = loop {
            let progress = |progress| *self.absence.lock() = Some((State::Loading, progress));
            match Model::load(source, &progress) {
                Ok((model, vocabulary)) => {
                    self.vocabulary.get_or_init(|| vocabulary);
                    break model;
                }
                Err(problem) => {
                    if problem != reported {
                        tracing::warn!(model = %source, problem, "the semantic cache has no model, and requests go on uncached");
                    }
                    reported.clone_from(&problem);
                    *self.absence.lock() = Some((State::Unavailable, problem));
                }
            }
            if queue.recv_timeout(RETRY).is_err_and(|error| error == RecvTimeoutError::Disconnected) {
                return;
            }
        };
        *self.absence.lock() = None;
        tracing::info!(model = %source, "the embedding model is loaded");
        for (text, reply) in queue.iter().filter(|(_, reply)| !reply.is_closed()) {
            // One text must not end the thread for all.
            let vector = catch_unwind(AssertUnwindSafe(|| model.embed(&text)));
            drop(
                reply.send(
                    vector.unwrap_or_else(|_| Err(Failure::Unavailable("the model failed on a text".to_owned()))),
                ),
            );
        }
    }
}
