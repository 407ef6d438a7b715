//! Whether and when to repeat a failed attempt: exponential backoff with jitter. Retries and resumed streams share it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::retry_budget::RetryBudgets;
use crate::call::{
    Call,
    error::{Error, Fault},
    timeline::Purpose,
};

const FIRST_BACKOFF: Duration = Duration::from_millis(25);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// An engine that asks for a longer pause has its `Retry-After` passed to the caller instead.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(10);

enum RetryDecision {
    /// Retry after this pause.
    Retry(Duration),
    /// Give the caller the error, to retry as it sees fit.
    Report,
    /// Give the caller the error, and ask it not to retry.
    Exhausted,
}

/// Counts the attempt that ended in `error`, pays for the next from the retry budget, and waits until that is due.
/// Returns `false` if there is to be no next attempt.
pub async fn back_off(budgets: &RetryBudgets, call: &Call, error: &mut Error) -> bool {
    // A retry after a backend has died or refused its key repeats no work, so it is free.
    let (now, is_free) = (Instant::now(), error.did_no_work());
    match decide(call, error, now, fastrand::f64()) {
        RetryDecision::Retry(pause) if budgets.withdraw(&call.target.pool_name, is_free, now) => {
            if !pause.is_zero() {
                call.timeline.attempt(|attempt| attempt.backoff = Some(now));
                sleep(pause).await;
            }
            return true;
        }
        RetryDecision::Retry(_) | RetryDecision::Exhausted => error.retries_spent = true,
        RetryDecision::Report => {}
    }
    false
}

/// `jitter` is from 0 to 1.
fn decide(call: &Call, error: &Error, now: Instant, jitter: f64) -> RetryDecision {
    if error.served.is_none() || matches!(error.fault, Fault::Caller | Fault::Refusal) {
        return RetryDecision::Report;
    }
    call.attempts.record_failure(error, now);
    let pool = &call.target.pool;
    if pool.retry.attempts.0 == 1 || call.is_from_gateway() && !error.has_alternative {
        return RetryDecision::Report;
    }
    let failed = call.attempts.failed();
    let doublings = u32::try_from(failed.len() - 1).unwrap_or(u32::MAX);
    let backoff = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(doublings)).min(MAX_BACKOFF).mul_f64(0.5 + jitter);
    let retry_after = failed.iter().map(|failed| failed.not_before - now).max().unwrap_or_default();
    let has_fallback = !pool.fallback.is_empty() && call.purpose != Purpose::Resume;
    let pause = match (error.has_alternative, error.fault) {
        (true, Fault::Gone | Fault::Credential) => Duration::ZERO,
        // The same key would be refused again.
        (false, Fault::Credential) => return RetryDecision::Exhausted,
        (true, _) => backoff,
        (false, _) if retry_after.is_zero() => backoff,
        // Another pool, or the caller, can make better use of the wait.
        (false, _) if has_fallback || retry_after > MAX_RETRY_AFTER || now + retry_after >= call.deadline.at => {
            return RetryDecision::Report;
        }
        (false, _) => retry_after + backoff,
    };
    if call.attempts.remaining() == 0 || now + pause >= call.deadline.at {
        RetryDecision::Exhausted
    } else {
        RetryDecision::Retry(pause)
    }
}
