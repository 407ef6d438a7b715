//! The part of an account's limits that batches leave for callers who are waiting.

use std::time::Duration;

use super::{Account, Amounts, BucketLevel, Levels, LimitExceeded, ratelimit_headers};
use crate::{
    call::error::Error,
    policy::{BucketConfig, text_value::Shorthand, units::Rate},
};

/// The share of each rate, and of `concurrent`, that batches leave alone.
const HEADROOM: f64 = 0.25;
/// A bucket of tokens for a longer period is a quota, all of which a batch may use.
const MAX_RATE_PERIOD: Duration = Duration::from_mins(10);
/// A bucket with this share of its capacity counts as full.
const FULL_SHARE: f64 = 0.95;

/// Refuses a line of a batch that has `taken` so much as to leave too little of a rate, or of `concurrent`.
/// A line that found a bucket full is let through however large it is.
pub fn check(account: &Account, levels: &Levels, taken: Amounts) -> Result<(), Error> {
    let Some(limits) = account.limits() else { return Ok(()) };
    let shortage = |level: Option<BucketLevel>, taken: f64, buckets: &[Shorthand<Rate, BucketConfig>]| {
        let level = level?;
        let bucket = **buckets.iter().find(|bucket| bucket.rate.period == level.period)?;
        let lacking = (HEADROOM * level.capacity).floor().min(FULL_SHARE * level.capacity - taken) - level.remaining;
        (lacking > 0.0).then(|| (bucket, Duration::from_secs_f64(lacking / bucket.rate.per_second())))
    };
    let needed = taken.tokens.unwrap_or(0.0);
    let crowded =
        |limit: &u32| taken.request && f64::from(account.in_flight()) > ((1.0 - HEADROOM) * f64::from(*limit)).max(1.0);
    let exceeded = limits
        .concurrent
        .map(|limit| limit.0)
        .filter(crowded)
        .map(|limit| LimitExceeded::Concurrent { limit })
        .or_else(|| {
            shortage(levels.requests, 1.0, &limits.requests)
                .map(|(bucket, wait)| LimitExceeded::Requests { bucket, wait })
        })
        .or_else(|| {
            shortage(levels.tokens.filter(|level| level.period <= MAX_RATE_PERIOD), needed, &limits.tokens)
                .map(|(bucket, wait)| LimitExceeded::Tokens { bucket, wait, needed })
        });
    exceeded.map_or(Ok(()), |exceeded| Err(ratelimit_headers::refusal(exceeded, &limits)))
}
