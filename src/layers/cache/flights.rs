//! Generations that are being recorded, which identical requests may join.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::{DashMap, Entry};
use tokio::time::Instant;

use super::{key::CacheKey, local::PurgeEpoch, response::ResponseFormat};
use crate::{
    call::{
        error::Code,
        reply::{Ticket, Transcript},
    },
    policy::Priority,
    protocol::route::Dialect,
};

/// All that must be equal for two requests to share. An urgent request does not wait in a patient one's place.
pub type FlightId = (CacheKey, ResponseFormat, Priority, PurgeEpoch);

#[derive(Default)]
pub struct Flights {
    open: DashMap<FlightId, Open>,
    count: AtomicUsize,
    bytes: AtomicUsize,
}

struct Open {
    transcript: Transcript,
    /// How long its first request was allowed.
    allowed: Duration,
    deadline: Instant,
    joins: Arc<AtomicU64>,
}

pub enum Boarding<T> {
    Lead(Flight, Ticket),
    Follow(Ticket),
    /// The last one has just stored this.
    Landed(T),
}

impl Flights {
    pub fn len(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// A generation that nobody else can join.
    pub fn solo(self: &Arc<Self>, dialect: Dialect) -> (Flight, Ticket) {
        self.count.fetch_add(1, Relaxed);
        let (transcript, ticket) = Transcript::begin(dialect, Code::Overloaded);
        (
            Flight { flights: self.clone(), id: None, transcript, joins: Arc::default(), bytes: AtomicUsize::new(0) },
            ticket,
        )
    }

    /// A flight stores its answer and then closes, so `stored` is asked while none can close.
    pub fn board<T>(
        self: &Arc<Self>,
        id: FlightId,
        dialect: Dialect,
        (started, deadline): (Instant, Instant),
        stored: impl FnOnce() -> Option<T>,
    ) -> Boarding<T> {
        let (entry, allowed) = (self.open.entry(id), deadline - started);
        if let Entry::Occupied(open) = &entry
            // A generation that has much less time would fail this request early.
            && open.get().allowed >= allowed.mul_f64(0.9)
            && open.get().deadline >= deadline - allowed / 2
            && let Some(ticket) = open.get().transcript.join()
        {
            open.get().joins.fetch_add(1, Relaxed);
            return Boarding::Follow(ticket);
        }
        if let Some(found) = stored() {
            return Boarding::Landed(found);
        }
        let (mut flight, ticket) = self.solo(dialect);
        flight.id = Some(id);
        entry.insert(Open { transcript: flight.transcript.clone(), allowed, deadline, joins: flight.joins.clone() });
        Boarding::Lead(flight, ticket)
    }
}

/// The right to record one generation. Dropping it tells any reader that is left.
pub struct Flight {
    flights: Arc<Flights>,
    id: Option<FlightId>,
    pub transcript: Transcript,
    joins: Arc<AtomicU64>,
    bytes: AtomicUsize,
}

impl Flight {
    pub fn joins(&self) -> u64 {
        self.joins.load(Relaxed)
    }

    /// Whether this much may be kept, if all flights together may keep `most`. If not, what was allowed before still counts.
    pub fn cover(&self, bytes: usize, most: usize) -> bool {
        const FRACTION: usize = 4;
        let held = self.bytes.load(Relaxed);
        let changed = |all: usize| {
            Some(all - held + bytes).filter(|all| bytes <= held || bytes <= most / FRACTION && *all <= most)
        };
        let fits = self.flights.bytes.fetch_update(Relaxed, Relaxed, changed).is_ok();
        self.bytes.store(if fits { bytes } else { held }, Relaxed);
        fits
    }

    /// Nobody joins after this.
    pub fn close(&self) {
        self.close_if(|| true);
    }

    /// Resolves once its last reader has left. It closes in the same step, so none can come too late.
    pub async fn deserted(&self) {
        loop {
            self.transcript.deserted().await;
            self.close_if(|| !self.transcript.has_readers());
            if !self.is_open() && !self.transcript.has_readers() {
                return;
            }
        }
    }

    fn is_open(&self) -> bool {
        self.id.and_then(|id| self.flights.open.get(&id)).is_some_and(|open| open.transcript.is(&self.transcript))
    }

    fn close_if(&self, condition: impl FnOnce() -> bool) {
        if let Some(id) = &self.id {
            self.flights.open.remove_if(id, |_, open| open.transcript.is(&self.transcript) && condition());
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.close();
        self.flights.bytes.fetch_sub(*self.bytes.get_mut(), Relaxed);
        self.flights.count.fetch_sub(1, Relaxed);
        self.transcript.abandon();
    }
}
