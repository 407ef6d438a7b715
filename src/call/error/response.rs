//! The HTTP response that reports an error.

use std::{mem, time::Duration};

use http::{HeaderMap, HeaderValue, header};

use super::{Error, Fault};
use crate::{
    call::reply::{Reply, ReplyBody},
    protocol::{envelope::ErrorEnvelope, headers, route::Dialect},
};

/// The official SDKs ignore a longer wait.
const MAX_RETRY_AFTER: Duration = Duration::from_mins(1);

impl Error {
    /// The status, the body in the caller's `dialect`, and advice on retrying. An engine's own error keeps its body.
    pub fn into_reply(mut self, dialect: Dialect) -> Reply {
        let (status, mut headers) = (self.status, mem::take(&mut self.headers));
        self.add_retry_advice(&mut headers);
        let body = self.engine_body.take().unwrap_or_else(|| {
            headers.remove(header::CONTENT_TYPE);
            headers.remove(header::CONTENT_ENCODING);
            ErrorEnvelope { dialect, status, code: self.code.name(), message: &self.message }.body()
        });
        headers.entry(header::CONTENT_TYPE).or_insert(headers::JSON);
        let mut reply = Reply::new(ReplyBody::failed(body, self));
        (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
        reply
    }

    /// The SDKs retry 429 and 5xx twice unless told not to, which would triple what the gateway has already tried.
    fn add_retry_advice(&self, headers: &mut HeaderMap) {
        let wait = self.retry_after.or((self.fault == Fault::Busy).then_some(Duration::from_secs(1)));
        if let Some(wait) = wait {
            let millis = u64::try_from(wait.min(MAX_RETRY_AFTER).as_micros().div_ceil(1000)).unwrap_or(u64::MAX);
            headers.insert(header::RETRY_AFTER, millis.div_ceil(1000).max(1).into());
            headers.insert(headers::RETRY_AFTER_MS, millis.max(1).into());
        }
        if self.retries_spent || wait.is_some() {
            let worthwhile = !self.retries_spent && wait.is_some_and(|wait| wait <= MAX_RETRY_AFTER);
            headers.insert(headers::SHOULD_RETRY, HeaderValue::from_static(if worthwhile { "true" } else { "false" }));
        }
    }
}
