//! What routing chooses among, and what it chooses.

use serde::Serialize;

/// A backend that may serve the request, now or once it has room.
#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    pub seat: usize,
    pub has_room: bool,
    /// As far as it has ramped up, and relative to the mean.
    pub weight: f64,
    /// Running or waiting, from all gateways.
    pub requests: f64,
    pub is_shared: bool,
    /// The waits for its prefills and for a seat, as tokens of prefill.
    pub prefill: f64,
    pub for_a_seat: f64,
}

impl Candidate {
    /// In tokens of prefill, as is the `interference` of each request that is there.
    pub fn load(&self, interference: f64) -> f64 {
        (self.prefill.max(self.for_a_seat) + self.requests * interference) / self.weight
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Choice {
    pub seat: usize,
    pub has_room: bool,
    pub reason: Reason,
    /// The tokens that it is expected to prefill there.
    pub work: f64,
    pub is_home: bool,
}

/// Why a backend was chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub enum Reason {
    Prefix,
    Home,
    Session,
    Adapter,
    Response,
    Load,
    LeastLoaded,
    RoundRobin,
    Probe,
}

impl From<Reason> for &'static str {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::Prefix => "prefix",
            Reason::Home => "home",
            Reason::Session => "session",
            Reason::Adapter => "adapter",
            Reason::Response => "response",
            Reason::Load => "load",
            Reason::LeastLoaded => "least_loaded",
            Reason::RoundRobin => "round_robin",
            Reason::Probe => "probe",
        }
    }
}

/// The first with the highest score.
pub fn best<'a>(
    among: impl IntoIterator<Item = &'a Candidate>,
    score: impl Fn(&Candidate) -> f64,
) -> Option<&'a Candidate> {
    let scored = among.into_iter().map(|candidate| (candidate, score(candidate)));
    scored.min_by(|a, b| b.1.total_cmp(&a.1)).map(|(candidate, _)| candidate)
}
