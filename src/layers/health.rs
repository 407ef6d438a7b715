//! `GET /health`, by which this gateway can be another gateway's backend.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, header};

use crate::{
    balance::Pools,
    call::{
        Handler, HttpRequest,
        drain::{self, Drain, Stage},
        error::{Code, Error},
        reply::{Progress, Reply, ReplyBody},
    },
    layers::Middleware,
    protocol::{headers, route::Dialect},
};

#[derive(Clone)]
pub struct AnswerHealth {
    pub pools: Arc<Pools>,
    pub drain: Arc<Drain>,
}

impl Middleware<HttpRequest> for AnswerHealth {
    async fn call(&self, request: HttpRequest, next: &impl Handler<HttpRequest>) -> Result<Reply, Error> {
        if request.uri().path() == "/health" && matches!(*request.method(), Method::GET | Method::HEAD) {
            return Ok(self.check().unwrap_or_else(|error| error.into_reply(Dialect::OpenAi)));
        }
        next.handle(request).await
    }
}

impl AnswerHealth {
    fn check(&self) -> Result<Reply, Error> {
        if self.drain.stage() > Stage::Serving {
            return Err(drain::refusal());
        }
        if !self.pools.any_usable() {
            return Err(Error::new(Code::NoBackend, "no backend is usable; the admin port's /status says why"));
        }
        let mut reply = Reply::new(ReplyBody::whole(Bytes::from_static(br#"{"status":"ok"}"#), Progress::default()));
        reply.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
        reply.headers_mut().insert(headers::LOAD, headers::load_value(self.pools.workload()));
        Ok(reply)
    }
}
