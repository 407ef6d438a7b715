//! Refuses new requests late in a graceful shutdown, and ends those that outlast it.

use std::{pin::pin, sync::Arc};

use futures_util::future::{Either, select};
use http::header;

use crate::{
    call::{
        Handler, Inbound,
        drain::{self, Drain, InFlightRequests, Stage},
        error::Error,
        reply::Reply,
    },
    layers::Middleware,
    protocol::{headers, route::Dialect},
};

#[derive(Clone)]
pub struct DrainGate {
    pub drain: Arc<Drain>,
    pub requests: Arc<InFlightRequests>,
}

impl Middleware<Box<Inbound>> for DrainGate {
    async fn call(&self, inbound: Box<Inbound>, next: &impl Handler<Box<Inbound>>) -> Result<Reply, Error> {
        if self.drain.stage() >= Stage::Finishing {
            return Err(drain::refusal());
        }
        let (mut cancelled, dialect) = (self.requests.cancelled(), Dialect::of(inbound.head.uri.path()));
        let mut reply = match select(pin!(next.handle(inbound)), &mut cancelled).await {
            Either::Left((reply, _)) => reply?,
            Either::Right(_) => return Err(drain::refusal()),
        };
        let dialect = headers::is_event_stream(reply.headers()).then_some(dialect);
        reply.body_mut().cancel_on(cancelled, dialect, drain::refusal);
        if self.drain.stage() > Stage::Serving {
            reply.headers_mut().entry(header::CONNECTION).or_insert(headers::CLOSE);
        }
        Ok(reply)
    }
}
