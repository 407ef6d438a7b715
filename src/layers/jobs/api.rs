//! The routes of files, batches and background responses, which the gateway answers itself.

use std::{
    collections::HashMap,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream::BoxStream};
use http::{Method, Uri, header};
use serde_json::{Value, json};

use super::{Jobs, batch, files, invalid, now, response};
use crate::{
    call::{
        Authenticated, Handler,
        error::{Code, Error},
        reply::{BodySource, BodyStep, Progress, Reply, ReplyBody, StreamFailure},
        tenant::Owner,
    },
    layers::Middleware,
    protocol::{
        headers,
        route::{self, Dialect, Route},
    },
    store::{JobKind, JobQuery},
};

#[derive(Clone)]
pub struct ServeJobs {
    /// `None` unless the policy has `batches`.
    pub jobs: Option<Arc<Jobs>>,
}

impl Middleware<Authenticated> for ServeJobs {
    async fn call(&self, request: Authenticated, next: &impl Handler<Authenticated>) -> Result<Reply, Error> {
        let is_ours = || {
            route::response_id(request.inbound.head.uri.path()).is_some_and(|id| id.starts_with(response::ID_PREFIX))
        };
        match &self.jobs {
            Some(jobs) if request.inbound.route == Route::Jobs || is_ours() => Box::pin(serve(jobs, request)).await,
            None if request.inbound.route == Route::Jobs => Err(Error::new(
                Code::UnknownRoute,
                "`batches` takes effect when the gateway is restarted with its `server.data_dir`",
            )),
            _ => next.handle(request).await,
        }
    }
}

async fn serve(jobs: &Arc<Jobs>, request: Authenticated) -> Result<Reply, Error> {
    let (head, owner) = (&request.inbound.head, request.caller.owner);
    let (method, uri) = (head.method.clone(), head.uri.clone());
    let segments: Vec<&str> = uri.path().trim_end_matches('/').split('/').skip(2).collect();
    let object = match (&method, &segments[..]) {
        (&Method::POST, ["files"]) => files::upload(jobs, request).await?,
        (&Method::GET, ["files"]) => list(jobs, owner, JobKind::File, &uri).await?,
        (&Method::GET, ["files", id]) => jobs.storage.find(owner, JobKind::File, id).await?.object,
        (&Method::GET, ["files", id, "content"]) => return files::content(jobs, owner, id).await,
        (&Method::DELETE, ["files", id]) => files::delete(jobs, owner, id).await?,
        (&Method::POST, ["batches"]) => batch::create(jobs, request).await?,
        (&Method::GET, ["batches"]) => list(jobs, owner, JobKind::Batch, &uri).await?,
        (&Method::GET, ["batches", id]) => batch::current(jobs, jobs.storage.find(owner, JobKind::Batch, id).await?),
        (&Method::POST, ["batches", id, "cancel"]) => batch::cancel(jobs, owner, id).await?,
        (&Method::GET, ["responses", id]) => return response::get(jobs, owner, id, &parameters(&uri)).await,
        (&Method::POST, ["responses", id, "cancel"]) => return response::cancel(jobs, owner, id).await,
        (&Method::DELETE, ["responses", id]) => response::delete(jobs, owner, id).await?,
        _ => {
            let message =
                format!("{method} {:.200} is not a route of files, batches or background responses", uri.path());
            return Err(Error::new(Code::UnknownRoute, message));
        }
    };
    Ok(json_reply(object.to_string().into()))
}

fn parameters(uri: &Uri) -> HashMap<String, String> {
    form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
        .into_owned()
        .filter(|(_, value)| !value.is_empty())
        .collect()
}

async fn list(jobs: &Arc<Jobs>, owner: Owner, kind: JobKind, uri: &Uri) -> Result<Value, Error> {
    let (mut query, (default_limit, max_limit)) =
        (parameters(uri), if kind == JobKind::File { (10_000, 10_000) } else { (20, 100) });
    let limit = query
        .get("limit")
        .map_or(Some(default_limit), |limit| limit.parse().ok().filter(|it| (1..=max_limit).contains(it)));
    let limit: u32 = limit.ok_or_else(|| invalid(format!("`limit` must be from 1 to {max_limit}")))?;
    let is_ascending = match query.get("order").map(String::as_str) {
        Some("asc") => true,
        Some("desc") | None => false,
        Some(_) => return Err(invalid("`order` must be `asc` or `desc`")),
    };
    let (purpose, after) = (query.remove("purpose"), query.remove("after"));
    let page = jobs.storage.exclusively(move |storage| {
        Ok(storage
            .folder
            .list_jobs(&JobQuery { owner, kind, purpose, after, is_ascending, limit: limit + 1 }, now())?)
    });
    let mut data: Vec<_> = page.await?.into_iter().map(|record| batch::current(jobs, record)).collect();
    let has_more = data.len() > limit as usize;
    data.truncate(limit as usize);
    let [first_id, last_id] = [data.first(), data.last()].map(|object| object.map(|object| object["id"].clone()));
    Ok(json!({"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": has_more}))
}

pub fn json_reply(json: Bytes) -> Reply {
    let mut reply = Reply::new(ReplyBody::whole(json, Progress::default()));
    reply.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
    reply
}

/// A reply that is read from disk as its caller takes it. With a `length` it is a file, and without one a stream of events.
pub fn streamed_reply(chunks: impl Stream<Item = Result<Bytes, Error>> + Send + 'static, length: Option<u64>) -> Reply {
    Reply::new(ReplyBody::from_source(
        Box::new(DiskBody { chunks: chunks.boxed(), remaining: length }),
        Progress::default(),
    ))
}

struct DiskBody {
    chunks: BoxStream<'static, Result<Bytes, Error>>,
    remaining: Option<u64>,
}

impl BodySource for DiskBody {
    fn poll_step(&mut self, _: &mut Progress, cx: &mut Context<'_>) -> Poll<BodyStep> {
        self.chunks.poll_next_unpin(cx).map(|chunk| match chunk {
            Some(Ok(bytes)) => {
                self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(bytes.len() as u64));
                BodyStep { bytes, end: (self.remaining == Some(0)).then_some(Ok(())) }
            }
            Some(Err(error)) => {
                let dialect = self.remaining.is_none().then_some(Dialect::Responses);
                BodyStep { bytes: Bytes::new(), end: Some(Err(StreamFailure::with_event(error, dialect))) }
            }
            None => BodyStep { bytes: Bytes::new(), end: Some(Ok(())) },
        })
    }

    fn remaining(&self) -> Option<u64> {
        self.remaining
    }
}
