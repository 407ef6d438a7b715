//! A backend's circuit breaker.
//!
//! ```text
//! closed ──too many failures, or ejected──▶ open ──cooldown──▶ half open ──the probe is answered──▶ closed
//!                                            ▲                     │
//!                                            └───the probe fails───┘
//! ```
//!
//! An attempt has three verdicts, not two. Counting a caller's mistake as a failure would let one caller cut a backend
//! off from all, and counting it as a success would hide real failures, so it is neutral.

mod stall_detector;

use std::time::Duration;

use tokio::time::Instant;

use self::stall_detector::StallDetector;
use super::failure_attribution::FailureAttribution;
use crate::{policy, stats::SlidingWindow};

const FAILURE_RATE_WINDOW: Duration = Duration::from_secs(30);
const MIN_OUTCOMES_FOR_RATE: f64 = 20.0;

/// The cooldown doubles, at most this many times, whenever a breaker opens again within `RELAPSE_WINDOW` of closing.
const MAX_COOLDOWN_DOUBLINGS: u32 = 4;
const RELAPSE_WINDOW: Duration = Duration::from_mins(1);
/// Slowness takes many requests to detect, so an ejected outlier's cooldown starts at this many doublings.
const OUTLIER_COOLDOWN_DOUBLINGS: u32 = 2;

/// What an attempt says about its backend.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BreakerVerdict {
    Success,
    Failure,
    Neutral,
}

/// A permit from the circuit breaker for one attempt. Its verdict is ignored if the breaker has opened since.
#[derive(Debug, Clone, Copy)]
pub struct BreakerPermit {
    generation: u64,
    pub is_probe: bool,
}

#[derive(Debug)]
pub struct CircuitBreaker {
    state: BreakerState,
    /// Incremented whenever the breaker opens or is reset, which voids earlier permits.
    generation: u64,
    /// How often the cooldown is doubled if the next opening is a relapse.
    next_doublings: u32,
    closed_at: Instant,
    /// Until when a provider has asked to be sent nothing. That is no failure, so it ends without a probe.
    paused_until: Instant,
    pub attribution: FailureAttribution,
    pub stall: StallDetector,
}

#[derive(Debug)]
enum BreakerState {
    Closed(Box<RecentOutcomes>),
    /// No request passes before `until`. After that the breaker is half open, and one probe may pass.
    Open {
        until: Instant,
    },
    /// A probe is in flight. Another may pass after `until`, since a reply that is not streamed can take long to begin.
    Probing {
        until: Instant,
    },
}

/// What a closed breaker counts.
#[derive(Debug)]
struct RecentOutcomes {
    consecutive_failures: u32,
    outcomes: SlidingWindow,
    failures: SlidingWindow,
}

impl BreakerState {
    fn closed(now: Instant) -> Self {
        let window = SlidingWindow::new(FAILURE_RATE_WINDOW, now);
        Self::Closed(Box::new(RecentOutcomes { consecutive_failures: 0, outcomes: window.clone(), failures: window }))
    }
}

impl CircuitBreaker {
    pub fn new(now: Instant) -> Self {
        Self {
            state: BreakerState::closed(now),
            generation: 0,
            next_doublings: 0,
            closed_at: now,
            paused_until: now,
            attribution: FailureAttribution::default(),
            stall: StallDetector::default(),
        }
    }

    /// Whether a request may pass now.
    pub fn admits(&self, now: Instant) -> bool {
        self.cooldown_end(now).is_none()
    }

    /// When the cooldown, or a pause, ends, if that is still to come.
    pub fn cooldown_end(&self, now: Instant) -> Option<Instant> {
        let end = match self.state {
            BreakerState::Closed(_) => self.paused_until,
            BreakerState::Open { until } | BreakerState::Probing { until } => until.max(self.paused_until),
        };
        (end > now).then_some(end)
    }

    /// Admits no request before `until`.
    pub fn pause(&mut self, until: Instant) {
        self.paused_until = self.paused_until.max(until);
    }

    pub fn is_paused(&self, now: Instant) -> bool {
        self.paused_until > now
    }

