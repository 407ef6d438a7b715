//! Refunds and debts for the shared buckets, applied exactly once however the connection fails.
//!
//! Each bucket has at most one settlement in flight from this gateway, which is sent again until the store answers.
//! Amounts that arise meanwhile are added up for the next, so an outage costs memory for each bucket and not for each
//! request. Settlements are numbered, and the bucket remembers each gateway's last, so a repeat changes nothing.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{BACKGROUND_TIMEOUT, SharedBucket, node::RECONNECT_INTERVAL, spawn_cleanup, unique_id};

/// A settlement is given up after this long. The store remembers its number for as long.
pub const SETTLEMENT_TTL: Duration = Duration::from_hours(1);

/// What one gateway has yet to apply to the buckets in one store.
pub struct Settlements {
    /// By the bucket's key. There is an entry for as long as a task is settling that bucket.
    waiting: Mutex<HashMap<String, f64>>,
    gateway_id: String,
    serial: AtomicU64,
}

impl Default for Settlements {
    fn default() -> Self {
        Self { waiting: Mutex::default(), gateway_id: unique_id(), serial: AtomicU64::new(1) }
    }
}

impl SharedBucket {
    /// Returns `amount` to the bucket in the background. A negative amount is an extra charge.
    pub fn refund(self, amount: f64) {
        if amount == 0.0 {
            return;
        }
        match self.store.client.settlements.waiting.lock().entry(self.key.clone()) {
            Entry::Occupied(mut waiting) => return *waiting.get_mut() += amount,
            Entry::Vacant(waiting) => _ = waiting.insert(amount),
        }
        spawn_cleanup(self.settle());
    }

    async fn settle(self) {
        let settlements = &self.store.client.settlements;
        while let Some(amount) = settlements.take(&self.key) {
            let id = (settlements.gateway_id.as_str(), settlements.serial.fetch_add(1, Relaxed));
            let until_answered = async {
                while !matches!(timeout(BACKGROUND_TIMEOUT, self.spend_once(-amount, id)).await, Ok(Ok(()))) {
                    sleep(RECONNECT_INTERVAL).await;
                }
            };
            drop(timeout(SETTLEMENT_TTL, until_answered).await);
        }
    }
}

impl Settlements {
    /// The amount that has built up for a bucket. With none, the bucket's entry is removed.
    fn take(&self, key: &str) -> Option<f64> {
        let mut waiting = self.waiting.lock();
        let amount = waiting.get_mut(key).map(std::mem::take).filter(|amount| *amount != 0.0);
        if amount.is_none() {
            waiting.remove(key);
        }
        amount
    }
}
