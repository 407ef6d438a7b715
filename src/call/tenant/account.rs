//! The limits on requests, tokens and concurrency of one tenant, or of all callers together.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{BucketLevel, request_bucket::RequestBucket, token_bucket::TokenBucket};
use crate::policy::LimitsConfig;

/// The bit of `Account::admission` that is set while there is a limit on requests or on concurrency.
const LIMITED: u32 = 1 << 31;

/// Enforces one `limits` section of the policy. A limit that is not set costs no lock.
#[derive(Debug, Default)]
pub struct Account {
    /// The number of requests in flight, and the `LIMITED` bit. Requests are counted even with no limit, since a
    /// reload may add one.
    ///
    /// While the bit is set, the count rises only under the lock of `budgets`. The two share a word so that a request
    /// that races a reload is either counted before the new limit applies or checked against it.
    admission: AtomicU32,
    /// Written only under the lock of `budgets`.
    has_token_limit: AtomicBool,
    budgets: Mutex<Budgets>,
}

#[derive(Debug, Default)]
struct Budgets {
    requests: Option<RequestBucket>,
    tokens: Option<TokenBucket>,
    limits: LimitsConfig,
}

/// A snapshot of an account. A level is `None` if there is no such limit.
#[derive(Debug, Clone, Copy)]
pub struct AccountBalance {
    pub requests: Option<BucketLevel>,
    pub tokens: Option<BucketLevel>,
    pub in_flight: u32,
}

/// The limit that refused a request. Nothing was taken from the account.
#[derive(Debug, Clone, Copy)]
pub enum LimitExceeded {
    Requests { wait: Duration },
    Tokens { wait: Duration, needed: f64 },
    Concurrent { limit: u32 },
}

impl Account {
    /// Applies the limits of a new policy. The buckets' levels and the count of requests in flight carry over.
    pub fn configure(&self, limits: &LimitsConfig, now: Instant) {
        let mut budgets = self.budgets.lock();
        let (requests, tokens) = budgets.levels(now);
        budgets.requests = limits.requests.as_deref().map(|bucket| RequestBucket::new(*bucket, requests));
        budgets.tokens = limits.tokens.as_deref().map(|bucket| TokenBucket::new(*bucket, tokens, now));
        budgets.limits = limits.clone();
        self.has_token_limit.store(limits.tokens.is_some(), Relaxed);
        if limits.requests.is_some() || limits.concurrent.is_some() {
            self.admission.fetch_or(LIMITED, Relaxed);
        } else {
            self.admission.fetch_and(!LIMITED, Relaxed);
        }
    }

    pub fn limits(&self) -> LimitsConfig {
        if self.has_limits() { self.budgets.lock().limits.clone() } else { LimitsConfig::default() }
    }

    /// Copies the level of the request bucket in the shared store, to continue from if the store fails.
    pub fn mirror_requests(&self, level: BucketLevel) {
        let budgets = &mut *self.budgets.lock();
        budgets.requests = budgets.limits.requests.as_deref().map(|bucket| RequestBucket::new(*bucket, Some(level)));
    }

    /// Like [`mirror_requests`](Self::mirror_requests), for the token bucket.
    pub fn mirror_tokens(&self, level: BucketLevel, now: Instant) {
        let budgets = &mut *self.budgets.lock();
        budgets.tokens = budgets.limits.tokens.as_deref().map(|bucket| TokenBucket::new(*bucket, Some(level), now));
    }

    /// Admits a request, which counts as in flight until [`end_request`](Self::end_request). It is taken from the
    /// request bucket unless it `is_prepaid` in the shared store. Returns that bucket's level, if there is one.
    pub fn begin_request(&self, is_prepaid: bool) -> Result<Option<BucketLevel>, LimitExceeded> {
        if self.admission.fetch_update(Relaxed, Relaxed, |word| (word & LIMITED == 0).then_some(word + 1)).is_ok() {
            return Ok(None);
        }
        let mut budgets = self.budgets.lock();
        if let Some(limit) = budgets.limits.concurrent.map(|count| count.0).filter(|limit| self.in_flight() >= *limit) {
            return Err(LimitExceeded::Concurrent { limit });
        }
        if let Some(requests) = budgets.requests.as_mut().filter(|_| !is_prepaid) {
            requests.take().map_err(|wait| LimitExceeded::Requests { wait })?;
        }
        self.admission.fetch_add(1, Relaxed);
        Ok(budgets.requests.as_ref().map(RequestBucket::level))
    }

