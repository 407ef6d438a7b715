//! The HTTP response that reports an error.

use std::{mem, time::Duration};

use http::{HeaderMap, HeaderValue, header};

use super::{Error, Fault};
use crate::{
    call::reply::{Reply, ReplyBody},
    protocol::{
        envelope::{self, ErrorEnvelope},
        headers,
        route::Dialect,
    },
};

/// The official SDKs ignore a longer wait.
const MAX_RETRY_AFTER: Duration = Duration::from_mins(1);

impl Error {
    /// The status, the body in the caller's `dialect`, and advice on retrying. An engine's own error keeps its body.
    pub fn into_reply(mut self, dialect: Dialect) -> Reply {
        let (status, mut headers) = (self.status, mem::take(&mut self.headers));
        self.add_retry_advice(&mut headers);
        // A failed response has its cause where no client looks for that of an HTTP error.
        let cause = self
            .engine_body
            .as_deref()
            .filter(|_| dialect == Dialect::Responses)
            .and_then(envelope::failed_response_error);
        let body = cause.or_else(|| self.engine_body.take()).unwrap_or_else(|| {
            headers.remove(header::CONTENT_TYPE);
            headers.remove(header::CONTENT_ENCODING);
            ErrorEnvelope { dialect, status, code: self.code.name(), message: &self.message }.body()
        });
        headers.entry(header::CONTENT_TYPE).or_insert(headers::JSON);
        let mut reply = Reply::new(ReplyBody::failed(body, self));
        (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
        reply
    }

    /// Engines that are busy or away are worth another try, after a pause. Otherwise, once the gateway has retried, clients
    /// are told not to: the SDKs would do it twice more, which would triple the load of a request that keeps failing.
    fn add_retry_advice(&self, headers: &mut HeaderMap) {
        // A proxy in front of an engine answers 408, 502 or 504 while that is away.
        let is_away = self.is_disconnect
            || self.fault == Fault::Gone
            || self.engine_status.is_some_and(|status| matches!(status.as_u16(), 408 | 502 | 504));
        let is_transient = is_away || self.fault == Fault::Busy;
        let wait = self.retry_after.or(is_transient.then_some(Duration::from_secs(1)));
        if let Some(wait) = wait {
            let millis = u64::try_from(wait.min(MAX_RETRY_AFTER).as_micros().div_ceil(1000)).unwrap_or(u64::MAX);
            headers.insert(header::RETRY_AFTER, millis.div_ceil(1000).max(1).into());
            headers.insert(headers::RETRY_AFTER_MS, millis.max(1).into());
        }
        if self.retries_spent || wait.is_some() {
            let worthwhile = (is_transient || !self.retries_spent) && wait.is_some_and(|wait| wait <= MAX_RETRY_AFTER);
            headers.insert(headers::SHOULD_RETRY, HeaderValue::from_static(if worthwhile { "true" } else { "false" }));
        }
    }
}
