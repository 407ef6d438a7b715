//! The second tier of the exact cache, in the store that gateways share. A response found there is copied into the
//! local cache, which serves every hit.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{task::spawn_blocking, time::Instant};

use super::{
    key::CacheKey,
    local::{CacheEntry, LocalCache, Purge},
    response::{CachedResponse, CachedStream},
};
use crate::{
    call::{Call, tenant::Owner},
    store::{PurgeScope, SharedAnswer, SharedStore, StoreUnavailable},
};

/// Keeps the local cache in step with the store's responses and purges.
pub struct SharedCache {
    store: Arc<SharedStore>,
    local: Arc<LocalCache>,
    /// The time of the last purge that was applied to the local cache, in milliseconds on the store's clock.
    last_purge: Arc<Mutex<f64>>,
}

/// The time of a lookup, on the store's clock (in milliseconds) and on this process's.
#[derive(Clone, Copy)]
pub struct LookupTime {
    store: f64,
    here: Instant,
}

impl SharedCache {
    pub fn new(store: Arc<SharedStore>, local: Arc<LocalCache>, before: Option<&Self>) -> Self {
        Self { store, local, last_purge: before.map(|before| before.last_purge.clone()).unwrap_or_default() }
    }

    /// Applies other gateways' purges to the local cache and, if the request `wants_response`, copies in the store's
    /// response for `key`. Returns `None` if the store is unavailable.
    pub async fn sync(&self, key: CacheKey, request: &Call, mut wants_response: bool) -> Option<LookupTime> {
        let (owner, model) = (request.caller.owner, request.target.model.as_deref());
        let (epoch, purges, found) = loop {
            // The epoch is read first, so that the response is not stored if a purge happens during the fetch.
            let (epoch, since) = (self.local.epoch(owner, model), *self.last_purge.lock());
            let fetch = async { if wants_response { self.store.get_answer(&key.0).await.ok()? } else { None } };
            let (purges, found) = tokio::join!(self.store.get_purges(&owner.0, model, since), fetch);
            let purges = purges.ok()?;
            if purges.new.is_empty() {
                break (epoch, purges, found);
            }
            let (local, last_purge) = (self.local.clone(), self.last_purge.clone());
            spawn_blocking(move || apply_purges(&local, &last_purge, purges.new)).await.ok()?;
            wants_response = true;
        };
        let here = Instant::now();
        if let Some(SharedAnswer { made, tokens, output_tokens, forms, .. }) =
            found.filter(|found| found.begun > purges.last)
        {
            let [json, stream] = forms.map(|format| Some(format).filter(|format| !format.is_empty()));
            let response = CachedResponse {
                json,
                stream: stream.map(|events| CachedStream::new(request.route, events)),
                tokens,
                output_tokens,
            };
            let initial_age = Duration::try_from_secs_f64((purges.now - made) / 1e3).unwrap_or_default();
            let (requested_at, model) =
                (here.checked_sub(initial_age).unwrap_or(here).min(request.started), model.map(str::to_owned));
            let entry =
                CacheEntry { response, owner, model, requested_at, stored_at: here, initial_age, question: None };
            self.local.put(key, Arc::new(entry), epoch);
        }
        Some(LookupTime { store: purges.now, here })
    }

    /// Writes an entry to the store. `lookup` is the time of the miss, so that any purge since then invalidates it.
    pub async fn put(&self, key: CacheKey, entry: &CacheEntry, lookup: LookupTime, ttl: Duration) {
        let made = lookup.store + 1e3 * (lookup.here.elapsed().as_secs_f64() - entry.age().as_secs_f64());
        let answer = SharedAnswer::new(
            lookup.store,
            made,
            (entry.response.tokens, entry.response.output_tokens),
            entry.response.bodies(),
        );
        self.store.put_answer(&key.0, &answer, ttl.saturating_sub(entry.age())).await;
    }

    pub async fn purge(&self, purge: &Purge, ttl: Duration) -> Result<(), StoreUnavailable> {
        self.store
            .purge(
                &PurgeScope { owner: purge.owner.map(|owner| hex::encode(owner.0)), model: purge.model.clone() },
                ttl,
            )
            .await
    }
}

/// Applies each purge that is later than `last_purge`, and advances that.
fn apply_purges(local: &LocalCache, last_purge: &Mutex<f64>, purges: Vec<(PurgeScope, f64)>) {
    for (PurgeScope { owner, model }, at) in purges {
        if at > *last_purge.lock() {
            let owner = owner.and_then(|owner| hex::decode(owner).ok()?.try_into().ok()).map(Owner);
            local.purge(&Purge { owner, model });
            let mut last_purge = last_purge.lock();
            *last_purge = last_purge.max(at);
        }
    }
}
