//! The state of one `limits` section: of a tenant, of all callers together, or of either for one model or pool.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{
    Owner,
    balance::{AccountBalance, SavedBalances},
    budgets::{Amounts, Budgets, Levels, LimitExceeded, Prechecked},
};
use crate::policy::LimitsConfig;

/// The bit of `Account::admission` that is set while there is a limit on requests or on concurrency.
const LIMITED: u32 = 1 << 31;

/// Enforces one `limits` section of the policy. A section with no limits costs no lock.
#[derive(Debug)]
pub struct Account {
    /// Its name in the store and in the data folder, which is the same on every gateway.
    pub name: String,
    /// The number of requests in flight, and the `LIMITED` bit. Requests are counted even with no limit, since a
    /// reload may add one.
    ///
    /// While the bit is set, the count rises only under the lock of `budgets`. The two share a word so that a request
    /// that races a reload is either counted before the new limit applies or checked against it.
    admission: AtomicU32,
    /// Written only under the lock of `budgets`.
    has_limits: AtomicBool,
    /// Whether anything has been taken or refunded since [`take_changes`](Self::take_changes).
    has_changed: AtomicBool,
    budgets: Mutex<Budgets>,
    /// The accounts of the section's `models` and `pools`.
    scopes: RwLock<Vec<Arc<Account>>>,
}

impl Account {
    pub fn overall() -> Arc<Self> {
        Self::named("all".to_owned())
    }

    pub fn of_tenant(name: &str) -> Arc<Self> {
        Self::named(hex::encode(&Owner::tenant(name).0[..16]))
    }

    fn named(name: String) -> Arc<Self> {
        let (has_limits, has_changed) = Default::default();
        let (admission, budgets, scopes) = Default::default();
        Arc::new(Self { name, admission, has_limits, has_changed, budgets, scopes })
    }

    /// Applies the limits of a new policy. The balances and the count of requests in flight carry over. An account that had
    /// no limits goes on from what was `saved` of it.
    pub fn configure(&self, limits: &Arc<LimitsConfig>, saved: &SavedBalances, now: Instant) {
        let mut budgets = self.budgets.lock();
        let restored = if budgets.limits.has_own_limits() { None } else { saved.get(&self.name) };
        let before = restored.unwrap_or_else(|| budgets.balance(now));
        budgets.configure(limits, &before, now);
        self.has_limits.store(limits.has_own_limits() || limits.has_scopes(), Relaxed);
        if limits.requests.is_empty() && limits.concurrent.is_none() {
            self.admission.fetch_and(!LIMITED, Relaxed);
        } else {
            self.admission.fetch_or(LIMITED, Relaxed);
        }
        let mut scopes = self.scopes.write();
        let scope = |(key, name, limits)| {
            let name = hex::encode(&blake3::hash(format!("{}/{key}/{name}", self.name).as_bytes()).as_bytes()[..16]);
            let account = scopes.iter().find(|known| known.name == name).cloned().unwrap_or_else(|| Self::named(name));
            account.configure(limits, saved, now);
            account
        };
        *scopes = limits.scopes().map(scope).collect();
    }

    /// `None` if it has no limits at all.
    pub fn limits(&self) -> Option<Arc<LimitsConfig>> {
        self.has_limits.load(Relaxed).then(|| self.budgets.lock().limits.clone())
    }

    /// The accounts under `models` and `pools`.
    pub fn scoped_accounts(&self) -> Vec<Arc<Self>> {
        self.scopes.read().clone()
    }

    /// The limits, and the scoped accounts in the order of their [`scopes`](LimitsConfig::scopes).
    pub fn scopes(&self) -> (Arc<LimitsConfig>, Vec<Arc<Self>>) {
        let budgets = self.budgets.lock();
        (budgets.limits.clone(), self.scopes.read().clone())
    }

    /// The accounts under `models` and `pools` that apply to a request for `model` in `pool`.
    pub fn scopes_for(&self, pool: &str, model: &str) -> SmallVec<[Arc<Self>; 2]> {
        let budgets = self.budgets.lock();
        let by_model = budgets.limits.models.keys().map(|pattern| pattern.matches_or_base(model));
        let applies = by_model.chain(budgets.limits.pools.keys().map(|name| name == pool));
        applies.zip(&*self.scopes.read()).filter(|(applies, _)| *applies).map(|(_, scope)| scope.clone()).collect()
    }

