//! Which engine holds each stored response, and whose it is.
//!
//! An engine sees one caller, the gateway, so it would give any response to whoever knew its id.

use std::{
    num::NonZeroUsize,
    sync::Arc,
    task::{Context, Poll},
};

use lru::LruCache;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tower::Service;

use crate::{
    call::{
        Answer, Call,
        backend::BackendId,
        error::{Code, Error},
        reply::Reply,
        tenant::{Caller, Owner},
    },
    protocol::{request::ScannedRequest, route, route::Route},
};

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

const RESPONSE: &str = "response ";
const CONVERSATION: &str = "conversation ";

/// The responses and conversations that were last used through this gateway, by the digests of their ids.
pub struct ResponseOwners(Mutex<LruCache<[u8; 32], Held>>);

#[derive(Debug, Clone)]
pub struct Held {
    owner: Owner,
    pub pool: Arc<str>,
    pub backend: BackendId,
}

impl Default for ResponseOwners {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED)))
    }
}

impl ResponseOwners {
    /// Where the state that a request names is held. `None` if it names none that is known here.
    ///
    /// Among tenants, a response that is not known might be another's, and is refused. A conversation is
    /// made out of the gateway's sight, so it belongs to whoever uses it first.
    pub fn find(&self, caller: &Caller, path: &str, scan: &ScannedRequest) -> Result<Option<Held>, Error> {
        let in_path = route::response_id(path);
        let responses = in_path.as_deref().into_iter().chain(scan.previous_response.as_deref());
        let may_be_unknown = caller.tenant.name.is_none();
        let ids = responses
            .map(|id| (digest(RESPONSE, id), may_be_unknown))
            .chain(scan.conversation.as_deref().map(|id| (digest(CONVERSATION, id), true)));
        let mut found = None;
        for (id, may_be_unknown) in ids {
            match self.0.lock().get(&id) {
                Some(held) if held.owner == caller.owner => found = found.or(Some(held.clone())),
                None if may_be_unknown => {}
                _ => return Err(not_found()),
            }
        }
        Ok(found)
    }

    /// An id stays with its first owner, since some engines let a caller choose it.
    fn note(&self, id: [u8; 32], held: &Held) {
        let mut known = self.0.lock();
        if known.peek(&id).is_none_or(|first| first.owner == held.owner) {
            known.put(id, held.clone());
        }
    }
}

/// The kinds are kept apart, or a response could be claimed by naming it as a conversation.
fn digest(kind: &str, id: &str) -> [u8; 32] {
    Sha256::new().chain_update(kind).chain_update(id).finalize().into()
}

fn not_found() -> Error {
    Error::new(
        Code::ResponseNotFound,
        "this gateway knows of no such response or conversation made by this caller; send the whole input instead",
    )
}

/// Notes each new response as soon as its id is known, which is before the caller can use it.
#[derive(Clone)]
pub struct RecordOwner<S> {
    inner: S,
    custody: Arc<ResponseOwners>,
}

impl<S> RecordOwner<S> {
    pub fn new(inner: S, custody: Arc<ResponseOwners>) -> Self {
        Self { inner, custody }
    }
}

impl<S> Service<Call> for RecordOwner<S>
where
    S: Service<Call, Response = Reply, Error = Error, Future = Answer>,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, call: Call) -> Answer {
        if call.route != Route::Responses {
            return self.inner.call(call);
        }
        let (custody, request, timeline) = (self.custody.clone(), call.request.clone(), call.timeline.clone());
        let answer = self.inner.call(call);
        Box::pin(async move {
            let reply = answer.await?;
            let record = timeline.record();
            if let Some((asked, grant)) = record.asked.as_ref().zip(record.grants().next_back()) {
                let held = Held { owner: request.caller.owner, pool: asked.pool.clone(), backend: grant.backend.id };
                for (kind, id) in
                    [(RESPONSE, &reply.body().progress().summary.id), (CONVERSATION, &request.scan.conversation)]
                {
                    if let Some(id) = id {
                        custody.note(digest(kind, id), &held);
                    }
                }
            }
            Ok(reply)
        })
    }
}
