//! Which backend holds each stored response of the Responses API, and which caller owns it.
//!
//! An engine sees only one caller, the gateway, so it would give any response to whoever knew its id.

use std::{num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::{
    call::{
        Request, Served,
        backend::BackendId,
        error::{Code, Error},
        tenant::{Caller, Owner},
    },
    protocol::{request::ScannedRequest, route},
};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

const RESPONSE: &str = "response ";
const CONVERSATION: &str = "conversation ";

/// An LRU table of the responses and conversations used through this gateway, by the digests of their ids.
pub struct ResponseOwners(Mutex<LruCache<[u8; 32], StoredResponse>>);

/// Whose a stored response is, and where it is.
#[derive(Debug, Clone)]
pub struct StoredResponse {
    owner: Owner,
    pub pool: Arc<str>,
    pub backend: BackendId,
}

impl Default for ResponseOwners {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(CAPACITY)))
    }
}

impl ResponseOwners {
    /// Where the state that a request names is held. `None` if it names none that is known here.
    ///
    /// With tenants, an unknown response might be another tenant's, and is refused. A conversation is
    /// created without the gateway, so it belongs to whoever uses it first.
    pub fn find(&self, caller: &Caller, path: &str, scan: &ScannedRequest) -> Result<Option<StoredResponse>, Error> {
        let in_path = route::response_id(path);
        let responses = in_path.as_deref().into_iter().chain(scan.previous_response.as_deref());
        let may_be_unknown = caller.tenant.name.is_none();
        let ids = responses
            .map(|id| (digest(RESPONSE, id), may_be_unknown))
            .chain(scan.conversation.as_deref().map(|id| (digest(CONVERSATION, id), true)));
        let mut found = None;
        for (id, may_be_unknown) in ids {
            match self.0.lock().get(&id) {
                Some(stored) if stored.owner == caller.owner => found = found.or(Some(stored.clone())),
                None if may_be_unknown => {}
                _ => return Err(not_found()),
            }
        }
        Ok(found)
    }

    /// Records the response that an engine has stored under `id`, and the conversation that the request is part of.
    pub fn record(&self, request: &Request, served: &Served, id: Option<&str>) {
        let stored =
            StoredResponse { owner: request.caller.owner, pool: served.pool.clone(), backend: served.backend.id };
        let ids = [(RESPONSE, id), (CONVERSATION, request.scan.conversation.as_deref())];
        for id in ids.into_iter().filter_map(|(kind, id)| Some(digest(kind, id?))) {
            // An id stays with its first owner, since some engines let a caller choose it.
            let mut known = self.0.lock();
            if known.peek(&id).is_none_or(|first| first.owner == stored.owner) {
                known.put(id, stored.clone());
            }
        }
    }
}

/// Responses and conversations are hashed apart, or a caller could claim a response by naming it as a conversation.
fn digest(kind: &str, id: &str) -> [u8; 32] {
    Sha256::new().chain_update(kind).chain_update(id).finalize().into()
}

fn not_found() -> Error {
    Error::new(
        Code::ResponseNotFound,
        "this gateway knows of no such response or conversation made by this caller; send the whole input instead",
    )
}
