//! Loop detection: adds this gateway to each request's `Via`, and refuses a request that has been here before.

use http::{HeaderValue, header};

use crate::{
    call::{
        Handler, Inbound,
        error::{Code, Error},
        reply::Reply,
    },
    layers::Middleware,
    protocol::headers,
};

#[derive(Clone)]
pub struct LoopGuard {
    /// This gateway's entry in `Via`.
    pub via: HeaderValue,
}

impl Middleware<Box<Inbound>> for LoopGuard {
    async fn call(&self, mut inbound: Box<Inbound>, next: &impl Handler<Box<Inbound>>) -> Result<Reply, Error> {
        let has_us = |hops| headers::list_items(hops).any(|hop| hop == self.via.as_bytes());
        if inbound.head.headers.get_all(header::VIA).iter().any(has_us) {
            let message = "the request has come back to a gateway that it had passed; check the pools' `backends`";
            return Err(Error::new(Code::LoopDetected, message));
        }
        inbound.head.headers.append(header::VIA, self.via.clone());
        next.handle(inbound).await
    }
}
