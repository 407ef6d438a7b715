//! Background responses: `background: true` on `/v1/responses`, which the gateway runs itself, on any engine.
//!
//! The engine is sent an ordinary request. The caller sees the gateway's id in place of the engine's.

mod events;
mod run;

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::header;
use serde_json::{Value, json, value::to_raw_value};
use tokio::time::timeout;

pub use self::run::run;
use super::{
    Jobs,
    api::json_reply,
    files, invalid, now,
    storage::{Draft, Part, SizeLimit},
};
use crate::{
    call::{
        Call, Decoded, Handler, Request,
        error::{Code, Error},
        offload,
        reply::Reply,
        tenant::Owner,
    },
    layers::Middleware,
    protocol::{headers, raw_object, request, route::Route},
    store::{JobKind, JobRecord},
};

/// No engine's ids begin so.
pub const ID_PREFIX: &str = "resp_bg_";
/// A response that has not ended by then fails.
const MAX_SECONDS: i64 = 86_400;
const MAX_METADATA_BYTES: usize = 16 << 10;
/// How long a cancellation waits for the response to end.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

/// Takes a request for a background response off the request path, and saves it for the runner.
#[derive(Clone)]
pub struct AcceptBackground {
    /// `None` if the policy lacks `batches`. Such a request then goes to the engine as it is.
    pub jobs: Option<Arc<Jobs>>,
}

impl Middleware for AcceptBackground {
    async fn call(&self, call: Call, next: &impl Handler) -> Result<Reply, Error> {
        match self.jobs.as_ref().filter(|_| call.scan.is_background && call.route == Route::Responses) {
            Some(jobs) => Box::pin(create(jobs, call)).await,
            None => next.handle(call).await,
        }
    }
}

/// Gives a request that follows a background response the id by which the engine knows that.
#[derive(Clone)]
pub struct ResolvePrevious {
    pub jobs: Option<Arc<Jobs>>,
}

impl Middleware<Decoded> for ResolvePrevious {
    async fn call(&self, mut decoded: Decoded, next: &impl Handler<Decoded>) -> Result<Reply, Error> {
        if let Some((jobs, id)) = self.jobs.as_ref().zip(decoded.request.scan.previous_response.as_deref())
            && id.starts_with(ID_PREFIX)
        {
            decoded.request = Arc::new(Box::pin(with_engine_id(jobs, &decoded.request, id)).await?);
        }
        next.handle(decoded).await
    }
}

async fn with_engine_id(jobs: &Jobs, request: &Request, id: &str) -> Result<Request, Error> {
    let engine_id = jobs.storage.find(request.caller.owner, JobKind::Response, id).await?.engine_id;
    let engine_id = engine_id.ok_or_else(|| invalid("the response in `previous_response_id` has not completed"))?;
    let (body, route, mut memory) = (request.body.clone(), request.route, request.buffers.reservation());
    let rewrite = move || {
        let (mut members, id) = (raw_object::of_request(&body)?, to_raw_value(&engine_id).ok()?);
        members.insert("previous_response_id".to_owned(), &id);
        let body = serde_json::to_vec(&members).ok()?;
        Some((request::scan(route, "", &body).ok()?, body))
    };
    let (scan, body) = offload::if_large(request.body.len(), rewrite).await?.ok_or_else(not_an_object)?;
    memory.grow(body.len());
    Ok(Request { body: memory.attach(body.into()), scan, ..request.clone() })
}

