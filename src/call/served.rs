//! Who answered a request.

use std::sync::Arc;

use super::backend::Backend;

/// The pool, model and backend that produced a reply or an error.
///
/// Features decide by this, and never by the timeline or by response headers. A reply that the gateway made itself,
/// such as a cache hit, has none. What the answer cost is in the [`Outcome`](super::reply::Outcome) that carries it.
#[derive(Debug, Clone)]
pub struct Served {
    pub pool: Arc<str>,
    /// The model that the engine was asked for, after aliases and fallback.
    pub model: Option<Arc<str>>,
    /// In a resumed stream, the backend of the last attempt.
    pub backend: Arc<Backend>,
    /// Its data-parallel rank, if one was asked for.
    pub rank: Option<u32>,
    /// A fallback pool answered, here or in a gateway behind this one.
    pub is_fallback: bool,
    /// The stream broke, and another attempt continued it.
    pub is_resumed: bool,
}
