//! Usage: what requests have used and cost, totalled by day, tenant, key, model and pool.

mod ledger;

use std::sync::Arc;

use jiff::{Timestamp, civil::Date, tz::Offset};
use serde::Serialize;

pub use self::ledger::{UsageLedger, UsageMeter};
use crate::policy::Money;

/// How long totals are kept in the data folder and in the store.
pub const RETENTION_DAYS: u16 = 400;

/// The day that `time` is in, in UTC.
pub fn day_of(time: Timestamp) -> Date {
    Offset::UTC.to_datetime(time).date()
}

/// What a row of totals is for. A name that does not apply is empty.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct UsageKey {
    pub day: Date,
    pub tenant: Arc<str>,
    /// The name of the API key, or the subject of the token or certificate.
    pub key: Arc<str>,
    pub model: Arc<str>,
    pub pool: Arc<str>,
}

impl UsageKey {
    pub fn new(day: Date, [tenant, key, model, pool]: [Arc<str>; 4]) -> Self {
        Self { day, tenant, key, model, pool }
    }

    pub fn names(&self) -> [&str; 4] {
        [&self.tenant, &self.key, &self.model, &self.pool]
    }
}

/// What some requests have used. Field names are the members of a row of `GET /usage`.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct UsageTotals {
    pub requests: u64,
    pub input_tokens: u64,
    /// The part of `input_tokens` that the engines had cached.
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub cost: Money,
    /// The part of `requests` that the gateway's caches answered, and the tokens that those would have taken.
    pub cache_hits: u64,
    pub saved_tokens: u64,
    /// What `saved_tokens` would have cost, and the discount on `cached_tokens`.
    pub saved_cost: Money,
}

impl UsageTotals {
    /// The inverse of [`counts`](Self::counts). The order is part of the stored formats.
    pub fn new(counts: [u64; 6], [cost, saved_cost]: [Money; 2]) -> Self {
        let [requests, input_tokens, cached_tokens, output_tokens, cache_hits, saved_tokens] = counts;
        Self { requests, input_tokens, cached_tokens, output_tokens, cost, cache_hits, saved_tokens, saved_cost }
    }

    pub fn counts(&self) -> [u64; 6] {
        [self.requests, self.input_tokens, self.cached_tokens, self.output_tokens, self.cache_hits, self.saved_tokens]
    }

    pub fn add(&mut self, more: &Self) {
        let (own, added) = (self.counts(), more.counts());
        let counts = std::array::from_fn(|column| own[column].saturating_add(added[column]));
        *self = Self::new(counts, [self.cost + more.cost, self.saved_cost + more.saved_cost]);
    }
}
