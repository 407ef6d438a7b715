//! Spare capacity: where a line of a batch may run without delaying the requests that people are waiting for.
//!
//! A running request is never interrupted, so room must be left before it is needed. While there is live traffic, a line is
//! sent only if some slots stay free, its prompt fits beside the resident sessions, and most engines have no prefill in hand.

use std::time::Duration;

use tokio::time::Instant;

use super::BackendSet;
use crate::balance::{rank_state::RankState, request::PickRequest};

/// Room is left for this long after the last request that was not a line of a batch.
const LIVE_TRAFFIC_TTL: Duration = Duration::from_mins(1);
/// One in this many of a pool's slots is left free while there is live traffic, and otherwise one in `QUIET_DIVISOR`.
const LIVE_DIVISOR: u32 = 8;
const QUIET_DIVISOR: u32 = 16;
/// Arrivals outrun departures by only a few at a time, however large the pool. So no more than this many slots are left, and
/// as many again for each rank as `MAX_FREE_PER_RANK`, so that a request can go where its prefix is cached.
const MAX_FREE: u32 = 8;
const MAX_FREE_PER_RANK: u32 = 2;
/// With no live traffic, lines fill the concurrency limit for `PROBE_SECONDS` in every `PROBE_PERIOD_SECONDS`. The limit
/// can find that an engine has gained capacity only when it is reached.
const PROBE_SECONDS: u64 = 2;
const PROBE_PERIOD_SECONDS: u64 = 30;

/// How much of a pool batches may take at one moment.
#[derive(Debug, Clone, Copy, Default)]
pub struct SpareRoom {
    has_live_traffic: bool,
    /// The slots to leave free on each rank. `None` while the limit is being probed.
    free_per_rank: Option<u32>,
}

impl BackendSet {
    /// Notes a request that people are waiting for.
    pub fn record_live_request(&mut self, now: Instant) {
        self.last_live_request = Some(now);
    }

    /// Works out the room that [`place`](Self::place) then gives lines of batches. Returns whether there is any.
    pub fn find_spare_room(&mut self, now: Instant) -> bool {
        let has_live_traffic = self.last_live_request.is_some_and(|at| now - at < LIVE_TRAFFIC_TTL)
            || self.usable(now).any(|rank| rank.load.is_shared(now));
        let (mut ranks, mut slots, mut free, mut prefilling) = (0, 0, 0, 0);
        for rank in self.usable(now) {
            let own = rank.limit.slots(rank.concurrency, has_live_traffic);
            (ranks, slots, free) = (ranks + 1, slots + own, free + own.saturating_sub(rank.in_flight()));
            prefilling += u32::from(self.is_prefilling(rank, now));
        }
        let wanted = if has_live_traffic {
            slots.div_ceil(LIVE_DIVISOR).min(slots.saturating_sub(1))
        } else {
            slots / QUIET_DIVISOR
        };
        let wanted = wanted.min(MAX_FREE + MAX_FREE_PER_RANK * ranks);
        let is_probing = !has_live_traffic && (now - self.created).as_secs() % PROBE_PERIOD_SECONDS < PROBE_SECONDS;
        self.spare_room =
            SpareRoom { has_live_traffic, free_per_rank: (!is_probing).then(|| wanted / ranks.max(1) / 2) };
        (is_probing || free > wanted)
            && (!has_live_traffic || 2 * prefilling < ranks)
            && self.usable(now).any(|rank| self.has_spare_slot(rank, now))
    }

    pub(super) fn has_room_for(&self, request: &PickRequest, rank: &RankState, now: Instant) -> bool {
        if !request.is_batch_line {
            return rank.has_slot(now);
        }
        let fits = || rank.kv_room(now) >= rank.kv_needed(request.prompt_tokens);
        self.has_spare_slot(rank, now) && (!self.spare_room.has_live_traffic || fits())
    }

    fn has_spare_slot(&self, rank: &RankState, now: Instant) -> bool {
        let SpareRoom { has_live_traffic, free_per_rank } = self.spare_room;
        rank.has_slot(now)
            && free_per_rank
                .is_none_or(|free| rank.in_flight() + free < rank.limit.slots(rank.concurrency, has_live_traffic))
            && !(has_live_traffic && self.is_prefilling(rank, now))
    }

    /// A hosted provider has no one queue of prefills.
    fn is_prefilling(&self, rank: &RankState, now: Instant) -> bool {
        self.policy.provider.is_none()
            && self.policy.prefill.is_none()
            && rank.load.own_prefill(self.prefill_rate.get(), now) > 0.0
    }

    /// When the next prefill should be over, if prefills are keeping lines waiting.
    pub fn next_spare_check(&self, now: Instant) -> Option<Instant> {
        let rate = self.prefill_rate.get();
        let pending = self.usable(now).filter(|rank| self.spare_room.has_live_traffic && self.is_prefilling(rank, now));
        let tokens = pending.map(|rank| rank.load.own_prefill(rate, now)).reduce(f64::min)?;
        Some(now + Duration::from_secs_f64((tokens / rate).clamp(0.001, 1.0)))
    }
}
