//! The records of files, batches and background responses, and the webhooks that are still to be delivered.

use rusqlite::{OptionalExtension, Params, params};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{DataFolder, parsed};
use crate::call::{job::JobOrigin, tenant::Owner};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobKind {
    File,
    Batch,
    Response,
}

impl JobKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Batch => "batch",
            Self::Response => "response",
        }
    }
}

/// The field names are part of the data folder's format. Times are in Unix seconds.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobRecord {
    /// Ids of one kind sort in the order in which they were made.
    pub id: String,
    pub kind: JobKind,
    pub origin: JobOrigin,
    /// A job that has not ended, or content that is still being written. It is never deleted.
    pub is_open: bool,
    /// From then on callers cannot see it. It is 0 while its content is being written.
    pub expires: i64,
    /// When it ends if it has not by itself.
    #[serde(default)]
    pub deadline: i64,
    /// What the API shows of it.
    pub object: Value,
    /// For a batch, the seconds to keep its results for, if its caller has asked for less than `retention`.
    #[serde(default)]
    pub output_retention: Option<i64>,
    /// For a response that is streamed, the sequence number at which its last generation begins.
    #[serde(default)]
    pub first_event: Option<u64>,
    /// For a response, the id by which its engine knows it.
    #[serde(default)]
    pub engine_id: Option<String>,
}

/// An event that its webhook has not accepted yet. `created` and `due` are in Unix seconds.
#[derive(Debug, Clone)]
pub struct PendingWebhook {
    pub id: String,
    /// The name of the tenant's entry in the policy.
    pub tenant: String,
    pub body: String,
    pub created: i64,
    pub attempts: u32,
    pub due: i64,
}

impl DataFolder {
    /// Inserts or replaces all of them, or none.
    pub fn save_jobs(&self, records: &[&JobRecord], webhooks: &[PendingWebhook]) -> rusqlite::Result<()> {
        let mut database = self.database.lock();
        let transaction = database.transaction()?;
        for record in records {
            let JobRecord { id, kind, origin, is_open, expires, .. } = record;
            let row = params![
                id,
                kind.name(),
                origin.owner.0,
                is_open,
                expires,
                serde_json::to_string(record).unwrap_or_default()
            ];
            transaction.prepare_cached("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)")?.execute(row)?;
        }
        for PendingWebhook { id, tenant, body, created, attempts, due } in webhooks {
            let row = params![id, tenant, body, created, attempts, due];
            transaction.prepare_cached("INSERT OR REPLACE INTO webhooks VALUES (?, ?, ?, ?, ?, ?)")?.execute(row)?;
        }
        transaction.commit()
    }

    pub fn job(&self, id: &str) -> rusqlite::Result<Option<JobRecord>> {
        Ok(self.jobs_where("id = ?", [id])?.pop())
    }

    pub fn open_jobs(&self) -> rusqlite::Result<Vec<JobRecord>> {
        self.jobs_where("is_open = 1 ORDER BY id", [])
    }

    /// Up to `limit` of an owner's records that have not expired by `now`, in the order of their ids from `after`.
    pub fn list_jobs(
        &self,
        (owner, kind, purpose): (Owner, JobKind, Option<&str>),
        (after, is_ascending, limit): (Option<&str>, bool, u32),
        now: i64,
    ) -> rusqlite::Result<Vec<JobRecord>> {
        let (comparison, order, start) = if is_ascending { (">", "ASC", "") } else { ("<", "DESC", "~") };
        let condition = format!(
            "owner = ?1 AND kind = ?2 AND id {comparison} ?3 AND +expires > ?4
            AND (?5 IS NULL OR json ->> '$.object.purpose' = ?5) ORDER BY id {order} LIMIT ?6"
        );
        self.jobs_where(&condition, params![owner.0, kind.name(), after.unwrap_or(start), now, purpose, limit])
    }

    /// Some of the records that have expired by `now`, but for the input of a batch that is open.
    pub fn expired_jobs(&self, now: i64) -> rusqlite::Result<Vec<JobRecord>> {
        self.jobs_where(&format!("is_open = 0 AND expires <= ? AND id NOT IN ({OPEN_INPUTS}) LIMIT 200"), [now])
    }

    pub fn is_open_input(&self, file_id: &str) -> rusqlite::Result<bool> {
        self.database.lock().query_row(&format!("SELECT ? IN ({OPEN_INPUTS})"), [file_id], |row| row.get(0))
    }

    pub fn count_jobs(&self) -> rusqlite::Result<u32> {
        self.database.lock().query_row("SELECT count(*) FROM jobs", [], |row| row.get(0))
    }

    pub fn delete_jobs(&self, ids: &[&str]) -> rusqlite::Result<usize> {
        self.delete_from("jobs", ids)
    }

    pub fn delete_webhooks(&self, ids: &[&str]) -> rusqlite::Result<usize> {
        self.delete_from("webhooks", ids)
    }

    /// Up to `limit` of those that are due by `now`. Those with the fewest attempts come first, so that a receiver which is
    /// down does not delay the others.
    pub fn due_webhooks(&self, now: i64, limit: u32) -> rusqlite::Result<Vec<PendingWebhook>> {
        let database = self.database.lock();
        let mut query =
            database.prepare_cached("SELECT * FROM webhooks WHERE due <= ? ORDER BY attempts, due LIMIT ?")?;
        let webhook = |row: &rusqlite::Row<'_>| {
            let (id, tenant, body, created, attempts, due) = row.try_into()?;
            Ok(PendingWebhook { id, tenant, body, created, attempts, due })
        };
        query.query_map(params![now, limit], webhook)?.collect()
    }

    /// How many there are, and when the next is due.
    pub fn pending_webhooks(&self) -> rusqlite::Result<(u32, Option<i64>)> {
        let pending =
            self.database.lock().query_row("SELECT count(*), min(due) FROM webhooks", [], |row| row.try_into());
        Ok(pending.optional()?.unwrap_or_default())
    }

    fn jobs_where(&self, condition: &str, parameters: impl Params) -> rusqlite::Result<Vec<JobRecord>> {
        let database = self.database.lock();
        let mut query = database.prepare_cached(&format!("SELECT json FROM jobs WHERE {condition}"))?;
        query.query_map(parameters, |row| parsed(row, 0, |json| serde_json::from_str(json)))?.collect()
    }

    fn delete_from(&self, table: &str, ids: &[&str]) -> rusqlite::Result<usize> {
        let statement = format!("DELETE FROM {table} WHERE id IN (SELECT value FROM json_each(?))");
        self.database.lock().execute(&statement, [serde_json::json!(ids).to_string()])
    }
}

const OPEN_INPUTS: &str = "SELECT json ->> '$.object.input_file_id' FROM jobs WHERE is_open = 1 AND kind = 'batch'";
