//! The keys that are in use: running generations, which are never evicted, and finished ones, which make way.

use std::{collections::HashMap, sync::Arc, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use crate::{
    call::{
        error::{Code, Error},
        reply::{Recording, Reply, Ticket, Transcript},
    },
    policy::IdempotencyConfig,
    protocol::route::Dialect,
    store::SharedClaim,
};

/// What an entry takes before any of its answer: its headers, its channels and its place here.
const ENTRY_BYTES: usize = 2048;
/// One answer may take at most this fraction of the memory, so that it cannot flush all others.
const FRACTION: usize = 4;

type Digest = [u8; 32];

pub struct Ledger {
    books: Mutex<Books>,
    stopping: Notify,
}

struct Books {
    running: HashMap<Digest, Entry>,
    /// With when each expires, the oldest last.
    finished: LruCache<Digest, (Entry, Instant)>,
    bytes: usize,
}

struct Entry {
    fingerprint: Digest,
    transcript: Transcript,
    bytes: usize,
    joins: u64,
}

pub enum Found {
    New(Claim, Ticket),
    Known(Ticket),
}

#[derive(Debug, Serialize)]
pub struct LedgerStatus {
    pub running: usize,
    pub finished: usize,
    pub bytes: usize,
}

impl Default for Ledger {
    fn default() -> Self {
        let books = Books { running: HashMap::new(), finished: LruCache::unbounded(), bytes: 0 };
        Self { books: Mutex::new(books), stopping: Notify::new() }
    }
}

impl Ledger {
    pub fn status(&self, now: Instant) -> LedgerStatus {
        let mut books = self.books.lock();
        books.make_room(0, usize::MAX, now);
        LedgerStatus { running: books.running.len(), finished: books.finished.len(), bytes: books.bytes }
    }

    /// Ends every generation as soon as it has no reader here.
    pub fn stop_lingering(&self) {
        self.stopping.notify_waiters();
    }

    pub(super) fn find(
        self: &Arc<Self>,
        key: Digest,
        fingerprint: Digest,
        dialect: Dialect,
        policy: IdempotencyConfig,
        now: Instant,
    ) -> Result<Found, Error> {
        let books = &mut *self.books.lock();
        if books.finished.peek(&key).is_some_and(|(_, expires)| *expires <= now) {
            books.bytes -= books.finished.pop(&key).map_or(0, |(entry, _)| entry.bytes);
        }
        if let Some(entry) =
            books.running.get_mut(&key).or_else(|| books.finished.peek_mut(&key).map(|(entry, _)| entry))
        {
            if entry.fingerprint != fingerprint {
                return Err(reused());
            }
            let ticket = entry.transcript.join().inspect(|_| entry.joins += 1);
            let message = "the answer under this `Idempotency-Key` is still being made, and is too large to share (`idempotency.max_size`)";
            return ticket
                .map(Found::Known)
                .ok_or_else(|| Error::new(Code::KeyInUse, message).retry_in(Duration::from_secs(1)));
        }
        if !books.make_room(ENTRY_BYTES, policy.max_size.0.max(ENTRY_BYTES), now) {
            let message = "requests with an `Idempotency-Key` take all the memory allowed (`idempotency.max_size`); try again shortly";
            return Err(Error::new(Code::Overloaded, message).retry_soon());
        }
        let (transcript, ticket) = Transcript::begin(dialect, Code::KeyInUse);
        books.running.insert(key, Entry { fingerprint, transcript: transcript.clone(), bytes: ENTRY_BYTES, joins: 0 });
        Ok(Found::New(Claim { ledger: self.clone(), key: Mutex::new(Some(key)), transcript, policy }, ticket))
    }
}

impl Books {
    /// Takes `bytes`, if finished answers can make way for them.
    fn make_room(&mut self, bytes: usize, most: usize, now: Instant) -> bool {
        let mut spared = 0;
        while let Some((&key, (entry, expires))) = self.finished.peek_lru()
            && (*expires <= now || self.bytes + bytes > most && spared < self.finished.len())
        {
            // One that is still being read would not give its memory back.
            if *expires > now && entry.transcript.has_readers() {
                self.finished.promote(&key);
                spared += 1;
            } else {
                self.bytes -= entry.bytes;
                self.finished.pop_lru();
            }
        }
        let fits = self.bytes + bytes <= most;
        self.bytes += if fits { bytes } else { 0 };
        fits
    }
}

/// The right to generate under a key. Dropping it frees the key, and tells any reader that is left.
pub struct Claim {
    ledger: Arc<Ledger>,
    /// `None` once it is given up, after which the key may be another's.
    key: Mutex<Option<Digest>>,
    transcript: Transcript,
    policy: IdempotencyConfig,
}

/// Where a whole answer is left for repeats.
#[derive(Clone, Copy)]
pub enum Keep<'a> {
    Here,
    /// Here, and in the store.
    Shared(&'a SharedClaim),
    Nowhere,
}

impl Claim {
    /// An answer is in its place before any reader can tell that it is over.
    pub async fn record(&self, answer: Result<Reply, Error>, keep: Keep<'_>) {
        let settle = async |recording: Option<Recording>| {
            if let Keep::Shared(shared) = keep {
                shared.settle(recording.as_ref(), self.policy.ttl.0).await;
            }
            self.settle(recording.is_some() && !matches!(keep, Keep::Nowhere), Instant::now());
        };
        self.transcript.record(answer, |bytes| self.cover(bytes), settle).await;
    }

    /// Resolves once nobody has wanted it for `linger`, here or elsewhere, and the key is given up.
    pub async fn unwanted(&self, shared: Option<&SharedClaim>) {
        tokio::select! {
            () = self.linger(shared) => {}
            () = self.ledger.stopping.notified() => self.transcript.deserted().await,
        }
    }

    async fn linger(&self, shared: Option<&SharedClaim>) {
        loop {
            self.transcript.deserted().await;
            let joins = self.joins();
            sleep(self.policy.linger.0).await;
            if let Some(shared) = shared
                && shared.has_waiters().await
            {
                sleep(Duration::from_millis(100)).await;
            } else if self.give_up_unless_joined(joins) {
                return;
            }
        }
    }

    fn joins(&self) -> u64 {
        self.key.lock().and_then(|key| self.ledger.books.lock().running.get(&key).map(|entry| entry.joins)).unwrap_or(0)
    }

    /// Whether this much of the answer may be kept. If not, what was allowed before still counts.
    fn cover(&self, bytes: usize) -> bool {
        let (key, books, most) = (*self.key.lock(), &mut *self.ledger.books.lock(), self.policy.max_size.0);
        let Some((key, held)) = key.and_then(|key| Some((key, books.running.get(&key)?.bytes))) else { return false };
        let wanted = ENTRY_BYTES + bytes;
        let fits = wanted <= held || bytes <= most / FRACTION && books.make_room(wanted - held, most, Instant::now());
        if fits {
            books.bytes -= held.saturating_sub(wanted);
            books.running.entry(key).and_modify(|entry| entry.bytes = wanted);
        }
        fits
    }

    /// Only a whole answer is kept. After anything else, the key is free for another try.
    fn settle(&self, is_whole: bool, now: Instant) {
        let (key, books) = (self.key.lock().take(), &mut *self.ledger.books.lock());
        match key.and_then(|key| books.running.remove_entry(&key)) {
            Some((key, entry)) if is_whole => drop(books.finished.put(key, (entry, now + self.policy.ttl.0))),
            Some((_, entry)) => books.bytes -= entry.bytes,
            None => {}
        }
    }

    /// Frees the key if nobody has come since there were `joins`. It is one step, so that none can come too late.
    fn give_up_unless_joined(&self, joins: u64) -> bool {
        let (mut key, books) = (self.key.lock(), &mut *self.ledger.books.lock());
        let is_wanted = key.and_then(|key| books.running.get(&key)).is_some_and(|entry| entry.joins != joins);
        if is_wanted || self.transcript.has_readers() {
            return false;
        }
        books.bytes -= key.take().and_then(|key| books.running.remove(&key)).map_or(0, |entry| entry.bytes);
        true
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.settle(false, Instant::now());
        self.transcript.abandon();
    }
}

pub fn reused() -> Error {
    Error::new(Code::KeyReused, "this `Idempotency-Key` was used for another request; use a new key")
}