    /// The state as `/status` shows it.
    pub fn state_name(&self, now: Instant) -> &'static str {
        match self.state {
            BreakerState::Closed(_) => "closed",
            _ if self.is_half_open(now) => "half_open",
            _ => "open",
        }
    }

    /// Issues a permit, which is a probe unless the breaker is closed. Call it only if the breaker
    /// [admits](Self::admits) a request.
    pub fn permit(&mut self, policy: policy::BreakerConfig, now: Instant) -> BreakerPermit {
        let is_probe = !matches!(self.state, BreakerState::Closed(_));
        if is_probe {
            self.state = BreakerState::Probing { until: now + policy.cooldown.0 };
        }
        BreakerPermit { generation: self.generation, is_probe }
    }

    /// Records that the engine has begun to answer. That is enough for a probe to close the breaker, since its stream
    /// may run for minutes.
    pub fn record_response(&mut self, permit: &mut BreakerPermit, now: Instant) {
        if std::mem::take(&mut permit.is_probe) && permit.generation == self.generation {
            (self.state, self.closed_at) = (BreakerState::closed(now), now);
        }
    }

    pub fn reset(&mut self, now: Instant) {
        *self = Self { generation: self.generation + 1, ..Self::new(now) };
    }

    /// Returns whether this verdict opened the breaker.
    pub fn record(
        &mut self,
        permit: BreakerPermit,
        verdict: BreakerVerdict,
        policy: policy::BreakerConfig,
        now: Instant,
    ) -> bool {
        if permit.generation != self.generation {
            return false;
        }
        let opens = match (&mut self.state, verdict) {
            (BreakerState::Closed(_), BreakerVerdict::Neutral) => false,
            (BreakerState::Closed(recent), _) => {
                recent.record_and_check(verdict == BreakerVerdict::Failure, policy, now)
            }
            (BreakerState::Probing { .. } | BreakerState::Open { .. }, BreakerVerdict::Failure) => true,
            // A successful probe would have closed the breaker already, so this one proved nothing. Allow another.
            _ => {
                self.state = BreakerState::Open { until: now };
                false
            }
        };
        if opens {
            self.open(0, policy, now);
        }
        opens
    }

    /// Like [`record`](Self::record), for a verdict that comes after its attempt has given its permit back as neutral.
    pub fn record_late(&mut self, verdict: BreakerVerdict, policy: policy::BreakerConfig, now: Instant) -> bool {
        let mut permit = BreakerPermit { generation: self.generation, is_probe: self.is_half_open(now) };
        if !permit.is_probe && !self.is_closed() {
            return false;
        }
        if verdict == BreakerVerdict::Success {
            self.record_response(&mut permit, now);
        }
        self.record(permit, verdict, policy, now)
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, BreakerState::Closed(_))
    }

    pub fn is_half_open(&self, now: Instant) -> bool {
        match self.state {
            BreakerState::Closed(_) => false,
            BreakerState::Open { until } => until <= now,
            BreakerState::Probing { .. } => true,
        }
    }

    /// Ejects the backend as an outlier.
    pub fn open_for_slowness(&mut self, policy: policy::BreakerConfig, now: Instant) {
        self.open(OUTLIER_COOLDOWN_DOUBLINGS, policy, now);
    }

    fn open(&mut self, min_doublings: u32, policy: policy::BreakerConfig, now: Instant) {
        let is_relapse = !self.is_closed() || now - self.closed_at < RELAPSE_WINDOW;
        let doublings = if is_relapse { self.next_doublings } else { 0 }.clamp(min_doublings, MAX_COOLDOWN_DOUBLINGS);
        self.state = BreakerState::Open { until: now + policy.cooldown.0 * (1 << doublings) };
        (self.generation, self.next_doublings) = (self.generation + 1, doublings + 1);
    }
}

impl RecentOutcomes {
    /// Counts an outcome, and returns whether the breaker should open.
    fn record_and_check(&mut self, failed: bool, policy: policy::BreakerConfig, now: Instant) -> bool {
        self.outcomes.add(1.0, now);
        if !failed {
            self.consecutive_failures = 0;
            return false;
        }
        self.consecutive_failures += 1;
        self.failures.add(1.0, now);
        let (outcomes, rate) = (self.outcomes.sum(now), policy.failure_rate.0);
        self.consecutive_failures >= policy.failures.0
            || rate < 1.0 && outcomes >= MIN_OUTCOMES_FOR_RATE && self.failures.sum(now) >= rate * outcomes
    }
}

#[cfg(test)]
mod tests {
    use super::{BreakerVerdict::*, *};

    fn after(verdicts: impl IntoIterator<Item = BreakerVerdict>, now: Instant) -> CircuitBreaker {
        let mut breaker = CircuitBreaker::new(now);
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