    pub fn end_request(&self) {
        self.admission.fetch_sub(1, Relaxed);
    }

    /// Returns a request to the bucket, because another limit has refused it.
    pub fn refund_request(&self) {
        if self.has_limits() {
            self.budgets.lock().requests.iter_mut().for_each(RequestBucket::refund);
        }
    }

    /// Takes `needed` tokens and returns the level that is left. `None` means that there is no token limit, and so
    /// nothing to settle.
    pub fn reserve_tokens(&self, needed: f64, now: Instant) -> Result<Option<BucketLevel>, LimitExceeded> {
        if !self.has_token_limit.load(Relaxed) {
            return Ok(None);
        }
        let Some(tokens) = &mut self.budgets.lock().tokens else { return Ok(None) };
        tokens.take(needed, now).map_err(|wait| LimitExceeded::Tokens { wait, needed })?;
        Ok(Some(tokens.level(now)))
    }

    /// Refunds the tokens that were reserved and not spent. Spending more than was reserved may leave a debt.
    pub fn settle_tokens(&self, reserved: f64, spent: f64, now: Instant) {
        if let Some(tokens) = &mut self.budgets.lock().tokens {
            tokens.adjust(reserved - spent, now);
        }
    }

    pub fn balance(&self, now: Instant) -> AccountBalance {
        let (requests, tokens) = if self.has_limits() { self.budgets.lock().levels(now) } else { (None, None) };
        AccountBalance { requests, tokens, in_flight: self.in_flight() }
    }

    fn in_flight(&self) -> u32 {
        self.admission.load(Relaxed) & !LIMITED
    }

    fn has_limits(&self) -> bool {
        self.admission.load(Relaxed) & LIMITED != 0 || self.has_token_limit.load(Relaxed)
    }
}

impl Budgets {
    /// The levels of the request bucket and of the token bucket.
    fn levels(&mut self, now: Instant) -> (Option<BucketLevel>, Option<BucketLevel>) {
        (self.requests.as_ref().map(RequestBucket::level), self.tokens.as_mut().map(|bucket| bucket.level(now)))
    }
}

impl AccountBalance {
    /// Whether nothing is in flight and the buckets are full, as in a new account.
    pub fn is_idle(&self) -> bool {
        self.in_flight == 0 && [self.requests, self.tokens].iter().flatten().all(|level| level.full_in.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn limits(json: &str) -> LimitsConfig {
        serde_json::from_str(json).unwrap()
    }

    /// How many requests are admitted when four threads try 500 each while `limits` is applied again and again.
    fn admitted_in_a_race(account: &Account, limits: &LimitsConfig) -> usize {
        account.configure(limits, Instant::now());
        thread::scope(|scope| {
            let admit = || (0..500).filter(|_| account.begin_request(false).is_ok()).count();
            let threads = [(); 4].map(|()| scope.spawn(admit));
            (0..100).for_each(|_| account.configure(limits, Instant::now()));
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        })
    }

    #[test]
    fn limits_are_exact_across_threads_and_reloads() {
        let account = Account::default();
        assert_eq!(admitted_in_a_race(&account, &limits("{}")), 2000);
        assert_eq!(admitted_in_a_race(&account, &limits(r#"{"concurrent": "2700"}"#)), 700);
        assert_eq!(admitted_in_a_race(&account, &limits(r#"{"requests": {"rate": "1/h", "burst": "900"}}"#)), 900);
        assert_eq!(account.balance(Instant::now()).in_flight, 3600);
    }

    #[test]
    fn an_account_with_no_limits_takes_no_lock() {
        let (account, now) = (Account::default(), Instant::now());
        let _locked = account.budgets.lock();
        assert!(matches!(account.begin_request(false), Ok(None)));
        assert!(matches!(account.reserve_tokens(10.0, now), Ok(None)));
        assert!(account.limits().tokens.is_none());
        account.refund_request();
        account.end_request();
        assert!(account.balance(now).is_idle());
    }
}
