//! OpenAI's `x-ratelimit-*` response headers, and the 429 errors for exceeded limits.

use std::{fmt, time::Duration};

use http::{HeaderMap, HeaderName};
use smallvec::SmallVec;
use tokio::time::Instant;

use crate::{
    call::{
        error::{Code, Error},
        reply::Reply,
        tenant::{Account, BucketLevel, LimitExceeded},
    },
    policy::{LimitsConfig, Reserve, units::round_to_u64},
    protocol::headers,
    runtime::clock,
};

/// The names of the headers for a bucket's capacity, its remaining amount, and the time until it is full.
pub struct BucketHeaders([HeaderName; 3]);

pub static REQUESTS: BucketHeaders =
    BucketHeaders::new("x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests");
pub static TOKENS: BucketHeaders =
    BucketHeaders::new("x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens");

impl BucketHeaders {
    const fn new(limit: &'static str, remaining: &'static str, full_in: &'static str) -> Self {
        Self([HeaderName::from_static(limit), HeaderName::from_static(remaining), HeaderName::from_static(full_in)])
    }

    /// Writes the level of whichever bucket has least left.
    pub fn write(&self, levels: impl IntoIterator<Item = BucketLevel>, headers: &mut HeaderMap) {
        let Some(level) = BucketLevel::lowest(levels) else {
            return;
        };
        let [limit, remaining, full_in] = &self.0;
        headers.insert(limit, round_to_u64(level.capacity).into());
        headers.insert(remaining, round_to_u64(level.remaining.floor()).into());
        headers.insert(full_in, headers::concat_value(&[&ResetTime(level.full_in).to_ascii()]));
    }
}

/// The response headers of a reply or of an error.
pub fn headers_of(result: &mut Result<Reply, Error>) -> &mut HeaderMap {
    match result {
        Ok(reply) => reply.headers_mut(),
        Err(error) => &mut error.headers,
    }
}

/// The error for an exceeded limit of the section `limits`.
pub fn refusal(exceeded: LimitExceeded, section: &LimitsConfig) -> Error {
    let limits = &section.path;
    let soon = || Duration::from_secs_f64(1.0 + fastrand::f64() / 2.0);
    let (code, message, wait) = match exceeded {
        LimitExceeded::Requests { bucket, wait } => (
            Code::RateLimited,
            format!(
                "too many requests (`{limits}.requests`, {}); the next is allowed in {}",
                bucket.rate,
                ResetTime(wait)
            ),
            wait,
        ),
        LimitExceeded::Tokens { bucket, wait, needed } => {
            let (what, hint) = match section.reserve.unwrap_or_default() {
                Reserve::MaxTokens => ("`max_tokens`", ", and a smaller `max_tokens` would be allowed sooner"),
                Reserve::Expected => ("its expected answer", ""),
            };
            let message = format!(
                "too many tokens (`{limits}.tokens`, {}); the {needed:.0} that this request reserves for its prompt and {what} are allowed in {}{hint}",
                bucket.rate,
                ResetTime(wait)
            );
            (Code::TokenLimited, message, wait)
        }
        LimitExceeded::Cost { limit, spent, resets } if spent >= limit.amount => (
            Code::CostLimited,
            format!("the budget is spent (`{limits}.cost`, {limit}); it resets at {resets}"),
            clock::now().duration_until(resets).try_into().unwrap_or_default(),
        ),
        LimitExceeded::Cost { limit, resets, .. } => (
            Code::CostLimited,
            format!(
                "requests that are under way have reserved the rest of the budget (`{limits}.cost`, {limit}); wait for one to end, or until it resets at {resets}"
            ),
            soon(),
        ),
        LimitExceeded::Concurrent { limit } => (
            Code::TooManyConcurrent,
            format!(
                "as many requests as are allowed at once, {limit}, are under way (`{limits}.concurrent`); wait for one to end"
            ),
            soon(),
        ),
    };
    Error::new(code, message).retry_in(wait)
}

/// Adds the current levels of the request and token buckets to a refusal, which spent nothing from them.
pub fn with_levels(mut refusal: Error, accounts: [&Account; 2], now: Instant) -> Error {
    let balances = accounts.map(|account| account.balance(now));
    REQUESTS.write(balances.iter().flat_map(|balance| &balance.requests).copied(), &mut refusal.headers);
    TOKENS.write(balances.iter().flat_map(|balance| &balance.tokens).copied(), &mut refusal.headers);
    refusal
}

/// A duration in OpenAI's format, rounded up to a millisecond: `12ms`, `1.5s`, `6m0s`.
struct ResetTime(Duration);

impl ResetTime {
    /// Formats on the stack, since every response under a rate limit has one or two of these.
    fn to_ascii(&self) -> SmallVec<[u8; 32]> {
        let millis = u64::try_from(self.0.as_nanos()).unwrap_or(u64::MAX).div_ceil(1_000_000);
        let (mut text, mut digits) = (SmallVec::new(), itoa::Buffer::new());
        let mut push = |parts: [&str; 2]| parts.iter().for_each(|part| text.extend_from_slice(part.as_bytes()));
        if millis < 1000 {
            push([digits.format(millis), "ms"]);
            return text;
        }
        if millis >= 3_600_000 {
            push([digits.format(millis / 3_600_000), "h"]);
        }
        if millis >= 60_000 {
            push([digits.format(millis / 60_000 % 60), "m"]);
        }
        push([digits.format(millis / 1000 % 60), if millis % 1000 == 0 { "" } else { "." }]);
        push([digits.format(1000 + millis % 1000)[1..].trim_end_matches('0'), "s"]);
        text
    }
}

impl fmt::Display for ResetTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.to_ascii()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_written_as_openai_writes_them() {
        let written = [0, 12, 1000, 1050, 1500, 360_000, 3_600_001]
            .map(|millis| ResetTime(Duration::from_millis(millis)).to_string());
        assert_eq!(written, ["0ms", "12ms", "1s", "1.05s", "1.5s", "6m0s", "1h0m0.001s"]);
    }
}
