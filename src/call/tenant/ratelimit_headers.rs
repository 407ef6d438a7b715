//! Tells a caller where it stands with its budgets, in OpenAI's headers and in refusals.

use std::time::Duration;

use http::{HeaderMap, HeaderName};
use tokio::time::Instant;

use crate::{
    call::{
        error::{Code, Error},
        reply::Reply,
        tenant::{Account, Level, Shortfall, Tenant},
    },
    policy::units::round_to_u64,
    protocol::headers,
};

/// The headers for a bucket's capacity, what remains, and the time until it is full.
pub struct Meter([HeaderName; 3]);

pub static REQUESTS: Meter =
    Meter::new("x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests");
pub static TOKENS: Meter =
    Meter::new("x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens");

impl Meter {
    const fn new(limit: &'static str, remaining: &'static str, full_in: &'static str) -> Self {
        Self([HeaderName::from_static(limit), HeaderName::from_static(remaining), HeaderName::from_static(full_in)])
    }

    /// Shows the bucket that has less left: the tenant's, or that of all callers.
    pub fn show(&self, levels: [Option<Level>; 2], headers: &mut HeaderMap) {
        let Some(level) = levels.into_iter().flatten().min_by(|a, b| a.remaining.total_cmp(&b.remaining)) else {
            return;
        };
        let [limit, remaining, full_in] = &self.0;
        headers.insert(limit, round_to_u64(level.capacity).into());
        headers.insert(remaining, round_to_u64(level.remaining.floor()).into());
        headers.insert(full_in, headers::concat_value(&[reset(level.full_in).as_bytes()]));
    }
}

pub fn headers_of(answer: &mut Result<Reply, Error>) -> &mut HeaderMap {
    match answer {
        Ok(reply) => reply.headers_mut(),
        Err(error) => &mut error.headers,
    }
}

/// `tenant` is the one whose budget fell short, or `None` for that of all callers.
pub fn refusal(shortfall: Shortfall, tenant: Option<&Tenant>) -> Error {
    let name = tenant.and_then(|tenant| tenant.name.as_ref());
    let limits = name.map_or_else(|| "limits".to_owned(), |name| format!("tenants.{}.limits", name.listed));
    let (code, message, wait) = match shortfall {
        Shortfall::Requests { wait } => (
            Code::RateLimited,
            format!("too many requests (`{limits}.requests`); the next is allowed in {}", reset(wait)),
            wait,
        ),
        Shortfall::Tokens { wait, needed } => (
            Code::TokenLimited,
            format!(
                "too many tokens (`{limits}.tokens`); the {needed} that this request sets aside for its prompt and `max_tokens` are allowed in {}, and a smaller `max_tokens` would be sooner",
                reset(wait)
            ),
            wait,
        ),
        Shortfall::Concurrent { limit } => (
            Code::TooManyConcurrent,
            format!(
                "as many requests as are allowed at once, {limit}, are under way (`{limits}.concurrent`); wait for one to end"
            ),
            Duration::from_secs_f64(1.0 + fastrand::f64() / 2.0),
        ),
    };
    Error::new(code, message).retry_in(wait)
}

/// Adds both meters to a refusal, as they stand with nothing spent.
pub fn metered(mut refusal: Error, accounts: [&Account; 2], now: Instant) -> Error {
    let balances = accounts.map(|account| account.balance(now));
    REQUESTS.show(balances.map(|balance| balance.requests), &mut refusal.headers);
    TOKENS.show(balances.map(|balance| balance.tokens), &mut refusal.headers);
    refusal
}

/// A duration as OpenAI writes one: `12ms`, `1.5s`, `6m0s`.
fn reset(duration: Duration) -> String {
    let millis = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX).div_ceil(1_000_000);
    let (mut text, mut digits) = (String::with_capacity(24), itoa::Buffer::new());
    if millis < 1000 {
        return text + digits.format(millis) + "ms";
    }
    if millis >= 3_600_000 {
        text.extend([digits.format(millis / 3_600_000), "h"]);
    }
    if millis >= 60_000 {
        text.extend([digits.format(millis / 60_000 % 60), "m"]);
    }
    text += digits.format(millis / 1000 % 60);
    let fraction = digits.format(1000 + millis % 1000)[1..].trim_end_matches('0');
    text + if fraction.is_empty() { "" } else { "." } + fraction + "s"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_written_as_openai_writes_them() {
        let written = [0, 12, 1000, 1050, 1500, 360_000, 3_600_001].map(|millis| reset(Duration::from_millis(millis)));
        assert_eq!(written, ["0ms", "12ms", "1s", "1.05s", "1.5s", "6m0s", "1h0m0.001s"]);
    }
}
