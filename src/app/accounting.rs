//! Saves budgets and usage in the background, and reads usage back.
//!
//! Requests only add to totals in memory. So a slow or full disk, or a store that is down, fails none of them: the totals wait
//! until they can be saved.

use std::{collections::HashSet, sync::Arc, time::Duration};

use jiff::{Timestamp, ToSpan, civil::Date};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use super::{App, Snapshot};
use crate::{
    call::{
        tenant::{SavedBalance, SavedBalances},
        usage::{RETENTION_DAYS, UsageKey, UsageLedger, UsageTotals, day_of},
    },
    policy::{Settings, SharedFeature},
    runtime::clock,
    store::{DataFolder, SharedStore, UsageBatch},
};

/// With the time that a write takes, this is the most that a crash loses.
const SAVE_INTERVAL: Duration = Duration::from_millis(500);
/// Short, since callers that name their own tenants can leave an expired balance in the folder for each name.
const BALANCE_PRUNE_INTERVAL: Duration = Duration::from_secs(10);
/// Long, since usage expires by the day, and the ledger is scanned under the lock that requests take.
const USAGE_PRUNE_INTERVAL: Duration = Duration::from_hours(1);
/// The pause between rounds of reading the fleet's spending, and between two accounts.
const MIRROR_INTERVAL: Duration = Duration::from_secs(1);
const MIRROR_PAUSE: Duration = Duration::from_millis(50);
const STORE_TIMEOUT: Duration = Duration::from_secs(5);
/// With nowhere to save it, usage is kept in memory for this month and the last.
const MEMORY_RETENTION_DAYS: u16 = 62;
const STORE_PROBLEM: &str = "the shared store is not answering; `store.problem` in /status says why";

/// One gateway's usage totals and saved balances, and where they are kept.
pub struct Accounting {
    pub ledger: Arc<UsageLedger>,
    pub balances: Arc<SavedBalances>,
    pub folder: Option<Arc<DataFolder>>,
    /// The accounts whose entry in `balances` is not in the folder yet. It is locked while the folder is written.
    unwritten: tokio::sync::Mutex<HashSet<String>>,
    /// It is locked while the store is written.
    unsent: tokio::sync::Mutex<UsageBatch>,
    problems: Mutex<SaveProblems>,
}

/// Why the last write failed, if it did.
#[derive(Clone, Default)]
struct SaveProblems {
    of_folder: Option<String>,
    of_store: Option<String>,
}

/// The `usage` member of `/status`.
#[derive(Debug, Serialize)]
pub struct UsageStatus {
    /// `store`, `data_dir` or `memory`.
    pub kept_in: &'static str,
    /// Why budgets or usage cannot be saved, if they cannot.
    pub problem: Option<String>,
}

impl Accounting {
    /// Opens the policy's data folder, if it has one.
    pub fn open(policy: &Settings) -> Result<Self, String> {
        let folder = policy.server.data_dir.as_deref().map(DataFolder::open).transpose()?.map(Arc::new);
        let balances = folder.as_ref().map(|folder| folder.balances()).transpose();
        let balances = balances.map_err(|error| format!("cannot read the budgets in `server.data_dir`: {error}"))?;
        let (ledger, unwritten, unsent, problems) = Default::default();
        let balances = Arc::new(SavedBalances(Mutex::new(balances.unwrap_or_default())));
        Ok(Self { ledger, balances, folder, unwritten, unsent, problems })
    }

    /// `None` unless usage is counted.
    pub fn status(&self, current: &Snapshot) -> Option<UsageStatus> {
        let SaveProblems { of_folder, of_store } = self.problems.lock().clone();
        let (kept_in, problem) = match (current.store_for(SharedFeature::Usage), &self.folder) {
            (Some(_), _) => ("store", of_folder.or(of_store)),
            (None, Some(_)) => ("data_dir", of_folder),
            (None, None) => ("memory", None),
        };
        current.policy.counts_usage().then_some(UsageStatus { kept_in, problem })
    }

