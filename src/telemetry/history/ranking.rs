//! The page's lists of notable requests, and the order of each.

use std::time::Duration;

use tokio::time::Instant;

use super::counts::{was_resumed, was_retried};
use crate::telemetry::finished::Finished;

#[derive(Clone, Copy)]
pub enum Ranking {
    Slowest,
    SlowestFirstToken,
    Retried,
    Resumed,
}

/// A request's place in a ranking. The greatest comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RankKey {
    Took(Duration),
    EndedAt(Instant),
}

impl Ranking {
    pub const ALL: [Self; 4] = [Self::Slowest, Self::SlowestFirstToken, Self::Retried, Self::Resumed];

    /// `None` if the request does not belong in this ranking.
    pub fn key(self, finished: &Finished<'_>) -> Option<RankKey> {
        match self {
            Self::Slowest => finished.has_latency().then(|| RankKey::Took(finished.total())),
            Self::SlowestFirstToken => {
                finished.time_to_first_token().filter(|_| finished.is_awaited()).map(RankKey::Took)
            }
            Self::Retried => was_retried(finished).then_some(RankKey::EndedAt(finished.at)),
            Self::Resumed => was_resumed(finished).then_some(RankKey::EndedAt(finished.at)),
        }
    }
}
