//! The Batch API: creating and cancelling a batch.
//!
//! ```text
//! validating --> in_progress --> finalizing --> completed
//!     |               |--> expired
//!     |--> failed     '--> cancelling --> cancelled
//! ```

pub mod input;
mod results;
mod run;

use std::{sync::Arc, time::Duration};

use indexmap::IndexMap;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

pub use self::run::run;
use super::{Jobs, invalid, now, open_job::RequestCounts, storage::SizeLimit};
use crate::{
    call::{
        Authenticated, UploadPace,
        error::{Code, Error},
        tenant::Owner,
    },
    policy::units::Time,
    protocol::json::strip_bom,
    store::{JobKind, JobRecord},
};

const ENDPOINTS: [&str; 5] =
    ["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages"];
const MAX_REQUEST_BYTES: usize = 64 << 10;
const MAX_WINDOW: Duration = Duration::from_hours(30 * 24);
/// OpenAI's limits on `metadata`: the pairs, and the characters of a key and of a value.
const MAX_METADATA: (usize, usize, usize) = (16, 64, 512);

struct NewBatch {
    input_file_id: String,
    endpoint: String,
    completion_window: Option<String>,
    metadata: Option<IndexMap<String, String>>,
    output_expires_after: Option<ExpiresAfter>,
}

#[derive(Deserialize)]
struct ExpiresAfter {
    seconds: std::num::NonZeroU32,
}

impl NewBatch {
    fn parse(body: &[u8]) -> Result<Self, Error> {
        fn member<T: DeserializeOwned>(body: &Value, name: &str, expected: &str) -> Result<T, Error> {
            T::deserialize(&body[name]).map_err(|_| invalid(format!("`{name}` must be {expected}")))
        }
        let body = serde_json::from_slice(strip_bom(body))
            .map_err(|error| invalid(format!("the body is not JSON: {error}")))?;
        Ok(Self {
            input_file_id: member(&body, "input_file_id", "the id of a file")?,
            endpoint: member(&body, "endpoint", "a path, such as \"/v1/chat/completions\"")?,
            completion_window: member(&body, "completion_window", "a duration, such as \"24h\"")?,
            metadata: member(&body, "metadata", "an object whose values are strings")?,
            output_expires_after: member(&body, "output_expires_after", "an object with `seconds`")?,
        })
    }
}

pub async fn create(jobs: &Arc<Jobs>, Authenticated { mut inbound, caller }: Authenticated) -> Result<Value, Error> {
    let (mut body, mut pace) = (Vec::new(), UploadPace::default());
    while let Some(chunk) = pace.next(&mut inbound.body).await? {
        if body.len() + chunk.len() > MAX_REQUEST_BYTES {
            return Err(Error::new(
                Code::BodyTooLarge,
                "a batch's own request may have at most 64 KiB; its lines go in a file",
            ));
        }
        body.extend_from_slice(&chunk);
    }
    let new = NewBatch::parse(&body)?;
    if !ENDPOINTS.contains(&&*new.endpoint) {
        return Err(invalid(format!("`endpoint` must be one of {}", ENDPOINTS.join(", "))));
    }
    let window = new.completion_window.as_deref().unwrap_or("24h");
    let length = window
        .parse()
        .ok()
        .map(|Time(length)| length)
        .filter(|length| (Duration::from_secs(1)..=MAX_WINDOW).contains(length) && window.len() <= 32);
    let length =
        length.ok_or_else(|| invalid("`completion_window` must be a duration from `1s` to `30d`, such as `24h`"))?;
    let (pairs, key_length, value_length) = MAX_METADATA;
    let is_too_long =
        |(key, value): (&String, &String)| key.chars().count() > key_length || value.chars().count() > value_length;
    if new.metadata.as_ref().is_some_and(|metadata| metadata.len() > pairs || metadata.iter().any(is_too_long)) {
        return Err(invalid(format!(
            "`metadata` may have {pairs} pairs, with keys of {key_length} characters and values of {value_length}"
        )));
    }
    jobs.check_room_for_job(&caller)?;
    let mut record = jobs.new_record(JobKind::Batch, &caller, &inbound.head.headers);
    (record.expires, record.deadline) = (i64::MAX, now() + length.as_secs().cast_signed());
    record.output_retention = new.output_expires_after.map(|after| after.seconds.get().into());
    record.object = json!({
        "id": record.id, "object": "batch", "endpoint": new.endpoint, "errors": null, "input_file_id": new.input_file_id,
        "completion_window": window, "status": "validating", "output_file_id": null, "error_file_id": null,
        "created_at": now(), "in_progress_at": null, "expires_at": record.deadline, "finalizing_at": null, "completed_at": null,
        "failed_at": null, "expired_at": null, "cancelling_at": null, "cancelled_at": null,
        "request_counts": RequestCounts::default(), "metadata": new.metadata,
    });
    let (shared, limit) = (jobs.clone(), SizeLimit::for_submissions(&jobs.config()));
    let saved = jobs.storage.exclusively(move |storage| {
        if storage.find_now(caller.owner, JobKind::File, &new.input_file_id)?.object["purpose"] != "batch" {
            return Err(invalid("`input_file_id` must be a file that was uploaded, and not one of results"));
        }
        storage.insert(&record, 0, limit)?;
        shared.add(&record);
        Ok(record.object)
    });
    saved.await
}

/// What the API shows of a record. A batch that is running has got further than its record says.
pub fn current(jobs: &Jobs, JobRecord { id, is_open, mut object, .. }: JobRecord) -> Value {
    if let Some(job) = jobs.open_job(&id).filter(|_| is_open && object["status"] != "validating") {
        object["request_counts"] = json!(job.progress.borrow().counts);
    }
    object
}

/// Cancelling again changes nothing.
pub async fn cancel(jobs: &Arc<Jobs>, owner: Owner, id: &str) -> Result<Value, Error> {
    let (shared, id) = (jobs.clone(), id.to_owned());
    let cancelled = jobs.storage.exclusively(move |storage| {
        let mut record = storage.find_now(owner, JobKind::Batch, &id)?;
        match record.object["status"].as_str().unwrap_or_default() {
            "cancelling" | "cancelled" => {}
            "validating" | "in_progress" => {
                set_status(&mut record, "cancelling");
                storage.folder.save_jobs(&[&record], &[])?;
                shared.open_job(&id).inspect(|job| job.cancel());
            }
            status => return Err(invalid(format!("the batch is already {status}, and cannot be cancelled"))),
        }
        Ok(record)
    });
    Ok(current(jobs, cancelled.await?))
}

fn set_status(record: &mut JobRecord, status: &str) {
    (record.object["status"], record.object[format!("{status}_at")]) = (status.into(), now().into());
}
