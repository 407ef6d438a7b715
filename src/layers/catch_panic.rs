//! Answers 500 to a request whose handling panics.

use std::panic::AssertUnwindSafe;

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
    fn call(
        &self,
        request: HttpRequest,
        next: &impl Handler<HttpRequest>,
    ) -> impl Future<Output = Result<Reply, Error>> + Send {
        // The panic's own message has gone to standard error.
        let error = || Error::new(Code::Internal, "the gateway met a bug of its own; its log has the details");
        let reply = AssertUnwindSafe(next.handle(request)).catch_unwind();
        reply.map(move |reply| reply.unwrap_or_else(|_| Ok(error().into_reply(Dialect::OpenAi))))
    }
}
