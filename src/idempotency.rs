//! `Idempotency-Key`: one generation, however often it is asked for.

mod ledger;
mod shared;

use std::{
    future::ready,
    sync::Arc,
    task::{Context, Poll},
};

use http::{HeaderValue, Method, header};
use sha2::{Digest, Sha256};
use tokio::time::Instant;
use tower::Service;

use self::ledger::{Claim, Found, Keep};
pub use self::ledger::{Ledger, LedgerStatus};
use crate::{
    call::{Answer, Call},
    error::{Code, Error},
    policy::Idempotency,
    reply::{Reply, Ticket},
    store::Store,
    wire::{form, headers, route::Dialect},
};

const MAX_KEY_BYTES: usize = 255;

#[derive(Clone)]
pub struct Deduplicate<S> {
    inner: S,
    ledger: Arc<Ledger>,
    policy: Idempotency,
    store: Option<Arc<Store>>,
}

impl<S> Deduplicate<S> {
    pub fn new(inner: S, ledger: Arc<Ledger>, policy: Idempotency, store: Option<Arc<Store>>) -> Self {
        Self { inner, ledger, policy, store }
    }
}

impl<S> Service<Call> for Deduplicate<S>
where
    S: Service<Call, Response = Reply, Error = Error, Future = Answer> + Clone + Send + 'static,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, call: Call) -> Answer {
        let names = match key(&call) {
            Ok(Some(key)) => (key, fingerprint(&call)),
            Ok(None) => return self.inner.call(call),
            Err(error) => return Box::pin(ready(Err(error))),
        };
        match self.ledger.find(names.0, names.1, Dialect::of(call.uri.path()), self.policy, Instant::now()) {
            Ok(Found::New(claim, ticket)) => {
                match &self.store {
                    Some(store) => {
                        tokio::spawn(shared::generate(claim, store.claim(names.0, names.1), self.inner.clone(), call))
                    }
                    None => tokio::spawn(generate(claim, self.inner.call(call))),
                };
                Box::pin(ticket.reply())
            }
            Ok(Found::Known(ticket)) => {
                call.timeline.record().is_replay = true;
                Box::pin(repeat(ticket, call.deadline.at))
            }
            Err(error) => Box::pin(ready(Err(error))),
        }
    }
}

/// Runs apart from any caller, until the reply is over or nobody has wanted it for `linger`.
async fn generate(claim: Claim, answer: Answer) {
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
    Ok(Some(Sha256::new().chain_update(call.caller.owner.0).chain_update(key).finalize().into()))
}

/// A form's boundary is left out, since the SDKs choose a new one for each try.
fn fingerprint(call: &Call) -> [u8; 32] {
    let target = call.uri.path_and_query().map_or("", |target| target.as_str());
    let (mut digest, mut at) = (Sha256::new().chain_update(target).chain_update(" "), 0);
    if let Some(boundary) = headers::text(&call.headers, &header::CONTENT_TYPE).and_then(form::boundary) {
        let delimiter = format!("--{boundary}");
        for found in memchr::memmem::find_iter(&call.body, &delimiter) {
            digest = digest.chain_update(&call.body[at..found]).chain_update((found - at).to_le_bytes());
            at = found + delimiter.len();
        }
    }
    digest.chain_update(&call.body[at..]).finalize().into()
}
