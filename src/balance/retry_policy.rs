//! Whether and when to repeat a failed attempt.

use std::time::Duration;

use tokio::time::Instant;

use crate::call::{
    Call,
    error::{Error, Fault},
    timeline::Purpose,
};

const FIRST_BACKOFF: Duration = Duration::from_millis(25);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// An engine that asks for a longer pause has its `Retry-After` passed to the caller instead.
const MAX_HOLD: Duration = Duration::from_secs(10);

pub enum Next {
    /// After this pause.
    Retry(Duration),
    /// Give the caller the error, to retry as it sees fit.
    Report,
    /// Give the caller the error, and ask it not to retry.
    Spent,
}

/// Notes the failure in `call`, and says what follows. `jitter` is from 0 to 1.
pub fn next(call: &Call, error: &Error, now: Instant, jitter: f64) -> Next {
    let (Some(origin), Fault::Busy | Fault::Backend | Fault::Gone) = (error.origin, error.fault) else {
        return Next::Report;
    };
    call.attempts.record_failure(error, now);
    if call.pool.retry.attempts.0 == 1 || call.chained && !origin.has_alternative {
        return Next::Report;
    }

    let failed = call.attempts.failed();
    let doublings = u32::try_from(failed.len() - 1).unwrap_or(u32::MAX);
    let backoff = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(doublings)).min(MAX_BACKOFF).mul_f64(0.5 + jitter);
    let asked = failed.iter().map(|failed| failed.not_before - now).max().unwrap_or_default();
    let pause = match (origin.has_alternative, error.fault) {
        (true, Fault::Gone) => Duration::ZERO,
        (true, _) => backoff,
        (false, _) if !asked.is_zero() && !call.pool.fallback.is_empty() && call.purpose != Purpose::Resume => {
            return Next::Report;
        }
        (false, _) if asked > MAX_HOLD || !asked.is_zero() && now + asked >= call.deadline.at => return Next::Report,
        (false, _) => asked + backoff,
    };
    if call.attempts.remaining() == 0 || now + pause >= call.deadline.at { Next::Spent } else { Next::Retry(pause) }
}
