//! A backend's circuit breaker.
//!
//! An attempt has three outcomes. Counting a caller's mistake as a failure would let one caller close
//! a backend to all, and counting it as a success would hide real failures, so it is neither.

use std::time::Duration;

use tokio::time::Instant;

use crate::{policy, stats::SlidingWindow};

const RATE_WINDOW: Duration = Duration::from_secs(30);
const RATE_MIN_OUTCOMES: f64 = 20.0;

/// The cooldown doubles, this many times at most, for a breaker that opens again within that long of closing.
const DOUBLINGS: u32 = 4;
const RELAPSE: Duration = Duration::from_mins(1);
/// Slowness takes many requests to see, so its cooldown begins this many doublings up.
const SLOW_DOUBLINGS: u32 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BreakerVerdict {
    Success,
    Failure,
    Neutral,
}

/// Leave to make one attempt. The verdict on one that began before the breaker last opened is ignored.
#[derive(Debug, Clone, Copy)]
pub struct Permit {
    generation: u64,
    pub is_probe: bool,
}

#[derive(Debug)]
pub struct Breaker {
    state: State,
    generation: u64,
    /// How often it has opened without a long spell closed, and when it last closed.
    openings: u32,
    closed: Instant,
}

#[derive(Debug)]
enum State {
    Closed(Box<Tally>),
    /// From `until` on, one probe may pass.
    Open {
        until: Instant,
    },
    /// A reply that is not streamed shows nothing for a long time, so from `until` on another may pass.
    Probing {
        until: Instant,
    },
}

#[derive(Debug)]
struct Tally {
    streak: u32,
    outcomes: SlidingWindow,
    failures: SlidingWindow,
}

impl State {
    fn closed(now: Instant) -> Self {
        let window = SlidingWindow::new(RATE_WINDOW, now);
        Self::Closed(Box::new(Tally { streak: 0, outcomes: window.clone(), failures: window }))
    }
}

impl Breaker {
    pub fn new(now: Instant) -> Self {
        Self { state: State::closed(now), generation: 0, openings: 0, closed: now }
    }

    pub fn admits(&self, now: Instant) -> bool {
        match self.state {
            State::Closed(_) => true,
            State::Open { until } | State::Probing { until } => until <= now,
        }
    }

    /// When the cooldown ends, if that is still to come.
    pub fn reopens(&self, now: Instant) -> Option<Instant> {
        match self.state {
            State::Open { until } | State::Probing { until } if until > now => Some(until),
            _ => None,
        }
    }

    pub fn state(&self, now: Instant) -> &'static str {
        match self.state {
            State::Closed(_) => "closed",
            _ if self.is_half_open(now) => "half_open",
            _ => "open",
        }
    }

    /// Only for a breaker that [admits](Self::admits).
    pub fn permit(&mut self, policy: policy::BreakerConfig, now: Instant) -> Permit {
        let is_probe = !matches!(self.state, State::Closed(_));
        if is_probe {
            self.state = State::Probing { until: now + policy.cooldown.0 };
        }
        Permit { generation: self.generation, is_probe }
    }

    /// The engine has begun to answer. A probe has passed with that, since its stream may run for minutes.
    pub fn answered(&mut self, permit: &mut Permit, now: Instant) {
        if std::mem::take(&mut permit.is_probe) && permit.generation == self.generation {
            (self.state, self.closed) = (State::closed(now), now);
        }
    }

    pub fn reset(&mut self, now: Instant) {
        *self = Self { generation: self.generation + 1, ..Self::new(now) };
    }

    /// Returns whether this verdict opened the breaker.
    pub fn record(
        &mut self,
        permit: Permit,
        verdict: BreakerVerdict,
        policy: policy::BreakerConfig,
        now: Instant,
    ) -> bool {
        if permit.generation != self.generation {
            return false;
        }
        let opens = match (&mut self.state, verdict) {
            (State::Closed(_), BreakerVerdict::Neutral) => false,
            (State::Closed(tally), _) => tally.trips(verdict == BreakerVerdict::Failure, policy, now),
            (State::Probing { .. } | State::Open { .. }, BreakerVerdict::Failure) => true,
            // A probe that succeeds has answered first, so this one showed nothing.
            _ => {
                self.state = State::Open { until: now };
                false
            }
        };
        if opens {
            self.open(0, policy, now);
        }
        opens
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed(_))
    }

    pub fn is_half_open(&self, now: Instant) -> bool {
        match self.state {
            State::Closed(_) => false,
            State::Open { until } => until <= now,
            State::Probing { .. } => true,
        }
    }

    pub fn open_for_slowness(&mut self, policy: policy::BreakerConfig, now: Instant) {
        self.open(SLOW_DOUBLINGS, policy, now);
    }

    fn open(&mut self, least_doublings: u32, policy: policy::BreakerConfig, now: Instant) {
        let is_relapse = !self.is_closed() || now - self.closed < RELAPSE;
        let doublings = if is_relapse { self.openings } else { 0 }.clamp(least_doublings, DOUBLINGS);
        self.state = State::Open { until: now + policy.cooldown.0 * (1 << doublings) };
        (self.generation, self.openings) = (self.generation + 1, doublings + 1);
    }
}

impl Tally {
    fn trips(&mut self, failed: bool, policy: policy::BreakerConfig, now: Instant) -> bool {
        self.outcomes.add(1.0, now);
        if !failed {
            self.streak = 0;
            return false;
        }
        self.streak += 1;
        self.failures.add(1.0, now);
        let (outcomes, rate) = (self.outcomes.sum(now), policy.failure_rate.0);
        self.streak >= policy.failures.0
            || rate < 1.0 && outcomes >= RATE_MIN_OUTCOMES && self.failures.sum(now) >= rate * outcomes
    }
}

#[cfg(test)]
mod tests {
    use super::{BreakerVerdict::*, *};

    fn after(verdicts: impl IntoIterator<Item = BreakerVerdict>, now: Instant) -> Breaker {
        let mut breaker = Breaker::new(now);
        for verdict in verdicts {
            let permit = breaker.permit(policy::BreakerConfig::default(), now);
            breaker.record(permit, verdict, policy::BreakerConfig::default(), now);
        }
        breaker
    }

    #[test]
    fn a_failure_rate_needs_twenty_outcomes() {
        let now = Instant::now();
        let alternating = |count| [Success, Failure].into_iter().cycle().take(count);
        assert!(after(alternating(19), now).admits(now));
        assert!(!after(alternating(20), now).admits(now));
    }

    #[test]
    fn an_attempt_from_before_the_opening_is_not_taken_for_the_probe() {
        let now = Instant::now();
        let mut breaker = after([Failure; 4], now);
        let (old, last) = (
            breaker.permit(policy::BreakerConfig::default(), now),
            breaker.permit(policy::BreakerConfig::default(), now),
        );
        assert!(breaker.record(last, Failure, policy::BreakerConfig::default(), now));

        let later = now + Duration::from_secs(5);
        assert!(breaker.admits(later) && breaker.permit(policy::BreakerConfig::default(), later).is_probe);
        breaker.record(old, Success, policy::BreakerConfig::default(), later);
        assert!(!breaker.admits(later));
    }
}