    /// Takes `amounts` from every budget or from none, except from those that the store has `checked`. A request then
    /// counts as in flight. Each success must be followed by one [`settle`](Self::settle).
    pub fn take(&self, amounts: Amounts, checked: Prechecked, now: Instant) -> Result<Levels, LimitExceeded> {
        let count_unlimited = |word: u32| (word & LIMITED == 0).then_some(word + 1);
        if amounts == Amounts::REQUEST && self.admission.fetch_update(Relaxed, Relaxed, count_unlimited).is_ok() {
            return Ok(Levels::default());
        }
        let mut budgets = self.budgets.lock();
        if let Some(limit) = budgets.limits.concurrent.filter(|limit| amounts.request && self.in_flight() >= limit.0) {
            return Err(LimitExceeded::Concurrent { limit: limit.0 });
        }
        let levels = budgets.take(amounts, checked, now)?;
        self.admission.fetch_add(amounts.request.into(), Relaxed);
        self.has_changed.store(true, Relaxed);
        Ok(levels)
    }

    /// Refunds what was `taken` and not `spent`. Spending more than was taken may leave a debt.
    pub fn settle(&self, taken: Amounts, spent: Amounts) {
        if taken.request {
            self.admission.fetch_sub(1, Relaxed);
        }
        if taken.cost.is_some() || taken != spent && self.has_limits.load(Relaxed) {
            self.budgets.lock().settle(taken, spent, Instant::now());
            self.has_changed.store(true, Relaxed);
        }
    }

    /// Copies what the shared store says of some budgets, to continue from if the store fails.
    pub fn mirror(&self, seen: &AccountBalance, now: Instant) {
        self.budgets.lock().mirror(seen, now);
    }

    pub fn balance(&self, now: Instant) -> AccountBalance {
        if self.has_limits.load(Relaxed) { self.budgets.lock().balance(now) } else { AccountBalance::default() }
    }

    /// Calls `save` for this account and for each of its scopes, if that has changed since the last call.
    pub fn take_changes(&self, now: Instant, save: &mut impl FnMut(&str, AccountBalance)) {
        if self.has_changed.swap(false, Relaxed) {
            save(&self.name, self.balance(now));
        }
        let scopes = self.scopes.read().clone();
        for scope in &scopes {
            scope.take_changes(now, save);
        }
    }

    pub fn in_flight(&self) -> u32 {
        self.admission.load(Relaxed) & !LIMITED
    }

    /// Whether it is as a new account would be: nothing in flight, full buckets, and nothing spent in this period.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.in_flight() == 0
            && self.balance(now).lifetime().is_zero()
            && self.scoped_accounts().iter().all(|it| it.is_idle(now))
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    /// How many requests are admitted when four threads try 500 each while `limits` is applied again and again.
    fn admitted_in_a_race(account: &Account, limits: &str) -> usize {
        let limits = serde_json::from_str(limits).unwrap();
        let configure = || account.configure(&limits, &SavedBalances::default(), Instant::now());
        configure();
        thread::scope(|scope| {
            let take = |_: &u32| account.take(Amounts::REQUEST, Prechecked::default(), Instant::now()).is_ok();
            let threads = [(); 4].map(|()| scope.spawn(move || (0..500).filter(take).count()));
            (0..100).for_each(|_| configure());
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        })
    }

    #[test]
    fn limits_are_exact_across_threads_and_reloads() {
        let account = Account::overall();
        assert_eq!(admitted_in_a_race(&account, "{}"), 2000);
        assert_eq!(admitted_in_a_race(&account, r#"{"concurrent": "2700"}"#), 700);
        assert_eq!(admitted_in_a_race(&account, r#"{"requests": [{"rate": "1/h", "burst": "900"}]}"#), 900);
        assert_eq!(account.in_flight(), 3600);
    }

    #[test]
    fn an_account_with_no_limits_takes_no_lock() {
        let (account, now) = (Account::overall(), Instant::now());
        let _locked = account.budgets.lock();
        assert!(account.take(Amounts::REQUEST, Prechecked::default(), now).is_ok());
        assert!(account.limits().is_none());
        account.settle(Amounts::REQUEST, Amounts::default());
        assert!(account.in_flight() == 0 && account.balance(now).lifetime().is_zero());
    }
}
