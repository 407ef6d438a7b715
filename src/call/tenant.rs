//! Tenants: a caller's identity, and the state that is kept for it across requests and policy reloads.

mod account;
mod balance;
mod budgets;
mod estimator;
pub mod headroom;
pub mod ratelimit_headers;
mod request_bucket;
mod token_bucket;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::estimator::TokenEstimator;
pub use self::{
    account::Account,
    balance::{AccountBalance, BucketLevel, SavedBalance, SavedBalances, Spending},
    budgets::{Amounts, Levels, LimitExceeded, Prechecked},
    estimator::{RequestShape, SpentTokens, TokenEstimate},
};
use crate::{call::job::JobTicket, policy, policy::Priority};

/// Identifies a tenant within this process. An id is never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TenantId(pub u64);

/// A tenant's budgets and token estimator, shared by all its requests.
#[derive(Debug)]
pub struct Tenant {
    pub id: TenantId,
    /// `None` if the policy has no `tenants`, in which case all callers share this one.
    pub name: Option<TenantName>,
    pub account: Arc<Account>,
    pub estimator: Mutex<TokenEstimator>,
}

/// The two names of a tenant. They differ for an unlisted tenant, which uses the `default` entry.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TenantName {
    /// The tenant's own name. It may come from a request header, so its cardinality is unbounded.
    pub actual: Arc<str>,
    /// The name of its entry in the policy, which is safe to use as a metric label.
    pub listed: Arc<str>,
}

impl Tenant {
    pub fn new(name: Option<TenantName>, account: Arc<Account>) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self { id: TenantId(NEXT.fetch_add(1, Relaxed)), name, account, estimator: Mutex::default() })
    }
}

/// The authenticated sender of a request.
#[derive(Debug, Clone)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    /// The tenant's entry in the policy that the request began under.
    pub settings: Arc<policy::TenantConfig>,
    pub priority: Priority,
    pub owner: Owner,
    pub credential: Option<CredentialName>,
    /// Set if the gateway itself sends the request, for a job that this caller has submitted.
    pub job: Option<Arc<JobTicket>>,
}

impl Caller {
    pub fn is_batch_line(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.is_batch_line)
    }
}

/// Which of its tenant's credentials a caller used, as far as that may be logged.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CredentialName {
    /// The `name` of an API key.
    Key(Arc<str>),
    /// A token's claim, or a name in a client certificate.
    Subject(Arc<str>),
}

/// The scope of stored state, such as cached responses and idempotency keys: a hash of the tenant's name or, without
/// tenants, of the caller's API key. It is part of the shared store's keys, so every gateway must compute the same one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Owner(pub [u8; 32]);

impl Owner {
    pub fn tenant(name: &str) -> Self {
        Self(blake3::keyed_hash(&[0; 32], name.as_bytes()).into())
    }

    pub fn credential(key: &[u8]) -> Self {
        Self(blake3::keyed_hash(&[1; 32], key).into())
    }
}
