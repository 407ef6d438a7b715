//! The reservations of responses that an engine generates in the background, whose usage shows only in a later lookup.

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::reservation::{Reservation, Spent};
use crate::{
    call::tenant::{Owner, SpentTokens},
    policy::Reserve,
};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// Until it is settled, a response is missing from the usage totals.
const MAX_AGE: Duration = Duration::from_hours(1);

/// By owner and id. One that is evicted, or not looked up in time, is charged for all that it could have used.
pub struct BackgroundReservations(Mutex<LruCache<(Owner, String), KeptSince>>);

/// The reservations that each layer made for one response.
type KeptSince = (Instant, Vec<Reservation>);

impl Default for BackgroundReservations {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(CAPACITY)))
    }
}

impl BackgroundReservations {
    pub(super) fn keep(&self, owner: Owner, id: Option<String>, mut reservation: Reservation) {
        reservation.spent = Spent::Tokens(reservation.estimate.reserved(Reserve::MaxTokens));
        if let Some(id) = id {
            self.0.lock().get_or_insert_mut((owner, id), || (Instant::now(), Vec::new())).1.push(reservation);
        }
    }

    pub(super) fn settle(&self, owner: Owner, id: String, tokens: SpentTokens) {
        let kept = self.0.lock().pop(&(owner, id));
        kept.into_iter().flat_map(|(_, reservations)| reservations).for_each(|mut it| it.spent = Spent::Tokens(tokens));
    }

    pub fn charge_expired(&self) {
        let mut kept = self.0.lock();
        while kept.peek_lru().is_some_and(|(_, (since, _))| since.elapsed() >= MAX_AGE) {
            kept.pop_lru();
        }
    }

    /// For when the gateway stops.
    pub fn charge_all(&self) {
        self.0.lock().clear();
    }
}
