//! The idempotency keys that this gateway knows: running generations, and the replies of finished ones.
//!
//! The two share one memory limit, `idempotency.max_size`. Finished replies are evicted to stay within it, oldest
//! first. A running generation is never evicted.

use std::{sync::Arc, time::Duration};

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
        reply::Reply,
        single_flight::{FlightGuard, JoinResult, RecordedReply, ReplyBroadcast, SingleFlight, Subscription},
    },
    policy::IdempotencyConfig,
    protocol::route::Dialect,
    store::SharedClaim,
};

/// The memory that a key uses apart from its reply's body: the headers, the channels and the table entry.
const ENTRY_OVERHEAD_BYTES: usize = 2048;
/// The extra wait before the store is asked again whether another gateway's caller still wants a generation.
const WAITER_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A hash of an `Idempotency-Key` and its owner.
pub type KeyDigest = [u8; 32];
/// A hash of a request's path and body, which a repeat must match.
pub type RequestDigest = [u8; 32];

/// The process's idempotency keys. It is kept across reloads.
pub struct IdempotencyTable {
    flights: Arc<SingleFlight<KeyDigest, RequestDigest>>,
    /// Also locked whenever the flights' memory grows, which keeps the shared limit exact. It may be locked while a
    /// key's lock in `flights` is held, and never the other way round.
    finished: Mutex<FinishedReplies>,
    draining: Notify,
}

struct FinishedReplies {
    /// A replay does not promote an entry, so the least recent is the oldest.
    replies: LruCache<KeyDigest, FinishedReply>,
    bytes: usize,
}

struct FinishedReply {
    fingerprint: RequestDigest,
    broadcast: ReplyBroadcast,
    bytes: usize,
    expires: Instant,
}

/// The result of looking up a key.
pub enum KeyLookup {
    /// The key is new, and this request must generate the reply.
    New(KeyClaim, Subscription),
    /// An earlier request's reply, running or finished.
    Repeat(Subscription),
}

/// The `idempotency` member of `/status`.
#[derive(Debug, Serialize)]
pub struct IdempotencyStatus {
    pub running: usize,
    pub finished: usize,
    pub bytes: usize,
}

impl Default for IdempotencyTable {
    fn default() -> Self {
        Self {
            flights: SingleFlight::new(Code::KeyInUse, ENTRY_OVERHEAD_BYTES),
            finished: Mutex::new(FinishedReplies { replies: LruCache::unbounded(), bytes: 0 }),
            draining: Notify::new(),
        }
    }
}

impl IdempotencyTable {
    /// Evicts expired replies, and reports what is left.
    pub fn status(&self, now: Instant) -> IdempotencyStatus {
        let running = self.flights.open_flights();
        let mut finished = self.finished.lock();
        let bytes = finished.make_room(0, usize::MAX, now) + self.flights.bytes();
        IdempotencyStatus { running, finished: finished.replies.len(), bytes }
    }

    /// For draining: each running generation is cancelled as soon as it has no reader here, without `linger`.
    pub fn stop_lingering(&self) {
        self.draining.notify_waiters();
    }

    /// Subscribes to the key's reply if it has one, and otherwise claims the key.
    pub(super) fn join_or_claim(
        self: &Arc<Self>,
        key: KeyDigest,
        fingerprint: RequestDigest,
        dialect: Dialect,
        config: IdempotencyConfig,
        now: Instant,
    ) -> Result<KeyLookup, Error> {
        let vacancy = match self.flights.join(key, |leader| *leader == fingerprint) {
            JoinResult::Follower(subscription) => return Ok(KeyLookup::Repeat(subscription)),
            JoinResult::Vacant(vacancy) => vacancy,
        };
        if let Some(leader) = vacancy.current_leader() {
            return Err(if *leader == fingerprint { too_large_to_share() } else { key_reused() });
        }
        let mut finished = self.finished.lock();
        if let Some(reply) = finished.get(&key, now) {
            if reply.fingerprint != fingerprint {
                return Err(key_reused());
            }
            return reply.broadcast.subscribe().map(KeyLookup::Repeat).ok_or_else(too_large_to_share);
        }
        let (needed, max_bytes) =
            (self.flights.bytes() + ENTRY_OVERHEAD_BYTES, config.max_size.0.max(ENTRY_OVERHEAD_BYTES));
        if needed + finished.make_room(needed, max_bytes, now) > max_bytes {
            let message = "requests with an `Idempotency-Key` take all the memory allowed (`idempotency.max_size`); try again shortly";
            return Err(Error::new(Code::Overloaded, message).retry_soon());
        }
        let (flight, subscription) = vacancy.lead(fingerprint, dialect);
        Ok(KeyLookup::New(KeyClaim { table: self.clone(), key, fingerprint, flight, config }, subscription))
    }
}

