//! Whether a request that has to wait will be served in time.
//!
//! `slo.ttft` is held to strictly only under overload, when a place given to a request that will be late
//! is taken from one that would not be. A passing burst is another matter: to refuse a request that would
//! be a little late gains nobody anything, so it is refused only if it would take twice the target.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::limit::Pace;
use crate::call::tenant::TenantId;

/// How far past its target a request may be served while the pool is not overloaded.
const LENIENCE: f64 = 2.0;
/// Under overload, a request is admitted only if it needs no more than this share of the time that it has.
const CAUTION: f64 = 0.75;
/// A first token is planned for with this much to spare, as a multiple and in seconds.
const MARGIN: (f64, f64) = (1.25, 0.03);

const REMEMBERED: usize = 32;

/// What a newcomer can expect, in seconds.
#[derive(Debug, Clone, Copy)]
pub struct Forecast {
    pub turns_ahead: f64,
    pub pace: Pace,
    /// From being sent, to its first token and to its end.
    pub first_token: f64,
    pub service: f64,
}

impl Forecast {
    pub fn wait(&self) -> f64 {
        (self.turns_ahead + 1.0 + self.pace.excess) / self.pace.per_second
    }
}

/// When a waiter must be sent, to meet `slo.ttft`.
#[derive(Debug, Clone, Copy)]
pub struct Due {
    /// Under overload.
    pub strictly: Instant,
    pub at_all: Instant,
    /// It was admitted although it would be late under overload.
    pub is_doubtful: bool,
}

impl Due {
    /// For a request that could have been sent at once.
    pub fn lenient(started: Instant, target: Duration) -> Self {
        let at_all = started + target.mul_f64(LENIENCE);
        Self { strictly: at_all, at_all, is_doubtful: false }
    }
}

/// Tells overload from a burst, by the queue that there would be if nothing were refused.
#[derive(Debug)]
pub struct Pressure {
    backlog: f64,
    per_second: f64,
    at: Instant,
    /// Whose the last few refusals were.
    refused: VecDeque<TenantId>,
}

impl Pressure {
    pub fn new(now: Instant) -> Self {
        Self { backlog: 0.0, per_second: 0.0, at: now, refused: VecDeque::new() }
    }

    pub fn is_overloaded(&self, target: Duration, now: Instant) -> bool {
        self.per_second > 0.0 && self.backlog(now) / self.per_second > LENIENCE * target.as_secs_f64()
    }

    /// Judges a request that found no room, and whose first byte came at `started`. `None` refuses it.
    pub fn admit(
        &mut self,
        tenant: TenantId,
        forecast: &Forecast,
        target: Duration,
        started: Instant,
        now: Instant,
    ) -> Option<Due> {
        // The cap lets it recover soon after the overload ends.
        let cap = 2.0 * LENIENCE * target.as_secs_f64() * forecast.pace.per_second;
        self.backlog = (self.backlog(now).max(forecast.turns_ahead) + 1.0).min(cap);
        (self.per_second, self.at) = (forecast.pace.per_second, now);

        let engine = Duration::from_secs_f64(MARGIN.0 * forecast.first_token + MARGIN.1);
        let by = |target: Duration| started + target.saturating_sub(engine);
        let (strictly, at_all) = (by(target), by(target.mul_f64(LENIENCE)));
        let fits = |due: Instant, share: f64| forecast.wait() <= share * (due - now).as_secs_f64();
        // One is always let wait if it may be in time, or a slot that frees would stand idle.
        let is_doubtful = !fits(strictly, CAUTION) && forecast.turns_ahead >= 1.0;
        let is_spared = self.is_bystander(tenant, forecast);
        if !fits(at_all, 1.0) || is_doubtful && !is_spared && self.is_overloaded(target, now) {
            self.refused.truncate(REMEMBERED - 1);
            self.refused.push_front(tenant);
            return None;
        }
        Some(Due {
            strictly: if is_spared { at_all } else { strictly },
            at_all,
            is_doubtful: is_doubtful && !is_spared,
        })
    }

    /// Whether the overload is others' doing: the tenant goes straight to the front, or a few others are
    /// refused again and again.
    fn is_bystander(&self, tenant: TenantId, forecast: &Forecast) -> bool {
        let is_repeat = |(at, id): &(usize, &TenantId)| self.refused.range(..*at).any(|other| other == *id);
        let repeats = || self.refused.iter().enumerate().filter(is_repeat).count();
        !self.refused.contains(&tenant) && (forecast.turns_ahead < 2.0 || 2 * repeats() > self.refused.len())
    }

    fn backlog(&self, now: Instant) -> f64 {
        (self.backlog - self.per_second * (now - self.at).as_secs_f64()).max(0.0)
    }
}
