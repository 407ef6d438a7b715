//! Retry budgets: retries are limited to a share of recent requests, so that a failing fleet is not sent more work.
//!
//! A fixed reserve lets a quiet gateway retry at all. Requests refill it and time does not, so over any span, `retries
//! <= share * requests + RESERVE`.

use std::{collections::VecDeque, ops::RangeInclusive, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    policy::{
        Settings,
        units::{Fraction, round_to_u64},
    },
    stats::SlidingWindow,
};

const RESERVE: f64 = 10.0;
/// How long a request's deposit lasts.
const WINDOW: Duration = Duration::from_secs(10);
/// Five deposits of 0.2 must buy a retry, whatever the rounding.
const EPSILON: f64 = 1e-9;

/// How many first-token times a hedging quantile needs, and how many are kept.
const FIRST_TOKEN_SAMPLES: RangeInclusive<usize> = 20..=512;

/// Each pool's budget, by name.
pub struct RetryBudgets(HashMap<Arc<str>, Arc<Mutex<RetryBudget>>>);

impl RetryBudgets {
    /// Balances carry over from `before`, by name.
    pub fn new(policy: &Settings, before: Option<&Self>) -> Self {
        let kept = |name| before.and_then(|budgets| budgets.0.get(name)).cloned();
        let new = || Arc::new(Mutex::new(RetryBudget::new(Instant::now())));
        Self(policy.pools.keys().map(|name| (name.clone(), kept(name).unwrap_or_else(new))).collect())
    }

    /// Counts a request, which earns a `share` of one retry.
    pub fn deposit(&self, pool: &str, share: Fraction, now: Instant) {
        if let Some(budget) = self.0.get(pool) {
            let mut budget = budget.lock();
            budget.deposit(share.0, now);
            budget.requests.add(1.0, now);
        }
    }

    /// Counts one more attempt, if it `is_free` or can be paid for.
    pub fn withdraw(&self, pool: &str, is_free: bool, now: Instant) -> bool {
        let Some(mut budget) = self.0.get(pool).map(|budget| budget.lock()) else { return false };
        let is_allowed = is_free || budget.withdraw(now);
        budget.repeats.add(is_allowed.into(), now);
        is_allowed
    }

    /// Gives back an attempt that was paid for and not made.
    pub fn refund(&self, pool: &str, now: Instant) {
        if let Some(mut budget) = self.0.get(pool).map(|budget| budget.lock()) {
            budget.deposit(1.0, now);
            budget.repeats.take(1.0, now);
        }
    }

    /// The attempts for each request, over the recent window.
    pub fn amplification(&self, pool: &str, now: Instant) -> f64 {
        let Some(mut budget) = self.0.get(pool).map(|budget| budget.lock()) else { return 1.0 };
        1.0 + budget.repeats.sum(now) / budget.requests.sum(now).max(1.0)
    }

    pub fn record_first_token(&self, pool: &str, took: Duration) {
        if let Some(mut budget) = self.0.get(pool).map(|budget| budget.lock()) {
            budget.first_tokens.truncate(*FIRST_TOKEN_SAMPLES.end() - 1);
            budget.first_tokens.push_front(took);
        }
    }

    /// The `share` quantile of recent times to first token. `None` while there are too few.
    pub fn first_token_quantile(&self, pool: &str, share: f64) -> Option<Duration> {
        let mut times: Vec<_> = self.0.get(pool)?.lock().first_tokens.iter().copied().collect();
        let rank = usize::try_from(round_to_u64(share * times.len() as f64)).ok()?.min(times.len().checked_sub(1)?);
        FIRST_TOKEN_SAMPLES.contains(&times.len()).then(|| *times.select_nth_unstable(rank).1)
    }
}

struct RetryBudget {
    reserve: f64,
    earned: SlidingWindow,
    requests: SlidingWindow,
    repeats: SlidingWindow,
    /// Times to first token, newest first. They are kept only in a pool that hedges.
    first_tokens: VecDeque<Duration>,
}

impl RetryBudget {
    fn new(now: Instant) -> Self {
        let window = || SlidingWindow::new(WINDOW, now);
        Self {
            reserve: RESERVE,
            earned: window(),
            requests: window(),
            repeats: window(),
            first_tokens: VecDeque::new(),
        }
    }

    fn deposit(&mut self, amount: f64, now: Instant) {
        let refill = amount.min(RESERVE - self.reserve);
        self.reserve += refill;
        self.earned.add(amount - refill, now);
    }

    fn withdraw(&mut self, now: Instant) -> bool {
        let affordable = self.earned.sum(now) + self.reserve + EPSILON >= 1.0;
        if affordable {
            self.reserve -= self.earned.take(1.0, now);
        }
        affordable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spend(budget: &mut RetryBudget, now: Instant) -> usize {
        (0..1000).take_while(|_| budget.withdraw(now)).count()
    }

    #[test]
    fn earnings_expire_and_the_reserve_does_not() {
        let now = Instant::now();
        for (wait, expected) in [(5, 30), (11, 10)] {
            let mut budget = RetryBudget::new(now);
            (0..100).for_each(|_| budget.deposit(0.2, now));
            assert_eq!(spend(&mut budget, now + Duration::from_secs(wait)), expected);
        }
    }

    #[test]
    fn requests_refill_the_reserve_and_time_does_not() {
        let now = Instant::now();
        let mut budget = RetryBudget::new(now);
        assert_eq!(spend(&mut budget, now), 10);
        let later = now + Duration::from_hours(1);
        assert_eq!(spend(&mut budget, later), 0);
        (0..5).for_each(|_| budget.deposit(0.2, later));
        assert_eq!(spend(&mut budget, later + Duration::from_hours(1)), 1);
    }
}
