//! Turns an error into a response, in the dialect of the request's route.

use crate::{
    call::{Handler, Inbound, error::Error, reply::Reply},
    layers::Middleware,
    protocol::route::Dialect,
};

/// No error gets past this layer.
#[derive(Clone)]
pub struct Respond;

impl Middleware<Box<Inbound>> for Respond {
    async fn call(&self, inbound: Box<Inbound>, next: &impl Handler<Box<Inbound>>) -> Result<Reply, Error> {
        let dialect = Dialect::of(inbound.head.uri.path());
        Ok(next.handle(inbound).await.unwrap_or_else(|error| error.into_reply(dialect)))
    }
}
