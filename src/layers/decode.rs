//! Reads a request's body and parses it, once, into the [`Request`] that the layers below work with.

mod decompress;
mod upload;

use std::{str::FromStr, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, header};

use crate::{
    call::{
        Authenticated, Decoded, Handler, Inbound, Request, RequestBody,
        buffers::BufferBudget,
        error::{Code, Error},
        offload,
        reply::Reply,
    },
    layers::Middleware,
    policy::{
        Settings,
        units::{Count, Time},
    },
    protocol::{
        headers,
        request::{self, ScannedRequest},
        route::{REALTIME, Route},
    },
};

/// A scan is several times faster than parsing into a tree. Up to this size, which holds most agents' turns, it costs less
/// than handing the body to another thread.
const MAX_INLINE_SCAN_BYTES: usize = 512 << 10;

#[derive(Clone)]
pub struct Decode {
    pub policy: Arc<Settings>,
    pub buffers: BufferBudget,
}

impl Middleware<Authenticated, Decoded> for Decode {
    async fn call(&self, request: Authenticated, next: &impl Handler<Decoded>) -> Result<Reply, Error> {
        let (decoded, upload) = self.decode(request).await?;
        let reply = next.handle(decoded).await?;
        if let Some(timeout) = reply.body().read_timeout() {
            upload.set_read_timeout(timeout);
        }
        Ok(reply)
    }
}

impl Decode {
    async fn decode(
        &self,
        Authenticated { mut inbound, caller }: Authenticated,
    ) -> Result<(Decoded, RequestBody), Error> {
        inbound.timeline.receiving();
        let timeout = parse_header::<Time>(&inbound.head.headers, &headers::TIMEOUT)?;
        let max_attempts = parse_header::<Count>(&inbound.head.headers, &headers::ATTEMPTS)?;
        let mut body = upload::read(&mut inbound.body, &self.buffers, &self.policy.server).await?;
        if let Some(encoding) = inbound.head.headers.remove(header::CONTENT_ENCODING) {
            body = Box::pin(decompress::decompress(&encoding, body, &self.buffers, &self.policy.server)).await?;
        }
        let scan = scan(inbound.route, &inbound.head.headers, &body).await?;

        let Inbound { mut head, body: upload, route, timeline } = *inbound;
        // `Upgrade` is a hop-by-hop header, and may have been removed by now.
        let is_websocket = head.uri.path() == REALTIME && head.headers.contains_key(header::SEC_WEBSOCKET_KEY);
        // The gateway has to be able to read the answer, so it must not come compressed.
        headers::strip_hop_by_hop(&mut head.headers, |name| {
            name == header::ACCEPT_ENCODING && route != Route::Models && !is_websocket
        });
        let request = Arc::new(Request {
            caller,
            route,
            method: head.method,
            uri: head.uri,
            headers: head.headers,
            body,
            scan,
            upgrade: is_websocket.then(|| head.extensions.remove()).flatten(),
            started: upload.started(),
            timeout: timeout.map(|timeout| timeout.0),
            max_attempts: max_attempts.map(|count| count.0),
            buffers: self.buffers.clone(),
        });
        Ok((Decoded { request, timeline }, upload))
    }
}

fn parse_header<T: FromStr<Err = String>>(sent: &HeaderMap, name: &HeaderName) -> Result<Option<T>, Error> {
    headers::text(sent, name).map(str::parse).transpose().map_err(|problem| invalid(format!("{name}: {problem}")))
}

async fn scan(route: Route, headers: &HeaderMap, body: &Bytes) -> Result<ScannedRequest, Error> {
    let (content_type, bytes) = (headers.get(header::CONTENT_TYPE).cloned(), body.clone());
    let scan = move || {
        request::scan(route, content_type.as_ref().and_then(|kind| kind.to_str().ok()).unwrap_or_default(), &bytes)
    };
    offload::if_over(MAX_INLINE_SCAN_BYTES, body.len(), scan).await?.map_err(invalid)
}

fn invalid(message: String) -> Error {
    Error::new(Code::InvalidRequest, message)
}
