//! Refunds, debts and charges for the shared budgets, applied exactly once however the connection fails.
//!
//! Each budget has at most one settlement in flight from this gateway, which is sent again until the store answers.
//! Amounts that arise meanwhile are added up for the next, so an outage costs memory for each budget and not for each
//! request. Settlements are numbered, and the budget remembers each gateway's last, so a repeat changes nothing.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{
    BACKGROUND_TIMEOUT, SharedBucket, SharedStore, StoreUnavailable, cost::CostSettlement, node::RECONNECT_INTERVAL,
    spawn_cleanup, unique_id,
};

/// A settlement is given up after this long. The store remembers its number for as long.
pub const SETTLEMENT_TTL: Duration = Duration::from_hours(1);

/// What one gateway has yet to apply to the budgets in one store.
pub struct Settlements {
    /// By the budget's key. There is an entry for as long as a task is settling that budget.
    waiting: Mutex<HashMap<String, Option<Settlement>>>,
    gateway_id: String,
    serial: AtomicU64,
}

/// A change to one budget.
pub(super) enum Settlement {
    /// Returns an amount to a bucket. A negative one is an extra charge.
    Refund(SharedBucket, f64),
    Cost(CostSettlement),
}

/// A gateway, and the number of one of its settlements.
pub(super) type SettlementId<'a> = (&'a str, u64);

impl Default for Settlements {
    fn default() -> Self {
        Self { waiting: Mutex::default(), gateway_id: unique_id(), serial: AtomicU64::new(1) }
    }
}

impl Settlement {
    /// Applies it in the background, to the budget with this `key`.
    pub fn submit(self, key: String) {
        let client = self.store().client.clone();
        match client.settlements.waiting.lock().entry(key.clone()) {
            Entry::Occupied(mut waiting) => {
                let merged = self.merged(waiting.get_mut().take());
                return *waiting.get_mut() = Some(merged);
            }
            Entry::Vacant(waiting) => _ = waiting.insert(Some(self)),
        }
        spawn_cleanup(async move { client.settlements.apply_all(&key).await });
    }

    fn store(&self) -> &SharedStore {
        match self {
            Self::Refund(bucket, _) => &bucket.store,
            Self::Cost(cost) => cost.store(),
        }
    }

    /// `earlier` is for the same budget, and so of the same kind.
    fn merged(self, earlier: Option<Self>) -> Self {
        match (self, earlier) {
            (Self::Refund(bucket, amount), Some(Self::Refund(_, more))) => Self::Refund(bucket, amount + more),
            (Self::Cost(cost), Some(Self::Cost(earlier))) => Self::Cost(earlier.merged(cost)),
            (settlement, _) => settlement,
        }
    }

    async fn apply(&self, id: SettlementId<'_>) -> Result<(), StoreUnavailable> {
        match self {
            Self::Refund(bucket, amount) => bucket.spend_once(-amount, id).await,
            Self::Cost(cost) => cost.apply(id).await,
        }
    }
}

impl Settlements {
    pub fn are_all_applied(&self) -> bool {
        self.waiting.lock().is_empty()
    }

    async fn apply_all(&self, key: &str) {
        while let Some(settlement) = self.take(key) {
            let id = (self.gateway_id.as_str(), self.serial.fetch_add(1, Relaxed));
            let until_answered = async {
                while !matches!(timeout(BACKGROUND_TIMEOUT, settlement.apply(id)).await, Ok(Ok(()))) {
                    sleep(RECONNECT_INTERVAL).await;
                }
            };
            if timeout(SETTLEMENT_TTL, until_answered).await.is_err() {
                tracing::error!(
                    key,
                    "a charge or a refund has been given up, since the store has been away for an hour"
                );
            }
        }
    }

    /// What has built up for a budget. With nothing, the budget's entry is removed.
    fn take(&self, key: &str) -> Option<Settlement> {
        let mut waiting = self.waiting.lock();
        let settlement = waiting.get_mut(key).and_then(Option::take);
        if settlement.is_none() {
            waiting.remove(key);
        }
        settlement
    }
}
