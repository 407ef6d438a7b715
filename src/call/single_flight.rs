//! Single-flight: requests with the same key share one generation. The cache and the idempotency layer both use it.
//!
//! The first request for a key is the *leader*. It starts the generation (a *flight*) in a task of its own, which
//! records the reply in a [`ReplyBroadcast`]. Later requests are *followers*, and read that reply from its first byte.
//!
//! ```text
//! join ──┬── it may share an open flight ─────> Follower: a Subscription to its reply
//!        └── otherwise ──> Vacancy ──┬── dropped: the layer has a finished reply, or refuses
//!                                    └── lead ──> FlightGuard: open ──> closed ──> dropped
//! ```
//!
//! A key's lock is held to join, to close, and for as long as a [`Vacancy`] lives. That gives two guarantees:
//!
//! - If a leader stores its finished reply *before* it closes, a request that looks in that store while it holds a
//!   vacancy finds either the flight or the reply. It never starts a second generation in the gap between them.
//! - A flight with no readers is closed in the same step as that is checked, so nobody joins one that is being
//!   cancelled.

mod broadcast;

use std::{
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use dashmap::{DashMap, Entry};

pub use self::broadcast::{RecordedReply, ReplyBroadcast, Subscription};
use crate::{call::error::Code, protocol::route::Dialect};

/// One reply may buffer at most `max_bytes / MAX_REPLY_DIVISOR`, so that it cannot crowd out all the others.
const MAX_REPLY_DIVISOR: usize = 4;

/// A table of running generations by key. `V` describes a flight's leader, for deciding who may follow it.
pub struct SingleFlight<K, V> {
    open: DashMap<K, OpenFlight<V>>,
    /// The number of `FlightGuard`s, which includes flights that are closed or were never open.
    running: AtomicUsize,
    /// The memory that is counted for those.
    bytes: AtomicUsize,
    lag_code: Code,
    overhead_bytes: usize,
}

/// A flight that can be joined.
struct OpenFlight<V> {
    leader: V,
    broadcast: ReplyBroadcast,
}

/// The result of [`SingleFlight::join`].
pub enum JoinResult<'a, K, V> {
    Follower(Subscription),
    Vacant(Vacancy<'a, K, V>),
}

/// The right to start a flight for a key. It holds the key's lock, so it must not be kept across an `await`.
pub struct Vacancy<'a, K, V> {
    table: &'a Arc<SingleFlight<K, V>>,
    entry: Entry<'a, K, OpenFlight<V>>,
}

/// The leader's handle on a flight. Dropping it closes the flight, releases its memory, and fails any reader whose
/// reply is unfinished.
pub struct FlightGuard<K: Copy + Eq + Hash, V> {
    table: Arc<SingleFlight<K, V>>,
    /// `None` for a private flight.
    key: Option<K>,
    broadcast: ReplyBroadcast,
    /// This flight's share of the table's `bytes`. Only the leader's task changes it.
    bytes: AtomicUsize,
}

impl<K: Copy + Eq + Hash, V> SingleFlight<K, V> {
    /// `lag_code` is the error for a reader that falls too far behind in a reply that is too large to buffer.
    /// `overhead_bytes` is counted for each flight, in addition to its reply.
    pub fn new(lag_code: Code, overhead_bytes: usize) -> Arc<Self> {
        let (running, bytes) = Default::default();
        Arc::new(Self { open: DashMap::new(), running, bytes, lag_code, overhead_bytes })
    }

    /// The number of flights that can be joined.
    pub fn open_flights(&self) -> usize {
        self.open.len()
    }

    /// The number of flights whose guards are alive, open or not.
    pub fn running_flights(&self) -> usize {
        self.running.load(Relaxed)
    }

    /// The memory that is counted for the running flights.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Follows the open flight for `key`, if there is one, `accepts` approves of its leader, and its reply
    /// is still buffered from the first byte.
    pub fn join(self: &Arc<Self>, key: K, accepts: impl FnOnce(&V) -> bool) -> JoinResult<'_, K, V> {
        let entry = self.open.entry(key);
        if let Entry::Occupied(flight) = &entry
            && accepts(&flight.get().leader)
            && let Some(subscription) = flight.get().broadcast.subscribe()
        {
            return JoinResult::Follower(subscription);
        }
        JoinResult::Vacant(Vacancy { table: self, entry })
    }

    /// Starts a flight that nobody can join. Its memory counts like any other's.
    pub fn lead_private(self: &Arc<Self>, dialect: Dialect) -> (FlightGuard<K, V>, Subscription) {
        self.start(None, dialect)
    }

    fn start(self: &Arc<Self>, key: Option<K>, dialect: Dialect) -> (FlightGuard<K, V>, Subscription) {
        self.running.fetch_add(1, Relaxed);
        self.bytes.fetch_add(self.overhead_bytes, Relaxed);
        let (broadcast, subscription) = ReplyBroadcast::new(dialect, self.lag_code);
        (FlightGuard { table: self.clone(), key, broadcast, bytes: self.overhead_bytes.into() }, subscription)
    }
}

impl<K: Copy + Eq + Hash, V> Vacancy<'_, K, V> {
    /// The leader of the key's open flight, if there is one that could not be followed.
    pub fn current_leader(&self) -> Option<&V> {
        match &self.entry {
            Entry::Occupied(flight) => Some(&flight.get().leader),
            Entry::Vacant(_) => None,
        }
    }

    /// Starts a flight, and returns the leader's own subscription with it. A flight that was open for the key is
    /// closed, and runs on for the readers that it has.
    pub fn lead(self, leader: V, dialect: Dialect) -> (FlightGuard<K, V>, Subscription) {
        let (flight, subscription) = self.table.start(Some(*self.entry.key()), dialect);
        self.entry.insert(OpenFlight { leader, broadcast: flight.broadcast.clone() });
        (flight, subscription)
    }
}

