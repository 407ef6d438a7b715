//! Computes text embeddings, with a model in this process or at an OpenAI-style endpoint.
//!
//! An embedding is best effort. If it fails, the request proceeds uncached, and the cause is kept for `/status`.

mod endpoint;
#[cfg(feature = "embedding")]
mod hub;
#[cfg_attr(not(feature = "embedding"), path = "embedder/no_model.rs")]
mod model;
mod worker;

use std::{
    fmt,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use self::{endpoint::EmbeddingsClient, worker::ModelThread};
use super::verifier::Vocabulary;
use crate::{
    policy,
    policy::{Endpoint, units::Time},
    runtime::hash::xxh3_64,
    upstream::net::Network,
};

/// How long readiness waits for the model to load.
const MAX_READINESS_DELAY: Duration = Duration::from_mins(1);
/// The most texts that may be queued or running. Further ones fail at once.
const MAX_PENDING_TEXTS: usize = 32;
/// The time limit for an embedding that no request waits for.
const BACKGROUND_TIMEOUT: Time = Time::secs(10);

/// A vector quantized to 8 bits, scaled so that its largest component is ±127.
pub type Embedding = Box<[i8]>;

/// How long an embedding may take, and whether it is skipped under load.
#[derive(Debug, Clone, Copy)]
pub enum EmbedPriority {
    /// A request is waiting, for up to this long.
    Foreground(Time),
    /// No request is waiting, but the result is needed.
    Background,
    /// A precomputation, skipped if the model is busy. A lookup that needs the embedding computes it then.
    IfIdle,
}

/// The model's state, as `/status` reports it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EmbedderState {
    Loading,
    Ready,
    Unavailable,
}

/// Where the model comes from.
#[derive(Debug, Clone, PartialEq)]
enum ModelSource {
    /// A name on the Hugging Face hub.
    Hub(String),
    Folder(PathBuf),
    /// An embeddings server, the model to ask it for, and its credential.
    Endpoint(Endpoint, Option<String>, Option<http::HeaderValue>),
}

enum EmbedderBackend {
    Local(ModelThread),
    Remote(EmbeddingsClient),
}

/// Why a text was not embedded.
enum EmbedError {
    /// The text exceeds the model's context window. Truncated, it would match any text with the same beginning.
    #[cfg_attr(not(feature = "embedding"), expect(dead_code))]
    TooLong,
    Unavailable(String),
}

/// One embedding model, with a limit on its queue and a record of its failures.
pub struct Embedder {
    /// Identifies the model. Embeddings are comparable only under the same id.
    pub id: u64,
    source: ModelSource,
    backend: EmbedderBackend,
    started: Instant,
    permits: Semaphore,
    dimensions: AtomicUsize,
    /// The cause of the latest failure, until a success clears it.
    problem: Mutex<Option<String>>,
    skipped: AtomicU64,
}

impl Embedder {
    /// Reuses `previous` if the policy still names the same model, and otherwise starts loading the new one.
    pub fn for_policy(
        policy: &policy::SemanticCacheConfig,
        previous: Option<&Arc<Self>>,
        network: &Arc<dyn Network>,
    ) -> Arc<Self> {
        let (name, folder) =
            (policy.model.as_deref().unwrap_or(policy::SemanticCacheConfig::DEFAULT_MODEL), &policy.folder);
        let source = match &policy.endpoint {
            Some(endpoint) => {
                ModelSource::Endpoint(endpoint.clone(), policy.model.clone(), policy.api_key.clone().map(|key| key.0))
            }
            None if name.starts_with(['.', '/']) || name.matches('/').count() != 1 || folder.join(name).is_dir() => {
                ModelSource::Folder(folder.join(name))
            }
            None => ModelSource::Hub(name.to_owned()),
        };
        if let Some(same) = previous.filter(|previous| previous.source == source) {
            return same.clone();
        }
        let backend = match source.clone() {
            ModelSource::Endpoint(endpoint, model, key) => {
                EmbedderBackend::Remote(EmbeddingsClient::new(network.clone(), endpoint, model, key))
            }
            local => EmbedderBackend::Local(ModelThread::start(local)),
        };
        Arc::new(Self {
            id: xxh3_64(source.to_string().as_bytes()),
            source,
            backend,
            started: Instant::now(),
            permits: Semaphore::new(MAX_PENDING_TEXTS),
            dimensions: AtomicUsize::new(0),
            problem: Mutex::default(),
            skipped: AtomicU64::new(0),
        })
    }

