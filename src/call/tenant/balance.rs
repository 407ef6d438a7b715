//! What is left of an account's budgets, in a form that outlives a reload and a restart.
//!
//! The field names are part of the data folder's format.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    policy::{CalendarUnit, Money},
    runtime::clock,
};

/// A snapshot of an account's budgets.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct AccountBalance {
    pub requests: Vec<BucketLevel>,
    pub tokens: Vec<BucketLevel>,
    pub cost: Vec<Spending>,
}

/// A snapshot of how full a rate-limit bucket is.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct BucketLevel {
    /// The period of its rate, which tells it from the account's other buckets.
    pub period: Duration,
    pub capacity: f64,
    /// Negative when the bucket is in debt.
    pub remaining: f64,
    pub full_in: Duration,
}

/// What has been spent in one calendar period.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Spending {
    pub per: CalendarUnit,
    /// When the period ends.
    pub until: Timestamp,
    #[serde(serialize_with = "as_text")]
    pub spent: Money,
}

fn as_text<S: serde::Serializer>(money: &Money, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(money)
}

impl AccountBalance {
    /// How long it will differ from a new account's, if nothing more is taken.
    pub fn lifetime(&self) -> Duration {
        let spent = self.cost.iter().filter(|spending| spending.spent > Money::ZERO);
        let to_resets =
            spent.map(|spending| clock::now().duration_until(spending.until).try_into().unwrap_or_default());
        self.requests.iter().chain(&self.tokens).map(|level| level.full_in).chain(to_resets).max().unwrap_or_default()
    }
}

impl BucketLevel {
    /// The one with the least left.
    pub fn lowest(levels: impl IntoIterator<Item = Self>) -> Option<Self> {
        levels.into_iter().min_by(|a, b| a.remaining.total_cmp(&b.remaining))
    }

    /// The remaining amount after a reload changes the capacity. An increase is available at once. A decrease only
    /// caps the amount, and creates no debt.
    pub(super) fn remaining_after_resize(self, capacity: f64) -> f64 {
        (self.remaining + (capacity - self.capacity).max(0.0)).min(capacity)
    }

    fn refill(&mut self, elapsed: Duration) {
        let share = if elapsed < self.full_in { elapsed.div_duration_f64(self.full_in) } else { 1.0 };
        self.remaining += share * (self.capacity - self.remaining);
        self.full_in = self.full_in.saturating_sub(elapsed);
    }
}

/// A balance, and when it was taken.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedBalance {
    pub at: Timestamp,
    /// From then on it says nothing.
    pub expires: Timestamp,
    pub balance: AccountBalance,
}

/// The balances that are in the data folder, by account, or that soon will be. Empty if there is no such folder.
#[derive(Debug, Default)]
pub struct SavedBalances(pub Mutex<HashMap<String, SavedBalance>>);

impl SavedBalances {
    /// An account's balance, with its buckets refilled for the time since it was saved.
    pub(super) fn get(&self, account: &str) -> Option<AccountBalance> {
        let SavedBalance { at, mut balance, .. } = self.0.lock().get(account)?.clone();
        let elapsed = clock::now().duration_since(at).try_into().unwrap_or_default();
        balance.requests.iter_mut().chain(&mut balance.tokens).for_each(|level| level.refill(elapsed));
        Some(balance)
    }
}
