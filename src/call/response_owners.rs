//! Which backend holds each stored response of the Responses API, and which caller owns it.
//!
//! An engine sees only one caller, the gateway, so it would give any response to whoever knew its id.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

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

const CAPACITY: usize = 100_000;

const RESPONSE: &str = "response ";
const CONVERSATION: &str = "conversation ";

/// The responses and conversations used through this gateway. When the table is full, the owner who has the most loses its
/// least recently used, so that one caller cannot evict the others'.
#[derive(Default)]
pub struct ResponseOwners(Mutex<OwnerTable>);

/// The digest of an id.
type IdDigest = [u8; 32];

#[derive(Default)]
struct OwnerTable {
    /// Each with the serial number of its last use.
    entries: HashMap<IdDigest, (StoredResponse, u64)>,
    /// By owner, and then by last use.
    by_owner: BTreeMap<(Owner, u64), IdDigest>,
    counts: HashMap<Owner, usize>,
    /// The owners, by how many entries they have.
    by_count: BTreeSet<(usize, Owner)>,
    serial: u64,
}

impl OwnerTable {
    /// Inserts an entry, or marks it as just used.
    fn put(&mut self, id: IdDigest, stored: StoredResponse) {
        let owner = stored.owner;
        self.serial += 1;
        self.by_owner.insert((owner, self.serial), id);
        if let Some((_, last_use)) = self.entries.insert(id, (stored, self.serial)) {
            self.by_owner.remove(&(owner, last_use));
            return;
        }
        self.change_count(owner, 1);
        if self.entries.len() > CAPACITY {
            self.evict(owner);
        }
    }

    /// Evicts from the largest owner, but never the entry that `newest` has just been given.
    fn evict(&mut self, newest: Owner) -> Option<()> {
        let &(_, owner) = self.by_count.iter().rev().find(|(count, owner)| *count > 1 || *owner != newest)?;
        let (&key, _) = self.by_owner.range((owner, 0)..).next()?;
        self.entries.remove(&self.by_owner.remove(&key)?);
        self.change_count(owner, -1);
        Some(())
    }

    fn change_count(&mut self, owner: Owner, change: isize) {
        let before = self.counts.remove(&owner).unwrap_or(0);
        self.by_count.remove(&(before, owner));
        if let count @ 1.. = before.saturating_add_signed(change) {
            self.counts.insert(owner, count);
            self.by_count.insert((count, owner));
        }
    }
}

/// Whose a stored response is, and where it is.
#[derive(Debug, Clone)]
pub struct StoredResponse {
    owner: Owner,
    pub pool: Arc<str>,
    pub model: Option<Arc<str>>,
    pub backend: BackendId,
    /// The rank that generated it, and so has its tokens cached.
    pub rank: Option<u32>,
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
            let mut table = self.0.lock();
            match table.entries.get(&id).map(|(stored, _)| stored.clone()) {
                Some(stored) if stored.owner == caller.owner => {
                    table.put(id, stored.clone());
                    found = found.or(Some(stored));
                }
                None if may_be_unknown => {}
                _ => return Err(not_found()),
            }
        }
        Ok(found)
    }

    /// Records the response that an engine has stored under `id`, and the conversation that the request is part of.
    pub fn record(&self, request: &Request, served: &Served, id: Option<&str>) {
        let stored = StoredResponse {
            owner: request.caller.owner,
            pool: served.pool.clone(),
            model: served.model.clone(),
            backend: served.backend.id,
            rank: served.rank,
        };
        let ids = [(RESPONSE, id), (CONVERSATION, request.scan.conversation.as_deref())];
        for id in ids.into_iter().filter_map(|(kind, id)| Some(digest(kind, id?))) {
            // An id stays with its first owner, since some engines let a caller choose it.
            let mut known = self.0.lock();
            if known.entries.get(&id).is_none_or(|(first, _)| first.owner == stored.owner) {
                known.put(id, stored.clone());
            }
        }
    }
}

/// Responses and conversations are hashed apart, or a caller could claim a response by naming it as a conversation.
fn digest(kind: &str, id: &str) -> IdDigest {
    Sha256::new().chain_update(kind).chain_update(id).finalize().into()
}

fn not_found() -> Error {
    Error::new(
        Code::ResponseNotFound,
        "this gateway knows of no such response or conversation made by this caller; send the whole input instead",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_owner_cannot_evict_anothers_responses() {
        let mut table = OwnerTable::default();
        let id = |number: usize| std::array::from_fn(|at| number.to_le_bytes().get(at).copied().unwrap_or(0));
        let stored = |owner: u8| StoredResponse {
            owner: Owner([owner; 32]),
            pool: "p".into(),
            model: None,
            backend: BackendId(0),
            rank: None,
        };
        table.put(id(0), stored(0));
        (1..=CAPACITY).for_each(|number| table.put(id(number), stored(1)));

        assert_eq!(
            [0, 1, 2, CAPACITY].map(|number| table.entries.contains_key(&id(number))),
            [true, false, true, true]
        );
        assert_eq!((table.entries.len(), table.by_owner.len()), (CAPACITY, CAPACITY));
    }
}
