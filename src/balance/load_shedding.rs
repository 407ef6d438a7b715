//! Load shedding by `slo.ttft`: predicts whether a request that has to wait will get its first token in time, and
//! refuses it early if not.
//!
//! The target is enforced strictly only under overload, when a slot given to a request that will be late is taken from
//! one that would be on time. In a passing burst, refusing a request that would be a little late helps nobody, so it is
//! refused only if it would take twice the target.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::concurrency_limit::AdmissionRate;
use crate::call::tenant::TenantId;

/// While the pool is not overloaded, a request may take this multiple of the target.
const BURST_TOLERANCE: f64 = 2.0;
/// Under overload, a request is admitted only if its predicted wait is at most this share of the time that it can wait.
const MAX_WAIT_SHARE: f64 = 0.75;
/// The time from sending a request to its first token is planned as `factor × the expected time + seconds`.
const TTFT_MARGIN_FACTOR: f64 = 1.25;
const TTFT_MARGIN_SECONDS: f64 = 0.03;

/// While the engines have standing queues of their own, a request waits in the gateway for this share of the target.
const STANDING_WAIT_SHARE: f64 = 0.25;

const MAX_RECENT_REFUSALS: usize = 32;
const MAX_RECENT_WAITERS: usize = 32;
/// A tenant with less than this share of the recent waiters is not the cause of a standing queue.
const BYSTANDER_SHARE_DIVISOR: usize = 4;

/// What a request that joins the queue now can expect.
#[derive(Debug, Clone, Copy)]
pub struct WaitForecast {
    /// How many waiters are likely to be served before it.
    pub turns_ahead: f64,
    pub admission_rate: AdmissionRate,
    /// The seconds from being sent to its first token.
    pub ttft: f64,
    /// The seconds from being sent to its end.
    pub service_time: f64,
}

impl WaitForecast {
    /// The seconds in the queue.
    pub fn wait(&self) -> f64 {
        (self.turns_ahead + 1.0 + self.admission_rate.excess) / self.admission_rate.per_second
    }
}

/// When a waiter must be sent, to meet `slo.ttft`.
#[derive(Debug, Clone, Copy)]
pub struct TtftDeadline {
    /// The deadline while the pool is overloaded.
    pub strict: Instant,
    /// The deadline at other times.
    pub lenient: Instant,
    /// Whether the waiter would not have been admitted under overload. If overload begins, it is shed at once.
    pub is_marginal: bool,
}

impl TtftDeadline {
    /// The deadline for a request that could have been sent at once, but waits for a backend that it prefers.
    pub fn lenient(started: Instant, target: Duration) -> Self {
        let lenient = started + target.mul_f64(BURST_TOLERANCE);
        Self { strict: lenient, lenient, is_marginal: false }
    }

    /// The deadline for a request whose wait cannot be predicted, and that takes `ttft` seconds once it is sent.
    pub fn without_forecast(started: Instant, target: Duration, ttft: f64) -> Self {
        let lenient = started + target.mul_f64(BURST_TOLERANCE).saturating_sub(time_in_engine(ttft)).max(target);
        Self { strict: lenient, lenient, is_marginal: false }
    }
}

/// Tells overload from a burst, by simulating the queue that there would be if nothing were refused.
#[derive(Debug)]
pub struct LoadShedder {
    /// The length of that queue at `updated_at`. It drains at `per_second`.
    backlog: f64,
    per_second: f64,
    updated_at: Instant,
    /// The longest target of the requests that have joined that queue since it was last empty.
    longest_target: Duration,
    /// The tenants of the last few refusals, newest first.
    recently_refused: VecDeque<TenantId>,
    /// The tenants of the last few requests that found no room and a standing queue, newest first.
    recent_waiters: VecDeque<TenantId>,
}

impl LoadShedder {
    pub fn new(now: Instant) -> Self {
        Self {
            backlog: 0.0,
            per_second: 0.0,
            updated_at: now,
            longest_target: Duration::ZERO,
            recently_refused: VecDeque::new(),
            recent_waiters: VecDeque::new(),
        }
    }