    /// `None` until the model is loaded.
    pub fn vocabulary(&self) -> Option<&Vocabulary> {
        match &self.backend {
            EmbedderBackend::Local(worker) => worker.vocabulary(),
            EmbedderBackend::Remote(remote) => Some(&remote.vocabulary),
        }
    }

    /// The length of the latest embedding, or 0 before the first.
    pub fn dimensions(&self) -> usize {
        self.dimensions.load(Relaxed)
    }

    pub fn delays_readiness(&self) -> bool {
        self.status().0 == EmbedderState::Loading && self.started.elapsed() < MAX_READINESS_DELAY
    }

    /// The state, the current problem, and the number of foreground embeddings that have failed or timed out.
    pub fn status(&self) -> (EmbedderState, Option<String>, u64) {
        let unavailability =
            if let EmbedderBackend::Local(worker) = &self.backend { worker.unavailability() } else { None };
        let (state, problem) = unavailability
            .map_or_else(|| (EmbedderState::Ready, self.problem.lock().clone()), |(state, why)| (state, Some(why)));
        (state, problem, self.skipped.load(Relaxed))
    }

    /// The embedding in `cell`, which is first computed from `text` if the cell is empty.
    pub async fn embed_cached<'a>(
        &self,
        cell: &'a OnceLock<Embedding>,
        text: &str,
        priority: EmbedPriority,
    ) -> Option<&'a [i8]> {
        if cell.get().is_none() {
            drop(cell.set(self.embed(text, priority).await?));
        }
        cell.get().map(|embedding| &**embedding)
    }

    /// `None` if the text is too long, the model is busy or failing, or the priority's time limit passes.
    pub async fn embed(&self, text: &str, priority: EmbedPriority) -> Option<Embedding> {
        let idle_permits =
            if matches!(self.backend, EmbedderBackend::Local(_)) { MAX_PENDING_TEXTS } else { MAX_PENDING_TEXTS / 2 };
        let limit = match priority {
            EmbedPriority::IfIdle if self.permits.available_permits() < idle_permits => return None,
            EmbedPriority::Foreground(limit) => limit,
            EmbedPriority::Background | EmbedPriority::IfIdle => BACKGROUND_TIMEOUT,
        };
        let timed_out = |_| Err(EmbedError::Unavailable(format!("an embedding took longer than {limit}")));
        match timeout(limit.0, self.vector(text)).await.unwrap_or_else(timed_out) {
            Ok(vector) => {
                if matches!(priority, EmbedPriority::Foreground(_)) || self.skipped.load(Relaxed) == 0 {
                    *self.problem.lock() = None;
                }
                self.dimensions.store(vector.len(), Relaxed);
                Some(quantize(&vector))
            }
            Err(EmbedError::TooLong) => None,
            Err(EmbedError::Unavailable(problem)) => {
                self.skipped.fetch_add(matches!(priority, EmbedPriority::Foreground(_)).into(), Relaxed);
                *self.problem.lock() = Some(problem);
                None
            }
        }
    }

    async fn vector(&self, text: &str) -> Result<Vec<f32>, EmbedError> {
        let busy = |_| EmbedError::Unavailable(format!("the model is busy, with {MAX_PENDING_TEXTS} texts waiting"));
        let _permit = self.permits.try_acquire().map_err(busy)?;
        match &self.backend {
            EmbedderBackend::Local(worker) => worker.embed(text).await,
            EmbedderBackend::Remote(remote) => remote.embed(text).await.map_err(EmbedError::Unavailable),
        }
    }
}

impl fmt::Display for Embedder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

impl fmt::Display for ModelSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub(name) => f.write_str(name),
            Self::Folder(path) => path.display().fmt(f),
            Self::Endpoint(endpoint, model, _) => {
                write!(f, "{} at {endpoint}", model.as_deref().unwrap_or("the model"))
            }
        }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the values are within ±127")]
fn quantize(vector: &[f32]) -> Embedding {
    let largest = vector.iter().fold(f32::MIN_POSITIVE, |largest, value| largest.max(value.abs()));
    vector.iter().map(|value| (value / largest * 127.0).round() as i8).collect()
}

/// NaN, which passes no threshold, if either vector is empty or their lengths differ.
pub fn cosine_similarity(a: &[i8], b: &[i8]) -> f32 {
    let dot = |a: &[i8], b: &[i8]| a.iter().zip(b).map(|(a, b)| f32::from(*a) * f32::from(*b)).sum::<f32>();
    if a.len() == b.len() { dot(a, b) / (dot(a, a) * dot(b, b)).sqrt() } else { f32::NAN }
}