    /// Passes `add` every row of the days from `from` to `to`, for as long as it returns `Ok`.
    pub async fn read_usage(
        &self,
        current: &Snapshot,
        (from, to): (Date, Date),
        mut add: impl FnMut(Vec<(UsageKey, UsageTotals)>) -> Result<(), String>,
    ) -> Result<(), String> {
        let today = day_of(clock::now());
        // Another gateway's clock may be ahead.
        let (first, last) = (from.max(days_before(today, RETENTION_DAYS)), to.min(today.saturating_add(1.day())));
        let days = first.series(1.day()).take_while(|day| *day <= last);
        if let Some(store) = current.store_for(SharedFeature::Usage) {
            self.save_to_store(&store).await?;
            for day in days {
                let rows = timeout(STORE_TIMEOUT, store.usage_of(day)).await;
                add(rows.ok().and_then(Result::ok).ok_or(STORE_PROBLEM)?)?;
            }
            return Ok(());
        }
        for day in days {
            // No row moves from the ledger to the folder meanwhile.
            let _writing = self.unwritten.lock().await;
            if let Some(folder) = self.folder.clone() {
                add(blocking(move || folder.usage_of(day)).await?)?;
            }
            add(self.ledger.unsaved_on(day))?;
        }
        Ok(())
    }

    /// Saves all that has changed.
    pub async fn save(&self, current: &Snapshot) {
        tokio::join!(self.save_to_folder(current), self.save_to_any_store(current));
    }

    /// Logs the usage that could not be saved, so that it can still be billed. For when the gateway stops.
    pub fn log_unsaved(&self, current: &Snapshot) {
        if self.status(current).is_none_or(|status| status.kept_in == "memory") {
            return;
        }
        let in_doubt: Vec<_> = self.unsent.try_lock().iter().flat_map(|batch| batch.unsent()).cloned().collect();
        for (key, totals) in in_doubt.into_iter().chain(self.ledger.take()) {
            let usage = serde_json::json!({"day": key.day, "names": key.names()}).to_string();
            tracing::error!(row = usage, totals = serde_json::to_string(&totals).ok(), "this usage has not been saved");
        }
    }

    async fn save_to_any_store(&self, current: &Snapshot) {
        if let Some(store) = current.store_for(SharedFeature::Usage) {
            drop(self.save_to_store(&store).await);
        }
    }

    async fn save_to_store(&self, store: &SharedStore) -> Result<(), String> {
        let send = async { self.unsent.lock().await.send(store, || self.ledger.take()).await };
        let result =
            timeout(STORE_TIMEOUT, send).await.ok().and_then(Result::ok).ok_or_else(|| STORE_PROBLEM.to_owned());
        self.problems.lock().of_store = result.clone().err();
        result
    }

    async fn save_to_folder(&self, current: &Snapshot) {
        let Some(folder) = self.folder.clone() else { return };
        let (mut unwritten, at, now) = (self.unwritten.lock().await, clock::now(), Instant::now());
        for account in current.tenants.accounts() {
            account.take_changes(now, &mut |name, balance| {
                let (lifetime, mut saved) = (balance.lifetime(), self.balances.0.lock());
                if !lifetime.is_zero() || saved.contains_key(name) {
                    let expires = at.checked_add(lifetime).unwrap_or(Timestamp::MAX);
                    saved.insert(name.to_owned(), SavedBalance { at, expires, balance });
                    unwritten.insert(name.to_owned());
                }
            });
        }
        let balance = |name: &String| Some((name.clone(), self.balances.0.lock().get(name)?.clone()));
        let balances: Vec<_> = unwritten.iter().filter_map(balance).collect();
        // An account is not evicted before its balance expires, so this leaves at most one balance for each live account.
        self.balances.0.lock().retain(|name, saved| {
            let has_expired = saved.expires < at;
            if has_expired {
                unwritten.remove(name);
            }
            !has_expired
        });
        let usage = if current.store_for(SharedFeature::Usage).is_none() { self.ledger.take() } else { Vec::new() };
        if balances.is_empty() && usage.is_empty() {
            return;
        }
        let ledger = self.ledger.clone();
        let result = blocking(move || folder.write(&balances, &usage).inspect_err(|_| ledger.put_back(usage))).await;
        if result.is_ok() {
            unwritten.clear();
        }
        let (problem, known) = (result.err(), &mut self.problems.lock().of_folder);
        if let Some(problem) = problem.as_ref().filter(|_| problem != *known) {
            tracing::error!(problem, "budgets and usage are kept in memory until they can be saved");
        }
        *known = problem;
    }

