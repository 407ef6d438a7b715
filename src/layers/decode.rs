//! Reads a request's body, and makes of it the `Call` that the layers below work with.

mod hints;
mod pools;
mod upload;

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderMap, header};
use tokio::time::Instant;
use tower::{Service, ServiceExt};

use crate::{
    call,
    call::{
        Answer, Attempts, Call, Identified, Inbound, Request,
        backend::ModelId,
        buffers::{BufferBudget, Buffers},
        error::{Code, Error},
        offload,
        reply::{Deadline, Reply},
        response_owners::ResponseOwners,
        tenant::TokenEstimate,
        timeline::{Asked, Purpose, Receipt},
    },
    policy::units::{Count, Time},
    protocol::{
        headers, query, request,
        request::ScannedRequest,
        route::{REALTIME, Route},
    },
};

#[derive(Clone)]
pub struct Decode<S> {
    inner: S,
    buffers: Arc<Buffers>,
    custody: Arc<ResponseOwners>,
}

impl<S> Decode<S> {
    pub fn new(inner: S, buffers: Arc<Buffers>, custody: Arc<ResponseOwners>) -> Self {
        Self { inner, buffers, custody }
    }
}

impl<S> Service<Identified> for Decode<S>
where
    S: Service<Call, Response = Reply, Error = Error, Future = Answer> + Clone + Send + 'static,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    /// The inner service is readied once there is a call to give it.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Identified) -> Answer {
        let Self { inner, buffers, custody } = self.clone();
        Box::pin(async move { inner.oneshot(decode(request, buffers, &custody).await?).await })
    }
}

async fn decode(
    Identified { inbound, policy, caller }: Identified,
    buffers: Arc<Buffers>,
    custody: &ResponseOwners,
) -> Result<Call, Error> {
    let Inbound { mut head, mut upload, route, timeline } = inbound;
    timeline.record().receipt = Receipt::Reading;
    let timeout = headers::text(&head.headers, &headers::TIMEOUT).map(str::parse::<Time>).transpose();
    let timeout = timeout.map_err(|problem| invalid(format!("x-sluicegate-timeout: {problem}")))?;
    let attempts = headers::text(&head.headers, &headers::ATTEMPTS).map(str::parse::<Count>).transpose();
    let attempts = attempts.map_err(|problem| invalid(format!("x-sluicegate-attempts: {problem}")))?;
    if headers::text(&head.headers, &header::CONTENT_ENCODING)
        .is_some_and(|coding| !coding.eq_ignore_ascii_case("identity"))
    {
        return Err(invalid("a compressed request body cannot be routed; send it without Content-Encoding".to_owned()));
    }

    let allowance = BufferBudget { buffers, max_bytes: policy.server.max_buffered.0 };
    let body = upload::read(&mut upload, &allowance, &policy.server).await?;
    let mut scan = scan(route, &head.headers, &body).await?;
    let is_realtime = head.uri.path() == REALTIME;
    // `Upgrade` belongs to the last hop, and may be gone by now.
    let wants_socket = is_realtime && head.headers.contains_key(header::SEC_WEBSOCKET_KEY);
    let queried = if is_realtime { query::model(&head.uri).map_err(invalid)? } else { None };
    let named = if is_realtime { queried.as_deref() } else { scan.model.as_ref().map(|model| model.name.as_str()) };
    let model = named.map(|name| policy.resolve(name));
    let held = custody.find(&caller, head.uri.path(), &scan)?;
    let holding = held.as_ref().and_then(|held| policy.pools.get_key_value(&held.pool));
    let (pool_name, pool) = match holding.filter(|(name, _)| model.is_none() && caller.settings.may_use_pool(name)) {
        Some(holding) => holding,
        None => pools::find(&policy, &caller.settings, route, model)?,
    };
    pools::permit(&caller.settings, pool_name, named.zip(model), body.is_empty() && !is_realtime)?;
    if let Some(control) = scan.engine_control.as_ref().filter(|_| !pool.trust_callers) {
        return Err(invalid(format!("`{control}` controls the engine itself, and needs a pool with `trust_callers`")));
    }

    let total = pool.timeouts.total.0;
    let allowed = timeout.map_or(total, |timeout| timeout.0.min(total));
    let deadline = Deadline { at: upload.started() + allowed, by_caller: allowed < total };
    upload.expect_reading(pool.timeouts.idle.0, deadline.at);
    // The gateway has to be able to read an answer.
    headers::strip_hop_by_hop(&mut head.headers, |name| name == header::ACCEPT_ENCODING && route.is_parsed());

    // Room for those that each attempt adds.
    head.headers.reserve(5);
    let asked = Asked {
        pool: pool_name.clone(),
        model: model.map(str::to_owned),
        stream: scan.stream,
        max_tokens: scan.max_tokens,
        temperature: scan.temperature,
    };
    let mut record = timeline.record();
    (record.receipt, record.asked) = (Receipt::Done(Instant::now()), Some(asked));
    drop(record);

    let (salt, model) = (call::salt(pool, caller.owner, &scan), model.map(str::to_owned));
    let pinned_backend = held.filter(|held| held.pool == *pool_name).map(|held| held.backend);
    let hints = Arc::new(hints::of(
        &mut scan,
        &head.headers,
        model.as_deref().map(ModelId::of).unwrap_or_default(),
        salt.as_deref(),
        pinned_backend,
    ));

    let mut request = Request {
        caller,
        started: upload.started(),
        route,
        method: head.method,
        uri: head.uri,
        headers: head.headers,
        body,
        upgrade: head.extensions.remove().filter(|_| wants_socket),
        model,
        edits: Vec::new(),
        hints,
        scan,
        pool_name: pool_name.clone(),
        pool: pool.clone(),
        deadline,
        chained: attempts.is_some(),
        allowance,
    };
    request.aim(salt.as_deref());
    let attempts_left = attempts.map_or(u32::MAX, |count| count.0).min(pool.retry.attempts.0);
    Ok(Call {
        request: Arc::new(request),
        estimate: TokenEstimate::default(),
        attempts: Attempts::new(attempts_left),
        purpose: Purpose::First,
        timeline,
    })
}

async fn scan(route: Route, headers: &HeaderMap, body: &Bytes) -> Result<ScannedRequest, Error> {
    let (content_type, bytes) = (headers.get(header::CONTENT_TYPE).cloned(), body.clone());
    let scan = move || {
        request::scan(route, content_type.as_ref().and_then(|kind| kind.to_str().ok()).unwrap_or_default(), &bytes)
    };
    offload::if_large(body.len(), scan).await?.map_err(invalid)
}

fn invalid(message: String) -> Error {
    Error::new(Code::InvalidRequest, message)
}
