//! Answers 500 to a request whose handling panics.

use std::{panic::AssertUnwindSafe, pin::pin};

use futures_util::FutureExt;

use crate::{
    call::{
        Handler, HttpRequest,
        error::{Code, Error},
        reply::Reply,
    },
    layers::Middleware,
    protocol::route::Dialect,
};

#[derive(Clone)]
pub struct CatchPanic;

impl Middleware<HttpRequest> for CatchPanic {
    async fn call(&self, request: HttpRequest, next: &impl Handler<HttpRequest>) -> Result<Reply, Error> {
        // Pinned first, so that the wrapper holds a reference to the large future and does not copy it.
        let reply = pin!(next.handle(request));
        AssertUnwindSafe(reply).catch_unwind().await.unwrap_or_else(|_| {
            // The panic's own message has gone to standard error.
            let error = Error::new(Code::Internal, "the gateway met a bug of its own; its log has the details");
            Ok(error.into_reply(Dialect::OpenAi))
        })
    }
}
