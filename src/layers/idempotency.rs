//! `Idempotency-Key`: one generation, however often it is asked for.

mod ledger;
mod shared;

use std::sync::Arc;

use futures_util::FutureExt;
use http::{HeaderValue, Method, header};
use tokio::time::Instant;

use self::ledger::{Claim, Found, Keep};
pub use self::ledger::{Ledger, LedgerStatus};
use crate::{
    call::{
        Call, Handler, ReplyFuture, Request,
        error::{Code, Error},
        offload,
        reply::{Reply, Ticket},
    },
    layers::Middleware,
    policy::IdempotencyConfig,
    protocol::{headers, multipart, route::Dialect},
    store::SharedStore,
};

const MAX_KEY_BYTES: usize = 255;

#[derive(Clone)]
pub struct Deduplicate {
    pub ledger: Arc<Ledger>,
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
    async fn deduplicate(&self, key: [u8; 32], call: Call, next: &impl Handler) -> Result<Reply, Error> {
        let request = call.request.clone();
        let fingerprint = offload::if_large(call.body.len(), move || fingerprint(&request)).await?;
        let reply =
            match self.ledger.find(key, fingerprint, Dialect::of(call.uri.path()), self.policy, Instant::now())? {
                Found::New(claim, ticket) => {
                    match &self.store {
                        Some(store) => {
                            tokio::spawn(shared::generate(claim, store.claim(key, fingerprint), next.clone(), call))
                        }
                        None => tokio::spawn(generate(claim, next.handle_owned(call))),
                    };
                    ticket.reply().left_future()
                }
                Found::Known(ticket) => {
                    call.timeline.replayed();
                    let deadline = call.deadline.at;
                    drop(call);
                    repeat(ticket, deadline).right_future()
                }
            };
        reply.await
    }
}

/// Runs apart from any caller, until the reply is over or nobody has wanted it for `linger`.
async fn generate(claim: Claim, answer: ReplyFuture) {
    tokio::select! {
        () = async { claim.record(answer.await, Keep::Here).await } => {}
        () = claim.unwanted(None) => {}
    }
}

async fn repeat(ticket: Ticket, deadline: Instant) -> Result<Reply, Error> {
    let mut reply = ticket.follow(deadline).await?;
    reply.headers_mut().insert(headers::REPLAYED, HeaderValue::from_static("true"));
    Ok(reply)
}

/// The digest of the key and its owner.
fn key(call: &Call) -> Result<Option<[u8; 32]>, Error> {
    let mut values = call.headers.get_all(headers::IDEMPOTENCY_KEY).iter().map(HeaderValue::as_bytes);
    let Some(key) = values.next().filter(|_| call.method == Method::POST) else { return Ok(None) };
    let key = key.strip_prefix(b"\"").and_then(|key| key.strip_suffix(b"\"")).unwrap_or(key);
    if !(1..=MAX_KEY_BYTES).contains(&key.len()) || values.next().is_some() {
        let message = format!("`Idempotency-Key` must be sent once, with 1 to {MAX_KEY_BYTES} bytes");
        return Err(Error::new(Code::InvalidRequest, message));
    }
    Ok(Some(blake3::keyed_hash(&call.caller.owner.0, key).into()))
}

/// A form's boundary is left out, since the SDKs choose a new one for each try.
fn fingerprint(request: &Request) -> [u8; 32] {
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
