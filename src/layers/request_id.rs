//! Gives each request an `x-request-id`, and its response the same one.

use http::HeaderValue;

use crate::{
    call::{Handler, HttpRequest, error::Error, reply::Reply},
    layers::Middleware,
    protocol::headers,
};

const MAX_ID_BYTES: usize = 200;

#[derive(Clone)]
pub struct RequestId;

impl Middleware<HttpRequest> for RequestId {
    async fn call(&self, mut request: HttpRequest, next: &impl Handler<HttpRequest>) -> Result<Reply, Error> {
        let id = request.headers().get(headers::REQUEST_ID).filter(|id| is_valid(id)).cloned().unwrap_or_else(|| {
            let id = headers::hex(fastrand::u128(..));
            request.headers_mut().insert(headers::REQUEST_ID, id.clone());
            id
        });
        let mut reply = next.handle(request).await?;
        reply.headers_mut().insert(headers::REQUEST_ID, id);
        Ok(reply)
    }
}

/// A caller's id goes into logs, spans and the engine, so it must be short, and text.
fn is_valid(id: &HeaderValue) -> bool {
    id.to_str().is_ok_and(|id| (1..=MAX_ID_BYTES).contains(&id.len()))
}
