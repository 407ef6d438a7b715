//! `server.data_dir`: a SQLite database of one gateway's budgets, usage and jobs. Every call blocks.
//!
//! SQLite is used because its file format will stay readable, and because a write that fails on a full disk leaves the
//! database whole and open. Its rollback journal, unlike a write-ahead log, needs no free space for reading.

mod jobs;

use std::{
    collections::HashMap,
    fs::{self, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use jiff::{Timestamp, civil::Date};
use parking_lot::Mutex;
use rusqlite::{Connection as Database, OptionalExtension, Row, params};

pub use self::jobs::{JobKind, JobQuery, JobRecord, PendingWebhook};
use crate::call::{
    tenant::SavedBalance,
    usage::{UsageKey, UsageTotals},
};

/// Step N takes the format from version N to N + 1. A released step is never changed.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE balances (account TEXT PRIMARY KEY, expires INTEGER NOT NULL, json TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE usage (
        day TEXT, tenant TEXT, key TEXT, model TEXT, pool TEXT,
        requests INTEGER, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
        cache_hits INTEGER, saved_tokens INTEGER, cost TEXT, saved_cost TEXT,
        PRIMARY KEY (day, tenant, key, model, pool)
    ) WITHOUT ROWID;
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY, kind TEXT NOT NULL, owner BLOB NOT NULL, is_open INTEGER NOT NULL, expires INTEGER NOT NULL,
        input TEXT, json TEXT NOT NULL
    );
    CREATE INDEX jobs_by_owner ON jobs (owner, kind, id);
    CREATE INDEX jobs_by_expiry ON jobs (is_open, expires, input);
    CREATE TABLE webhooks (
        id TEXT PRIMARY KEY, tenant TEXT NOT NULL, body TEXT NOT NULL,
        created INTEGER NOT NULL, attempts INTEGER NOT NULL, due INTEGER NOT NULL
    );
    CREATE INDEX webhooks_by_tenant ON webhooks (tenant, due);"];

/// An open data folder, which no other process can open meanwhile.
pub struct DataFolder {
    pub path: PathBuf,
    database: Mutex<Database>,
    _lock: File,
}

impl DataFolder {
    /// Creates the folder if need be, and brings its format up to date.
    pub fn open(path: &Path) -> Result<Self, String> {
        let open = || -> Result<Self, Box<dyn std::error::Error>> {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let lock = File::create(path.join("lock"))?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => Err("another gateway is using it; give each its own")?,
                locked => locked?,
            }
            let mut database = Database::open(path.join("sluicegate.db"))?;
            let version: u32 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
            let steps = MIGRATIONS.get(version as usize..);
            let steps = steps.ok_or_else(|| format!("it has format {version}, which needs a later release"))?;
            for (version, step) in (version + 1..).zip(steps) {
                let transaction = database.transaction()?;
                transaction.execute_batch(step)?;
                transaction.pragma_update(None, "user_version", version)?;
                transaction.commit()?;
            }
            Ok(Self { path: path.to_owned(), database: Mutex::new(database), _lock: lock })
        };
        open().map_err(|error| format!("cannot use `server.data_dir` {}: {error}", path.display()))
    }

    pub fn balances(&self) -> rusqlite::Result<HashMap<String, SavedBalance>> {
        let database = self.database.lock();
        let balance = |row: &Row<'_>| Ok((row.get(0)?, parsed(row, 1, |json| serde_json::from_str(json))?));
        database.prepare("SELECT account, json FROM balances")?.query_map([], balance)?.collect()
    }

    /// Replaces `balances` and adds `usage`, all or nothing.
    pub fn write(
        &self,
        balances: &[(String, SavedBalance)],
        usage: &[(UsageKey, UsageTotals)],
    ) -> rusqlite::Result<()> {
        let mut database = self.database.lock();
        let transaction = database.transaction()?;
        for (account, saved) in balances {
            let row = params![account, saved.expires.as_second(), serde_json::to_string(saved).unwrap_or_default()];
            transaction.prepare_cached("INSERT OR REPLACE INTO balances VALUES (?, ?, ?)")?.execute(row)?;
        }
        for (key, more) in usage {
            let (day, [tenant, key, model, pool]) = (key.day.to_string(), key.names());
            let before = transaction
                .prepare_cached("SELECT * FROM usage WHERE (day, tenant, key, model, pool) = (?, ?, ?, ?, ?)")?
                .query_row([&day, tenant, key, model, pool], totals_in)
                .optional()?;
            let mut totals = before.unwrap_or_default();
            totals.add(more);
            let [requests, input, cached, output, hits, saved] =
                totals.counts().map(|it| i64::try_from(it).unwrap_or(i64::MAX));
            let [cost, saved_cost] = [totals.cost, totals.saved_cost].map(|money| money.to_string());
            transaction
                .prepare_cached("INSERT OR REPLACE INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?
                .execute(params![
                    day, tenant, key, model, pool, requests, input, cached, output, hits, saved, cost, saved_cost
                ])?;
        }
        transaction.commit()
    }

    pub fn usage_of(&self, day: Date) -> rusqlite::Result<Vec<(UsageKey, UsageTotals)>> {
        let database = self.database.lock();
        let names = |row: &Row<'_>| Ok::<_, rusqlite::Error>([row.get(1)?, row.get(2)?, row.get(3)?, row.get(4)?]);
        let entry = |row: &Row<'_>| Ok((UsageKey::new(day, names(row)?), totals_in(row)?));
        database.prepare_cached("SELECT * FROM usage WHERE day = ?")?.query_map([day.to_string()], entry)?.collect()
    }

    /// Deletes the balances that have expired by `now`.
    pub fn prune_balances(&self, now: Timestamp) -> rusqlite::Result<()> {
        self.database.lock().execute("DELETE FROM balances WHERE expires < ?", [now.as_second()]).map(drop)
    }

    /// Deletes the usage from before `first_day`.
    pub fn prune_usage(&self, first_day: Date) -> rusqlite::Result<()> {
        self.database.lock().execute("DELETE FROM usage WHERE day < ?", [first_day.to_string()]).map(drop)
    }
}

fn totals_in(row: &Row<'_>) -> rusqlite::Result<UsageTotals> {
    let counts = [row.get(5)?, row.get(6)?, row.get(7)?, row.get(8)?, row.get(9)?, row.get(10)?].map(i64::unsigned_abs);
    Ok(UsageTotals::new(counts, [parsed(row, 11, str::parse)?, parsed(row, 12, str::parse)?]))
}

fn parsed<T, E: ToString>(row: &Row<'_>, column: usize, parse: impl Fn(&str) -> Result<T, E>) -> rusqlite::Result<T> {
    parse(&row.get::<_, String>(column)?).map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(column, rusqlite::types::Type::Text, error.to_string().into())
    })
}
