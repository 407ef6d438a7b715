//! Where an error becomes a response.

use std::{
    any::Any,
    convert::Infallible,
    mem,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, header};
use tower::Service;

use crate::{
    call::{
        Answer, Inbound,
        error::{Code, Error, Fault},
        reply::{Reply, ReplyBody},
    },
    protocol::{envelope::ErrorEnvelope, headers, route::Dialect},
};

/// The official SDKs ignore a longer wait.
const MAX_RETRY_AFTER: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct Respond<S>(S);

impl<S> Respond<S> {
    pub fn new(inner: S) -> Self {
        Self(inner)
    }
}

impl<S> Service<Inbound> for Respond<S>
where
    S: Service<Inbound, Response = Reply, Error = Error, Future = Answer>,
{
    type Response = Reply;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Reply, Infallible>>;

    /// Nothing below ever fails to become ready.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.0.poll_ready(cx).map(|_| Ok(()))
    }

    fn call(&mut self, inbound: Inbound) -> Self::Future {
        let dialect = Dialect::of(inbound.head.uri.path());
        let answer = self.0.call(inbound);
        Box::pin(async move { Ok(answer.await.unwrap_or_else(|error| reply(error, dialect))) })
    }
}

pub fn reply(mut error: Error, dialect: Dialect) -> Reply {
    let (status, mut headers) = (error.status, mem::take(&mut error.headers));
    advise(&error, &mut headers);
    let body = error.engine_body.take().unwrap_or_else(|| {
        headers.remove(header::CONTENT_TYPE);
        headers.remove(header::CONTENT_ENCODING);
        ErrorEnvelope { dialect, status, code: error.code.name(), message: &error.message }.body()
    });
    headers.entry(header::CONTENT_TYPE).or_insert(headers::JSON);
    let mut reply = Reply::new(ReplyBody::failed(body, error));
    (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
    reply
}

/// The SDKs retry 429 and 5xx twice unless told not to, which would triple what the gateway has already tried.
fn advise(error: &Error, headers: &mut HeaderMap) {
    let wait = error.retry_after.or((error.fault == Fault::Busy).then_some(Duration::from_secs(1)));
    if let Some(wait) = wait {
        let millis = u64::try_from(wait.min(MAX_RETRY_AFTER).as_micros().div_ceil(1000)).unwrap_or(u64::MAX);
        headers.insert(header::RETRY_AFTER, millis.div_ceil(1000).max(1).into());
        headers.insert(headers::RETRY_AFTER_MS, millis.max(1).into());
    }
    if error.retries_spent || wait.is_some() {
        let worthwhile = !error.retries_spent && wait.is_some_and(|wait| wait <= MAX_RETRY_AFTER);
        headers.insert(headers::SHOULD_RETRY, HeaderValue::from_static(if worthwhile { "true" } else { "false" }));
    }
}

/// The panic's own message has gone to standard error.
pub fn after_panic(_: Box<dyn Any + Send>) -> Reply {
    reply(Error::new(Code::Internal, "the gateway met a bug of its own; its log has the details"), Dialect::OpenAi)
}
