//! Turns text into vectors, by a model in this process or at an endpoint. It may always fail, and says why.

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
use xxhash_rust::xxh3::xxh3_64;

use self::{endpoint::Remote, worker::Worker};
use super::verifier::Vocabulary;
use crate::{
    policy,
    policy::{Endpoint, units::Time},
    upstream::net::Network,
};

/// How long readiness waits for a model.
const AWAITED: Duration = Duration::from_mins(1);
/// Texts that may be waiting, or being embedded.
const AT_ONCE: usize = 32;
const PATIENCE: Time = Time::secs(10);

/// Scaled so that its largest component is ±127.
pub type Embedding = Box<[i8]>;

#[derive(Debug, Clone, Copy)]
pub enum Urgency {
    /// A request is waiting.
    Within(Time),
    Patient,
    /// It can be done later, should it turn out to be needed.
    IfIdle,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Loading,
    Ready,
    Unavailable,
}

#[derive(Debug, Clone, PartialEq)]
enum Source {
    Hub(String),
    Folder(PathBuf),
    Endpoint(Endpoint, Option<String>, Option<http::HeaderValue>),
}

enum Engine {
    Local(Worker),
    Remote(Remote),
}

/// Why there is no vector.
enum Failure {
    /// It would be cut to the model's window, and then be like any text that begins the same way.
    #[cfg_attr(not(feature = "embedding"), expect(dead_code))]
    TooLong,
    Unavailable(String),
}

pub struct Embedder {
    /// Vectors can be compared only if this is the same.
    pub id: u64,
    source: Source,
    engine: Engine,
    started: Instant,
    permits: Semaphore,
    dimensions: AtomicUsize,
    /// Since the last success.
    problem: Mutex<Option<String>>,
    skipped: AtomicU64,
}

impl Embedder {
    /// `before`, if the policy still names it.
    pub fn for_policy(
        policy: &policy::SemanticCacheConfig,
        before: Option<&Arc<Self>>,
        network: &Arc<dyn Network>,
    ) -> Arc<Self> {
        let (name, folder) =
            (policy.model.as_deref().unwrap_or(policy::SemanticCacheConfig::DEFAULT_MODEL), &policy.folder);
        let source = match &policy.endpoint {
            Some(endpoint) => {
                Source::Endpoint(endpoint.clone(), policy.model.clone(), policy.api_key.clone().map(|key| key.0))
            }
            None if name.starts_with(['.', '/']) || name.matches('/').count() != 1 || folder.join(name).is_dir() => {
                Source::Folder(folder.join(name))
            }
            None => Source::Hub(name.to_owned()),
        };
        if let Some(same) = before.filter(|before| before.source == source) {
            return same.clone();
        }
        let engine = match source.clone() {
            Source::Endpoint(endpoint, model, key) => {
                Engine::Remote(Remote::new(network.clone(), endpoint, model, key))
            }
            local => Engine::Local(Worker::start(local)),
        };
        Arc::new(Self {
            id: xxh3_64(source.to_string().as_bytes()),
            source,
            engine,
            started: Instant::now(),
            permits: Semaphore::new(AT_ONCE),
            dimensions: AtomicUsize::new(0),
            problem: Mutex::default(),
            skipped: AtomicU64::new(0),
        })
    }

    /// `None` until there is a model.
    pub fn vocabulary(&self) -> Option<&Vocabulary> {
        match &self.engine {
            Engine::Local(worker) => worker.vocabulary(),
            Engine::Remote(remote) => Some(&remote.vocabulary),
        }
    }

    pub fn dimensions(&self) -> usize {
        self.dimensions.load(Relaxed)
    }

    pub fn is_awaited(&self) -> bool {
        self.status().0 == State::Loading && self.started.elapsed() < AWAITED
    }

    /// Its state, its problem, and how many lookups it has let down.
    pub fn status(&self) -> (State, Option<String>, u64) {
        let absence = if let Engine::Local(worker) = &self.engine { worker.absence() } else { None };
        let (state, problem) =
            absence.map_or_else(|| (State::Ready, self.problem.lock().clone()), |(state, why)| (state, Some(why)));
        (state, problem, self.skipped.load(Relaxed))
    }

    pub async fn embed_once<'a>(
        &self,
        cell: &'a OnceLock<Embedding>,
        text: &str,
        urgency: Urgency,
    ) -> Option<&'a [i8]> {
        if cell.get().is_none() {
            drop(cell.set(self.embed(text, urgency).await?));
        }
        cell.get().map(|embedding| &**embedding)
    }

    pub async fn embed(&self, text: &str, urgency: Urgency) -> Option<Embedding> {
        let spare = if matches!(self.engine, Engine::Local(_)) { AT_ONCE } else { AT_ONCE / 2 };
        let limit = match urgency {
            Urgency::IfIdle if self.permits.available_permits() < spare => return None,
            Urgency::Within(limit) => limit,
            Urgency::Patient | Urgency::IfIdle => PATIENCE,
        };
        let late = |_| Err(Failure::Unavailable(format!("an embedding took longer than {limit}")));
        match timeout(limit.0, self.vector(text)).await.unwrap_or_else(late) {
            Ok(vector) => {
                if matches!(urgency, Urgency::Within(_)) || self.skipped.load(Relaxed) == 0 {
                    *self.problem.lock() = None;
                }
                self.dimensions.store(vector.len(), Relaxed);
                Some(quantize(&vector))
            }
            Err(Failure::TooLong) => None,
            Err(Failure::Unavailable(problem)) => {
                self.skipped.fetch_add(matches!(urgency, Urgency::Within(_)).into(), Relaxed);
                *self.problem.lock() = Some(problem);
                None
            }
        }
    }

    async fn vector(&self, text: &str) -> Result<Vec<f32>, Failure> {
        let busy = |_| Failure::Unavailable(format!("the model is busy, with {AT_ONCE} texts waiting"));
        let _permit = self.permits.try_acquire().map_err(busy)?;
        match &self.engine {
            Engine::Local(worker) => worker.embed(text).await,
            Engine::Remote(remote) => remote.embed(text).await.map_err(Failure::Unavailable),
        }
    }
}

impl fmt::Display for Embedder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

impl fmt::Display for Source {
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

/// The cosine. It is not a number, and so reaches no threshold, if either is empty or they are unlike in length.
pub fn similarity(a: &[i8], b: &[i8]) -> f32 {
    let dot = |a: &[i8], b: &[i8]| a.iter().zip(b).map(|(a, b)| f32::from(*a) * f32::from(*b)).sum::<f32>();
    if a.len() == b.len() { dot(a, b) / (dot(a, a) * dot(b, b)).sqrt() } else { f32::NAN }
}
