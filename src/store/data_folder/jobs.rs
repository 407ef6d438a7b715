//! The records of files, batches and background responses, and the webhooks that are still to be delivered.

use rusqlite::{Params, params};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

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
    /// From then on callers cannot see it. It is 0 while its content is being written, and `i64::MAX` while it is an open job.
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

impl JobRecord {
    /// What it counts against `max_size`. That is never very little, so that the number of records has a bound too.
    pub fn stored_bytes(&self) -> u64 {
        serde_json::to_vec(self).map_or(0, |json| json.len() as u64).max(4096)
    }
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

/// One page of an owner's records, in the order of their ids.
pub struct JobQuery {
    pub owner: Owner,
    pub kind: JobKind,
    /// Only files with this purpose.
    pub purpose: Option<String>,
    /// The last id of the page before.
    pub after: Option<String>,
    pub is_ascending: bool,
    pub limit: u32,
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
                record.object["input_file_id"].as_str(),
                serde_json::to_string(record).unwrap_or_default()
            ];
            transaction.prepare_cached("INSERT OR REPLACE INTO jobs VALUES (?, ?,  ?, ?, ?, ?, ?)")?.execute(row)?;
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

    /// The records that `query` asks for, among those that have not expired by `now`.
    pub fn list_jobs(&self, query: &JobQuery, now: i64) -> rusqlite::Result<Vec<JobRecord>> {
        let JobQuery { owner, kind, purpose, after, is_ascending, limit } = query;
        let (comparison, order, start) = if *is_ascending { (">", "ASC", "") } else { ("<", "DESC", "~") };
        let condition = format!(
            "owner = ?1 AND kind = ?2 AND id {comparison} ?3 AND +expires > ?4
            AND (?5 IS NULL OR json ->> '$.object.purpose' = ?5) ORDER BY id {order} LIMIT ?6"
        );
        self.jobs_where(
            &condition,
            params![owner.0, kind.name(), after.as_deref().unwrap_or(start), now, purpose, limit],
        )
    }

    /// Some of the records that have expired by `now`, but for the input of a batch that is open.
    pub fn expired_jobs(&self, now: i64) -> rusqlite::Result<Vec<JobRecord>> {
        self.jobs_where(&format!("is_open = 0 AND expires <= ? AND id NOT IN ({OPEN_INPUTS}) LIMIT 200"), [now])
    }

    pub fn is_open_input(&self, file_id: &str) -> rusqlite::Result<bool> {
        self.database.lock().query_row(&format!("SELECT ? IN ({OPEN_INPUTS})"), [file_id], |row| row.get(0))
    }

    /// What all the records count against `max_size`.
    pub fn record_bytes(&self) -> rusqlite::Result<u64> {
        let sum = format!("SELECT coalesce(sum({RECORD_BYTES}), 0) FROM jobs");
        self.database.lock().query_row(&sum, [], |row| row.get(0)).map(i64::unsigned_abs)
    }

    /// Returns what they had counted against `max_size`.
    pub fn delete_jobs(&self, ids: &[&str]) -> rusqlite::Result<u64> {
        let database = self.database.lock();
        let mut delete = database.prepare_cached(&format!(
            "DELETE FROM jobs WHERE id IN (SELECT value FROM json_each(?)) RETURNING {RECORD_BYTES}"
        ))?;
        delete.query_map([json!(ids).to_string()], |row| row.get(0).map(i64::unsigned_abs))?.sum()
    }

    pub fn delete_webhooks(&self, ids: &[String]) -> rusqlite::Result<usize> {
        self.database
            .lock()
            .execute("DELETE FROM webhooks WHERE id IN (SELECT value FROM json_each(?))", [json!(ids).to_string()])
    }

    /// Deletes those of a tenant's that have failed and were made before `oldest`, and all but its `newest`.
    pub fn abandon_webhooks(&self, tenant: &str, oldest: i64, newest: u32) -> rusqlite::Result<usize> {
        let delete = "DELETE FROM webhooks WHERE tenant = ?1 AND (created < ?2 AND attempts > 0
            OR id <= (SELECT id FROM webhooks WHERE tenant = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?3))";
        self.database.lock().execute(delete, params![tenant, oldest, newest])
    }

    /// Up to `limit` of a tenant's that are due by `now`, the longest overdue first.
    pub fn due_webhooks(&self, tenant: &str, now: i64, limit: u32) -> rusqlite::Result<Vec<PendingWebhook>> {
        let database = self.database.lock();
        let mut query =
            database.prepare_cached("SELECT * FROM webhooks WHERE tenant = ? AND due <= ? ORDER BY due LIMIT ?")?;
        let webhook = |row: &rusqlite::Row<'_>| {
            let (id, tenant, body, created, attempts, due) = row.try_into()?;
            Ok(PendingWebhook { id, tenant, body, created, attempts, due })
        };
        query.query_map(params![tenant, now, limit], webhook)?.collect()
    }

    /// Each tenant that has any, with how many, and when its next is due.
    pub fn pending_webhooks(&self) -> rusqlite::Result<Vec<(String, u32, i64)>> {
        let database = self.database.lock();
        let mut query = database.prepare_cached("SELECT tenant, count(*), min(due) FROM webhooks GROUP BY tenant")?;
        query.query_map([], |row| row.try_into())?.collect()
    }

    fn jobs_where(&self, condition: &str, parameters: impl Params) -> rusqlite::Result<Vec<JobRecord>> {
        let database = self.database.lock();
        let mut query = database.prepare_cached(&format!("SELECT json FROM jobs WHERE {condition}"))?;
        query.query_map(parameters, |row| parsed(row, 0, |json| serde_json::from_str(json)))?.collect()
    }
}

const OPEN_INPUTS: &str = "SELECT input FROM jobs WHERE is_open = 1 AND input IS NOT NULL";
/// The same as [`JobRecord::stored_bytes`].
const RECORD_BYTES: &str = "max(4096, octet_length(json))";
