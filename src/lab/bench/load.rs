//! When a trial's requests are sent.

use std::{fmt, sync::Arc, time::Duration};

use tokio::{task::JoinSet, time::Instant};

use super::client::{BenchClient, StreamTimings};
use crate::{lab::clock::wait_until, policy::units::round_to_u64, stats::round_significant};

const MAX_IN_FLIGHT: usize = 10_000;

#[derive(Debug, Clone, Copy)]
pub enum LoadLevel {
    /// So many users, who each send again when their answer is over.
    Concurrency(u32),
    /// So many a second, at random times, whatever becomes of the earlier ones.
    Rate(f64),
}

impl LoadLevel {
    /// Every user sends at least one.
    pub(super) fn requests(self, requested: Option<usize>) -> usize {
        match self {
            Self::Concurrency(users) => requested.unwrap_or((5 * users as usize).max(10)).max(users as usize),
            Self::Rate(rate) => {
                requested.unwrap_or(round_to_u64(20.0 * rate).clamp(10, 100_000).try_into().unwrap_or(10))
            }
        }
    }

    pub(super) async fn run(
        self,
        client: &Arc<BenchClient>,
        requests: usize,
        progress: impl Fn(usize),
    ) -> Vec<Result<StreamTimings, String>> {
        let (mut running, mut answers, mut sent) = (JoinSet::new(), Vec::new(), 0);
        let (began, arrival_times) = (Instant::now(), self.arrival_times(requests));
        while answers.len() < requests {
            let has_room = !matches!(self, Self::Concurrency(users) if running.len() >= users as usize);
            // An open loop counts from when a request was due, so that a late sender hides no delay.
            let due = arrival_times.get(sent).map_or_else(Instant::now, |time| began + *time);
            tokio::select! {
                biased;
                () = wait_until(due), if sent < requests && has_room => {
                    sent += 1;
                    if running.len() < MAX_IN_FLIGHT {
                        running.spawn(client.clone().stream_chat(due));
                    } else {
                        answers.push(Err(format!("not sent, with {MAX_IN_FLIGHT} requests unanswered")));
                    }
                }
                Some(answer) = running.join_next() => {
                    answers.push(answer.unwrap_or_else(|error| Err(error.to_string())));
                    progress(answers.len());
                }
            }
        }
        answers
    }

    /// Poisson arrivals, given their number, so that even a short trial has the rate that was asked for. Each endpoint gets the same.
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
            Self::Rate(rate) => write!(f, "{}/s", round_significant(*rate)),
        }
    }
}
