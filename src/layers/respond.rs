//! Reports a failure in the dialect of the request's route: as a response, or as the end of a Responses stream.

mod responses;

use http::{Method, header};

use self::responses::ResponsesStream;
use crate::{
    call::{Handler, Inbound, error::Error, reply::Reply},
    layers::Middleware,
    protocol::{headers, route::Dialect},
};

/// No error gets past this layer.
#[derive(Clone)]
pub struct Respond;

impl Middleware<Box<Inbound>> for Respond {
    async fn call(&self, inbound: Box<Inbound>, next: &impl Handler<Box<Inbound>>) -> Result<Reply, Error> {
        let dialect = Dialect::of(inbound.head.uri.path());
        let creates_response = dialect == Dialect::Responses && inbound.head.method == Method::POST;
        Ok(match next.handle(inbound).await {
            Ok(reply)
                if creates_response
                    && headers::is_event_stream(reply.headers())
                    && !reply.headers().contains_key(header::CONTENT_ENCODING) =>
            {
                reply.map(|body| body.wrap(|body| Box::new(ResponsesStream::new(body))))
            }
            Ok(reply) => reply,
            Err(error) => error.into_reply(dialect),
        })
    }
}
