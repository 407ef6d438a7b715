//! Records which backend holds each new stored response, and whose it is, before its caller can use the id.

use std::sync::Arc;

use crate::{
    call::{Call, Handler, error::Error, reply::Reply, response_owners::ResponseOwners},
    layers::Middleware,
    protocol::route::Route,
};

#[derive(Clone)]
pub struct RecordOwner {
    pub owners: Arc<ResponseOwners>,
}

impl Middleware for RecordOwner {
    async fn call(&self, call: Call, next: &impl Handler) -> Result<Reply, Error> {
        let request = (call.route == Route::Responses).then(|| call.request.clone());
        let reply = next.handle(call).await?;
        if let Some((request, served)) = request.zip(reply.body().served()) {
            self.owners.record(&request, served, reply.body().progress().summary.id.as_deref());
        }
        Ok(reply)
    }
}
