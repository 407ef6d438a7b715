//! Request ids.

use http::Request;
use tower_http::request_id::{MakeRequestId, RequestId};

use crate::{protocol::headers, server::connection::state::RequestBody};

const MAX_ID_BYTES: usize = 200;

/// A caller's id goes into logs, spans and the engine, so it must be short, and text.
pub fn drop_unfit_id(mut request: Request<RequestBody>) -> Request<RequestBody> {
    let fits = |id: &http::HeaderValue| id.to_str().is_ok_and(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
    if !request.headers().get(headers::REQUEST_ID).is_none_or(fits) {
        request.headers_mut().remove(headers::REQUEST_ID);
    }
    request
}

#[derive(Clone)]
pub struct NewRequestId;

impl MakeRequestId for NewRequestId {
    fn make_request_id<B>(&mut self, _: &Request<B>) -> Option<RequestId> {
        Some(RequestId::new(headers::hex(fastrand::u128(..))))
    }
}