    /// Deletes expired balances. If that fails, so does the next write, which is reported.
    async fn prune_balances(&self) {
        if let Some(folder) = self.folder.clone() {
            let now = clock::now();
            drop(blocking(move || folder.prune_balances(now)).await);
        }
    }

    /// Forgets the usage of days that are past their retention.
    async fn prune_usage(&self, current: &Snapshot) {
        let is_saved = self.folder.is_some() || current.store_for(SharedFeature::Usage).is_some();
        let first_day =
            days_before(day_of(clock::now()), if is_saved { RETENTION_DAYS } else { MEMORY_RETENTION_DAYS });
        self.ledger.forget_before(first_day);
        if let Some(folder) = self.folder.clone() {
            drop(blocking(move || folder.prune_usage(first_day)).await);
        }
    }
}

impl App {
    /// Saves at intervals, for as long as the policy counts usage or there is a data folder.
    pub(super) async fn run_accounting(self: Arc<Self>) {
        // Apart, so that a store which hangs does not delay the folder.
        let accounting = &self.accounting;
        tokio::join!(
            self.repeat(SAVE_INTERVAL, |current| async move { accounting.save_to_folder(&current).await }),
            self.repeat(SAVE_INTERVAL, |current| async move { accounting.save_to_any_store(&current).await }),
            self.repeat(MIRROR_INTERVAL, mirror_costs),
            self.repeat(BALANCE_PRUNE_INTERVAL, |_| accounting.prune_balances()),
            self.repeat(USAGE_PRUNE_INTERVAL, |current| async move { accounting.prune_usage(&current).await }),
        );
    }

    async fn repeat<F: Future<Output = ()>>(&self, interval: Duration, work: impl Fn(Arc<Snapshot>) -> F) {
        let mut snapshots = self.current.subscribe();
        let is_needed = |current: &Arc<Snapshot>| self.accounting.folder.is_some() || current.policy.counts_usage();
        while snapshots.wait_for(is_needed).await.is_ok() {
            work(self.current()).await;
            sleep(interval).await;
        }
    }
}

/// Reads the fleet's spending, so that this gateway shows it and goes on from it in an outage, even for a tenant that has
/// called only others.
async fn mirror_costs(current: Arc<Snapshot>) {
    let Some(store) = current.store_for(SharedFeature::Budgets) else { return };
    for account in current
        .tenants
        .accounts()
        .into_iter()
        .flat_map(|account| account.scoped_accounts().into_iter().chain([account]))
    {
        if let Some(limits) = account.limits().filter(|limits| !limits.cost.is_empty()) {
            // What this gateway has yet to tell the store would be overwritten.
            if store.is_settled() && store.mirror_cost(&account, limits).await.is_err() {
                return;
            }
            sleep(MIRROR_PAUSE).await;
        }
    }
}

fn days_before(day: Date, days: u16) -> Date {
    day.saturating_sub(i32::from(days).days())
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> rusqlite::Result<T> + Send + 'static) -> Result<T, String> {
    let result = spawn_blocking(work).await.map_err(|error| error.to_string())?;
    result.map_err(|error| format!("`server.data_dir`: {error}"))
}