async fn create(jobs: &Arc<Jobs>, call: Call) -> Result<Reply, Error> {
    call.timeline.found_route(Route::Jobs);
    jobs.check_room_for_job(&call.caller)?;
    let sent = call.body.clone();
    let split = move || {
        let mut members = raw_object::of_request(&sent).ok_or_else(not_an_object)?;
        members.shift_remove("background");
        if members.get("store").is_some_and(|store| store.get() == "false") {
            return Err(invalid("a background response is stored, so it may not have `store: false`"));
        }
        let metadata =
            members.get("metadata").map(|it| it.get()).filter(|metadata| metadata.len() <= MAX_METADATA_BYTES);
        Ok((
            serde_json::to_vec(&members).unwrap_or_default(),
            metadata.and_then(|metadata| serde_json::from_str::<Value>(metadata).ok()),
        ))
    };
    let (body, metadata) = offload::if_large(call.body.len(), split).await??;
    let (mut record, limit) =
        (jobs.new_record(JobKind::Response, &call.caller, &call.headers), SizeLimit::for_submissions(&jobs.config()));
    let draft = Draft::begin(&jobs.storage, &record, body.len() as u64, limit).await?;
    record.object = json!({
        "id": record.id, "object": "response", "created_at": now(), "status": "queued", "background": true,
        "model": call.target.billed_model(), "output": [], "error": null, "incomplete_details": null, "usage": null,
        "metadata": metadata.unwrap_or_else(|| json!({})), "parallel_tool_calls": true, "tool_choice": "auto", "tools": [],
    });
    jobs.storage.write(&record.id, Part::Content, body.into(), limit).await?;
    if call.scan.stream {
        record.first_event = Some(0);
        jobs.storage.write(&record.id, Part::Events, events::opening(&record.object), limit).await?;
    }
    (record.expires, record.deadline) = (i64::MAX, now() + MAX_SECONDS);
    let shared = jobs.clone();
    let saved = jobs.storage.exclusively(move |_| {
        draft.keep(&record)?;
        shared.add(&record);
        Ok(record)
    });
    let record = saved.await?;
    if call.scan.stream { events::read(jobs, &record, 0).await } else { whole(jobs, record).await }
}

pub async fn get(jobs: &Arc<Jobs>, owner: Owner, id: &str, query: &HashMap<String, String>) -> Result<Reply, Error> {
    let record = jobs.storage.find(owner, JobKind::Response, id).await?;
    if !query.get("stream").is_some_and(|stream| stream.eq_ignore_ascii_case("true")) {
        return whole(jobs, record).await;
    }
    let first = record
        .first_event
        .ok_or_else(|| invalid("only a response that was created with `stream: true` can be streamed"))?;
    let after = query.get("starting_after").map(|after| after.parse::<i64>()).transpose();
    let next = after
        .map_err(|_| invalid("`starting_after` must be a sequence number"))?
        .map_or(0, |after| after.saturating_add(1));
    events::read(jobs, &record, first.max(next.try_into().unwrap_or(0))).await
}

/// One that has ended is returned as it is.
pub async fn cancel(jobs: &Jobs, owner: Owner, id: &str) -> Result<Reply, Error> {
    whole(jobs, end_now(jobs, owner, id).await?).await
}

pub async fn delete(jobs: &Jobs, owner: Owner, id: &str) -> Result<Value, Error> {
    let id = end_now(jobs, owner, id).await?.id;
    let deleted = json!({"id": id, "object": "response", "deleted": true});
    jobs.storage.exclusively(move |storage| storage.delete(&[&id]).map(|()| deleted)).await
}

async fn end_now(jobs: &Jobs, owner: Owner, id: &str) -> Result<JobRecord, Error> {
    jobs.storage.find(owner, JobKind::Response, id).await?;
    if let Some(job) = jobs.open_job(id) {
        job.cancel();
        drop(timeout(CANCEL_TIMEOUT, job.progress.subscribe().wait_for(|progress| progress.has_ended)).await);
    }
    let record = jobs.storage.find(owner, JobKind::Response, id).await?;
    let unsaved =
        || Error::new(Code::Overloaded, "the cancellation could not be saved yet; try again shortly").retry_soon();
    if record.is_open { Err(unsaved()) } else { Ok(record) }
}

async fn whole(jobs: &Jobs, record: JobRecord) -> Result<Reply, Error> {
    if record.is_open {
        return Ok(json_reply(record.object.to_string().into()));
    }
    let mut reply = files::download(jobs.storage.path(&record.id, Part::Answer)).await?;
    reply.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
    Ok(reply)
}

fn not_an_object() -> Error {
    invalid("the body must be a JSON object")
}
