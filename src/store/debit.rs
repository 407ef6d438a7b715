//! What a request takes from one account, wherever that account's budgets are kept.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    SharedStore, detached,
    prepaid::{Prepaid, SharedAccount},
};
use crate::call::{
    error::Error,
    tenant::{Account, Amounts, Levels, Prechecked, headroom, ratelimit_headers},
};

/// Amounts that are set aside from an account. Dropping it refunds whatever was not `spent`.
pub struct Debit {
    pub account: Arc<Account>,
    pub levels: Levels,
    pub taken: Amounts,
    pub spent: Amounts,
    shared: Option<Box<Prepaid>>,
}

impl Debit {
    /// `store` is `None` unless budgets are shared with other gateways.
    pub async fn take(
        account: &Arc<Account>,
        amounts: Amounts,
        store: Option<&Arc<SharedStore>>,
    ) -> Result<Self, Error> {
        let limits = store
            .and_then(|_| account.limits())
            .filter(|limits| amounts != Amounts::REQUEST || !limits.requests.is_empty() || limits.concurrent.is_some());
        let shared = match store.zip(limits) {
            Some((store, limits)) => {
                let account = SharedAccount { store: store.clone(), local: account.clone(), limits };
                Some(Box::pin(detached(account.take(amounts))).await?)
            }
            None => None,
        };
        let checked = shared.as_ref().map_or_else(Prechecked::default, |paid| paid.checked);
        let levels = account
            .take(amounts, checked, Instant::now())
            .map_err(|exceeded| ratelimit_headers::refusal(exceeded, &account.limits().unwrap_or_default()))?;
        Ok(Self { account: account.clone(), levels, taken: amounts, spent: Amounts::default(), shared })
    }

    /// Refuses a line of a batch that has left too little [`headroom`] in the account.
    pub fn leave_headroom(&self) -> Result<(), Error> {
        headroom::check(&self.account, &self.levels, self.taken)
    }

    /// Spends the request and frees its concurrency permit, while the tokens and the cost stay set aside.
    pub fn end_request(&mut self) {
        if std::mem::take(&mut self.taken.request) {
            self.account.settle(Amounts::REQUEST, Amounts::REQUEST);
            self.shared.iter_mut().for_each(|paid| paid.end_request());
        }
    }
}

impl Drop for Debit {
    fn drop(&mut self) {
        self.account.settle(self.taken, self.spent);
        if let Some(paid) = &mut self.shared {
            paid.spent = self.spent;
        }
    }
}
