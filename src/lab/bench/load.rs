//! Closed-loop and open-loop load generation.

use std::{fmt, sync::Arc, time::Duration};

use tokio::{task::JoinSet, time::Instant};

use super::{
    agents::AgentLoad,
    client::{BenchClient, StreamTimings},
};
use crate::{lab::clock::wait_until, policy::units::round_to_u64, stats::round_significant};

const MAX_IN_FLIGHT: usize = 10_000;
/// The most turns in a level that is ended by its duration.
const MAX_TURNS: usize = 1_000_000;

/// The load that one level of a benchmark applies.
#[derive(Debug, Clone, Copy)]
pub enum LoadLevel {
    /// Closed loop: this many users, each of whom sends a request when their previous one ends.
    Concurrency(u32),
    /// Open loop: this many requests per second with Poisson arrivals, however many are in flight.
    Rate(f64),
    /// Closed loop of multi-turn conversations.
    Agents(AgentLoad),
}

impl LoadLevel {
    /// The number of users or sessions in a closed loop.
    pub fn users(&self) -> Option<u32> {
        match *self {
            Self::Concurrency(users) | Self::Agents(AgentLoad { sessions: users, .. }) => Some(users),
            Self::Rate(_) => None,
        }
    }

    /// The number of requests to send at this level. A closed loop sends at least one for each user.
    pub(super) fn requests(self, requested: Option<usize>) -> usize {
        match self {
            Self::Concurrency(users) => requested.unwrap_or((5 * users as usize).max(10)).max(users as usize),
            Self::Agents(load) => requested.unwrap_or(MAX_TURNS).max(load.sessions as usize),
            Self::Rate(rate) => {
                requested.unwrap_or(round_to_u64(20.0 * rate).clamp(10, 100_000).try_into().unwrap_or(10))
            }
        }
    }

    /// Sends independent requests, and returns their results in order of completion. `progress` gets the number
    /// completed.
    pub(super) async fn run(
        self,
        client: &Arc<BenchClient>,
        requests: usize,
        progress: impl Fn(usize),
    ) -> Vec<Result<StreamTimings, String>> {
        let (mut running, mut responses, mut sent) = (JoinSet::new(), Vec::new(), 0);
        let (began, arrival_times) = (Instant::now(), self.arrival_times(requests));
        while responses.len() < requests {
            let has_room = self.users().is_none_or(|users| running.len() < users as usize);
            // An open loop measures from when a request was due, to avoid coordinated omission if the sender is late.
            let due = arrival_times.get(sent).map_or_else(Instant::now, |time| began + *time);
            tokio::select! {
                biased;
                () = wait_until(due), if sent < requests && has_room => {
                    sent += 1;
                    if running.len() < MAX_IN_FLIGHT {
                        running.spawn(client.clone().stream_chat(due));
                    } else {
                        responses.push(Err(format!("not sent: {MAX_IN_FLIGHT} requests were already in flight")));
                    }
                }
                Some(timings) = running.join_next() => {
                    responses.push(timings.unwrap_or_else(|error| Err(error.to_string())));
                    progress(responses.len());
                }
            }
        }
        responses
    }

    /// The arrival times of an open loop; empty for a closed loop.
    ///
    /// Arrivals are a Poisson process conditioned on their number, so that even a short run has the requested
    /// rate. The seed is fixed, so that both endpoints get the same times.
    fn arrival_times(self, requests: usize) -> Vec<Duration> {
        let (Self::Rate(rate), mut random) = (self, fastrand::Rng::with_seed(1)) else { return Vec::new() };
        let mut arrival_times: Vec<_> =
            (0..requests).map(|_| Duration::from_secs_f64(random.f64() * requests as f64 / rate)).collect();
        arrival_times.sort();
        arrival_times
    }
}

impl fmt::Display for LoadLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Concurrency(users) => write!(f, "concurrency {users}"),
            Self::Agents(load) => write!(f, "sessions {}", load.sessions),
            Self::Rate(rate) => write!(f, "{}/s", round_significant(*rate)),
        }
    }
}
