//! Request coalescing: the cache's rules for which identical requests may share a running generation.

use std::time::Duration;

use tokio::time::Instant;

use super::{key::CacheKey, local::PurgeEpoch, response::ResponseFormat};
use crate::{
    call::single_flight::{FlightGuard, SingleFlight},
    policy::Priority,
};

/// A leader's timeout must be at least this share of its follower's.
const MIN_TIMEOUT_RATIO: f64 = 0.9;

/// Everything that must be equal for two requests to share a generation. The priority is included so that an urgent
/// request does not wait in the queue behind a batch one.
pub type CoalescingKey = (CacheKey, ResponseFormat, Priority, PurgeEpoch);

pub type CacheFlights = SingleFlight<CoalescingKey, TimeLimit>;
pub type CacheFlight = FlightGuard<CoalescingKey, TimeLimit>;

/// How long a request may take.
#[derive(Clone, Copy)]
pub struct TimeLimit {
    timeout: Duration,
    deadline: Instant,
}

impl TimeLimit {
    pub fn new(started: Instant, deadline: Instant) -> Self {
        Self { timeout: deadline - started, deadline }
    }

    /// A generation runs under its leader's deadline, so one with much less time would fail this request early. The
    /// leader must have had nearly as long a timeout, and must have at least half of this request's timeout left.
    pub fn may_follow(self, leader: Self) -> bool {
        leader.timeout >= self.timeout.mul_f64(MIN_TIMEOUT_RATIO) && leader.deadline >= self.deadline - self.timeout / 2
    }
}
