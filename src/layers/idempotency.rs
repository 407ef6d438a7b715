//! The `Idempotency-Key` layer: a request costs one generation, however often it is repeated.
//!
//! A repeat joins the first request's generation while it runs (single-flight), and is replayed its reply afterwards.
//! The generation runs in a task of its own, so that it survives a caller that disconnects and retries.

mod shared;
mod table;

use std::sync::Arc;

use futures_util::FutureExt;
use http::{HeaderValue, Method, header};
use tokio::time::Instant;

pub use self::table::{IdempotencyStatus, IdempotencyTable};
use self::table::{KeyClaim, KeyDigest, KeyLookup, RequestDigest, Retention};
use crate::{
    call::{
        Call, Handler, ReplyFuture, Request,
        error::{Code, Error},
        offload,
        reply::Reply,
        single_flight::Subscription,
    },
    layers::Middleware,
    policy::IdempotencyConfig,
    protocol::{headers, multipart, route::Dialect},
    store::SharedStore,
};

const MAX_KEY_BYTES: usize = 255;

#[derive(Clone)]
pub struct Deduplicate {
    pub table: Arc<IdempotencyTable>,
    pub policy: IdempotencyConfig,
    /// `None` unless keys are shared with other gateways.
    pub store: Option<Arc<SharedStore>>,
}

impl Middleware for Deduplicate {
    async fn call(&self, call: Call, next: &impl Handler) -> Result<Reply, Error> {
        match key(&call)? {
            Some(key) => Box::pin(self.deduplicate(key, call, next)).await,
            None => next.handle(call).await,
        }
    }
}

impl Deduplicate {
    async fn deduplicate(&self, key: KeyDigest, call: Call, next: &impl Handler) -> Result<Reply, Error> {
        let request = call.request.clone();
        let fingerprint = offload::if_large(call.body.len(), move || fingerprint(&request)).await?;
        let dialect = Dialect::of(call.uri.path());
        let reply = match self.table.join_or_claim(key, fingerprint, dialect, self.policy, Instant::now())? {
            KeyLookup::New(claim, subscription) => {
                match &self.store {
                    Some(store) => {
                        tokio::spawn(shared::generate(claim, store.claim(key, fingerprint), next.clone(), call))
                    }
                    None => tokio::spawn(generate(claim, next.handle_owned(call))),
                };
                subscription.reply().left_future()
            }
            KeyLookup::Repeat(subscription) => {
                call.timeline.replayed();
                let deadline = call.deadline.at;
                drop(call);
                replay(subscription, deadline).right_future()
            }
        };
        reply.await
    }
}

/// The generation's task. It runs until the reply ends, or until no caller has wanted it for `linger`.
async fn generate(claim: KeyClaim, result: ReplyFuture) {
    tokio::select! {
        () = async { claim.record(result.await, Retention::Local).await } => {}
        () = claim.abandoned(None) => {}
    }
}

/// The reply to a repeated request.
async fn replay(subscription: Subscription, deadline: Instant) -> Result<Reply, Error> {
    let mut reply = subscription.follow(deadline).await?;
    reply.headers_mut().insert(headers::REPLAYED, HeaderValue::from_static("true"));
    Ok(reply)
}

/// Validates the request's `Idempotency-Key` and hashes it with its owner. `None` unless it is a POST that has one.
fn key(call: &Call) -> Result<Option<KeyDigest>, Error> {
    let mut values = call.headers.get_all(headers::IDEMPOTENCY_KEY).iter().map(HeaderValue::as_bytes);
    let Some(key) = values.next().filter(|_| call.method == Method::POST) else { return Ok(None) };
    let key = key.strip_prefix(b"\"").and_then(|key| key.strip_suffix(b"\"")).unwrap_or(key);
    if !(1..=MAX_KEY_BYTES).contains(&key.len()) || values.next().is_some() {
        let message = format!("`Idempotency-Key` must be sent once, with 1 to {MAX_KEY_BYTES} bytes");
        return Err(Error::new(Code::InvalidRequest, message));
    }
    Ok(Some(blake3::keyed_hash(&call.caller.owner.0, key).into()))
}

/// Hashes the path, query and body. A multipart form's boundary is left out: SDKs choose a new one for each try.
fn fingerprint(request: &Request) -> RequestDigest {
    let target = request.uri.path_and_query().map_or("", |target| target.as_str());
    let (mut digest, mut at) = (blake3::Hasher::new(), 0);
    digest.update(target.as_bytes()).update(b" ");
    if let Some(boundary) = headers::text(&request.headers, &header::CONTENT_TYPE).and_then(multipart::boundary) {
        let delimiter = format!("--{boundary}");
        for found in memchr::memmem::find_iter(&request.body, &delimiter) {
            digest.update(&request.body[at..found]).update(&((found - at) as u64).to_le_bytes());
            at = found + delimiter.len();
        }
    }
    digest.update(&request.body[at..]).finalize().into()
}
