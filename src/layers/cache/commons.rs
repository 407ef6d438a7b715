//! The part of the exact cache that lies in the store. It fills the shelf, from which every hit is served.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{task::spawn_blocking, time::Instant};

use super::{
    answer::{Answer, Stream},
    key::Key,
    shelf::{Entry, Purge, Shelf},
};
use crate::{
    call::{Request, tenant::Owner},
    store::{PurgeScope, SharedAnswer, SharedStore, StoreUnavailable},
};

pub struct Commons {
    store: Arc<SharedStore>,
    shelf: Arc<Shelf>,
    /// The store's time of the last purge that has been applied to the shelf.
    heard: Arc<Mutex<f64>>,
}

/// One reading of both clocks.
#[derive(Clone, Copy)]
pub struct Stamp {
    store: f64,
    here: Instant,
}

impl Commons {
    pub fn new(store: Arc<SharedStore>, shelf: Arc<Shelf>, before: Option<&Self>) -> Self {
        Self { store, shelf, heard: before.map(|before| before.heard.clone()).unwrap_or_default() }
    }

    /// Brings the shelf up to date for one request. `None` if the store is away.
    pub async fn consult(&self, key: Key, request: &Request, mut wants_answer: bool) -> Option<Stamp> {
        let (owner, model) = (request.caller.owner, request.model.as_deref());
        let (epoch, purges, found) = loop {
            // Read first, so that an answer is not shelved if a purge overtakes it.
            let (epoch, since) = (self.shelf.epoch(owner, model), *self.heard.lock());
            let fetch = async { if wants_answer { self.store.get_answer(&key.0).await.ok()? } else { None } };
            let (purges, found) = tokio::join!(self.store.get_purges(&owner.0, model, since), fetch);
            let purges = purges.ok()?;
            if purges.new.is_empty() {
                break (epoch, purges, found);
            }
            let (answers, heard) = (self.shelf.clone(), self.heard.clone());
            spawn_blocking(move || apply(&answers, &heard, purges.new)).await.ok()?;
            wants_answer = true;
        };
        let here = Instant::now();
        if let Some(SharedAnswer { made, tokens, forms, .. }) = found.filter(|found| found.begun > purges.last) {
            let [whole, stream] = forms.map(|form| Some(form).filter(|form| !form.is_empty()));
            let answer = Answer { whole, stream: stream.map(|events| Stream::new(request.route, events)), tokens };
            let age_on_arrival = Duration::try_from_secs_f64((purges.now - made) / 1e3).unwrap_or_default();
            let (begun, model) =
                (here.checked_sub(age_on_arrival).unwrap_or(here).min(request.started), request.model.clone());
            let entry = Entry { answer, owner, model, begun, stored: here, age_on_arrival, question: None };
            self.shelf.put(key, Arc::new(entry), epoch);
        }
        Some(Stamp { store: purges.now, here })
    }

    /// `begun` is from the lookup that missed.
    pub async fn put(&self, key: Key, entry: &Entry, begun: Stamp, ttl: Duration) {
        let made = begun.store + 1e3 * (begun.here.elapsed().as_secs_f64() - entry.age().as_secs_f64());
        let answer = SharedAnswer::new(begun.store, made, entry.answer.tokens, entry.answer.forms());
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

fn apply(shelf: &Shelf, heard: &Mutex<f64>, purges: Vec<(PurgeScope, f64)>) {
    for (PurgeScope { owner, model }, at) in purges {
        if at > *heard.lock() {
            let owner = owner.and_then(|owner| hex::decode(owner).ok()?.try_into().ok()).map(Owner);
            shelf.purge(&Purge { owner, model });
            let mut heard = heard.lock();
            *heard = heard.max(at);
        }
    }
}
