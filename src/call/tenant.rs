//! What is known of a caller from one request to the next. It outlives any one policy.

mod account;
mod estimator;
pub mod ratelimit_headers;
mod requests;
mod tokens;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use self::estimator::TokenEstimator;
pub use self::{
    account::{Account, Shortfall},
    estimator::{Estimate, Lesson, Spent},
};
use crate::{policy, policy::Priority};

/// Different for every tenant that this process has known.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TenantId(pub u64);

#[derive(Debug)]
pub struct Tenant {
    pub id: TenantId,
    /// `None` where the policy has no tenants, and all callers are one.
    pub name: Option<Name>,
    pub account: Arc<Account>,
    pub estimator: Mutex<TokenEstimator>,
}

#[derive(Debug, Clone)]
pub struct Name {
    /// It may have come from a header.
    pub own: Arc<str>,
    /// Its entry in the policy, which is safe as a metric's label.
    pub listed: Arc<str>,
}

impl Tenant {
    pub fn new(name: Option<Name>, account: Arc<Account>) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self { id: TenantId(NEXT.fetch_add(1, Relaxed)), name, account, estimator: Mutex::default() })
    }
}

/// Who made a request, and on what terms.
#[derive(Debug, Clone)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    pub terms: Arc<policy::TenantConfig>,
    pub priority: Priority,
    pub owner: Owner,
}

/// Whose a request's stored state is: its tenant's, or without tenants, its credential's. Every gateway
/// computes the same one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Owner(pub [u8; 32]);

impl Owner {
    pub fn tenant(name: &str) -> Self {
        Self(blake3::keyed_hash(&[0; 32], name.as_bytes()).into())
    }

    pub fn credential(key: &[u8]) -> Self {
        Self(blake3::keyed_hash(&[1; 32], key).into())
    }
}

/// How full a bucket is.
#[derive(Debug, Clone, Copy)]
pub struct Level {
    pub capacity: f64,
    /// Below zero in debt.
    pub remaining: f64,
    pub full_in: Duration,
}

impl Level {
    /// What is left when the capacity changes. More room is there at once, and less makes no debt.
    fn carried_to(self, capacity: f64) -> f64 {
        (self.remaining + (capacity - self.capacity).max(0.0)).min(capacity)
    }
}