impl<K: Copy + Eq + Hash, V> FlightGuard<K, V> {
    pub fn broadcast(&self) -> &ReplyBroadcast {
        &self.broadcast
    }

    /// Counts `reply_bytes` as buffered, if the table then stays within `max_bytes`. If not, it returns false and the
    /// previous amount still counts.
    ///
    /// `make_room` is for a layer whose finished replies share the limit. It is given the memory that the flights
    /// would need, may evict, and returns the memory that is still used outside this table.
    pub fn try_buffer(&self, reply_bytes: usize, max_bytes: usize, make_room: impl FnOnce(usize) -> usize) -> bool {
        let total = &self.table.bytes;
        let (held, wanted) = (self.bytes.load(Relaxed), self.table.overhead_bytes + reply_bytes);
        if wanted <= held {
            total.fetch_sub(held - wanted, Relaxed);
        } else {
            if reply_bytes > max_bytes / MAX_REPLY_DIVISOR {
                return false;
            }
            let growth = wanted - held;
            let room = max_bytes.saturating_sub(make_room(total.load(Relaxed) + growth));
            if total.fetch_update(Relaxed, Relaxed, |total| Some(total + growth).filter(|sum| *sum <= room)).is_err() {
                return false;
            }
        }
        self.bytes.store(wanted, Relaxed);
        true
    }

    /// Stops counting this flight's memory, and returns how much it was.
    pub fn release_bytes(&self) -> usize {
        let bytes = self.bytes.swap(0, Relaxed);
        self.table.bytes.fetch_sub(bytes, Relaxed);
        bytes
    }

    /// Lets nobody else join.
    pub fn close(&self) {
        self.close_if(|| true);
    }

    /// Closes the flight if it has no readers and its [`joins`](ReplyBroadcast::joins) still number `joins_seen`.
    /// Returns whether it did, in which case the generation can be cancelled.
    pub fn close_if_unused(&self, joins_seen: u64) -> bool {
        self.close_if(|| self.broadcast.joins() == joins_seen && !self.broadcast.has_readers())
    }

    /// Resolves once the last reader has left and the flight is closed.
    pub async fn abandoned(&self) {
        loop {
            self.broadcast.no_readers().await;
            if self.close_if_unused(self.broadcast.joins()) {
                return;
            }
        }
    }

    /// Evaluates `condition` under the key's lock, and returns it.
    fn close_if(&self, condition: impl FnOnce() -> bool) -> bool {
        match self.key.map(|key| self.table.open.entry(key)) {
            // The key may have passed to a newer flight, which must stay open.
            Some(Entry::Occupied(flight)) if flight.get().broadcast.ptr_eq(&self.broadcast) => {
                condition().then(|| flight.remove()).is_some()
            }
            _ => condition(),
        }
    }
}

impl<K: Copy + Eq + Hash, V> Drop for FlightGuard<K, V> {
    fn drop(&mut self) {
        self.close();
        self.release_bytes();
        self.table.running.fetch_sub(1, Relaxed);
        self.broadcast.abort();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type TestFlights = Arc<SingleFlight<u8, ()>>;

    fn lead(flights: &TestFlights, key: u8) -> (FlightGuard<u8, ()>, Subscription) {
        let JoinResult::Vacant(vacancy) = flights.join(key, |()| false) else { panic!("followed a rejected leader") };
        vacancy.lead((), Dialect::of("/"))
    }

    fn follow(flights: &TestFlights, key: u8) -> Option<Subscription> {
        match flights.join(key, |()| true) {
            JoinResult::Follower(subscription) => Some(subscription),
            JoinResult::Vacant(_) => None,
        }
    }

    #[test]
    fn a_flight_stays_open_for_a_reader_or_a_recent_join() {
        let flights = SingleFlight::new(Code::Overloaded, 0);
        let (flight, leader) = lead(&flights, 1);
        assert!(!flight.close_if_unused(0));
        drop(leader);
        assert!(follow(&flights, 1).is_some());
        assert!(!flight.close_if_unused(0));
        assert!(flight.close_if_unused(1));
        assert!(follow(&flights, 1).is_none());
    }

    #[test]
    fn a_replaced_flight_leaves_its_successor_open() {
        let flights = SingleFlight::new(Code::Overloaded, 0);
        let (old, _new) = (lead(&flights, 1), lead(&flights, 1));
        assert_eq!((flights.open_flights(), flights.running_flights()), (1, 2));
        drop(old);
        assert!(follow(&flights, 1).is_some());
    }

    #[test]
    fn memory_is_bounded_for_each_flight_and_in_total() {
        let flights = SingleFlight::new(Code::Overloaded, 10);
        let (first, second) = (lead(&flights, 1).0, lead(&flights, 2).0);
        assert!(!first.try_buffer(101, 400, |_| 0));
        assert!(first.try_buffer(100, 400, |_| 0));
        assert!(!second.try_buffer(100, 400, |_| 181));
        assert!(second.try_buffer(100, 400, |_| 180));
        assert!(first.try_buffer(40, 0, |_| 0), "shrinking is always allowed");
        assert_eq!(flights.bytes(), 160);
        drop((first, second));
        assert_eq!((flights.bytes(), flights.open_flights(), flights.running_flights()), (0, 0, 0));
    }
}
