//! The routing strategies: one [`Picker`] for each value of the policy's `routing`.
//!
//! The backend set decides which ranks may serve a request, and estimates their load. A picker only chooses among
//! those [`Candidate`]s. To add a strategy, implement the trait in a module here and give it a field in [`Pickers`].

mod least_loaded;
mod prefix_affinity;
mod round_robin;

use serde::Serialize;

pub use self::prefix_affinity::CachePrediction;
use self::{least_loaded::LeastLoaded, prefix_affinity::PrefixAffinity, round_robin::RoundRobin};
use super::{rank_state::RankState, request::PickRequest};
use crate::policy::Routing;

/// A routing strategy. It runs under the scheduler's lock, for each arrival and again for waiters after each change.
pub trait Picker {
    /// Chooses a backend for `request`, or returns `None` if the request should wait for whichever first has room.
    ///
    /// [`Pick::Send`] is always carried out, so the picker records it before returning. [`Pick::WaitFor`] binds nobody,
    /// and may pass over a candidate that has room only if `may_wait`. There are no candidates during a cold start.
    fn pick(
        &mut self,
        request: &PickRequest,
        candidates: &[Candidate],
        ranks: &mut [RankState],
        may_wait: bool,
    ) -> Option<Pick>;

    /// Whether it reads [`Candidate::load`]. If not, no metrics are scraped for the sake of routing.
    fn uses_load(&self) -> bool;

    /// Whether its prefill estimates allow for the engines' caches. If so, the queue lets shorter prefills go first.
    fn predicts_cache_hits(&self) -> bool;
}

/// The state of every strategy. All are kept, so that a reload which changes `routing` loses nothing that was learned.
#[derive(Default)]
pub struct Pickers {
    pub prefix_affinity: PrefixAffinity,
    least_loaded: LeastLoaded,
    round_robin: RoundRobin,
}

impl Pickers {
    pub fn get(&self, routing: Routing) -> &dyn Picker {
        match routing {
            Routing::PrefixAffinity => &self.prefix_affinity,
            Routing::LeastLoaded => &self.least_loaded,
            Routing::RoundRobin => &self.round_robin,
        }
    }

    pub fn get_mut(&mut self, routing: Routing) -> &mut dyn Picker {
        match routing {
            Routing::PrefixAffinity => &mut self.prefix_affinity,
            Routing::LeastLoaded => &mut self.least_loaded,
            Routing::RoundRobin => &mut self.round_robin,
        }
    }
}

/// A rank that may serve the request, now or once it has room. Most backends have one rank, so the pickers speak of
/// backends.
#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    /// Its position in the `ranks` that the picker is given.
    pub position: usize,
    pub has_room: bool,
    /// `weight ÷ the backend's ranks × slow start factor ÷ the candidates' mean weight`.
    pub weight: f64,
    /// All zero for a sole candidate, which has nothing to be compared with.
    pub load: CandidateLoad,
}

/// The work that a new request would find on a backend, from all gateways.
#[derive(Debug, Clone, Copy, Default)]
pub struct CandidateLoad {
    /// The requests that are running or waiting there.
    pub requests: f64,
    /// The tokens that are still to be prefilled, discounted when every backend has such a queue.
    pub prefill_wait: f64,
    /// The time until a slot frees, as the tokens that could be prefilled in that time.
    pub slot_wait: f64,
    /// Whether other gateways have lately been seen to use the backend.
    pub is_shared: bool,
}

/// A picker's answer. `prefill_tokens` is what the backend at `position` would have to prefill.
#[derive(Debug, Clone, Copy)]
pub enum Pick {
    /// Send the request to this backend, which has room.
    Send { position: usize, prefill_tokens: f64, reason: RoutingReason, prediction: CachePrediction },
    /// The best backend is full, so keep the request in the queue.
    WaitFor { position: usize, prefill_tokens: f64 },
}

impl Pick {
    /// Sends a request with no expectation of a cache hit.
    fn uncached(request: &PickRequest, position: usize, reason: RoutingReason) -> Self {
        Self::Send { position, prefill_tokens: request.prompt_tokens, reason, prediction: CachePrediction::default() }
    }
}

/// Why a backend was chosen, as `/status` and the spans show it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub enum RoutingReason {
    /// It has more of the prompt cached than another candidate.
    Prefix,
    /// The conversation's prompt hashes to it.
    Home,
    /// The session's name hashes to it.
    Session,
    /// It has the LoRA adapter on its GPU.
    Adapter,
    /// It holds the stored response that the request refers to.
    Response,
    /// It is less busy than the backends that affinity prefers.
    Load,
    LeastLoaded,
    RoundRobin,
    /// Its breaker is half open, and this request is the probe.
    Probe,
}

impl From<RoutingReason> for &'static str {
    fn from(reason: RoutingReason) -> Self {
        match reason {
            RoutingReason::Prefix => "prefix",
            RoutingReason::Home => "home",
            RoutingReason::Session => "session",
            RoutingReason::Adapter => "adapter",
            RoutingReason::Response => "response",
            RoutingReason::Load => "load",
            RoutingReason::LeastLoaded => "least_loaded",
            RoutingReason::RoundRobin => "round_robin",
            RoutingReason::Probe => "probe",
        }
    }
}

/// The candidate with the highest score, or the first of several that tie.
fn highest_scoring<'a>(
    candidates: impl IntoIterator<Item = &'a Candidate>,
    score: impl Fn(&Candidate) -> f64,
) -> Option<&'a Candidate> {
    let scored = candidates.into_iter().map(|candidate| (candidate, score(candidate)));
    scored.min_by(|a, b| b.1.total_cmp(&a.1)).map(|(candidate, _)| candidate)
}