impl FinishedReplies {
    /// The key's reply, unless it has expired.
    fn get(&mut self, key: &KeyDigest, now: Instant) -> Option<&FinishedReply> {
        if self.replies.peek(key)?.expires <= now {
            self.bytes -= self.replies.pop(key)?.bytes;
        }
        self.replies.peek(key)
    }

    fn insert(&mut self, key: KeyDigest, reply: FinishedReply) {
        self.bytes += reply.bytes;
        self.bytes -= self.replies.put(key, reply).map_or(0, |replaced| replaced.bytes);
    }

    /// Evicts the oldest replies while they have expired, or while `bytes + flight_bytes > max_bytes`. Returns the
    /// memory that the rest use.
    fn make_room(&mut self, flight_bytes: usize, max_bytes: usize, now: Instant) -> usize {
        let mut skipped = 0;
        while let Some((&key, reply)) = self.replies.peek_lru()
            && (reply.expires <= now || self.bytes + flight_bytes > max_bytes && skipped < self.replies.len())
        {
            // Evicting a reply that is still being read would free no memory.
            if reply.expires > now && reply.broadcast.has_readers() {
                self.replies.promote(&key);
                skipped += 1;
            } else {
                self.bytes -= reply.bytes;
                self.replies.pop_lru();
            }
        }
        self.bytes
    }
}

/// The right to generate the reply for a key. Dropping it before the reply is complete frees the key, and fails any
/// reader that is left.
pub struct KeyClaim {
    table: Arc<IdempotencyTable>,
    key: KeyDigest,
    fingerprint: RequestDigest,
    flight: FlightGuard<KeyDigest, RequestDigest>,
    config: IdempotencyConfig,
}

/// Where a complete reply is kept for later repeats.
#[derive(Clone, Copy)]
pub enum Retention<'a> {
    Local,
    LocalAndShared(&'a SharedClaim),
    /// The reply goes only to its current readers.
    Discard,
}

impl KeyClaim {
    /// Broadcasts the reply, and keeps it if it is complete. After a failure or an overflow, the key is free for another
    /// try. Either is settled before any reader sees the end.
    pub async fn record(&self, result: Result<Reply, Error>, retention: Retention<'_>) {
        let on_finish = async |recorded: Option<RecordedReply>| {
            if let Retention::LocalAndShared(shared) = retention {
                shared.settle(recorded.as_ref(), self.config.ttl.0).await;
            }
            self.finish(recorded.is_some() && !matches!(retention, Retention::Discard), Instant::now());
        };
        self.flight.broadcast().record(result, |bytes| self.try_buffer(bytes), on_finish).await;
    }

    /// Resolves once the generation should be cancelled, because no caller here or at another gateway has wanted it for
    /// `linger`. The key is free by then.
    pub async fn abandoned(&self, shared: Option<&SharedClaim>) {
        tokio::select! {
            () = self.linger(shared) => {}
            () = self.table.draining.notified() => self.flight.abandoned().await,
        }
    }

    async fn linger(&self, shared: Option<&SharedClaim>) {
        loop {
            self.flight.broadcast().no_readers().await;
            // A caller that joins and leaves again during the sleep restarts the wait.
            let joins = self.flight.broadcast().joins();
            sleep(self.config.linger.0).await;
            if let Some(shared) = shared
                && shared.has_waiters().await
            {
                sleep(WAITER_POLL_INTERVAL).await;
            } else if self.flight.close_if_unused(joins) {
                return;
            }
        }
    }

    fn try_buffer(&self, bytes: usize) -> bool {
        let (mut finished, max_bytes) = (self.table.finished.lock(), self.config.max_size.0);
        self.flight.try_buffer(bytes, max_bytes, |needed| finished.make_room(needed, max_bytes, Instant::now()))
    }

    /// Closes the flight. A reply that `is_kept` moves to the finished ones first, so a repeat finds one or the other.
    fn finish(&self, is_kept: bool, now: Instant) {
        let mut finished = self.table.finished.lock();
        let bytes = self.flight.release_bytes();
        if is_kept {
            let (broadcast, expires) = (self.flight.broadcast().clone(), now + self.config.ttl.0);
            finished.insert(self.key, FinishedReply { fingerprint: self.fingerprint, broadcast, bytes, expires });
        }
        drop(finished);
        self.flight.close();
    }
}

pub fn key_reused() -> Error {
    Error::new(Code::KeyReused, "this `Idempotency-Key` was used for another request; use a new key")
}

fn too_large_to_share() -> Error {
    let message = "the answer under this `Idempotency-Key` is still being made, and is too large to share (`idempotency.max_size`)";
    Error::new(Code::KeyInUse, message).retry_in(Duration::from_secs(1))
}