    /// Whether the simulated queue would take more than twice the target to drain.
    pub fn is_overloaded(&self, target: Duration, now: Instant) -> bool {
        self.per_second > 0.0 && self.backlog(now) / self.per_second > BURST_TOLERANCE * target.as_secs_f64()
    }

    /// Decides whether a request that found no room may wait, and until when. `None` refuses it. Its first byte came at
    /// `started`.
    pub fn admit(
        &mut self,
        tenant: TenantId,
        forecast: &WaitForecast,
        target: Duration,
        started: Instant,
        now: Instant,
    ) -> Option<TtftDeadline> {
        self.longest_target = if self.backlog(now) > 0.0 { self.longest_target.max(target) } else { target };
        // The cap lets the simulated queue drain soon after an overload ends.
        let max_backlog =
            2.0 * BURST_TOLERANCE * self.longest_target.as_secs_f64() * forecast.admission_rate.per_second;
        self.backlog = (self.backlog(now).max(forecast.turns_ahead) + 1.0).min(max_backlog);
        (self.per_second, self.updated_at) = (forecast.admission_rate.per_second, now);

        let send_by = |target: Duration| started + target.saturating_sub(time_in_engine(forecast.ttft));
        let (strict, lenient) = (send_by(target), send_by(target.mul_f64(BURST_TOLERANCE)));
        let fits = |deadline: Instant, share: f64| forecast.wait() <= share * (deadline - now).as_secs_f64();
        // The head of the queue may always wait if it can be in time, or the next free slot would stand idle.
        let is_marginal = !fits(strict, MAX_WAIT_SHARE) && forecast.turns_ahead >= 1.0;
        let is_bystander = self.is_bystander(tenant, forecast);
        if !fits(lenient, 1.0) || is_marginal && !is_bystander && self.is_overloaded(target, now) {
            self.recently_refused.truncate(MAX_RECENT_REFUSALS - 1);
            self.recently_refused.push_front(tenant);
            return None;
        }
        Some(TtftDeadline {
            strict: if is_bystander { lenient } else { strict },
            lenient,
            is_marginal: is_marginal && !is_bystander,
        })
    }

    /// The deadline for a request that found no room while every engine has a standing queue. This gateway's turns there
    /// come at random, and most of the target is spent inside the engine, so the request gets one short chance.
    pub fn behind_standing_queue(&mut self, tenant: TenantId, target: Duration, started: Instant) -> TtftDeadline {
        self.recent_waiters.truncate(MAX_RECENT_WAITERS - 1);
        self.recent_waiters.push_front(tenant);
        let own = self.recent_waiters.iter().filter(|waiter| **waiter == tenant).count();
        if BYSTANDER_SHARE_DIVISOR * own < self.recent_waiters.len() {
            return TtftDeadline::lenient(started, target);
        }
        let deadline = started + target.mul_f64(STANDING_WAIT_SHARE);
        TtftDeadline { strict: deadline, lenient: deadline, is_marginal: false }
    }

    /// Whether other tenants are causing the overload: this one has not been refused lately, and either it goes
    /// straight to the front of the queue or a few others are refused again and again.
    fn is_bystander(&self, tenant: TenantId, forecast: &WaitForecast) -> bool {
        let is_repeat =
            |(position, id): &(usize, &TenantId)| self.recently_refused.range(..*position).any(|other| other == *id);
        let repeats = || self.recently_refused.iter().enumerate().filter(is_repeat).count();
        !self.recently_refused.contains(&tenant)
            && (forecast.turns_ahead < 2.0 || 2 * repeats() > self.recently_refused.len())
    }

    fn backlog(&self, now: Instant) -> f64 {
        (self.backlog - self.per_second * (now - self.updated_at).as_secs_f64()).max(0.0)
    }
}

/// The time to plan for a first token that is expected `ttft` seconds after its request is sent.
fn time_in_engine(ttft: f64) -> Duration {
    Duration::from_secs_f64(TTFT_MARGIN_FACTOR * ttft + TTFT_MARGIN_SECONDS)
}
